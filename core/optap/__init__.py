"""Tap every operator of an unmodified PyTorch model."""

from optap import plugins
from optap._errors import ConfigError, OptapError, OptapWarning, PluginError, suggest
from optap._version import __version__
from optap.hookspecs import hookimpl

__all__ = [
    "ConfigError",
    "OptapError",
    "OptapWarning",
    "PluginError",
    "__version__",
    "hookimpl",
    "plugins",
    "suggest",
]
