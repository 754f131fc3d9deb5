"""The error of a whole run: one number for each result, and for each parameter's gradient."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

import attrs
import torch

from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.weights import difference, is_rearrangement
from optap_plugins.analysis.comparison.distance import is_real, pieces, sorted_elements, sums_of, widened
from optap_plugins.analysis.comparison.runs.tape import Results, Tape, coarsest
from optap_plugins.capture.tensors import is_plain

_MASK = 9900

TensorSource: TypeAlias = Callable[[str], torch.Tensor | None]


class Item(NamedTuple):
    """A result or a gradient, under the reference's name for it."""

    kind: Literal["result", "gradient"]
    name: str


Errors: TypeAlias = dict[Item, float]


@attrs.frozen
class Parameters:
    """Parameters or inputs of both sides that hold the same numbers, so that their gradients should too."""

    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    is_rearranged: bool = False
    """They are fused, transposed or permuted, so their gradients are compared in sorted order."""

    @property
    def name(self) -> str:
        return " + ".join(self.ours)


def frozen(tape: Tape) -> list[str]:
    """The ordinary parameters that require no gradient. An old saved run does not tell."""
    values = (tape.values[it] for it in tape.state() if tape.dtype is not None and tape.store.has_plain(it))
    names = [it.name for it in values if it.origin == "parameter" and it.is_float and it.name]
    return [name for name in names if name not in tape.trainable]


def match_parameters(reference: Tape, candidate: Tape, checks: list[Check]) -> list[Parameters]:
    """By the checks in which they are read. Those that hold other numbers on each side are left out."""
    numbers = [
        {name: n for n in (*tape.state(), *tape.example) if (name := tape.values[n].name) in trainable}
        for tape, trainable in (
            (reference, set(reference.trainable)),
            (candidate, {*candidate.trainable, *frozen(candidate)}),
        )
    ]
    groups: dict[tuple[int, str], set[tuple[int, str]]] = {}
    is_equal: set[tuple[str, str]] = set()

    def join(ours: Iterable[int], theirs: Iterable[int]) -> None:
        sides = (0, reference, ours), (1, candidate, theirs)
        names = {
            (at, name) for at, tape, side in sides for n in side if (name := tape.root(n).name) in numbers[at]
        }
        merged = names.union(*(groups.get(it, ()) for it in names))
        groups.update(dict.fromkeys(merged, merged))

    for a, b in zip(reference.example, candidate.example, strict=False):
        join([a], [b])
    for check in checks:
        if check.is_direct and (pair := check.pair) is not None:
            for a, place in zip(pair.reference.inputs, pair.operands or (), strict=True):
                if place is not None and reference.root(a).is_state:
                    join([a], [b := pair.candidate.inputs[place]])
                    if check.judgement.is_control and pair.reference.computes:
                        is_equal.add((reference.root(a).name or "", candidate.root(b).name or ""))
        else:
            ours = [it.ours for it in check.replay.inputs.values() if reference.root(it.ours).is_state]
            theirs = (*check.got, *(n for call in check.theirs for n in call.inputs))
            join(ours, (n for n in theirs if candidate.root(n).is_state))
    found = []
    for group in {id(it): it for it in groups.values()}.values():
        names = [tuple(name for name in numbers[side] if name and (side, name) in group) for side in (0, 1)]
        found += _split(reference, candidate, names, numbers, is_equal) if all(names) else []
    # A parameter that only a Function reads is in no check.
    others = set(candidate.trainable)
    for name in reference.trainable:
        if name in others and (0, name) not in groups and (1, name) not in groups:
            found.append(Parameters((name,), (name,)))
    return found


def _split(
    reference: Tape,
    candidate: Tape,
    names: list[tuple[str, ...]],
    numbers: list[dict[str, int]],
    is_equal: set[tuple[str, str]],
) -> list[Parameters]:
    """The parameters of a group that agree one to one, and then the rest if it is a rearrangement."""
    ours, theirs, found = list(names[0]), list(names[1]), []
    for a in tuple(ours):
        for b in sorted(theirs, key=lambda it: it.rpartition(".")[2] != a.rpartition(".")[2]):
            right, got = numbers[0][a], numbers[1][b]
            is_alone = len(names[0]) == len(names[1]) == 1
            if reference.values[right].shape != candidate.values[got].shape:
                continue
            # The weights that a saved run leaves out have passed their checks, or have a suspect.
            is_unknown = not (reference.store.has_plain(right) and candidate.store.has_plain(got))
            if (
                (a, b) in is_equal
                or (is_unknown and is_alone)
                or (not is_unknown and _agree(candidate.store.get(got), reference.store.get(right), is_alone))
            ):
                found.append(Parameters((a,), (b,)))
                ours.remove(a)
                theirs.remove(b)
                break
    rest = [numbers[0][it] for it in ours], [numbers[1][it] for it in theirs]
    is_known = ours and reference.has_plain(rest[0]) and candidate.has_plain(rest[1])
    if is_known and is_rearrangement(candidate.tensors(rest[1]), reference.tensors(rest[0])):
        found.append(Parameters(tuple(ours), tuple(theirs), True))
    elif bool(ours) != bool(theirs):
        return []  # they are parametrized otherwise, so even equal ones get other gradients
    return found


def _agree(got: torch.Tensor, right: torch.Tensor, is_alone: bool) -> bool:
    """Among several, weights that are all alike, as fresh biases are, do not say which is which."""
    return difference(got, right) is None and (
        is_alone or not right.numel() or bool(right.min() != right.max())
    )


