"""Conformance suites and pytest fixtures for the authors of plugins. They need pytest.

Subclass a suite in a test file, and name the plugin::

    class TestPercentAbove(optap.testing.FeatureSuite):
        name = "percent_above"
        options = {"threshold": 0.5}

For the fixtures, put ``pytest_plugins = ["optap.testing"]`` into ``conftest.py``.
"""

from optap.testing._backends import BackendSuite
from optap.testing._batching import BatchStrategySuite
from optap.testing._dtypes import DtypeSuite
from optap.testing._features import FeatureSuite
from optap.testing._fixtures import optap_model, optap_records, optap_register
from optap.testing._rules import OperatorRulesSuite
from optap.testing._sinks import SinkSuite
from optap.testing._suite import Suite

__all__ = [
    "BackendSuite",
    "BatchStrategySuite",
    "DtypeSuite",
    "FeatureSuite",
    "OperatorRulesSuite",
    "SinkSuite",
    "Suite",
    "optap_model",
    "optap_records",
    "optap_register",
]
