"""Save one call as safetensors and JSON, and run a call again: from its file, or in a wider type."""

import contextlib
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.overrides import get_overridable_functions, resolve_name

import optap
from optap.tracing import tensors_in
from optap_plugins.features.nonfinite.calls import Operation
from optap_plugins.features.nonfinite.values import Held, dtype_name

FOLDER = "nonfinite"
_KEY = "optap.call"


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    """torch's own operators by name. A file can name no other code."""
    functions = itertools.chain.from_iterable(get_overridable_functions().values())
    return {name: function for function in functions if (name := resolve_name(function))}


def _encode(value: Any, inputs: list[Held]) -> Any:
    match value:
        case Held():
            return {"tensor": inputs.index(value)}
        case None | bool() | int() | str():
            return value
        case float():
            return {"float": repr(float(value))}
        case list():
            return [_encode(item, inputs) for item in value]
        case tuple():
            return {"tuple": _encode(list(value), inputs)}
        case slice():
            return {"slice": _encode([value.start, value.stop, value.step], inputs)}
        case torch.dtype() | torch.memory_format() | torch.layout():
            return {"torch": str(value).removeprefix("torch.")}
        case torch.device():
            return {"device": str(value)}
    return {"ellipsis": None} if value is ... else {"unsaved": type(value).__name__}


def _decode(value: Any, tensors: dict[str, torch.Tensor], device: torch.device) -> Any:
    match value:
        case list():
            return [_decode(item, tensors, device) for item in value]
        case {"tensor": place}:
            return tensors[f"input.{place}"]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(_decode(items, tensors, device))
        case {"slice": items}:
            return slice(*_decode(items, tensors, device))
        case {"torch": name} if isinstance(
            vars(torch).get(name), torch.dtype | torch.memory_format | torch.layout
        ):
            return getattr(torch, name)
        case {"device": _}:
            return device
        case {"ellipsis": _}:
            return ...
        case dict():
            raise ValueError(f"an argument could not be saved: {value}")
    return value


def save(call: Operation, folder: Path, *, backward: bool) -> str:
    """Write the call's inputs, and return the file's path within the run folder."""
    helds = {f"input.{place}": held for place, held in enumerate(call.inputs)}
    if backward:
        helds |= {f"gradient.{place}": held for place, held in call.gradients.items()}
    if not all(held.is_intact for held in helds.values()):
        raise ValueError("one of them is not dense, or has been overwritten since")
    args, kwargs = call.arguments
    facts = {
        "version": 1,
        "address": call.address,
        "function": resolve_name(call.func) or call.op,
        "args": _encode(list(args), call.inputs),
        "kwargs": {key: _encode(value, call.inputs) for key, value in kwargs.items() if key != "out"},
        "autocast": call.autocast and dtype_name(call.autocast),
        "needs_grad": list(call.needs_grad) if backward else [],
    }
    label = re.sub(r"[^A-Za-z0-9_.]+", "-", call.address)[-120:].strip("-.")
    stem = f"step{call.tap.current_step}-r{call.tap.rank or 0}-{label}"
    paths = (folder / FOLDER / f"{stem}{f'-{n}' * (n > 1)}.safetensors" for n in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    path.parent.mkdir(parents=True, exist_ok=True)
    # Copies, since safetensors refuses views that share memory or have strides of their own.
    dense = {
        name: held.tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, held in helds.items()
        if held.tensor is not None
    }
    safetensors.torch.save_file(dense, path, {_KEY: json.dumps(facts)})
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
        with safetensors.safe_open(file, "pt") as opened:
            facts = json.loads((opened.metadata() or {})[_KEY])
            tensors = {name: opened.get_tensor(name).to(device, copy=True) for name in opened.keys()}  # noqa: SIM118
        if dtype is not None:
            tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}
        leaves = {
            f"input.{place}": tensors[f"input.{place}"].requires_grad_() for place in facts["needs_grad"]
        }
        with torch.enable_grad():  # an in-place operator cannot write to a leaf
            tensors |= {name: leaf.clone() for name, leaf in leaves.items()}
        args = _decode(facts["args"], tensors, device)
        kwargs = {key: _decode(value, tensors, device) for key, value in facts["kwargs"].items()}
        name, autocast = (
            facts["function"],
            _decode(facts["autocast"] and {"torch": facts["autocast"]}, {}, device),
        )
    except (OSError, safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise optap.OptapError(f"{file} holds no call that can be replayed: {error!r}.") from error
    if name not in _functions():
        raise optap.OptapError(
            f"{file} is a call of {name}, which is not one of torch's own operators on tensors. "
            "Read its inputs with safetensors.torch.load_file, and call it yourself."
        )
    with torch.set_grad_enabled(bool(leaves)):
        with torch.autocast(device.type, autocast, enabled=autocast is not None and dtype is None):
            result = _functions()[name](*args, **kwargs)
    result = args[0] if result is None else result
    if not leaves:
        return result
    outputs = {f"gradient.{place}": output for place, output in enumerate(tensors_in(result))}
    used = [key for key in outputs if key in tensors]
    gradients = [tensors[key].to(outputs[key].dtype) for key in used]
    return torch.autograd.grad(
        [outputs[key] for key in used], list(leaves.values()), gradients, allow_unused=True
    )


def wide_amax(call: Operation) -> float | None:
    """The largest magnitude in the call's result when it is computed in float64, if that is finite."""
    if call.op.removesuffix("_") in ("half", "bfloat16", "float", "to", "type", "type_as", "copy"):
        ends = [abs(end) for held in call.operands if held.is_finite for end in held.range or ()]
        return max(ends, default=None)
    results = _again(call, lambda tensor: tensor.to(torch.float64, copy=True), torch.float64)
    ends = [result.abs().max().item() for result in results if result.numel()]
    return float(max(ends)) if ends and all(map(math.isfinite, ends)) else None


def fails_without_infinities(call: Operation) -> bool:
    """Whether the result is still not finite when zeros stand in for the infinities in the inputs."""
    results = _again(call, lambda tensor: tensor.nan_to_num(math.nan, 0, 0))
    return not all(result.isfinite().all() for result in results)


def _again(
    call: Operation, convert: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype | None = None
) -> list[torch.Tensor]:
    """The call's results on the copies that `convert` makes of its floats; none if it cannot run again."""
    # Anything else may have effects, such as a collective that the other ranks would not join.
    if resolve_name(call.func) not in _functions() or not all(held.is_intact for held in call.inputs):
        return []
    devices = {held.tensor.device for held in call.inputs if held.tensor is not None}
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def fill(value: Any) -> Any:
        if isinstance(value, Held) and value.tensor is not None:
            return convert(value.tensor) if value.tensor.is_floating_point() else value.tensor.clone()
        if type(value) in (list, tuple):
            return type(value)(map(fill, value))
        return dtype if dtype and isinstance(value, torch.dtype) and value.is_floating_point else value

    args, kwargs = call.arguments
    # It is only a hint: a device may lack float64, or the memory.
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError), torch.no_grad():
        args = fill(args)
        options = {key: fill(value) for key, value in kwargs.items() if key not in ("out", "generator")}
        others = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
            result = call.func(*args, **options)
        return tensors_in(args[0] if result is None else result)
    return []
