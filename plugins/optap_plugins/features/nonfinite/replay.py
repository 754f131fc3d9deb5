"""Save one call as safetensors and JSON, and run a call again: from its file, or in a wider type."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import optap
from optap.tracing import tensors_in
from optap_plugins.capture import CapturedCall, load_tensors, save_tensors
from optap_plugins.capture.tensor_store import file_label
from optap_plugins.features.nonfinite.calls import Operation

FOLDER = "nonfinite"
_KEY = "optap.call"


def save(call: Operation, folder: Path, *, backward: bool) -> str:
    """Write the call's inputs, and return the file's path within the run folder."""
    snapshots = {f"input.{place}": snapshot for place, snapshot in enumerate(call.arguments)}
    if backward:
        snapshots |= {f"gradient.{place}": snapshot for place, snapshot in call.gradients.items()}
    tensors = {
        name: snapshot.tensor
        for name, snapshot in snapshots.items()
        if snapshot.tensor is not None and snapshot.is_intact
    }
    if len(tensors) < len(snapshots):
        raise ValueError("one of them is not dense, or has been overwritten since")
    facts = call.captured.encode() | {"needs_grad": list(call.needs_grad) if backward else []}
    stem = f"step{call.tap.current_step}-r{call.tap.rank or 0}-{file_label(call.address)}"
    paths = (folder / FOLDER / f"{stem}{f'-{n}' * (n > 1)}.safetensors" for n in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    save_tensors(path, tensors, {_KEY: json.dumps(facts)})
    return path.relative_to(folder).as_posix()


def replay_call(
    file: str | os.PathLike[str], *, dtype: torch.dtype | None = None, device: torch.device | str = "cpu"
) -> Any:
    """Run the one call that a finding saved, without the model.

    Args:
        file: The finding's ``file``, under the run folder.
        dtype: Cast the floating-point inputs to this type, and leave autocast off.
        device: Where to run it.

    Returns:
        The operator's result. For a finding in backward, the gradients of those inputs that had one.
    """
    device = torch.device(device)
    try:
        stored, metadata = load_tensors(file)
    except optap.OptapError as error:
        raise optap.OptapError(f"{file} holds no call that can be replayed: {error.__cause__}.") from error
    try:
        facts = json.loads(metadata[_KEY])
        tensors = {name: tensor.to(device) for name, tensor in stored.items()}
        if dtype is not None:
            tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}
        inputs = [
            tensors[f"input.{place}"] for place in range(sum(it.startswith("input.") for it in tensors))
        ]
        leaves = [inputs[place].requires_grad_() for place in facts["needs_grad"]]
        captured = CapturedCall.decode(facts)
    except (LookupError, ValueError, TypeError) as error:
        raise optap.OptapError(f"{file} holds no call that can be replayed: {error!r}.") from error
    except optap.OptapError as error:
        raise optap.OptapError(
            f"{file} holds no call that can be replayed. {error} "
            "Read its inputs with safetensors.torch.load_file, and call the operator yourself."
        ) from error
    with torch.set_grad_enabled(bool(leaves)):
        result = captured.replay(inputs, dtype=dtype, device=device)
    if not leaves:
        return result
    outputs = {f"gradient.{place}": output for place, output in enumerate(tensors_in(result))}
    used = [key for key in outputs if key in tensors]
    gradients = [tensors[key].to(outputs[key].dtype) for key in used]
    return torch.autograd.grad([outputs[key] for key in used], leaves, gradients, allow_unused=True)


def wide_amax(call: Operation) -> float | None:
    """The largest magnitude in the call's result when it is computed in float64, if that is finite."""
    if call.like.removesuffix("_") in ("half", "bfloat16", "float", "to", "type", "type_as", "copy"):
        ends = [abs(end) for snapshot in call.operands if snapshot.is_finite for end in snapshot.range or ()]
        return max(ends, default=None)
    results = _replayed(call, torch.Tensor.double, torch.float64)
    if not results and any(it.tensor is not None and not it.tensor.is_cpu for it in call.arguments):
        # The device lacks float64, or the memory.
        results = _replayed(call, torch.Tensor.double, torch.float64, on_host=True)
    ends = [result.abs().max().item() for result in results if result.numel()]
    return float(max(ends)) if ends and all(map(math.isfinite, ends)) else None


def fails_without_infinities(call: Operation) -> bool:
    """Whether the result is still not finite when zeros stand in for the infinities in the inputs."""
    results = _replayed(call, lambda tensor: tensor.nan_to_num(math.nan, 0, 0))
    return not all(result.isfinite().all() for result in results)


def _replayed(
    call: Operation,
    convert: Callable[[torch.Tensor], torch.Tensor],
    dtype: torch.dtype | None = None,
    *,
    on_host: bool = False,
) -> list[torch.Tensor]:
    """The call's results on the copies that `convert` makes of its floats; none if it cannot run again."""
    # Anything else may have effects, such as a collective that the other ranks would not join.
    if not call.captured.is_torch_operator or (tensors := call.intact_arguments()) is None:
        return []
    captured = call.captured.map_options(
        lambda _, it: dtype if dtype and isinstance(it, torch.dtype) and it.is_floating_point else it
    )
    # It is only a hint: an operator may lack a kernel for the dtype, or the memory.
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError), torch.no_grad():
        # Copies, since an operator may write to a tensor without saying so.
        device = torch.device("cpu") if on_host else None
        copies = [it.to(device, copy=True) for it in tensors]
        copies = [convert(it) if it.is_floating_point() else it for it in copies]
        return tensors_in(captured.replay(copies, device=device))
    return []
