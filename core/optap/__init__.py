"""Tap every operator of an unmodified PyTorch model."""

from optap import plugins
from optap._errors import ConfigError, OptapError, OptapWarning, PluginError, suggest
from optap._version import __version__
from optap.features._records import read_records
from optap.hookspecs import hookimpl
from optap.runtime import describe, fake_quantize

__all__ = [
    "ConfigError",
    "OptapError",
    "OptapWarning",
    "PluginError",
    "__version__",
    "describe",
    "fake_quantize",
    "hookimpl",
    "plugins",
    "read_records",
    "suggest",
]
