"""Find the cause of a spike. It runs the step again, and a calm step's batch on the same weights."""

import statistics
from typing import Any, Literal

import attrs
import torch

import optap
from optap.features import Site
from optap.tracing import Call
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.replay import ReplayError
from optap_plugins.doctor.samples import largest, read, readable, sample
from optap_plugins.doctor.tape import Tape
from optap_plugins.features.training.steps import OptimizerStep
from optap_plugins.wording import figure, listed

_FACTOR = 8  # by which a tensor must be larger than before, to have jumped
_STEEP = frozenset({"div", "reciprocal", "rsqrt", "exp", "log"})  # a part of the loss that can be the cause
_FORWARD = ("activation", "other")
_BACKWARD = ("dgrad", "other_grad")

_Key = tuple[str | None, str, str]  # the model, the address and the tensor


@attrs.frozen
class Jump:
    """What `Spike` has seen."""

    what: Literal["loss", "gradient norm"]
    usual: float
    value: float


@attrs.define
class PastStep:
    """What is kept of a step to run it again. It does not keep the optimizer alive."""

    tape: Tape
    scale: torch.Tensor | None
    parameters: list[torch.nn.Parameter]
    norms: list[float]

    @classmethod
    def of(cls, tape: Tape, step: OptimizerStep) -> "PastStep":
        return cls(tape, step.backwards[-1].scale if step.backwards else None, step.parameters, step.norms)


@attrs.frozen
class Cause:
    """What `explain` has found."""

    sentence: str
    advice: str
    place: dict[str, Any]
    """Fields of the finding."""
    details: dict[str, Any]

    def as_likely(self) -> "Cause":
        """For evidence that comes with the spike, where no second run has shown that it makes the spike."""
        return attrs.evolve(self, sentence=self.sentence.replace("The cause is", "The likely cause is", 1))


@attrs.define
class _Profile:
    """What one replay has measured."""

    sizes: dict[_Key, Any] = attrs.Factory(dict)
    """The largest magnitude of each tensor, in the order in which they came."""
    sources: dict[tuple[str | None, str], str | None] = attrs.Factory(dict)
    row_losses: dict[tuple[str, str | None], list[torch.Tensor]] = attrs.Factory(dict)
    """For each line that reduces to one number, what it reduces, as a mean for each row of the batch."""
    loss: float | None = None

    def feature(self) -> type:
        sizes = self.sizes

        class Sizes:
            default_tensors = (*_FORWARD, "output", "gradient", *_BACKWARD)

            def inspect_tensor(self, site: Site, tensor: torch.Tensor) -> None:
                if tensor.is_floating_point():
                    key, size = (site.model or None, site.address, site.tensor), largest(tensor).float()
                    sizes[key] = torch.maximum(sizes[key], size) if key in sizes else size

        return Sizes

    def note_call(self, call: Call, output: Any, rows: int | None) -> None:
        self.sources.setdefault((None, call.address), call.source)
        if not rows or not isinstance(output, torch.Tensor) or output.dim() or not output.requires_grad:
            return
        with torch.no_grad():
            if "reduction" in call.kwargs:
                terms = readable(call.func(*call.args, **call.kwargs | {"reduction": "none"}))
            else:
                terms = readable(call.args) if call.op in ("mean", "sum") else None
            if terms is not None and terms.dim() and terms.shape[0] % rows == 0:
                means = terms.float().reshape(rows, -1).mean(1).cpu()
                self.row_losses.setdefault((call.op, call.source), []).append(means)


def _profile(context: CheckContext, past: PastStep, *, backward: bool) -> _Profile:
    profile, tape, scale = _Profile(), past.tape, past.scale

    def prepare(tap: optap.Tap) -> None:
        tap.after("*", lambda call, output: profile.note_call(call, output, tape.rows))

    with torch.enable_grad():
        loss = context.replay(tape, [{"use": profile.feature()}], prepare, backward=backward).loss
    profile.loss = loss if loss is None or scale is None else loss / scale.item()
    profile.sizes = read(profile.sizes)
    return profile


