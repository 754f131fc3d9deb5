"""Why do two models disagree? `driver` has the stages in order, and docs/internals/compare.md the method."""

from optap_plugins.analysis.comparison.api import assert_same, compare, save_run
from optap_plugins.analysis.comparison.result import Comparison

__all__ = ["Comparison", "assert_same", "compare", "save_run"]
