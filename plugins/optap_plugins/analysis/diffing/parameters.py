"""Judge the weights and the gradients. They decide the verdict; operators mostly explain it."""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from optap_plugins.analysis.diffing.gaps import Gap, gradient_limit, overall, parameter_gap, unit_of
from optap_plugins.analysis.diffing.parting import Parting, Phase, alone, times
from optap_plugins.features.record.stored import Parameter, Update
from optap_plugins.wording import count


@attrs.define
class History:
    """What the earlier steps have shown of one parameter."""

    allowance: float = 0.0
    """How far apart its values may be by now: as far as they were, and as the updates were since."""
    gradient: float = 0.0
    """The largest distance of its gradients. An optimizer's state remembers them."""
    signs: float = 0.0


@attrs.define(eq=False)
class ParameterPair:
    """One parameter of both runs, in one update."""

    ours: Parameter
    theirs: Parameter
    groups: tuple[dict[str, Any], dict[str, Any]]
    history: History
    gaps: dict[str, Gap] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.gaps = {name: gap for name in self.theirs.tensors if (gap := self.gap(name)) is not None}

    def gap(self, tensor: str, factor: float = 1.0) -> Gap | None:
        return parameter_gap(self.ours.tensors.get(tensor), self.theirs.tensors.get(tensor), factor)

    @property
    def unit(self) -> float:
        values = (one.tensors.get("value") for one in (self.ours, self.theirs))
        return max((unit_of(one.mean.dtype) for one in values if one is not None), default=0.0)

    @property
    def is_untied(self) -> bool:
        """Whether it is a tied weight in one run only."""
        return bool(self.ours.aliases) != bool(self.theirs.aliases)

    def parting(self, phase: Phase, cause: str, tensor: str, limit: float | None = None) -> Parting:
        gap, line = self.gaps.get(tensor), self.groups[1].get("line") if phase != "weights" else None
        if self.is_untied:
            tied, run = (self.ours, "reference") if self.ours.aliases else (self.theirs, "candidate")
            cause += f" {' and '.join((tied.name, *tied.aliases))} are one tied weight in the {run} only."
        source = line if isinstance(line, str) else None
        return Parting(
            phase=phase,
            cause=cause,
            theirs=self.theirs,
            ours=self.ours,
            source=source,
            distance=gap.distance if gap else None,
            limit=limit,
        )


def median(values: Iterable[float], default: float = 0.0) -> float:
    return statistics.median(list(values) or [default])


def how_many(wrong: list[ParameterPair], pairs: list[ParameterPair]) -> str:
    if len(wrong) < 2:
        return ""
    # A fault in the backward pass lies next to the last of them.
    last = f", the last of which is {wrong[-1].theirs.name}" * (wrong[-1] is not pairs[-1])
    return f" So it is with {len(wrong):,} of {count(len(pairs), 'parameter')}{last}."


def in_words(gap: Gap, rest: Gap | None, limit: float) -> str:
    """`rest` is the gap after dividing by the ratio."""
    if math.isinf(gap.distance):
        return "has NaN or infinity in one run only"
    if gap.ratio in (0, math.inf):
        return f"is zero in the {'reference' if gap.ratio else 'candidate'} only"
    is_factor = rest is not None and not gap.by_norm and rest.distance < min(limit, gap.distance / 3)
    return f"is {times(gap.ratio)} times as large" if is_factor else "differs"


def without_factor(pair: ParameterPair, tensor: str) -> Gap | None:
    ratio = pair.gaps[tensor].ratio
    return pair.gap(tensor, ratio) if 0 < ratio < math.inf else None


