"""Find the first tensor of an update that is not bitwise equal in two runs."""

from optap_plugins.analysis.diffing.gaps import Gap, activation_gap
from optap_plugins.analysis.diffing.parameters import ParameterPair
from optap_plugins.analysis.diffing.parting import Parting, Phase
from optap_plugins.analysis.diffing.sweeps import Sweeps

_ADVICE = "If both ran the same code and settings, its kernel is not deterministic."


def first_unequal(sweeps: Sweeps, pairs: list[ParameterPair]) -> Parting | None:
    side = sweeps.b
    if found := _among(pairs, "weights", "value", "Its value is not bitwise equal."):
        return found
    for origins in (("buffer",), ("data",), ("op",)):
        for place, node in enumerate(side.nodes):
            if node.origin in origins and (gap := _unequal(sweeps, place, "results")):
                if node.origin != "op":
                    phase: Phase = "data" if node.origin == "data" else "weights"
                    return _at(sweeps, phase, place, f"{node.address} is not bitwise equal.", gap)
                cause = f"Its result is the first that is not bitwise equal. {_ADVICE}"
                if node.draws != getattr(sweeps.partner(place), "draws", 0):
                    cause = (
                        "It draws other random numbers: seed both runs alike, or record them with "
                        "--draws same."
                    )
                elif any(
                    side.nodes[at].origin == "unseen" and _unequal(sweeps, at, "results")
                    for at in side.sources(place)
                ):
                    cause = (
                        "One of its inputs is not bitwise equal, and comes from code which optap "
                        "does not see."
                    )
                return _at(sweeps, "forward", place, cause, gap)
    for place in reversed(range(len(side.nodes))):
        if gap := _unequal(sweeps, place, "gradients"):
            readers = sorted(sweeps.computing_readers(place), key=lambda at: side.nodes[at].op == "add")
            cause = (
                "Its backward gives the first gradient that is not bitwise equal, that of "
                f"{side.nodes[place].address}."
            )
            return _at(sweeps, "backward", (readers or [place])[0], f"{cause} {_ADVICE}", gap)
    return _among(
        pairs,
        "gradients",
        "grad",
        "Its gradient is not bitwise equal, though those of all recorded results are. It comes "
        "from the backward "
        "of the operators that use it, and from summing over micro-batches and ranks.",
    ) or _among(pairs, "update", "update", "Its update is not bitwise equal, though the gradients are.")


def _unequal(sweeps: Sweeps, place: int, kind: str) -> Gap | None:
    for x, y in sweeps.sketches(place, kind):
        gap = activation_gap(x, y)
        is_comparable = x.count == y.count or (
            sweeps.b.nodes[place].origin == "data" and sweeps.forward[place].is_suspect
        )
        if is_comparable and not (gap and gap.is_exact and x.bag == y.bag):
            return gap or Gap(0.0, 1.0)
    return None


def _at(sweeps: Sweeps, phase: Phase, place: int, cause: str, gap: Gap) -> Parting:
    node = sweeps.b.nodes[place]
    return Parting(
        phase=phase,
        cause=cause,
        theirs=node,
        ours=sweeps.partner(place),
        source=node.source,
        distance=gap.distance,
    )


def _among(pairs: list[ParameterPair], phase: Phase, tensor: str, cause: str) -> Parting | None:
    for pair in pairs:
        has = [tensor in one.tensors for one in (pair.ours, pair.theirs)]
        if any(has) and not (tensor in pair.gaps and pair.gaps[tensor].is_exact):
            return pair.parting(phase, cause, tensor)
    return None
