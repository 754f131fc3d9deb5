"""Run the user's script in this process, as ``python script.py`` or ``python -m module`` would."""

import builtins
import gc
import importlib.machinery
import importlib.util
import os
import pkgutil
import shutil
import signal
import sys
import threading
import traceback
import types
from pathlib import Path

import attrs
import torch

import optap
from optap.provisional import is_failure


@attrs.define
class Script:
    """The user's program and its arguments. ``optap run`` and ``optap nan`` make one, and run it tapped.

    `target` is a file, a folder or zip file with a ``__main__.py``, a launcher such as ``accelerate``, or,
    with `is_module`, a module's name.
    """

    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = attrs.field(default=False, kw_only=True)
    status: int | None = attrs.field(default=None, init=False)
    """The exit status, once it has run."""
    is_cut_short: bool = attrs.field(default=False, init=False)
    """Whether it failed, or left from a signal handler, even with the status 0."""
    stopped_in_model: bool = attrs.field(default=False, init=False)
    """Whether it ended inside a module's method or a backward pass."""
    error: BaseException | None = attrs.field(default=None, init=False)
    """What ended the script, unless it finished or called ``sys.exit``. It has been printed."""

    def __attrs_post_init__(self) -> None:
        # A missing script is refused before a run folder is made, so that a typo leaves none behind.
        path = Path(self.target)
        if self.is_module:
            top = self.target.partition(".")[0]
            here = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())]) if top else None
            if not (top and (here or top in sys.modules or importlib.util.find_spec(top))):
                raise optap.ConfigError(f"There is no module {self.target!r}. For a file, leave out -m.")
        elif not path.exists() and (program := _python_program(self.target)):
            self.target = program
        elif not path.exists():
            near = optap.suggest(path.name, [file.name for file in path.parent.glob("*.py")])
            if self.target.startswith("python"):
                near = " Name the script itself, without python before it."
            raise optap.ConfigError(f"There is no script {self.target}.{near}")

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2] if self.is_module else Path(self.target).resolve().stem

    def run(self) -> int:
        """Run it as ``__main__``, and return the exit status that Python would give.

        ``sys.argv``, ``sys.path`` and ``__main__`` are not put back, since its exit handlers may need them.
        """
        others = set(threading.enumerate())
        status = 0
        # What exists now is none of the script's, so the scans for its models need not visit it.
        was_frozen = gc.get_freeze_count() > 0
        gc.freeze()
        try:
            code, main = self._prepare()
            sys.modules["__main__"] = main
            exec(code, vars(main))
        except SystemExit as exit:
            status, self.is_cut_short = _status_of(exit.code), is_failure(exit)
            self.stopped_in_model = _is_in_model(exit)
        except BaseException as error:
            self.error, self.is_cut_short = error, True
            self.stopped_in_model = _is_in_model(error)
            trace = error.__traceback__
            while trace is not None and _is_ours(trace.tb_frame):
                trace = trace.tb_next
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        if any(not thread.daemon for thread in set(threading.enumerate()) - others):
            # They may still be calling models. A plain join would wait for ever on an idle thread
            # pool, so do what Python does at exit, as multiprocessing's children do too.
            threading._shutdown()  # type: ignore[attr-defined]
        if not was_frozen:
            gc.unfreeze()
        self.status = status
        return status

    def _prepare(self) -> tuple[types.CodeType, types.ModuleType]:
        """Set ``sys.argv`` and ``sys.path`` as Python would. Returns the code, and a module to run it in."""
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        path = str(Path.cwd() / self.target)
        if not sys.flags.safe_path:
            del sys.path[0]  # the folder of the optap command
        if self.is_module:
            _first_on_path(Path.cwd())
            spec = importlib.util.find_spec(self.target)
            if spec is not None and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{self.target}.__main__")
        elif (finder := pkgutil.get_importer(path)) is not None:
            sys.path.insert(0, path)
            spec = finder.find_spec("__main__")
        else:
            _first_on_path(Path(path).resolve().parent)
            main.__file__, main.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
            return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), main
        code = spec and spec.loader and spec.loader.get_code(spec.name)  # type: ignore[attr-defined]
        if spec is None or not code:
            sys.exit(f"optap: {self.target} is no module that can run, and holds no __main__.py.")
        vars(main).update(
            __file__=spec.origin,
            __cached__=spec.cached,
            __loader__=spec.loader,
            __package__=spec.parent,
            __spec__=spec,
        )
        if self.is_module:
            sys.argv[0] = str(spec.origin)
        return code, main


def _python_program(name: str) -> str | None:
    """The path of a command that is a Python script, as ``accelerate`` and ``torchrun`` are."""
    beside = str(Path(sys.executable).parent)
    if (path := shutil.which(name, path=beside) or shutil.which(name)) is None:
        return None
    with Path(path).open("rb") as file:
        head = file.read(512)
    return path if head.startswith(b"#!") and b"python" in head.partition(b"\n")[0] else None


def _first_on_path(folder: os.PathLike[str]) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, os.fspath(folder))


def _is_ours(frame: types.FrameType) -> bool:
    return frame.f_globals is globals() or frame.f_code.co_filename.startswith("<frozen importlib")


def _is_in_model(error: BaseException) -> bool:
    return any(
        issubclass(type(frame.f_locals.get("self")), torch.nn.Module)
        or str(frame.f_globals.get("__name__")).startswith("torch.autograd")
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _status_of(code: object) -> int:
    if code is None or isinstance(code, int):
        return code or 0
    print(code, file=sys.stderr)
    return 1
