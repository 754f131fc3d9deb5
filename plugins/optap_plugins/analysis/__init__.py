"""Analyses that name the operator which broke a model."""

from optap_plugins.analysis.tuning import TunePlan, tune

__all__ = [
    "TunePlan",
    "tune",
]
