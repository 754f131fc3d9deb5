"""Explain a difference by the data, an operator, the loss or an operator's backward."""

import math
from collections.abc import Iterator

from optap_plugins.analysis.diffing.clipping import is_clipped
from optap_plugins.analysis.diffing.gaps import Gap, activation_gap, limit_of, lone_rank
from optap_plugins.analysis.diffing.pairing import Side, is_scalar
from optap_plugins.analysis.diffing.parting import Parting, Phase, alone, times
from optap_plugins.analysis.diffing.sweeps import Reading, Sweeps
from optap_plugins.features.record.stored import Node, Parameter
from optap_plugins.wording import count, figure, listed


def _parting(sweeps: Sweeps, phase: Phase, place: int, cause: str, reading: Reading | None = None) -> Parting:
    node, ranks = sweeps.b.nodes[place], sweeps.b.update.ranks
    is_alike = reading and reading.sketches and ranks == sweeps.a.update.ranks
    rank = lone_rank(*reading.sketches, ranks) if is_alike and reading and reading.sketches else None
    lone = () if rank is None else (rank,)
    return Parting(
        phase=phase,
        cause=cause + alone(lone),
        theirs=node,
        ours=sweeps.partner(place),
        source=node.source,
        distance=reading.gap.distance if reading and reading.gap else None,
        limit=reading.limit if reading else None,
        ranks=lone,
    )


def _how(sweeps: Sweeps, reading: Reading, what: str, factor: float = 1.0) -> str:
    gap, sketches = reading.gap, reading.sketches
    assert gap is not None and sketches is not None
    if math.isinf(gap.distance):
        return (
            f"{what} has NaN or infinity in the {'candidate' if sketches[0].is_finite else 'reference'} only"
        )
    if 0 < gap.ratio < math.inf and gap.change > reading.limit / 3:
        rest = activation_gap(*sketches, factor * gap.ratio, sweeps.repeats)
        if rest is not None and rest.size < min(reading.limit, gap.size / 3):
            return f"{what} is {times(gap.ratio)} times as large"
    if gap.change < 1e-6 and not gap.by_norm:
        return f"{what} has the same norm, as if its elements were in other places"
    return f"{what} differs"


def data_partings(sweeps: Sweeps, step: int) -> Iterator[tuple[int, Parting]]:
    for place in sweeps.b.places("data"):
        reading, name = sweeps.forward[place], sweeps.b.nodes[place].address
        if reading.is_suspect and reading.sketches is not None:
            ours, theirs = reading.sketches
            cause = f"The data differs from step {step}: {name} has other values."
            if theirs.count not in (ours.count, ours.count * sweeps.repeats):
                cause = (
                    f"The data differs from step {step}: {name} has {count(theirs.count, 'element')} over "
                    f"all micro-batches and ranks, and {ours.count:,} in the reference."
                )
            if step:
                cause += " Check the sampler, its seed and epoch, and what a resumed run restores of them."
            else:
                cause += " Check the seed, and that the ranks and micro-batches together get the same batch."
            yield place, _parting(sweeps, "data", place, cause, reading)


def other_draws(sweeps: Sweeps) -> int | None:
    """The first call that drew other random numbers than the reference, which drew some too."""
    if not any(node.draws for node in sweeps.a.nodes):
        return None
    for place, node in enumerate(sweeps.b.nodes):
        partner = sweeps.partner(place)
        if node.draws and (
            partner is None or (partner.draws not in (0, node.draws) and not sweeps.options(place))
        ):
            return place
    return None


def draws_parting(sweeps: Sweeps, place: int | None) -> Parting:
    node = None if place is None else sweeps.b.nodes[place]
    is_dropout = node is None or any(
        word in node.op for word in ("dropout", "attention", "lstm", "gru", "rnn")
    )
    what = "other dropout masks" if is_dropout else "other random numbers"
    return Parting(
        phase="forward",
        cause=f"The runs draw {what}, so what follows cannot be compared. That need not be a fault. "
        "Record both with --draws none, which turns dropout off; or, if they split the batch alike, with "
        "--draws same.",
        theirs=node,
        ours=None if place is None else sweeps.partner(place),
        source=node.source if node else None,
        verdict="unknown",
        remedy="--draws none",
    )


