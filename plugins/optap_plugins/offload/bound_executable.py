"""One run of a backend at one set of shapes. This is the hot path, so most is worked out in advance."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from optap import ConfigError, OptapError, suggest
from optap.provisional import dense_strides
from optap.runtime import BackendError, Cancellation, Descriptor, ElementType
from optap_plugins.offload.batching.axes import Shapes, shapes_of
from optap_plugins.offload.export.compilation import Compilation
from optap_plugins.offload.export.sharing import backend_error
from optap_plugins.offload.flattening.flat_module import Parts
from optap_plugins.offload.flattening.values import TENSOR, descriptors, tensors

# What `inspect` and `profile` call in place of `Executable.run`. Its arguments are the executable, the
# descriptors of the inputs and of the outputs, and the inputs as tensors.
RunOverride = Callable[
    [Any, Sequence[Descriptor], Sequence[Descriptor] | None, Parts], Sequence[Descriptor] | None
]


def output_bounds(compilation: Compilation, *, strict: bool) -> dict[int, tuple[int, ...]]:
    """The shapes in ``output_shapes``, by the output's index. With `strict`, an unknown name is an error."""
    names, found = compilation.output_names, {}
    values = [name for name, _ in compilation.outputs]
    for key, shape in compilation.options.output_shapes.items():
        name = values[key] if isinstance(key, int) and -len(values) <= key < len(values) else str(key)
        if name in names:
            found[names.index(name)] = tuple(shape)
        elif strict:
            raise ConfigError(f"output_shapes names {key!r}, which is no output.{suggest(name, values)}")
    return found


def _fields(name: str, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> tuple[Any, ...]:
    return name, ElementType.of(dtype), shape, dense_strides(shape), device.type, device.index or 0


def _describe(fields: Sequence[tuple[Any, ...]], parts: Parts) -> list[Descriptor]:
    return [
        Descriptor(name, dtype, shape, strides, part.data_ptr(), part, memory, index)
        for (name, dtype, shape, strides, memory, index), part in zip(fields, parts)  # noqa: B905
    ]


class BoundExecutable:
    """A backend's executable, with the descriptors and output buffers for one set of input shapes.

    A `BatchPlan` has one for each size at which it runs. With `trimmed`, the plan will cut padding off the
    outputs, so their shapes are inferred even for a backend that allocates them itself.
    """

    def __init__(self, compilation: Compilation, parts: Parts, shapes: Shapes, *, trimmed: bool) -> None:
        self._compilation = compilation
        backend = compilation.options.backend
        translation = compilation.translation(parts, shapes)
        self.formulas = translation.formulas if translation else None
        self._bounds = output_bounds(compilation, strict=False)
        self._takes_strides = getattr(backend, "takes_strides", False)
        allocates = getattr(backend, "allocates_outputs", False)
        self.shapes = compilation.output_shapes(parts, shapes) if trimmed or not allocates else None
        if self.shapes is not None:
            self._check_bounds(self.shapes)
        self._compiled = compilation.compiled(parts, shapes, translation)
        self.executable = self._compiled.executable
        self._input_fields = self._output_fields = self._buffers = None
        if all(leaf is TENSOR for _, leaf in compilation.inputs) and not self._takes_strides:
            described = zip(compilation.input_names, parts, shapes, strict=True)
            self._input_fields = [_fields(name, it.dtype, shape, it.device) for name, it, shape in described]
        if self.shapes is not None and not allocates:
            outputs = list(zip(compilation.output_names, compilation.output_kinds, self.shapes, strict=True))
            self._buffers = [(shape, dtype, device) for _, (dtype, device), shape in outputs]
            if all(leaf is TENSOR for _, leaf in compilation.outputs):
                self._output_fields = [
                    _fields(name, dtype, shape, at) for name, (dtype, at), shape in outputs
                ]

    def _check_bounds(self, shapes: Shapes) -> None:
        for index, bound in self._bounds.items():
            if len(bound) != len(shapes[index]) or any(map(int.__gt__, shapes[index], bound)):
                raise OptapError(
                    f"The output {self._compilation.output_names[index]!r} has the shape {shapes[index]}, "
                    f"which exceeds its bound {bound}. Raise the bound in output_shapes."
                )

    def _allocate(
        self, index: int, shape: tuple[int, ...], dtype: torch.dtype, at: torch.device
    ) -> torch.Tensor:
        memory = torch.empty(math.prod(self._bounds.get(index, shape)), dtype=dtype, device=at)
        return memory[: math.prod(shape)].view(shape)

    def run(self, parts: Parts, cancel: Cancellation | None, override: RunOverride | None = None) -> Parts:
        compilation = self._compilation
        for part in parts:
            if not (self._takes_strides or part.is_contiguous()) or part.is_conj() or part.is_neg():
                parts = [it.contiguous().resolve_conj().resolve_neg() for it in parts]
                break
        if self._input_fields is None:
            inputs = descriptors(compilation.inputs, parts)
        else:
            inputs = _describe(self._input_fields, parts)
        # Each run gets new buffers, so an earlier result never changes and a cancelled run can do no harm.
        buffers: list[torch.Tensor] = []
        outputs = None
        if self._buffers is not None:
            if self._bounds:
                buffers = [self._allocate(index, *it) for index, it in enumerate(self._buffers)]
            else:
                buffers = [torch.empty(shape, dtype=dtype, device=at) for shape, dtype, at in self._buffers]
            if self._output_fields is None:
                outputs = descriptors(compilation.outputs, buffers)
            else:
                outputs = _describe(self._output_fields, buffers)
        try:
            if override is None:
                returned = self.executable.run(inputs, outputs, cancel)
            else:
                returned = override(self.executable, inputs, outputs, parts)
        except OptapError:
            raise
        except Exception as error:
            raise backend_error(compilation.options, f"run {compilation.name}", error) from error
        return buffers if returned is None and outputs is not None else self._accept(returned or ())

    def _accept(self, returned: Sequence[Descriptor]) -> Parts:
        """Check the outputs that a backend allocated itself, and return them as tensors."""
        compilation = self._compilation
        found = tensors(returned)
        # Some backends, such as those that read ONNX, return complex numbers as pairs of reals.
        for index, (dtype, _) in enumerate(compilation.output_kinds[: len(found)]):
            if dtype.is_complex and not found[index].is_complex():
                found[index] = torch.view_as_complex(found[index])
        got, expected = [it.dtype for it in found], [dtype for dtype, _ in compilation.output_kinds]
        if got != expected or self.shapes not in (None, shapes_of(found)):
            raise BackendError(
                f"{compilation.options.backend_name} returned {got} of shapes {shapes_of(found)} for "
                f"{compilation.name}, in place of {expected} of shapes {self.shapes or 'unknown'}."
            )
        self._check_bounds(shapes_of(found))
        return [it.to(device) for it, (_, device) in zip(found, compilation.output_kinds, strict=True)]
