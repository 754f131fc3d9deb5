"""``doctor``: a feature that runs checks on a training run. `Check` says what a check may define."""

from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.protocol import Check
from optap_plugins.features.training.steps import OptimizerStep

__all__ = ["Check", "CheckContext", "OptimizerStep"]
