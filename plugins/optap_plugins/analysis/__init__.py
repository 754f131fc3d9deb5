"""Analyses that name the operator which broke a model."""

from optap_plugins.analysis.comparison import Comparison, assert_same, compare, save_run
from optap_plugins.analysis.diffing import Diff, diff
from optap_plugins.analysis.nan import NanReport, find_nan
from optap_plugins.analysis.tuning import TunePlan, tune
from optap_plugins.features.nonfinite.findings import NonFiniteError
from optap_plugins.features.nonfinite.replay import replay_call
from optap_plugins.features.quantization.smooth import fold_scales

__all__ = [
    "Comparison",
    "Diff",
    "NanReport",
    "NonFiniteError",
    "TunePlan",
    "assert_same",
    "compare",
    "diff",
    "find_nan",
    "fold_scales",
    "replay_call",
    "save_run",
    "tune",
]
