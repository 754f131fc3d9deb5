"""Conformance suites for the kinds of plugin that the built-ins declare. They need pytest.

They are used as those of `optap.testing` are: subclass one in a test file, and name the plugin.
"""

from optap_plugins.testing.checks import CheckSuite
from optap_plugins.testing.kernels import KernelSuite
from optap_plugins.testing.metrics import MetricSuite
from optap_plugins.testing.sections import ReportSectionSuite
from optap_plugins.testing.statistics import StatisticSuite
from optap_plugins.testing.targets import TargetSuite

__all__ = [
    "CheckSuite",
    "KernelSuite",
    "MetricSuite",
    "ReportSectionSuite",
    "StatisticSuite",
    "TargetSuite",
]
