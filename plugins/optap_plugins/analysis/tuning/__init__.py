"""``tune``: which operators must stay in high precision."""

from optap_plugins.analysis.tuning.main import tune
from optap_plugins.analysis.tuning.plan import TunePlan

__all__ = ["TunePlan", "tune"]
