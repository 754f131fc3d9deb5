"""Give the tensor arguments of a call their roles: ``activation``, ``weight`` or ``other``.

A weight is a parameter, or a cast or a view of one. A tensor's place is its position in ``call.tensors``.
"""

import weakref
from typing import Any

import torch
from torch import nn

from optap import _torch
from optap.tracing._rules import OpInfo
from optap.tracing._state import ForwardPass, Weights
from optap.tracing._tensor_tree import tensors_in


def remember_weight(forward: ForwardPass, result: Any, parameter: torch.Tensor, source: torch.Tensor) -> None:
    """Note that `result`, a cast or a view of `source`, stands for `parameter` in this forward pass."""
    if isinstance(result, torch.Tensor) and result is not parameter and result is not source:
        part = () if source is parameter else part_of(source, forward.weights)
        forward.weights[id(result)] = weakref.ref(result), weakref.ref(parameter), part


def part_of(weight: torch.Tensor, known: Weights) -> tuple[object, ...]:
    """A key that tells the slices of one parameter apart, such as the weights of several experts.

    It lists the offset and size of each view on the way, since a cast in between makes offsets start at 0.
    """
    dense = type(weight) is torch.Tensor and weight.layout is torch.strided and not weight.is_nested
    if not dense or _torch.is_transformed():
        return ()
    base = _torch.base_of(weight)
    # From the base on, since DataParallel's copy of a parameter lies anywhere in a buffer of many.
    start = base.storage_offset() if type(base) in (torch.Tensor, nn.Parameter) and base is not None else 0
    here = weight.storage_offset() - start, weight.numel()
    for candidate in (weight, base):
        if (made := known.get(id(candidate))) is not None and made[0]() is candidate and made[2]:
            return made[2] if made[2][-1] == here else (*made[2], here)
    return (here,)


def known_parameter(tensor: torch.Tensor, forward: ForwardPass, owner: nn.Module) -> torch.Tensor | None:
    """The parameter that `tensor` is, is a view of, or was made from where the mode could see."""
    for candidate in (tensor, _torch.base_of(tensor)):
        if candidate is None:
            break
        if type(candidate) is not torch.Tensor and isinstance(candidate, nn.Parameter):
            return candidate
        made = forward.weights.get(id(candidate))
        if made is not None and made[0]() is candidate:
            return made[1]()
        for parameter in _torch.own_parameters(owner).values():
            if parameter is candidate:
                return candidate
    if torch.is_inference_mode_enabled() and tensor.layout is torch.strided and not _torch.is_transformed():
        # A view of a parameter that was made in inference mode does not know its base.
        for parameter in _torch.own_parameters(owner).values():
            dense = type(parameter) is nn.Parameter and parameter.layout is torch.strided
            if parameter is not None and dense and _torch.shares_memory(parameter, tensor):
                return parameter
    return None


def parameter_of(tensor: torch.Tensor, forward: ForwardPass, owner: nn.Module) -> torch.Tensor | None:
    """As `known_parameter`, with slower checks for weights that were made where the mode was off."""
    if (found := known_parameter(tensor, forward, owner)) is not None:
        return found
    if id(vars(owner).get("weight")) == id(tensor):  # computed by the hook of pruning or of weight_norm
        return tensor
    # A cast made in a module without hooks shows only in the autograd graph.
    base = _torch.base_of(tensor)
    node = (tensor if base is None else base).grad_fn
    while _torch.is_cast_node(node):
        node = node.next_functions[0][0]  # type: ignore[union-attr]
    leaf = _torch.leaf_of(node)
    return leaf if isinstance(leaf, nn.Parameter) else None


def candidates(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, int]]:
    """The keyword and the place in ``tensors_in((args, kwargs))`` of each argument that can have a role."""
    if op.inputs is None:
        count = len(tensors_in(args))
        found = [("", place) for place in range(count)]
        for keyword, value in kwargs.items():
            size = len(tensors_in(value))
            found += [(keyword, count + offset) for offset in range(size) if keyword != "out"]
            count += size
        return found
    places: dict[int | str, range] = {}
    count = 0
    keyed: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for key, value in keyed:
        size = 1 if isinstance(value, torch.Tensor) else len(tensors_in(value))
        places[key] = range(count, count + size)
        count += size
    return [
        (keyword, place)
        for keyword, position in op.inputs.items()
        for place in places.get(position, places.get(keyword, ()))
    ]


def assign(op: OpInfo, found: list[tuple[str, int]], is_weight: dict[int, bool]) -> dict[str, int]:
    """The place of the argument in each role, given the `candidates` and which of them are weights."""
    weights = [place for _, place in found if is_weight[place]]
    others = [place for _, place in found if not is_weight[place]]
    roles = {}
    if weights:
        named = [place for keyword, place in found if keyword == "weight" and is_weight[place]]
        roles["weight"] = named[0] if named else weights[-1 if op.gemm else 0]
        if op.gemm and len(weights) == 2:  # learned queries, or the factors of a low-rank weight
            others = [place for place in weights if place != roles["weight"]]
    names = {
        place: name for name, place in (*roles.items(), *zip(("activation", "other"), others, strict=False))
    }
    return {names[place]: place for _, place in found if place in names}  # in the order of the arguments
