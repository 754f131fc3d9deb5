"""A graph that optap 0.1 pickled names this module. The code is in `optap.tracing.graph`."""

from optap.tracing.graph._graph import Graph

__all__ = ["Graph"]
