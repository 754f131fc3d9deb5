"""Which tensor of the example goes to which input of the file, and how an output is set beside a result."""

import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import torch
from torch import nn

import optap
from optap.runtime import ElementType
from optap.tracing import named_tensors
from optap_plugins.analysis.comparison.distance import distance
from optap_plugins.analysis.comparison.onnx_file.graph import Graph, is_torch_type, type_name
from optap_plugins.analysis.comparison.onnx_file.running import Tensors
from optap_plugins.capture.tensors import dtype_name
from optap_plugins.examples import Example, split_example

_MOST_BINDINGS = 6


def example_values(model: nn.Module, example: Example) -> Tensors:
    """The example's tensors and numbers under the names of `forward`'s parameters, and in their order."""
    args, kwargs = split_example(example)
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # a scripted or built-in function
        parameters = []
    names = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    given = {names[at] if at < len(names) else f"args_{at}": it for at, it in enumerate(args)}
    given |= {it.name: kwargs[it.name] for it in parameters if it.name in kwargs} | kwargs
    found = {name: it.detach().cpu() for name, it in named_tensors(given, objects=True)}
    return found | {name: torch.tensor(it) for name, it in given.items() if isinstance(it, int | float)}


def bindings(graph: Graph, given: Tensors, path: Path) -> list[dict[str, str]]:
    """The ways to give each input of the file one of the `given` values, the likeliest first.

    Equal names go together. The others may go wherever they fit, in their order at first.
    """
    by_name = {_plain(name): name for name in given}
    named = {it.name: by_name[_plain(it.name)] for it in graph.inputs if _plain(it.name) in by_name}
    for value in graph.inputs:
        if value.name in named and not _fits(given[named[value.name]], value):
            raise _mismatch(graph, given, path, f"The example does not fit the input {value.name!r}")
    left = [it for it in graph.inputs if it.name not in named]
    free = [name for name in given if name not in named.values()]
    fitting = [[name for name in free if _fits(given[name], value)] for value in left]
    found = [
        named | {value.name: name for value, name in zip(left, choice, strict=True)}
        for choice in itertools.islice(_choices(fitting, ()), _MOST_BINDINGS)
    ]
    if not found:
        value = next((it for it, names in zip(left, fitting, strict=True) if not names), left[-1])
        raise _mismatch(graph, given, path, f"The example has nothing that fits the input {value.name!r}")
    return found


def _choices(fitting: list[list[str]], taken: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    rest = fitting[len(taken) :]
    if not rest:
        yield taken
    # Without this test, too few tensors of one kind would be tried in every order.
    elif all(len(set(names) - set(taken)) >= rest.count(names) for names in rest):
        for name in rest[0]:
            if name not in taken:
                yield from _choices(fitting, (*taken, name))


def feeds_of(graph: Graph, given: Tensors, binding: Mapping[str, str]) -> Tensors:
    """The inputs of the file, in the dtypes that it declares."""
    return {it.name: given[binding[it.name]].to(_dtype(it), copy=True) for it in graph.inputs}


def _plain(name: str) -> str:
    return name.replace(".", "_")


def _dtype(value: onnx.ValueInfoProto) -> torch.dtype | None:
    element = value.type.tensor_type.elem_type
    return ElementType(element).torch_dtype if is_torch_type(element) else None


def _fits(tensor: torch.Tensor, value: onnx.ValueInfoProto) -> bool:
    if (dtype := _dtype(value)) is None:
        return False
    if not (dtype.is_floating_point and tensor.is_floating_point()):
        # A mask may be of any type, but no other float is an integer.
        is_mask = bool(((tensor == 0) | (tensor == 1)).all())
        if not (is_mask or dtype.is_floating_point == tensor.is_floating_point()):
            return False
        if not torch.equal(tensor.to(dtype).to(tensor.dtype), tensor):
            return False
    if not value.type.tensor_type.HasField("shape"):
        return True
    dims = value.type.tensor_type.shape.dim
    return len(dims) == tensor.dim() and all(
        dim.dim_value <= 0 or dim.dim_value == size for dim, size in zip(dims, tensor.shape, strict=True)
    )


def _mismatch(graph: Graph, given: Tensors, path: Path, what: str) -> optap.ConfigError:
    def declared(value: onnx.ValueInfoProto) -> str:
        kind = value.type.tensor_type
        sizes = ", ".join(str(it.dim_value or it.dim_param or "?") for it in kind.shape.dim)
        return (
            f"{value.name} ({type_name(kind.elem_type)} [{sizes}])"
            if kind.elem_type
            else f"{value.name} (no tensor)"
        )

    has = [f"{name} ({dtype_name(it.dtype)} {list(it.shape)})" for name, it in given.items()]
    return optap.ConfigError(
        f"{what} of {path}. The file takes {_listed([declared(it) for it in graph.inputs])}. "
        f"The example has {_listed(has)}."
    )


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - 8:,} more" if len(items) > 8 else ""
    return ", ".join(items[:8]) + more or "nothing"


def shaped_like(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Exporters add and drop axes of size 1, and have complex numbers as pairs."""
    if expected.is_complex() and got.shape == (*expected.shape, 2):
        return torch.view_as_complex(got.contiguous())
    return got.reshape(expected.shape) if got.squeeze().shape == expected.squeeze().shape else got


def error_of(got: torch.Tensor, expected: torch.Tensor) -> float:
    found = distance(shaped_like(got, expected), expected)
    return math.inf if found is None else found.rel_l2
