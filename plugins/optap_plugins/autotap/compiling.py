"""Turn ``torch.compile`` off in a process of the script, and notice whether the script uses it."""

import contextlib
from typing import Any

from optap_plugins import _torch
from optap_plugins.autotap.process import TappedProcess


class CompilingOff:
    """The `Watcher` of a command that runs its script eagerly. It reports ``compiles``."""

    def __init__(self) -> None:
        self._compiles = False
        self._process: TappedProcess | None = None
        self._earlier = _torch.compiled_backends()
        self._stance = contextlib.ExitStack()

    def start(self, process: TappedProcess) -> None:
        if self._process is None:
            self._stance.enter_context(_torch.stance_for_each(self._on_region))
        self._process, self._compiles = process, False

    def _on_region(self, context: Any) -> None:
        if not self._compiles and self._process is not None:
            self._compiles = True
            self._process.on_news()

    def finish(self) -> None:
        # A tapped module does not enter its compiled region, and the script may set a stance of its own.
        assert self._process is not None
        is_new = bool(_torch.compiled_backends().keys() - self._earlier.keys())
        self._compiles |= is_new or self._process.observer.registry.has_compiled_module
        self._stance.close()

    def report(self) -> dict[str, Any]:
        return {"compiles": self._compiles}
