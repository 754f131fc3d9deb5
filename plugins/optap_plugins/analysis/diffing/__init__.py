"""`diff`: where two recorded training runs part."""

from optap_plugins.analysis.diffing.api import diff
from optap_plugins.analysis.diffing.result import Diff

__all__ = ["Diff", "diff"]