def explain(
    context: CheckContext,
    jump: Jump,
    step: OptimizerStep,
    calm: PastStep | None,
    rates: list[float],
    weights: dict[str, torch.Tensor],
) -> Cause:
    """`rates` are the learning rates before `step`, and `weights` samples of the parameters from then."""
    tape, is_of_loss = context.tape, jump.what == "loss"
    try:
        if calm is None:
            raise ReplayError("there is no calm step to compare it with")
        if calm.tape.is_overwritten_by(tape):
            raise ReplayError("the script writes each batch over the last, so no calm one is left")
        latest = PastStep.of(tape, step)
        now = _profile(context, latest, backward=not is_of_loss)
        if is_of_loss and (now.loss is None or abs(now.loss - jump.value) > 0.3 * (jump.value - jump.usual)):
            raise ReplayError("it gave another loss the second time")
        # A GradScaler updates its scale in place, so the calm step runs with the latest one.
        before = _profile(context, attrs.evolve(calm, scale=latest.scale), backward=not is_of_loss)
    except ReplayError as error:
        reason = f"optap could not run the step again: {str(error).rstrip('.')}."
        found = _of_inputs(tape, calm.tape if calm else None) or _of_rate(step, rates)
        found = found.as_likely() if found else _unexplained(context, step, calm)
        details = found.details | {"not_replayed": str(error)}
        return attrs.evolve(found, sentence=f"{found.sentence} {reason}", details=details)
    if is_of_loss and before.loss is not None and before.loss - jump.usual > 0.25 * (jump.value - jump.usual):
        # The calm batch is bad now too, so it is not this step's data.
        return _of_update(context, step, rates, weights, now, before.loss)
    found = _of_inputs(tape, calm.tape) or _of_operator(now, before, _FORWARD, ("output",))
    if not is_of_loss:
        found = found or _of_operator(now, before, ("gradient",), _BACKWARD)
        # The gradient may be another rank's, and then rows here have a high loss only by chance.
        found = found or _of_rows(now, before, 3) or _of_rate(step, rates)
        return found.as_likely() if found else _unexplained(context, step, calm)
    advice = "Look at this batch's inputs and labels, and at how they were loaded."
    sentence = "The cause is the batch: an earlier one still gives the usual loss with the same weights."
    place = {"source": context.backward_source}
    return found or _of_rows(now, before) or Cause(sentence, advice, place, {"cause": "batch"})


def _rows_in_words(rows: list[int], of: int) -> str:
    if len(rows) == of:
        return f"all {of:,} rows"
    return f"row{'s' * (len(rows) > 1)} {listed([str(row) for row in rows], 8)} of {of:,}"


def _of_inputs(tape: Tape, calm: Tape | None) -> Cause | None:
    """Rows of an input or a label that are far larger than any in the calm step."""
    offsets: dict[object, int] = {}  # rows count on through the micro-batches
    for given, earlier in zip(tape.inputs, calm.inputs if calm else (), strict=False):
        new, old = readable(given), readable(earlier)
        if (
            new is None
            or old is None
            or not (new.dim() and new.is_floating_point() and old.is_floating_point())
        ):
            continue
        peaks, usual = new.reshape(len(new), -1).abs().amax(1).tolist(), largest(old).item()
        source = tape.source_of(given)
        first = offsets[source, new.shape[1:]] = offsets.get((source, new.shape[1:]), -len(new)) + len(new)
        if usual and (rows := [row for row, peak in enumerate(peaks) if peak > _FACTOR / 2 * usual]):
            sentence = (
                f"The cause is the batch: {_rows_in_words(rows, len(peaks))} of an input "
                f"{'go' if len(rows) > 1 else 'goes'} up to "
                f"{figure(max(peaks))}, "
                f"against {figure(usual)} before."
            )
            sentence += f" It is micro-batch {first // len(new)}." if first else ""
            advice = "Look at those samples and at their preprocessing. Drop or normalize them."
            return Cause(sentence, advice, {"source": source}, {"cause": "batch", "rows": rows})
    return None


def _of_rows(now: _Profile, before: _Profile, factor: float = 1) -> Cause | None:
    """The rows whose loss stands out, and is at least `factor` times that of any row of the calm batch."""
    best: tuple[float, list[int], int, str | None] | None = None
    for key in now.row_losses.keys() & before.row_losses.keys():
        new, old = torch.cat(now.row_losses[key]), torch.cat(before.row_losses[key])
        excess = (new.mean() - old.mean()).item()
        limit = max(factor * old.max().item(), old.mean().item() + 0.2 * (new.max() - old.mean()).item())
        if (rows := (new > limit).nonzero().flatten().tolist()) and excess > (best[0] if best else 0):
            best = excess, rows, len(new), key[1]
    if best is None:
        return None
    _, rows, of, source = best
    sentence = (
        f"The cause is the batch: the loss comes from {_rows_in_words(rows, of)}, "
        "and an earlier batch still gives "
        "the usual one."
    )
    return Cause(
        sentence,
        "Look at those samples and their labels.",
        {"source": source},
        {"cause": "batch", "rows": rows},
    )


