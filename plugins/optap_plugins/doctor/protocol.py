"""The protocol of a check."""

from typing import Any, Protocol

from optap.tracing import Call
from optap_plugins.doctor.context import CheckContext
from optap_plugins.features.training.steps import OptimizerStep


class Check(Protocol):
    """The methods and attributes of a check. Each is optional. ``doctor`` makes one check for each model.

    A check only looks: it changes no tensor and draws no random number. If it raises, it is called no
    more, and the verdict says so.
    """

    needs: str
    """What it needs to judge anything, such as ``several ranks``. A verdict gives this as the reason why
    it did not run, unless the check has called `CheckContext.note_checked`.
    """

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        """An operator has run in a call of the model that is inspected."""

    def on_recomputation(self, context: CheckContext, call: Call, output: Any) -> None:
        """Activation checkpointing has run such an operator again."""

    def on_outside(self, context: CheckContext, op: str, inputs: list[Any], output: Any, source: str) -> None:
        """On an inspected step, an operator outside the models has worked on a model's result.

        ``item`` and ``tolist`` have no address, so they come here also from inside a model.
        """

    def after_call(self, context: CheckContext, output: Any) -> None:
        """A call of the model, or of a part of it, has returned to the script. This comes on every step."""

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        """An optimizer, of this model or another, is about to change its weights, on any step."""

    def after_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        """It has changed them."""

    def end_step(self, context: CheckContext) -> None:
        """The tap's step ends."""

    def finish(self, context: CheckContext) -> None:
        """The run has ended, or the script has dropped the model."""


METHODS = tuple(name for name in vars(Check) if not name.startswith("_"))
