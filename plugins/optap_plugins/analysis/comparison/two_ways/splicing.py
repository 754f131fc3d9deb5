"""Repair a call of the candidate by giving it the reference's rows, or the reference's choices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import attrs
import torch

from optap.tracing import Call, Run, map_tensors, tensors_in
from optap_plugins.analysis.comparison.checks.pairing import Pair
from optap_plugins.analysis.comparison.distance import NONE
from optap_plugins.analysis.comparison.experiments.choices import Choice
from optap_plugins.analysis.comparison.runs.options import differing_options
from optap_plugins.analysis.comparison.runs.runner import Hook, zero_uninitialised
from optap_plugins.analysis.comparison.runs.tape import CallKey, TapeCall, key_of
from optap_plugins.analysis.comparison.two_ways.correspondence import Correspondence
from optap_plugins.analysis.comparison.two_ways.groups import Group
from optap_plugins.analysis.comparison.two_ways.matching import Pairs
from optap_plugins.analysis.comparison.two_ways.relevance import is_choice
from optap_plugins.analysis.comparison.two_ways.row_case import RowCase
from optap_plugins.analysis.comparison.two_ways.tensor_rows import TensorRows


@attrs.frozen(eq=False)
class Splice:
    """Rows of the reference that take the place of the candidate's, in one result of a group's calls."""

    group: Group
    at: int
    ours: TensorRows
    theirs: TensorRows
    pairs: Pairs
    """Sorted by the candidate's rows."""
    is_gradient: bool = False

    def apply(self, place: int, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of the tensor of the group's call at `place`, with the reference's rows."""
        bounds = torch.tensor(self.theirs.starts[place : place + 2], device="cpu")
        start, end = torch.searchsorted(self.pairs[0].contiguous(), bounds).tolist()
        if start == end or tensor.shape != self.theirs.shapes[place]:
            return tensor
        tensor = tensor.clone()
        self.theirs.patch(
            tensor, self.pairs[0][start:end] - bounds[0], self.ours.take(self.pairs[1][start:end])
        )
        return tensor


def splicing(splices: Iterable[Splice]) -> Hook:
    """The hook of a run with these repairs."""
    by_key: dict[CallKey, list[tuple[Splice, int]]] = defaultdict(list)
    for splice in splices:
        for place, call in enumerate(splice.group.theirs):
            by_key[call.key].append((splice, place))

    def hook(call: Call, run: Run) -> Any:
        if (found := by_key.get(key_of(call))) is None:
            return zero_uninitialised(call, run)
        result = run()
        outputs = tensors_in(result)
        for splice, place in found:
            if not splice.is_gradient:
                outputs[splice.at] = splice.apply(place, outputs[splice.at])
            elif outputs[splice.at].requires_grad:
                outputs[splice.at] = outputs[splice.at].clone()
                outputs[splice.at].register_hook(partial(splice.apply, place))
        new = iter(outputs)
        return map_tensors(result, lambda _: next(new))

    return hook


def splices_of(case: RowCase, correspondence: Correspondence, group: Group | None) -> list[Splice]:
    """For the group's results that differ; none at all unless the rows of each have known counterparts."""
    found = []
    for at, match in case.matches.get(group, {}).items() if group else ():
        if not match.differs:
            continue
        if (pairs := correspondence.pairs(match.ours, match.theirs)) is None:
            return []
        found.append(Splice(match.group, at, match.ours, match.theirs, pairs))
    return found


def repairs_for(
    case: RowCase, correspondence: Correspondence, call: TapeCall, readers: dict[TapeCall, list[TapeCall]]
) -> Iterator[list[Splice]]:
    """The repair of one operator, and then of those on the same line in the other layers too.

    Rows that serve many tokens, as positions do for a whole batch, are repaired where they meet the tokens.
    """
    waiting = list(case.group_of[call].theirs) if call in case.group_of else [call]
    seen, tried, activations = set(waiting), {}, case.candidate.activations()
    while waiting:
        current = waiting.pop()
        if (group := case.group_of.get(current)) not in tried:
            tried[group] = splices_of(case, correspondence, group)
        if tried[group]:
            continue
        # Past a layer with weights, the repair would also cover that layer's faults.
        has_weights = any(case.candidate.root(it).origin == "parameter" for it in current.inputs)
        has_data = any(it in activations and not case.candidate.root(it).is_state for it in current.inputs)
        if has_weights and has_data:
            return
        following = [it for it in readers.get(current, ()) if it not in seen]
        seen.update(following)
        waiting += following
    if not (found := [splice for it in tried.values() for splice in it]):
        return
    yield found
    lines = {(it.group.theirs[0].op, it.group.theirs[0].source) for it in found}
    alike = [
        splice
        for group in case.matches
        if group not in tried and (group.theirs[0].op, group.theirs[0].source) in lines
        for splice in splices_of(case, correspondence, group)
    ]
    if alike:
        yield found + alike


def reference_choices(case: RowCase, correspondence: Correspondence) -> list[Choice]:
    """The reference's indices for each of the candidate's calls that chooses, as ``topk`` does."""
    candidate, activations, found = case.candidate, case.candidate.activations(), []
    for group in case.groups:
        if not is_choice(candidate, group.theirs[0], activations):
            continue
        if any(differing_options(group.ours[0], call) for call in group.theirs):
            continue  # another k or threshold is no flip
        at = next(at for at, it in enumerate(group.theirs[0].outputs) if not candidate.values[it].is_float)
        rows = case.rows_of(group, at)
        if rows is None or not rows[0].axes or (pairs := correspondence.pairs(*rows)) is None:
            continue
        splice = Splice(group, at, *rows, pairs)
        for place, call in enumerate(group.theirs):
            own = candidate.store.get(call.outputs[at])
            chosen, outputs = splice.apply(place, own), list(call.outputs)
            outputs[at] = candidate.keep(chosen, "unseen")
            pair = Pair(group.ours[0], attrs.evolve(call, outputs=outputs), None)
            found.append(Choice(pair, candidate, "discrete", not torch.equal(chosen, own), NONE))
    return found
