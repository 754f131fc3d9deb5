"""Where do two runs part? Both are recorded on tapes, and the reference's calls are run again as replays."""

from optap_plugins.analysis.comparison.api import compare, save_run
from optap_plugins.analysis.comparison.result import Comparison

__all__ = ["Comparison", "compare", "save_run"]
