"""Tap every operator of an unmodified PyTorch model."""

import importlib
from typing import TYPE_CHECKING

from optap import plugins
from optap._errors import ConfigError, OptapError, OptapWarning, PluginError, suggest
from optap._finding import Finding
from optap._version import __version__
from optap.features._attach import attach, detach, taps
from optap.features._tap import Tap
from optap.features.run_folder._run_folder import read_records
from optap.hookspecs import hookimpl
from optap.tracing import is_tracing, trace, untraced

if TYPE_CHECKING:
    from optap.runtime import describe, fake_quantize, offload
else:

    def __getattr__(name: str) -> object:
        """Tracing needs none of the runtime, which is therefore imported at its first use."""
        if name not in ("describe", "fake_quantize", "offload", "runtime"):
            raise AttributeError(f"module 'optap' has no attribute {name!r}")
        runtime = importlib.import_module("optap.runtime")
        value = globals()[name] = runtime if name == "runtime" else getattr(runtime, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ConfigError",
    "Finding",
    "OptapError",
    "OptapWarning",
    "PluginError",
    "Tap",
    "__version__",
    "attach",
    "describe",
    "detach",
    "fake_quantize",
    "hookimpl",
    "is_tracing",
    "offload",
    "plugins",
    "read_records",
    "suggest",
    "taps",
    "trace",
    "untraced",
]
