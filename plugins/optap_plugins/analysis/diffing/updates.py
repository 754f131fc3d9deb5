"""Judge what the optimizers make of gradients that agree."""

import math
from collections.abc import Callable, Iterable

from optap_plugins.analysis.diffing.parameters import (
    ParameterPair,
    how_many,
    in_words,
    median,
    without_factor,
)
from optap_plugins.analysis.diffing.parting import Parting, times
from optap_plugins.wording import figure

# The options that decide an update, and those of them that have no effect on the first.
_LATER_OPTIONS = ("betas[0]", "betas[1]", "momentum", "dampening", "amsgrad")
OPTIONS = (
    "lr",
    "weight_decay",
    "eps",
    "maximize",
    "nesterov",
    "alpha",
    "decoupled_weight_decay",
    *_LATER_OPTIONS,
)
_ELEMENTWISE = ("adam", "adagrad", "adadelta", "rmsprop", "lion", "zeroredundancy")


def differing_options(pair: ParameterPair, names: Iterable[str] = OPTIONS) -> list[str]:
    """In words, those of `names` in which the two optimizers differ for this parameter."""
    ours, theirs = pair.groups
    is_fresh = ours.get("state_step") == theirs.get("state_step") == 0
    words = []
    for name in names:
        a, b = ours.get(name), theirs.get(name)
        is_idle = (is_fresh and name in _LATER_OPTIONS) or (
            name.startswith("decoupled") and not ours.get("weight_decay")
        )
        if (
            isinstance(a, int | float)
            and isinstance(b, int | float)
            and not is_idle
            and not math.isclose(a, b, rel_tol=1e-5)
        ):
            show = repr if isinstance(a, bool) else "{:.6g}".format
            words.append(f"{name} is {show(b)}, and {show(a)} in the reference")
    return words


def state_words(pair: ParameterPair) -> str:
    ours, theirs = (group.get("state_step") for group in pair.groups)
    if ours == theirs or pair.groups[0].get("optimizer") != pair.groups[1].get("optimizer"):
        return ""
    if 0 in (ours, theirs):
        run = "candidate" if theirs == 0 else "reference"
        return f"the optimizer has no state in the {run}, as after resuming without it"
    return f"the optimizer's state has seen {figure(theirs)} steps, and {figure(ours)} in the reference"


def check_updates(pairs: list[ParameterPair], measured: Callable[[ParameterPair], float]) -> Parting | None:
    """For gradients that agree. Adam divides by their size, so it makes more of their noise."""
    compared = [pair for pair in pairs if "update" in pair.gaps and not pair.gaps["update"].is_exact]
    limits, wrong, with_options = {}, [], []
    for pair in compared:
        gap = pair.gaps["update"]
        limits[pair] = 1e-4 + 4 * _weight_rounding(pair) + 3 * _update_noise(pair) + 4 * measured(pair)
        if gap.distance > limits[pair]:
            wrong.append(pair)
        # Options are exact, so they count even where rounding would hide their effect.
        if differing_options(pair, ["lr"]) or (
            differing_options(pair) and gap.distance > 1e-5 + _weight_rounding(pair)
        ):
            with_options.append(pair)
    head = "The update differs though the gradients agree"
    if with_options:
        pair = with_options[0]
        why = "; ".join(filter(None, (*differing_options(pair), state_words(pair))))
        return pair.parting("update", f"{head}: {why}.{how_many(with_options, pairs)}", "update")
    factor = median((pair.gaps["update"].ratio for pair in compared), 1.0)
    slack = median(
        _weight_rounding(one) ** 2 + _update_noise(one) ** 2 + 2 * one.history.gradient + 4 * measured(one)
        for one in compared
    )
    is_scaled = len(compared) > 3 and abs(factor - 1) > 1e-3 + 2 * slack
    if not (wrong or is_scaled):
        return None
    pair = (wrong or compared)[0]
    ours, theirs = pair.groups
    others = differing_options(
        pair, [name for name in theirs if name not in ("foreach", "fused", "state_step")]
    )
    if ours.get("optimizer") != theirs.get("optimizer"):
        others.insert(
            0, f"the optimizer is {theirs.get('optimizer')}, and {ours.get('optimizer')} in the reference"
        )
    how = f"it {in_words(pair.gaps['update'], without_factor(pair, 'update'), limits[pair])}"
    if not wrong:
        how = f"most are {times(factor)} times as large"
    why = (
        state_words(pair)
        or "; ".join(others)
        or f"{how}, with the same options. The optimizer's state or its code differs"
    )
    return pair.parting("update", f"{head}: {why}.{how_many(wrong, pairs)}", "update", limits[pair])


def _weight_rounding(pair: ParameterPair) -> float:
    """An update is the difference of two rounded weights."""
    value, update = pair.gaps.get("value"), pair.gaps["update"]
    return pair.unit * (1 + value.norm / update.norm) if value and update.norm else pair.unit


def _update_noise(pair: ParameterPair) -> float:
    history, names = pair.history, [str(group.get("optimizer")).lower() for group in pair.groups]
    if all(name == "sgd" for name in names):
        return 2 * history.gradient
    # Where an element is within noise of zero, its sign flips, and with it all of Adam's step.
    noise = max(math.sqrt(history.gradient), history.signs)
    is_known = all(any(word in name for word in _ELEMENTWISE) for name in names)
    # Others may orthogonalise, quantize or round at random.
    return noise if is_known or not noise else max(2 * noise, 0.05)