def _of_operator(
    now: _Profile, before: _Profile, given: tuple[str, ...], made: tuple[str, ...]
) -> Cause | None:
    """The first operator that makes something far larger than before out of something that is not."""
    ratios = {key: size / before.sizes[key] for key, size in now.sizes.items() if before.sizes.get(key)}
    for (model, address, tensor), ratio in ratios.items():
        if tensor not in made or not ratio > _FACTOR:
            continue
        op = address.split("/")[1]
        if (
            tensor == "output"
            and (model == "script" or "loss" in op or op == "cross_entropy")
            and op not in _STEEP
        ):
            return None  # the loss itself is what has jumped
        inputs = max((ratios.get((model, address, name), 1.0) for name in given), default=1.0)
        if inputs < ratio / (_FACTOR / 2):
            what = "result" if tensor == "output" else "backward"
            sentence = (
                f"The cause is an operator: the {what} of {address} reaches "
                f"{figure(now.sizes[model, address, tensor])}, "
                f"{figure(ratio)} times as much as before, from inputs of the usual size."
            )
            advice = (
                "Look for a divisor or a norm near zero there, or for a large exponent. Clamp it, "
                "or add an epsilon."
            )
            place = {"model": model, "address": address, "source": now.sources.get((None, address))}
            return Cause(sentence, advice, place, {"cause": "operator"})
    return None


def _of_rate(step: OptimizerStep, rates: list[float]) -> Cause | None:
    if len(rates) < 8 or max(rates[-4:]) <= 3 * (usual := statistics.median(rates[:-4])):
        return None
    sentence = (
        f"The cause is an update: the learning rate had gone from {figure(usual)} to "
        f"{figure(max(rates[-4:]))}."
    )
    advice = "Look at the schedule, and at what a resumed run restores of it. Warm the rate up."
    return Cause(sentence, advice, {"source": step.source}, {"cause": "update", "option": "lr"})


def _of_update(
    context: CheckContext,
    step: OptimizerStep,
    rates: list[float],
    weights: dict[str, torch.Tensor],
    now: _Profile,
    calm_loss: float,
) -> Cause:
    changes = {}
    for key, old in weights.items():
        values = readable(context.parameters.get(key))
        if values is not None and (new := sample(values, 256).to(old)).shape == old.shape:
            changes[key] = torch.stack([new - old, old]).float().square().mean(1).sqrt()
    figures = read(changes)
    # A bias that starts at zero would always have changed the most.
    floor = statistics.median(size for _, size in figures.values()) if figures else 0.0
    shares = {name: change / (max(size, floor) or 1.0) for name, (change, size) in figures.items()}
    name = max(shares, key=shares.__getitem__, default=None)
    if (found := _of_rate(step, rates)) is not None:
        return attrs.evolve(found, place=found.place | {"parameter": name})
    grown = (
        (model, address, size / context.magnitudes[address])
        for (model, address, tensor), size in now.sizes.items()
        if tensor == "output" and model == context.model_name and context.magnitudes.get(address)
    )
    first = next((one for one in grown if one[2] > _FACTOR), None)
    if first is not None and (name is None or shares[name] < 1):
        model, address, ratio = first
        sentence = (
            f"The cause is an operator: the result of {address} is {figure(ratio)} times as large as "
            "before, for any "
            "batch, and no weight has changed that much."
        )
        place = {"model": model, "address": address, "source": now.sources.get((None, address))}
        return Cause(
            sentence, "Look at the buffers and attributes that it reads.", place, {"cause": "operator"}
        )
    sentence = (
        f"The cause is a change of the weights: an earlier batch now has a loss of {figure(calm_loss)} too."
    )
    if name is not None:
        sentence += f" {name} has changed the most, by {shares[name]:.0%}."
    advice = (
        "Lower the learning rate, clip the gradients, or raise the optimizer's eps. "
        "Look for other writes to it."
    )
    return Cause(sentence, advice, {"parameter": name, "source": step.source}, {"cause": "update"})


def _unexplained(context: CheckContext, step: OptimizerStep, calm: PastStep | None) -> Cause:
    earlier = dict(zip(calm.parameters, calm.norms, strict=True)) if calm else {}
    rises = {one: norm - earlier.get(one, 0.0) for one, norm in zip(step.parameters, step.norms, strict=True)}
    name = context.name_of(max(rises, key=rises.__getitem__)) if rises else None
    sentence = f"The gradient of {name} has risen the most." if name else "optap found no cause."
    advice = "Record statistics around that step with optap run"
    advice += "." if context.tape.is_clipped or not context.tape.entries else ", and clip the gradients."
    place = {"parameter": name, "source": context.backward_source}
    return Cause(sentence, advice, place, {"cause": "unknown", "is_explained": False})
