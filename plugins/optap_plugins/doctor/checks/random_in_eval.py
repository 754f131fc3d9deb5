"""The check ``random_in_eval``."""

import re
from typing import Any

import torch

from optap.tracing import Call
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import read, readable, some_of

_FIRST_STEPS = 3  # after step 0; all of them are inspected
_DROPOUT = re.compile(r"(feature_|native_)?(alpha_)?dropout([123]d)?_?")
_UNIFORM = frozenset({"rand", "rand_like", "uniform", "uniform_", "bernoulli", "bernoulli_"})
_DROPPING = re.compile(r".*(Dropout|DropPath|DropConnect|DropBlock|StochasticDepth)([123][dD])?")  # classes
_STATISTICS = re.compile(r"running|mean|var|std|ema", re.IGNORECASE)  # in the name of a buffer


def _argument(call: Call, place: int, *names: str, default: Any) -> Any:
    given = next((call.kwargs[name] for name in names if name in call.kwargs), default)
    return call.args[place] if place < len(call.args) else given


def _draws(call: Call) -> str | None:
    """If the operator drops elements at random, the argument that should turn it off."""
    op = call.op.rpartition(".")[2]
    if _DROPOUT.fullmatch(op):
        is_on = _argument(call, 1, "p", default=0.5) > 0 and _argument(
            call, 2, "training", "train", default=True
        )
        return "training=self.training" if is_on else None
    if op == "scaled_dot_product_attention" and _argument(call, 4, "dropout_p", default=0) > 0:
        return "dropout_p=0"
    if op in ("rrelu", "rrelu_") and _argument(call, 3, "training", default=False):
        return "training=self.training"
    # Dropout or stochastic depth by hand. To sample from a model's probabilities, one passes a tensor.
    is_mask = op in ("bernoulli", "bernoulli_") and isinstance(_argument(call, 1, "p", default=None), float)
    if is_mask or (op in _UNIFORM and _DROPPING.fullmatch(type(call.owner).__name__)):
        return "if self.training"
    return None


def _moves_statistics(call: Call) -> bool:
    if call.func not in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
        return False
    is_on = _argument(call, 5, "training", "use_input_stats", default=call.op == "instance_norm")
    has_statistics = _argument(call, 1, "running_mean", default=None) is not None
    return bool(is_on and has_statistics and _argument(call, 6, "momentum", default=0.1))


class RandomInEval:
    """Finds dropout that draws, and running statistics that move, while the model is in eval mode."""

    needs = "a call of the model in eval mode"

    def __init__(self) -> None:
        self._sources: set[tuple[str, str | None]] = set()  # one line may run in many layers
        self._buffers: dict[str, tuple[torch.Tensor, torch.Tensor]] | None = None  # each with an earlier copy
        self._explained: set[int] = set()  # the ids of the buffers that a finding covers
        self._has_evaluated = False
        # The first operator that drew or moved statistics in a call without gradients and without eval().
        self._unswitched: tuple[str, str, str | None] | None = None
        self._steps: set[int] = set()  # of the first `_FIRST_STEPS`, those with such a call

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        if not context.is_evaluating:
            return None if context.is_learning else self._note_unswitched(context, call)
        context.note_checked()
        if self._buffers is None:
            found = ((name, one) for name, one in context.model.named_buffers() if _STATISTICS.search(name))
            self._buffers = {n: (one, one.detach().clone()) for n, one in found if readable(one) is not None}
        switch, moves = _draws(call), _moves_statistics(call)
        if moves:
            self._explained.update(map(id, call.tensors))
        if not (switch or moves) or (call.op, call.source) in self._sources or context.ignores(call.address):
            return
        self._sources.add((call.op, call.source))
        what = "drops elements at random" if switch else "updates its running statistics"
        if call.owner.training:
            advice = f"{call.module or 'The module'} is still in training mode: call eval() on it too."
        elif switch == "if self.training":
            advice = "Draw the mask only if self.training."
        else:
            advice = (
                f"Pass {switch or 'training=self.training'} there. If it belongs to a module that is made in "
                "forward or kept in a plain list, eval() has not reached it: make that an attribute."
            )
        message = f"{call.address} {what} although the model is in eval mode."
        context.report(message, level="fault", advice=advice, address=call.address, source=call.source)

    def _note_unswitched(self, context: CheckContext, call: Call) -> None:
        # A call before the first step often only works out a shape.
        if not context.age or context.call is None or context.ignores(call.address):
            return
        if (is_random := bool(_draws(call))) or _moves_statistics(call):
            what = "drops elements at random" if is_random else "updates its running statistics"
            self._unswitched = self._unswitched or (call.address, what, context.call.source)
            self._steps.add(min(context.age, _FIRST_STEPS + 1))

    def finish(self, context: CheckContext) -> None:
        """A script that never calls eval(). A GAN samples like that, and some losses do so on every step."""
        is_routine = self._steps.issuperset(range(1, _FIRST_STEPS + 1))
        is_trained = any(map(context.has_had_gradient, context.parameters.values()))
        if (
            self._unswitched
            and is_trained
            and not (self._has_evaluated or is_routine or context.has_several_losses)
        ):
            address, what, source = self._unswitched
            context.report(
                "The script calls the model without gradients, as for an evaluation, but never in eval "
                f"mode. So {address} {what} there.",
                advice="Call model.eval() before the evaluation, and model.train() after it.",
                address=address,
                source=source,
            )

    def after_call(self, context: CheckContext, output: Any) -> None:
        self._has_evaluated |= context.is_evaluating
        buffers, self._buffers = self._buffers, None
        if not buffers or context.call is None:
            return context.skip_until_inspected()
        now, changes = dict(context.model.named_buffers()), {}
        for name, (one, old) in buffers.items():
            new = now.get(name, one)  # a module may assign a new tensor
            if id(one) not in self._explained and new.shape == old.shape and new.is_floating_point():
                changes[name] = (readable(new) != readable(old)).any() & ~new.isnan().any()  # type: ignore[attr-defined]
        moved = [name for name, has_moved in read(changes).items() if has_moved]
        moved = [
            name for name in moved if ("buffer", name) not in self._sources and not context.ignores(name)
        ]
        if moved:
            self._sources.update(("buffer", name) for name in moved)
            context.report(
                f"A call of the model in eval mode changes {some_of(moved)}, "
                "so the evaluation's data leak into it.",
                level="fault",
                advice="Update running statistics only if self.training.",
                parameter=moved[0],
                source=context.call.source,
                details={"buffers": moved},
            )
