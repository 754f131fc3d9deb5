"""Replay the reference's calls, and follow its dataflow."""

from collections.abc import Callable

import torch

from optap_plugins.analysis.comparison.checks.replay_builder import own_replay
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall


def replayed(
    tape: Tape, call: TapeCall, read: Callable[[int], torch.Tensor | None]
) -> list[torch.Tensor] | None:
    """The call's results on what `read` gives for its inputs, or on the recorded ones where that is None."""
    if not tape.has_plain(call.inputs):
        return None
    try:
        results = own_replay(tape, call).run("reference", substitute=lambda it: read(it.ours))
    except Exception:  # as for a value of another shape. Whoever asked goes on without this call.
        return None
    return results if len(results) == len(call.outputs) else None


def varying_values(tape: Tape) -> set[int]:
    """The values that depend on the example, or may."""
    found = {number for number, it in enumerate(tape.values) if it.origin in ("example", "unseen")}
    for call in tape.calls:
        if not found.isdisjoint(call.inputs):
            found.update(call.outputs)
    return found


def is_view_of(tape: Tape, number: int, earlier: int) -> bool:
    """Whether only calls that compute nothing, such as transposes, lead from `earlier` to this value."""
    while number > earlier and (call := tape.producer(number)) and call.inputs and not call.computes:
        number = call.inputs[0]
    return number == earlier
