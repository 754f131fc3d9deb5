"""Operator calls: their addresses, the hooks around them, and their graph."""

from optap.tracing._selectors import Selector

__all__ = ["Selector"]