class Scorer:
    """Measures runs against one run of the reference, as relative L2 errors."""

    def __init__(
        self, reference: Tape, target: Results, outputs: Mapping[str, str], parameters: list[Parameters]
    ) -> None:
        self.reference, self.target, self.outputs, self.parameters = reference, target, outputs, parameters
        self.sizes: dict[Item, int] = {}
        self.dtypes: dict[Item, torch.dtype] = {}
        """The coarsest dtype in which each item has been seen."""
        self._typical: float | None = None

    def of_tape(self, tape: Tape, results: Results) -> Errors:
        """The errors of a recorded run of the candidate."""
        return self.errors(
            _source(tape, results.outputs), _source(tape, results.gradients), is_reference=False
        )

    def errors(self, outputs: TensorSource, gradients: TensorSource | None, *, is_reference: bool) -> Errors:
        """Without `gradients`, those of the results alone."""
        found, right = {}, _source(self.reference, self.target.outputs)
        for ours, theirs in self.outputs.items():
            got, expected = outputs(ours if is_reference else theirs), right(ours)
            item = Item("result", ours)
            if got is None:
                found[item] = math.inf
            elif expected is not None and is_plain(got):
                found[item] = self._error(item, got.detach(), expected, 0.0)
        right = _source(self.reference, self.target.gradients)
        for group in self.parameters if gradients else ():
            assert gradients is not None
            sides = [
                [it for name in names if (it := source(name)) is not None and is_plain(it)]
                for source, names in (
                    (gradients, group.ours if is_reference else group.theirs),
                    (right, group.ours),
                )
            ]
            if any(sides):
                item = Item("gradient", group.name)
                self.dtypes[item] = coarsest(it.dtype for side in sides for it in side)
                got, expected = _comparable(sides, group.is_rearranged)
                found[item] = self._error(item, got, expected, self._least())
        return found

    def _error(self, item: Item, got: torch.Tensor, expected: torch.Tensor, least: float) -> float:
        self.sizes[item] = expected.numel()
        self.dtypes[item] = coarsest((got.dtype, expected.dtype, self.dtypes.get(item, expected.dtype)))
        if got.shape != expected.shape or got.is_complex() != expected.is_complex():
            return math.inf
        if got.dtype == expected.dtype and torch.equal(got, expected.to(got.device)):
            return 0.0
        if not is_real(expected):
            return float((got.to(expected.device) != expected).double().mean())
        sums = sums_of(got, expected)
        norm = max(math.sqrt(sums.expected), least * math.sqrt(expected.numel()))
        if sums.lost:
            return math.inf
        error = sums.errors and math.sqrt(sums.errors) / (norm or 1e-300)
        return max(error, _apart_from_masks(got, expected)) if item.kind == "result" else error

    def _least(self) -> float:
        """A gradient that is zero but for noise is measured against a thousandth of a typical one."""
        if self._typical is None:
            sizes = []
            for number in filter(self.reference.store.has_plain, self.target.gradients.values()):
                tensor = self.reference.store.get(number)
                sizes.append(math.sqrt(sums_of(tensor, tensor).expected / max(tensor.numel(), 1)))
            self._typical = sorted(sizes)[len(sizes) // 2] if sizes else 0.0
        return self._typical / 1000


def _apart_from_masks(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The larger of the errors of a result's very negative elements and of its others, each by itself.

    A mask of -1e6 would drown the others. And very negative elements that vary are no mask, but data.
    """
    if not expected.is_floating_point() or not expected.numel() or not float(expected.min()) < -_MASK:
        return 0.0
    totals = torch.zeros(2, 2, dtype=torch.float64, device="cpu")
    ends: list[float] = []
    for parts in pieces(got, expected):
        a, b = (widened(it).cpu() for it in parts)
        is_finite = a.isfinite() & b.isfinite()
        is_low = (a < -_MASK) & (b < -_MASK)
        for row, chosen in enumerate((is_finite & ~is_low, is_finite & is_low)):
            totals[row] += torch.stack([(a - b)[chosen].square().sum(), b[chosen].square().sum()])
        ends += map(float, b[is_finite & is_low].aminmax()) if (is_finite & is_low).any() else ()
    varies = len(set(ends)) > 1 and min(ends) / max(ends) > 1.01
    is_data = ends and min(ends) > -1e30 and (varies or float(expected.max()) < -_MASK)
    return max(
        math.sqrt(errors / squares) if squares else 0.0
        for errors, squares in totals[: 1 + bool(is_data)].tolist()
    )


def _comparable(sides: list[list[torch.Tensor]], is_rearranged: bool) -> list[torch.Tensor]:
    """One tensor for each side. A gradient that is missing is zero."""
    size = max(sum(it.numel() for it in side) for side in sides)
    like = next(side[0] for side in sides if side)
    if not is_rearranged:
        return [side[0] if side else torch.zeros_like(like) for side in sides]
    return [sorted_elements([*side, like.new_zeros(size - sum(it.numel() for it in side))]) for side in sides]


def _source(tape: Tape, numbers: Mapping[str, int]) -> TensorSource:
    return lambda name: tape.store.get(numbers[name]) if numbers.get(name, -1) in tape.store else None


def largest(errors: Errors, items: Iterable[Item]) -> float:
    return max((errors[item] for item in items if item in errors), default=0.0)
