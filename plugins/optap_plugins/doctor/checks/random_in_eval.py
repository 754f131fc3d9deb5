"""The check ``random_in_eval``."""

import re
import weakref
from typing import Any

import torch
from torch import nn

from optap.provisional import module_paths
from optap.tracing import Call, tensors_in
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import read, readable, some_of
from optap_plugins.doctor.tape import results_in

_FIRST_STEPS = 3  # after step 0; all of them are inspected
_DROPOUT = re.compile(r"(feature_|native_)?(alpha_)?dropout([123]d)?_?")
_UNIFORM = frozenset({"rand", "rand_like", "uniform", "uniform_", "bernoulli", "bernoulli_"})
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_THRESHOLDS = frozenset({"gt", "ge", "lt", "le", "floor"})
_KEEPS_MASK = frozenset({"to", "float", "type_as", "type", "div", "bitwise_not", "logical_not"})
_MASKING = frozenset({"mul", "masked_fill", "where"})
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
    if op in _RECURRENT:
        at = 5 if isinstance(_argument(call, 3, "has_biases", default=True), bool) else 6  # 6 if packed
        layers, share = (
            _argument(call, at - 1, "num_layers", default=1),
            _argument(call, at, "dropout", default=0),
        )
        is_on = layers > 1 and share > 0 and _argument(call, at + 1, "train", default=False)
        return "train=self.training" if is_on else None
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


def _covers(mask: torch.Tensor, values: torch.Tensor, op: str) -> bool:
    """Whether `mask` has an element for each of `values`, or is a factor for each row (stochastic depth)."""
    rows = (*values.shape[:1], *[1] * (values.dim() - 1))
    return mask.shape == values.shape or (op == "mul" and mask.shape == rows)


class _MaskWatch:
    """Finds dropout that is written by hand: random booleans that mask an activation's elements or rows."""

    def __init__(self) -> None:
        # The latest tensor that is made of a draw, whether it is a mask yet, and the draw's address and line.
        self._latest: tuple[weakref.ref[torch.Tensor], bool, tuple[str, str | None]] | None = None

    def draw_behind(self, context: CheckContext, call: Call, output: Any) -> tuple[str, str | None] | None:
        """If this operator applies such a mask, the address and the line of its draw."""
        op = call.op.rstrip("_")
        if not isinstance(output, torch.Tensor) or output.is_nested or output.dim() < 2:
            return None
        if call.op in _UNIFORM:
            self._latest = weakref.ref(output), op == "bernoulli", (call.address, call.source)
        elif self._latest is not None:
            reference, is_mask, place = self._latest
            drawn, inputs = reference(), call.tensors
            others = [one for one in inputs if one is not drawn]
            if drawn is None or len(others) == len(inputs):
                return None
            masked = [one for one in others if one.is_floating_point() and _covers(drawn, one, op)]
            if is_mask and op in _MASKING and masked:
                self._latest = None
                # To mask the model's own input is the task of a denoising autoencoder, in evaluation too.
                given = tensors_in((context.call.args, context.call.kwargs)) if context.call else []
                return None if any(one is masked[0] for one in given) else place
            if op in _KEEPS_MASK or ((op in _THRESHOLDS or op == "add") and not others):
                self._latest = weakref.ref(output), is_mask or op in _THRESHOLDS, place
        return None


def _still_training(model: nn.Module, call: Call) -> str:
    """The outermost module around `call` that is in training mode."""
    modules, paths, parts = list(model.modules()), module_paths(model), call.module.split(".")
    training = {paths.get(id(one)) for one in modules if one.training}
    outer = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    return next((path for path in outer if path in training), call.module or "The module")


class RandomInEval:
    """Finds dropout that draws, and running statistics that move, while the model is in eval mode."""

    needs = "a call of the model in eval mode"

    def __init__(self) -> None:
        self._sources: set[tuple[str, str | None]] = set()  # one line may run in many layers
        self._buffers: dict[str, tuple[torch.Tensor, torch.Tensor]] | None = None  # each with an earlier copy
        self._explained: set[int] = set()  # the ids of the buffers that a finding covers
        self._has_evaluated = False
        self._masks = _MaskWatch()
        # A finding that a backward pass would refute: a loaded model is in eval mode, and its new adapters
        # are not, so that this is how it is trained.
        self._doubtful: dict[str, Any] | None = None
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
        if (draw := self._masks.draw_behind(context, call, output)) is not None:
            switch = "if self.training"
        elif not (switch or moves):
            return
        address, source = draw or (call.address, call.source)
        # One call of train(), or one that is missing, is the cause for all the modules that it concerns.
        cause = ("training", None) if call.owner.training else (address.split("/")[1], source)
        if cause in self._sources or context.ignores(address):
            return
        self._sources.add(cause)
        what = "drops elements at random" if switch else "updates its running statistics"
        if call.owner.training:
            advice = (
                f"{_still_training(context.model, call)} is still in training mode: call eval() on it too."
            )
        elif switch == "if self.training":
            advice = "Draw the mask only if self.training."
        else:
            advice = (
                f"Pass {switch or 'training=self.training'} there. If it belongs to a module that is made in "
                "forward or kept in a plain list, eval() has not reached it: make that an attribute."
            )
        message = f"{address} {what} although the model is in eval mode."
        place: dict[str, Any] = {"address": address, "source": source, "step": context.step}
        fields = {"message": message, "level": "fault", "advice": advice, **place}
        if call.owner.training and context.is_learning:
            self._sources.remove(cause)
            self._doubtful = self._doubtful or fields
        else:
            context.report(**fields)

    def _drop_doubtful(self, _: object) -> None:
        self._doubtful = None

    def end_step(self, context: CheckContext) -> None:
        if self._doubtful is not None and ("training", None) not in self._sources:
            self._sources.add(("training", None))
            context.report(**self._doubtful)
        self._doubtful = None
        context.skip_until_inspected()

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
        self.end_step(context)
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
        if self._doubtful is not None and context.is_evaluating:
            results = [one for one in results_in(output) if one.grad_fn is not None]
            torch.autograd.graph.register_multi_grad_hook(results, self._drop_doubtful, mode="any")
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
