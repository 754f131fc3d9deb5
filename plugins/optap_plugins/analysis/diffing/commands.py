"""The commands of ``optap record`` that `diff` prints for a closer look."""

import shlex

from optap_plugins.analysis.diffing.parting import Parting
from optap_plugins.analysis.diffing.reading import RecordedRun
from optap_plugins.features.record.stored import Node, Parameter


def command_for(run: RecordedRun, options: str, ending: str) -> list[str]:
    """To record `run` again with `options`, into a folder with this ending. Empty if that is not known."""
    command = run.options.get("command")
    if not (options and isinstance(command, dict)):
        return []
    earlier = "" if "--draws" in options or "--no-operators" in options else command.get("options")
    out = shlex.quote(f"{run.name.rstrip('/')}-{ending}")
    parts = command.get("launcher") or "optap", "record -o", out, earlier, options, command.get("script")
    return [" ".join(str(part) for part in parts if part)]


def command_at(
    run: RecordedRun, place: Node | Parameter | None, parting: Parting, step: int, shift: int
) -> list[str]:
    """To look closer at `parting`, which `run` has at `place`, and in its own step `step` - `shift`."""
    if parting.remedy.startswith("--full"):
        first, last = (max(0, int(one) - shift) for one in parting.remedy.split()[1].split(":"))
        return command_for(run, f"--full {first}:{last} --steps {last + 1}", "again")
    if parting.remedy:
        return command_for(run, parting.remedy, "again")
    if isinstance(place, Node) and place.origin != "op":
        place = _first_reader(run, place)
    if place is None or (isinstance(place, Parameter) and place.name.startswith("<optimizer>")):
        return []
    kept = place.name if isinstance(place, Parameter) else place.address
    if kept.startswith("/"):  # outside the models, each micro-batch's call has another number
        kept = kept.rpartition("/")[0]
    return command_for(run, f"--steps {step - shift + 1} --keep {shlex.quote(kept)}", f"step{step}")


def _first_reader(run: RecordedRun, tensor: Node) -> Node | None:
    """Data and buffers are kept as the inputs of a call. The step in question may have no calls."""
    update = next((one for step in run.steps for one in run.updates(step) if one.is_full), None)
    nodes = update.nodes if update else []
    named = {at for at, one in enumerate(nodes) if (one.model, one.address) == (tensor.model, tensor.address)}
    return next((node for node in nodes if any(at in named for at, _ in node.inputs)), None)
