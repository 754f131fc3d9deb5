"""The tensors in an example and in a model's result, also where plain objects hold them."""

import copy
import numbers
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from optap.tracing import named_tensors, tensors_in
from optap_plugins.examples import Example

Convert = Callable[[torch.Tensor], torch.Tensor]


def example_tensors(example: Example) -> list[torch.Tensor]:
    """Those in tuples, lists and dicts come first, as in the saved runs of the first release."""
    plain = tensors_in(example)
    known = set(map(id, plain))
    held = {id(it): it for _, it in named_tensors(example, objects=True) if id(it) not in known}
    return [*plain, *held.values()]


def copy_example(example: Any, convert: Convert = torch.clone) -> Any:
    """A private copy of `example`, in which `convert` has made each tensor from the original."""
    if isinstance(example, torch.Tensor):
        return convert(example.detach())
    if isinstance(example, nn.utils.rnn.PackedSequence):  # its sizes stay on the host
        parts = [copy_example(part, convert) for part in example]
        return type(example)(parts[0], example.batch_sizes.clone(), *parts[2:])
    if isinstance(example, Mapping):
        return {key: copy_example(item, convert) for key, item in example.items()}
    if isinstance(example, tuple | list):
        items = [copy_example(item, convert) for item in example]
        return type(example)(*items) if hasattr(example, "_fields") else type(example)(items)
    if isinstance(example, nn.Module):
        return example
    # deepcopy takes what is in its memo as copied already.
    memo = {id(it): convert(it.detach()) for _, it in named_tensors(example, objects=True)}
    try:
        return copy.deepcopy(example, memo)  # a cache that the first run fills must be empty for the second
    except Exception:  # such as an open file, which both runs then share
        return example


def example_for(model: nn.Module, example: Example, made_for: nn.Module | None = None) -> Example:
    """A copy of `example`, in the dtype and on the device of `model` where `made_for` has others."""
    own, other = _first_float(model), None if made_for is None else _first_float(made_for)

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if own is None or other is None:
            return tensor.clone()
        device = tensor.device if own.device == other.device else own.device
        return tensor.to(device, own.dtype if tensor.dtype == other.dtype else tensor.dtype, copy=True)

    return copy_example(example, convert)  # type: ignore[no-any-return]


def _first_float(model: nn.Module) -> torch.Tensor | None:
    return next((it for it in chain(model.parameters(), model.buffers()) if it.is_floating_point()), None)


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """The tensors in a model's result, under names such as ``logits`` and ``hidden_states.3``.

    A cache is the state for the next call, in a layout that is each model's own affair, so it counts only
    if there is nothing else. The same goes for Python numbers, which may be times or counters.
    """
    found = {name or "output": it for name, it in named_tensors(result, objects=True)}
    parts = list(_parts(result, ""))
    caches = tuple(f"{path}." for path, part in parts if path and "Cache" in type(part).__name__)
    found = {name: it for name, it in found.items() if not name.startswith(caches)} or found
    return found | {
        path or "output": torch.tensor(np.asarray(part).copy())
        for path, part in parts
        if (isinstance(part, np.ndarray) and part.dtype.kind in "biufc")
        or (isinstance(part, numbers.Number) and not found)
    }


def named_numbers(result: Any) -> dict[str, object]:
    """The Python numbers in a model's result."""
    return {path or "output": part for path, part in _parts(result, "") if isinstance(part, numbers.Number)}


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """What nested mappings, tuples and lists hold, with the paths that `named_tensors` gives."""
    if isinstance(value, Mapping):
        items: Any = value.items()
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=False)
    else:
        yield path, value
        return
    for key, item in items:
        if item is not value:
            yield from _parts(item, f"{path}.{key}" if path else str(key))