def _unpaired_before(side: Side, place: int, paired: set[int]) -> list[Node]:
    """The calls that only this side has, and that lead to `place` with no paired computation between."""
    found, waiting = set(), side.sources(place)
    while waiting:
        at = waiting.pop()
        call = side.calls.get(at)
        if call is not None and at not in found and (at not in paired or not side.nodes[at].results):
            found.add(at)
            waiting += side.sources(at)
    own = [at for at in sorted(found) if at not in paired and side.nodes[at].results]
    return [side.nodes[at] for at in [at for at in own if side.calls[at].computes] or own]


def forward_parting(sweeps: Sweeps, place: int) -> Parting:
    node, reading, partner = sweeps.b.nodes[place], sweeps.forward[place], sweeps.partner(place)
    assert partner is not None
    if node.origin != "op":
        reader = next(iter(sweeps.computing_readers(place)), place)
        if node.origin == "buffer":
            cause = (
                f"{_how(sweeps, reading, f'The buffer {node.address}')}. {sweeps.b.nodes[reader].address} "
                "reads it."
            )
            return _parting(sweeps, "weights", place, cause, reading)
        cause = (
            f"{_how(sweeps, reading, 'One of its inputs')}. That comes from code which optap does not see."
        )
        return _parting(sweeps, "forward", reader, cause, reading)
    if options := sweeps.options(place):
        pairs = [
            f"{'argument ' * name.isdigit()}{name} is {b!r}, and {a!r} in the reference"
            for name, (a, b) in options.items()
        ]
        return _parting(
            sweeps, "forward", place, f"{_how(sweeps, reading, 'Its result')}: {'; '.join(pairs)}.", reading
        )
    theirs = _unpaired_before(sweeps.b, place, set(sweeps.partners))
    ours = _unpaired_before(sweeps.a, sweeps.partners[place], set(sweeps.partners.values()))
    if not (ours or theirs):
        cause = f"{_how(sweeps, reading, 'Its result')}, though its inputs agree."
        if partner.draws and not node.draws:
            cause += " Only the reference draws random numbers here: is the candidate in eval mode?"
        return _parting(sweeps, "forward", place, cause, reading)
    sides = [
        f"only the {name} has {listed([one.address for one in nodes], 4)}"
        for name, nodes in (("candidate", theirs), ("reference", ours))
        if nodes
    ]
    cause = f"{_how(sweeps, reading, f'The result of {node.address}')}. Before it, {', and '.join(sides)}."
    found = _parting(sweeps, "forward", place, cause, reading)
    blamed = (theirs or ours)[-1]
    return Parting(
        phase="forward",
        cause=found.cause,
        theirs=theirs[-1] if theirs else None,
        ours=ours[-1] if ours else None,
        source=blamed.source,
        distance=found.distance,
        limit=found.limit,
        ranks=found.ranks,
    )


def other_batch_statistics(sweeps: Sweeps, place: int) -> Parting | None:
    """A batch norm over other parts of the batch. It keeps sums and norms, so a sketch hardly shows it."""
    node, partner = sweeps.b.nodes[place], sweeps.partner(place)
    if node.op != "batch_norm" or partner is None or partner.calls * sweeps.repeats == node.calls:
        return None
    if not all(one.options.get("training") for one in (node, partner)):
        return None
    cause = (
        f"It takes its statistics over each of {count(node.calls, 'part')} of the batch, and the "
        f"reference over {partner.calls}. Across ranks, SyncBatchNorm gives those of the whole batch."
    )
    return _parting(sweeps, "forward", place, cause)


def _reduces_unlike(sweeps: Sweeps, place: int, limit: float) -> bool:
    """Whether a scalar differs as a sum over its calls, as their mean, and as a sum on each rank."""
    ours, theirs = sweeps.partner(place), sweeps.b.nodes[place]
    if ours is None or not (pairs := sweeps.sketches(place)):
        return False
    x, y = (float(sketch.sums[0, 0]) for sketch in pairs[0])
    ranks = sweeps.b.update.ranks / sweeps.a.update.ranks
    return all(
        abs(y / by - x) > limit * abs(x) for by in (1, theirs.calls / ours.calls, ranks, sweeps.repeats)
    )