def replicas_differ(pairs: list[ParameterPair], phase: Phase, tensor: str, limit: float) -> Parting | None:
    """Ranks that hold different values where the other run has one."""
    found = []
    for pair in pairs:
        a, b = pair.ours.tensors.get(tensor), pair.theirs.tensors.get(tensor)
        if a and b and a.mean.shape == b.mean.shape:
            least, most = sorted((a.spread, b.spread))
            if most > limit > 10 * least:
                found.append(
                    (
                        pair,
                        "candidate" if b.spread > limit else "reference",
                        max(a, b, key=lambda one: one.spread),
                    )
                )
    if not found:
        return None
    pair, run, copies = found[0]
    what, why = {
        "value": ("weights", "They were not initialised alike, or not broadcast."),
        "grad": ("gradients", "An all-reduce is missing, or a rank has changed its gradient after it."),
        "update": ("updates", "Their optimizers' options or states differ."),
    }[tensor]
    cause = f"The ranks of the {run} have different {what} for it.{alone(tuple(copies.odd_ranks))}"
    parting = pair.parting(phase, f"{cause}{how_many([one[0] for one in found], pairs)} {why}", tensor, limit)
    return attrs.evolve(parting, ranks=tuple(copies.odd_ranks), distance=copies.spread)


def check_weights(
    pairs: list[ParameterPair], is_first: bool, measured: Callable[[ParameterPair], float]
) -> Parting | None:
    """In the first step they must agree, and later be no further apart than the updates have taken them."""
    trained = (pair for pair in pairs if "update" in pair.gaps or pair.history.gradient)
    drift = max((pair.gaps["value"].distance for pair in trained if "value" in pair.gaps), default=0.0)
    wrong, limits = [], {}
    for pair in pairs:
        if (gap := pair.gaps.get("value")) is not None and not gap.is_exact:
            limit = 1e-5 + 4 * pair.unit + 4 * measured(pair)
            if not is_first:
                limit += 3 * pair.history.allowance / (gap.norm or 1.0)
                # A moving average, or a copy of a master weight, has no update of its own.
                limit += 10 * drift * ("update" not in pair.gaps) + 0.1 * gap.by_norm
            if gap.distance > limit:
                wrong.append(pair)
                limits[pair] = limit
    if not wrong:
        return None
    pair = wrong[0]
    how = in_words(pair.gaps["value"], without_factor(pair, "value"), limits[pair])
    if is_first:
        why = "Both runs must start from the same weights: check the seed and the checkpoint."
    else:
        why = "No update explains that: it was changed outside the optimizer, or not restored on resuming."
    return pair.parting("weights", f"Its value {how}.{how_many(wrong, pairs)} {why}", "value", limits[pair])


def other_shape(pairs: list[ParameterPair]) -> Parting | None:
    """For two runs in one process each, where no shape can be a shard's."""
    for pair in pairs:
        a, b = pair.ours.tensors.get("value"), pair.theirs.tensors.get("value")
        if a and b and a.mean.count != b.mean.count:
            cause = f"It has the shape {list(b.mean.shape)}, and {list(a.mean.shape)} in the reference."
            return pair.parting("weights", cause, "")
    return None


@attrs.frozen
class GradientCheck:
    """What `check_gradients` has found."""

    wrong: list[ParameterPair]
    parting: Parting | None
    factor: float | None
    """By which all gradients are larger, if that is the whole difference."""
    excess: float
    """The largest distance, as a multiple of its limit."""
    wants_hint: bool = True
    """The parting's cause does not say yet what to look at."""


