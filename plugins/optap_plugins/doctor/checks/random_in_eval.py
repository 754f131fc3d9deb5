"""The check ``random_in_eval``."""

import re
from typing import Any

import torch

from optap.tracing import Call
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import read, readable, some_of

_DROPOUT = re.compile(r"(feature_|native_)?(alpha_)?dropout([123]d)?_?")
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

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        if not context.is_evaluating:
            return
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
        else:
            advice = (
                f"Pass {switch or 'training=self.training'} there. If it belongs to a module that is made in "
                "forward or kept in a plain list, eval() has not reached it: make that an attribute."
            )
        message = f"{call.address} {what} although the model is in eval mode."
        context.report(message, level="fault", advice=advice, address=call.address, source=call.source)

    def after_call(self, context: CheckContext, output: Any) -> None:
        buffers, self._buffers = self._buffers, None
        if not buffers or context.call is None:
            return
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
