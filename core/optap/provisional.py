"""Helpers that optap's own plugins share with the core. Unlike the public names, they may change or go.

A third-party plugin that uses one should pin the version of optap.
"""

from optap._files import atomic_write
from optap._log import warn

__all__ = [
    "atomic_write",
    "warn",
]