def check_gradients(
    pairs: list[ParameterPair], noise: float, own_noise: Callable[[ParameterPair], float]
) -> GradientCheck:
    compared = [pair for pair in pairs if "grad" in pair.gaps]
    sizes = {pair: _rms(pair) for pair in compared}
    typical = median(size for size in sizes.values() if size)
    by_module: dict[str, float] = {}
    for pair, size in sizes.items():
        module = pair.theirs.name.rpartition(".")[0]
        by_module[module] = max(size, by_module.get(module, 0.0))

    def limit(pair: ParameterPair) -> float:
        own = max(noise, own_noise(pair))
        # A gradient whose terms cancel, as that of a key's bias, is made of their rounding errors.
        module = by_module[pair.theirs.name.rpartition(".")[0]]
        terms = 0.3 * max(typical, module) if _is_vector(pair) else 0.02 * typical
        # In a trained model, a few outlier channels make most of a norm's gradient, and of its error.
        least = 1.5 if _is_vector(pair) else 1.0
        return gradient_limit(own) * (least + (terms / sizes[pair] if sizes[pair] else 0.0))

    limits = {pair: limit(pair) for pair in compared}

    def excess(pair: ParameterPair, gap: Gap | None) -> float:
        if gap is None:
            return 0.0
        # The norm of few elements changes as much as they do.
        is_small = pair.theirs.tensors["grad"].mean.count < 64 or _is_vector(pair)
        return max(gap.distance, 2 * gap.change * (not is_small)) / limits[pair]

    wrong = [pair for pair in compared if excess(pair, pair.gaps["grad"]) > 1]
    largest = max((excess(pair, pair.gaps["grad"]) for pair in compared), default=0.0)
    ratios = [
        pair.gaps["grad"].ratio
        for pair in compared
        if sizes[pair] and limits[pair] < 3 * gradient_limit(noise)
    ]
    factor = median(ratios, 1.0)
    if 0 < factor < math.inf and abs(math.log(factor)) > gradient_limit(noise) / 3:
        left = [pair for pair in compared if excess(pair, pair.gap("grad", factor)) > 1]
        spread = median(abs(ratio / factor - 1) for ratio in ratios)
        if not left and (wrong or (len(ratios) > 3 and spread < abs(factor - 1) / 10)):
            wrong = wrong or compared
            cause = f"Every gradient is {times(factor)} times as large."
            largest = max(largest, 3 * abs(math.log(factor)) / gradient_limit(noise))
            return GradientCheck(
                wrong, wrong[0].parting("gradients", cause, "grad", limits[wrong[0]]), factor, largest
            )
    for pair in pairs:
        has = [
            "grad" in one.tensors and one.tensors["grad"].mean.norm > 0 for one in (pair.ours, pair.theirs)
        ]
        if (
            has[0] != has[1]
            and "grad" not in pair.gaps
            and not ("grad" in pair.ours.tensors and "grad" in pair.theirs.tensors)
        ):
            run, group = ("candidate", pair.groups[1]) if has[0] else ("reference", pair.groups[0])
            why = "it is frozen, unused or cut off" if group else "no optimizer holds it"
            parting = pair.parting(
                "gradients" if group else "update", f"The {run} does not train it: {why}.", "grad"
            )
            return GradientCheck([pair, *wrong], parting, None, math.inf, wants_hint=False)
    if not wrong:
        return GradientCheck([], None, None, largest)
    # Clipping passes the fault of one gradient on to all the others, as a factor.
    own = [pair for pair in wrong if not 0 < factor < math.inf or excess(pair, pair.gap("grad", factor)) > 1]
    pair = (own or wrong)[0]
    cause = f"Its gradient {in_words(pair.gaps['grad'], without_factor(pair, 'grad'), limits[pair])}."
    parting = pair.parting("gradients", cause + how_many(wrong, pairs), "grad", limits[pair])
    return GradientCheck(wrong, parting, None, largest, wants_hint=not pair.is_untied)


def _is_vector(pair: ParameterPair) -> bool:
    return sum(length != 1 for length in pair.theirs.tensors["grad"].mean.shape) < 2


def _rms(pair: ParameterPair) -> float:
    count = pair.ours.tensors["grad"].mean.count
    return pair.gaps["grad"].norm / math.sqrt(count)


def remember_values(pairs: list[ParameterPair]) -> None:
    """Note how far apart the next weights may be."""
    for pair in pairs:
        pair.history.allowance = sum(
            pair.gaps[name].error for name in ("value", "update") if name in pair.gaps
        )


def remember(pairs: list[ParameterPair]) -> None:
    """Before the updates are checked: note what they may inherit, and what the next weights may."""
    remember_values(pairs)
    for pair in pairs:
        history, gaps = pair.history, pair.gaps
        if (gradient := gaps.get("grad")) is not None:
            # A norm alone shows too little of the noise.
            history.gradient = max(
                history.gradient, gradient.distance if not gradient.by_norm else math.sqrt(gradient.distance)
            )
        if (signs := gaps.get("signs")) is not None:
            history.signs = max(history.signs, signs.distance if not signs.by_norm else 0.5)


def overall_of(pairs: list[ParameterPair], tensor: str) -> float | None:
    gaps = [pair.gaps[tensor] for pair in pairs if tensor in pair.gaps]
    return overall(gaps) if gaps else None


def groups_of(update: Update, parameter: Parameter) -> dict[str, Any]:
    return {} if parameter.group is None else update.groups[parameter.group]
