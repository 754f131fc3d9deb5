"""Find the first tensor of an update that is not bitwise equal in two runs."""

import attrs

from optap_plugins.analysis.diffing.gaps import Gap, activation_gap
from optap_plugins.analysis.diffing.parameters import ParameterPair
from optap_plugins.analysis.diffing.parting import Parting, Phase
from optap_plugins.analysis.diffing.sweeps import Sweeps
from optap_plugins.analysis.diffing.update_pair import UpdatePair

_ADVICE = "If both ran the same code and settings, its kernel is not deterministic."
_GRADIENT = (
    "Its gradient is not bitwise equal, though those of all recorded results are. It comes from the "
    "backward of the operators that use it, and from summing over micro-batches and ranks."
)


def first_unequal(step: int, both: UpdatePair, last_full: int | None) -> Parting | None:
    """`last_full` is the latest step that both runs have in full."""
    sweeps, pairs = both.sweeps, both.pairs
    found = _among(pairs, "weights", "value", "Its value is not bitwise equal.") or _forward(sweeps)
    if found is None and both.is_full:
        found = _backward(sweeps) or _among(pairs, "gradients", "grad", _GRADIENT)
        found = found or _among(
            pairs, "update", "update", "Its update is not bitwise equal, but the gradients are."
        )
    elif found is None and repr(both.a.loss) != repr(both.b.loss) and both.a.ranks == both.b.ranks:
        found = Parting(phase="forward", cause="The loss is not bitwise equal.")
    first = 0 if last_full is None else last_full + 1
    if found is None or found.phase == "data" or (both.is_full and first >= step):
        return found
    doubt = f"Not all steps from {first} on are recorded in full, so it may have begun in an earlier one."
    return attrs.evolve(
        found, cause=f"{found.cause} {doubt}", remedy=f"--full {max(first, step - 64)}:{step}"
    )


def _forward(sweeps: Sweeps) -> Parting | None:
    side = sweeps.b
    for place in (*side.places("buffer"), *side.places("data"), *side.calls):
        if (gap := _unequal(sweeps, place, "results")) is None:
            continue
        node = side.nodes[place]
        if node.origin != "op":
            phase: Phase = "data" if node.origin == "data" else "weights"
            return _at(sweeps, phase, place, f"{node.address} is not bitwise equal.", gap)
        unseen = (at for at in side.sources(place) if side.nodes[at].origin == "unseen")
        if node.draws != getattr(sweeps.partner(place), "draws", 0):
            cause = "It draws other random numbers: seed both runs alike, or record them with --draws same."
        elif any(_unequal(sweeps, at, "results") for at in unseen):
            cause = "One of its inputs is not bitwise equal, and comes from code which optap does not see."
        else:
            cause = f"Its result is the first that is not bitwise equal. {_ADVICE}"
        return _at(sweeps, "forward", place, cause, gap)
    return None


def _backward(sweeps: Sweeps) -> Parting | None:
    nodes = sweeps.b.nodes
    for place in reversed(range(len(nodes))):
        if gap := _unequal(sweeps, place, "gradients"):
            readers = sorted(sweeps.computing_readers(place), key=lambda at: nodes[at].op == "add")
            cause = (
                "Its backward gives the first gradient that is not bitwise equal: that of "
                f"{nodes[place].address}."
            )
            return _at(sweeps, "backward", (readers or [place])[0], f"{cause} {_ADVICE}", gap)
    return None


def _unequal(sweeps: Sweeps, place: int, kind: str) -> Gap | None:
    is_other_data = sweeps.b.nodes[place].origin == "data" and sweeps.forward[place].is_suspect
    for x, y in sweeps.sketches(place, kind):
        gap = activation_gap(x, y)
        if (x.count == y.count or is_other_data) and not (gap and gap.is_exact and x.bag == y.bag):
            return gap or Gap(0.0, 1.0)
    return None


def _at(sweeps: Sweeps, phase: Phase, place: int, cause: str, gap: Gap) -> Parting:
    node, partner = sweeps.b.nodes[place], sweeps.partner(place)
    return Parting(
        phase=phase, cause=cause, theirs=node, ours=partner, source=node.source, distance=gap.distance
    )


def _among(pairs: list[ParameterPair], phase: Phase, tensor: str, cause: str) -> Parting | None:
    for pair in pairs:
        has_any = any(tensor in one.tensors for one in (pair.ours, pair.theirs))
        if has_any and not (tensor in pair.gaps and pair.gaps[tensor].is_exact):
            return pair.parting(phase, cause, tensor)
    return None