def _split_words(sweeps: Sweeps, place: int) -> str:
    ours, theirs = sweeps.partner(place), sweeps.b.nodes[place]
    if ours is None or not is_scalar(theirs):
        return ""
    # The number of means that each run takes. A sum is the same in any number of parts.
    means = [1 if "sum" in (one.op, one.options.get("reduction")) else one.calls for one in (ours, theirs)]
    if means[0] == means[1]:
        return ""
    return (
        f" It reduces the batch in {count(theirs.calls, 'part')}, and the reference in {ours.calls}. A mean "
        "of means weights the tokens unequally unless the parts have as many: sum them, and divide by the "
        "count in the whole batch."
    )


def loss_parting(sweeps: Sweeps, ratio: float, limit: float, factor: float | None) -> Parting:
    """`factor` is that of all gradients before any clipping, if they differ in nothing else."""
    a, b = sweeps.a.update, sweeps.b.update
    cause = f"The loss is {b.loss:.6g}, and {a.loss:.6g} in the reference."
    if factor is not None:
        cause = (
            f"The loss is {times(ratio)} times as large, and every gradient is {times(factor)} times as "
            f"large{' before clipping' * (is_clipped(a) or is_clipped(b))}."
        )
        passes = (b.backwards or 1) / (a.backwards or 1)
        if passes != 1 and (abs(ratio / passes - 1) < limit or abs(ratio * passes - 1) < limit):
            cause += (
                f" A step has {count(b.backwards, 'backward pass')}, and {a.backwards} in the reference: "
                "the loss must be divided by their number, once."
            )
    scalars = [at for at, node in enumerate(sweeps.b.nodes) if is_scalar(node) and node.gradients]
    scalars = scalars[:-1] if b.loss_scale is not None and len(scalars) > 1 else scalars
    if not scalars:
        return Parting(phase="forward", cause=cause, distance=abs(ratio - 1), limit=limit)
    place = next((at for at in scalars if _reduces_unlike(sweeps, at, limit)), scalars[-1])
    node, partner = sweeps.b.nodes[place], sweeps.partner(place)
    if partner is not None and (own := _unpaired_before(sweeps.b, place, set(sweeps.partners))):
        cause += f" Only the candidate has {listed([one.address for one in own[::-1]], 3)}."
        place = sweeps.b.nodes.index(own[-1])
    elif partner is not None and factor is None:
        names = [name for name, value in node.options.items() if partner.options.get(name, value) != value]
        names = [name for name in names if not name.isdigit()]
        for name in names:
            cause += f" Its {name} is {node.options[name]!r}, and {partner.options[name]!r} in the reference."
        cause += _split_words(sweeps, place) if set(names) <= {"reduction"} else ""
    return _parting(sweeps, "forward", place, cause, Reading(Gap(abs(ratio - 1), ratio), limit))


def mismatched_rows(sweeps: Sweeps) -> Parting | None:
    """The first call that takes one input in the reference's order of rows, and another in another."""
    if sweeps.a.update.ranks != sweeps.b.update.ranks:
        return None
    for place in filter(sweeps.computes, sweeps.b.calls):
        sources = [sweeps.sketched_source(at) for at in sweeps.b.sources(place)]
        orders = {at: sweeps.has_same_order(at) for at in sources}
        if True in orders.values() and False in orders.values():
            moved = next(at for at, is_same in orders.items() if is_same is False)
            while earlier := [
                at
                for at in map(sweeps.sketched_source, sweeps.b.sources(moved))
                if sweeps.has_same_order(at) is False
            ]:
                moved = earlier[0]
            node = sweeps.b.nodes[moved]
            cause = (
                "It has the same rows as in the reference, in another order. "
                f"{sweeps.b.nodes[place].address} combines them with rows that have kept their order."
            )
            return _parting(sweeps, "data" if node.origin == "data" else "forward", moved, cause)
    return None


