"""Tap every operator of an unmodified PyTorch model."""

from optap import plugins
from optap._errors import ConfigError, OptapError, OptapWarning, PluginError, suggest
from optap._version import __version__
from optap.features._records import read_records
from optap.features._tap import Tap, attach
from optap.hookspecs import hookimpl
from optap.runtime import describe, fake_quantize, offload
from optap.tracing import is_tracing, trace, untraced

__all__ = [
    "ConfigError",
    "OptapError",
    "OptapWarning",
    "PluginError",
    "Tap",
    "__version__",
    "attach",
    "describe",
    "fake_quantize",
    "hookimpl",
    "is_tracing",
    "offload",
    "plugins",
    "read_records",
    "suggest",
    "trace",
    "untraced",
]
