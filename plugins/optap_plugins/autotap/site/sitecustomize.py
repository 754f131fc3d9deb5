"""Python runs this as it starts, in every process that a tapped script starts. `Followers` sees to that.

It waits until the process imports torch, so that other programs pay nothing. It must run on any Python 3,
and whether or not optap is installed there.
"""

import importlib.util
import json
import os
import sys
from typing import Any

_FOLDER = os.environ.get("OPTAP_FOLLOW", "")


def _check_in(state: str, **facts: Any) -> None:
    """Write this process's `ProcessReport`, so that the command knows of it."""
    command = " ".join(getattr(sys, "orig_argv", sys.argv))
    facts.update(pid=os.getpid(), parent=os.getppid(), command=command, state=state)
    path = os.path.join(_FOLDER, str(os.getpid()))  # noqa: PTH118
    try:
        with open(path + ".part", "w", encoding="utf-8") as file:  # noqa: PTH123
            json.dump(facts, file)
        os.replace(path + ".part", path + ".json")  # noqa: PTH105
    except OSError:
        pass  # the command has ended


def _is_not_the_scripts() -> bool:
    """Whether this is one of the compiler's workers, or an optap command, which reports for itself."""
    words = [word.replace(os.sep, "/") for word in getattr(sys, "orig_argv", sys.argv)[:3]]
    return any("_inductor/compile_worker" in word or word.rpartition("/")[2] == "optap" for word in words)


class _AfterImport:
    """An import hook that follows this process once it has imported torch, or optap, which imports torch."""

    is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "optap") or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None or not hasattr(spec.loader, "get_source") or isinstance(spec.loader, type):
            return spec
        execute = spec.loader.exec_module

        def execute_and_follow(module: Any) -> None:
            del spec.loader.exec_module
            if self not in sys.meta_path:
                return execute(module)  # type: ignore[no-any-return]
            sys.meta_path.remove(self)
            is_followed = not _is_not_the_scripts()
            _check_in("started" if is_followed else "exempt")
            execute(module)
            if is_followed:
                _follow()

        spec.loader.exec_module = execute_and_follow
        return spec


def _follow() -> None:
    try:
        importlib.import_module("optap_plugins.autotap.child").follow(_FOLDER)
    except Exception as error:  # the script matters more, and the command's verdict gives the reason
        _check_in("failed", error=f"{type(error).__name__}: {error}")


def _start() -> None:
    if os.path.isdir(_FOLDER):  # noqa: PTH112
        sys.meta_path.insert(0, _AfterImport())
    # Give way to the file of this name that the process would have run without optap.
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if folder != here]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        sys.modules[__name__] = this
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _start()