def backward_parting(sweeps: Sweeps, wrong: set[Parameter]) -> Parting | None:
    """The call whose backward first gives another gradient, on the way to one of the `wrong` parameters."""
    side = sweeps.b
    leads: list[bool] = []  # whether a node's gradient reaches a wrong parameter without agreeing again
    for place in range(len(side.nodes)):
        reading = sweeps.backward[place]
        is_open = reading.gap is None or reading.exceeds or reading.gap.size > limit_of(0)
        inherited = not wrong.isdisjoint(side.parameters_of(place)) or any(
            leads[at] for at in side.sources(place)
        )
        leads.append(is_open and inherited)
    for place in reversed(range(len(side.nodes))):
        reading, partner = sweeps.backward[place], sweeps.partner(place)
        readers = sweeps.computing_readers(place) if leads[place] else []
        cuts = [at for at in readers if side.calls[at].detaches and at not in sweeps.partners]
        if cuts and partner and partner.gradients and (reading.exceeds or not side.nodes[place].gradients):
            cause = (
                f"It cuts off the gradient of {side.nodes[place].address}. The reference has no such call."
            )
            return _parting(sweeps, "backward", cuts[0], cause)
        if leads[place] and reading.is_suspect:
            return _blame_reader(sweeps, place, readers)
    return None


def _blame_reader(sweeps: Sweeps, place: int, readers: list[int]) -> Parting:
    side, reading = sweeps.b, sweeps.backward[place]
    how = _how(sweeps, reading, f"The gradient of the result of {side.nodes[place].address}", sweeps.factor)
    between, waiting = [], list(side.readers[place])
    while waiting:  # the calls inside a Function have no gradients of their own
        if (at := waiting.pop(0)) not in between:
            between.append(at)
            waiting += (
                side.readers[at] if sweeps.backward[at].gap is None and not side.nodes[at].gradients else ()
            )
    for at in (at for at in between if side.nodes[at].function):
        return _parting(
            sweeps,
            "backward",
            at,
            f"{how}. It comes through the backward of {side.nodes[at].function}.",
            reading,
        )
    if not readers:
        cause = f"{how}. It comes from code that was not recorded, such as a loss outside the model."
        return _parting(sweeps, "backward", place, cause, reading)
    # The backward of a sum has little to get wrong.
    at = min(
        readers, key=lambda at: (at in sweeps.partners and not sweeps.options(at), side.nodes[at].op == "add")
    )
    others = [side.nodes[one].address for one in readers if one != at]
    cause = (
        f"{how}. It comes from this call's backward{f', or that of {listed(others, 3)}' if others else ''}"
    )
    cause += f".{words}" if (words := _split_words(sweeps, at)) else ", or from a hook on the tensor."
    return _parting(sweeps, "backward", at, cause, reading)


def other_argument(sweeps: Sweeps) -> Parting | None:
    """Where results cannot be compared: the first call with a number that is not the reference's."""
    for place in filter(sweeps.computes, sweeps.b.calls):
        options = (
            sweeps.options(place)
            if sweeps.forward[place].gap is None and sweeps.b.nodes[place].gradients
            else {}
        )
        for name, (a, b) in options.items():
            if isinstance(a, float) and isinstance(b, float) and not math.isclose(a, b, rel_tol=1e-5):
                cause = (
                    f"The gradients differ, and here {'argument ' * name.isdigit()}{name} is {b!r}, and "
                    f"{a!r} in the reference. The results themselves cannot be compared, as the runs pad "
                    "differently."
                )
                return _parting(sweeps, "forward", place, cause)
    return None


def option_notes(sweeps: Sweeps) -> Iterator[str]:
    """On calls whose arguments differ, though their results are within rounding."""
    for place in sweeps.b.calls:
        if sweeps.is_sure(place) and (gap := sweeps.forward[place].gap) and not gap.is_exact:
            for name, (a, b) in sweeps.options(place).items():
                if isinstance(a, float | str) and isinstance(b, float | str):
                    yield (
                        f"{sweeps.b.nodes[place].address} has {b!r} as "
                        f"{'argument ' * name.isdigit()}{name}, and the reference {a!r}. Its result is "
                        f"{figure(gap.distance)} apart, which rounding could explain."
                    )
