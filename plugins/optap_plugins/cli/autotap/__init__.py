"""Tap the models of a script that knows nothing of optap, and end its steps."""

from optap_plugins.cli.autotap.clock import StepOn
from optap_plugins.cli.autotap.follower import Follower

__all__ = ["Follower", "StepOn"]
