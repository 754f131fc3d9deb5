"""Tap the models of a script that knows nothing of optap, and end the tap's steps when the script's do.

``optap run`` and ``optap nan`` run the script inside a `ScriptObserver`. It hears from torch's global hooks
what the script does, and tells a `ModelRegistry`, which finds and taps the models, and a `StepDetector`.
"""

from optap_plugins.autotap.observer import ScriptObserver
from optap_plugins.autotap.steps import StepOn

__all__ = ["ScriptObserver", "StepOn"]
