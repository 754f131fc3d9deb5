"""What backends that read ONNX have in common: the export, the weights by name, and addresses for nodes."""

import contextlib
import importlib.util
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import attrs
import cattrs
import torch
from safetensors import safe_open

import optap
from optap.runtime import Backend, Computation, Descriptor, ElementType, Executable
from optap_plugins.backends.labels import (
    ExportedCall,
    Label,
    ModuleCall,
    label_calls,
)
from optap_plugins.repro import OnnxRunner

if TYPE_CHECKING:
    import onnx

__all__ = ["Labels", "ModuleCall", "OnnxBackend", "OnnxGraph", "OnnxRunner", "bindable", "require"]

_FORMAT = 6  # raise it when onnx_export.py changes what it writes
_ROOT = "module."
_REAL = {ElementType.COMPLEX64: ElementType.FLOAT32, ElementType.COMPLEX128: ElementType.FLOAT64}
_AS_THEY_ARE = frozenset(it for it in ElementType if it and it.bits >= 8 and it not in _REAL)


def require(module: str, install: str) -> Any:
    """Import `module`, or say that ``pip install`` `install` brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise optap.PluginError(
            f"{module} cannot be imported ({error}). Run: pip install {install}"
        ) from error


@attrs.frozen(kw_only=True)
class OnnxBackend:
    """A base for backends that read ONNX. A subclass adds ``compile``, which begins with `load`.

    Options:
        dynamic_shapes: False compiles one graph with static shapes for each size.
        weights: A safetensors file that holds the weights which are offline.
        transform: A function that changes the ``onnx.ModelProto``, with its weights, or returns another.
    """

    dynamic_shapes: bool = attrs.field(default=True, validator=attrs.validators.instance_of(bool))
    weights: str | os.PathLike[str] | None = None
    transform: "Callable[[onnx.ModelProto], onnx.ModelProto | None] | None" = None

    def __attrs_post_init__(self) -> None:
        require("onnx", "onnx onnxscript")
        # onnxscript takes a second to import, which a start from the cache can do without.
        if importlib.util.find_spec("onnxscript") is None:
            raise optap.PluginError("onnxscript is not installed. Run: pip install onnxscript")

    @property
    def translation_key(self) -> str | None:
        """The same for all subclasses that leave `translate` as it is, so that they share exports."""
        if type(self).translate is not OnnxBackend.translate:
            return None
        return f"onnx {_FORMAT} {metadata.version('onnx')} {metadata.version('onnxscript')}"

    def translate(self, program: torch.export.ExportedProgram) -> bytes:
        """An ONNX model whose weights are inputs, so that it stays small whatever their size."""
        from optap_plugins.backends.onnx_export import translate

        return translate(program)

    def compile_model(
        self, model: "onnx.ModelProto", inputs: Sequence[Descriptor], weights: Sequence[Descriptor]
    ) -> Executable:
        """Compile a model that optap has not exported, for such `inputs`. The model is changed.

        It has the `weights` neither as inputs nor as initializers, so that its size has no limit.
        """
        from onnx import helper

        sizes = []
        for value, given in zip(model.graph.input, inputs, strict=True):
            if not value.type.tensor_type.HasField("shape"):
                value.CopyFrom(
                    helper.make_tensor_value_info(value.name, given.dtype, [None] * len(given.shape))
                )
            shape = (-1,) * len(given.shape) if self.dynamic_shapes else given.shape
            sizes.append(attrs.evolve(given, shape=shape, pointer=0, owner=None, offline=True))
        model.graph.input.extend(helper.make_tensor_value_info(it.name, it.dtype, it.shape) for it in weights)
        helper.set_model_props(model, {"optap.inputs": str(len(inputs)), "optap.calls": "[]"})
        named = [attrs.evolve(it, name=it.name.removeprefix(_ROOT)) for it in weights]
        computation = Computation(tuple(sizes), model.SerializeToString(), weights=tuple(named))
        return cast("Backend", self).compile(computation, named)

    def load(self, computation: Computation) -> "OnnxGraph":
        """The translation, with the computation's fixed sizes and the user's transform applied."""
        import onnx

        assert computation.translation is not None
        model = onnx.ModelProto.FromString(computation.translation)
        notes = {entry.key: entry.value for entry in model.metadata_props}
        count = int(notes["optap.inputs"])
        shapes = [it.shape for it in bindable(computation.inputs)]
        plain = all(it.quantization is None for it in computation.inputs)
        for value, shape in zip(model.graph.input[:count], shapes, strict=True) if plain else ():
            for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
                if size >= 0:
                    dim.dim_value = size
        del model.metadata_props[:]
        graph = OnnxGraph(model, count, notes["optap.calls"], self.weights)
        return graph if self.transform is None else graph._transformed(self.transform, computation.weights)


def bindable(descriptors: Sequence[Descriptor]) -> Sequence[Descriptor]:
    """One descriptor for each ONNX input or output: quantization apart, and complex numbers as pairs."""
    for descriptor in descriptors:
        if descriptor.quantization is not None or descriptor.dtype not in _AS_THEY_ARE:
            break
    else:
        return descriptors
    found = [part for descriptor in descriptors for part in descriptor.parts()]
    for index, part in enumerate(found):
        if part.dtype in _REAL:
            strides = (*(2 * stride for stride in part.strides), 1)
            found[index] = attrs.evolve(
                part, dtype=_REAL[part.dtype], shape=(*part.shape, 2), strides=strides
            )
    return found


@attrs.frozen(eq=False)
class OnnxGraph:
    """An exported model, from `OnnxBackend.load`. Its graph takes the `inputs`, and then the weights."""

    model: "onnx.ModelProto"
    _count: int
    _calls: str = attrs.field(repr=False)
    _file: str | os.PathLike[str] | None
    _own: Mapping[str, Descriptor] = attrs.field(factory=dict, repr=False)
    """The weights that a transform has changed or made."""

    @property
    def inputs(self) -> list[str]:
        return [value.name for value in self.model.graph.input[: self._count]]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.model.graph.output]

    def _transformed(self, transform: Callable[[Any], Any], weights: Sequence[Descriptor]) -> "OnnxGraph":
        from optap_plugins.backends.onnx_transform import transformed

        # Without weights, as in a computation that the engine has not made, they have no initializers.
        model, own = transformed(self.model, self.weights(weights) if weights else {}, transform, self.inputs)
        # A message keeps the memory of what has been deleted from it, and its copy does not.
        return attrs.evolve(self, model=type(model).FromString(model.SerializeToString()), own=own)

    def save(
        self,
        path: Path,
        weights: Sequence[Descriptor],
        inputs: Sequence[str],
        outputs: Sequence[str],
        axes: Mapping[tuple[int, int], str],
    ) -> None:
        """What ``Executable.save`` does: write a standard ONNX file, with the weights."""
        from optap_plugins.backends import onnx_weights

        model = onnx_weights.with_weights(self.model, self.weights(weights))
        names = dict(zip([*self.inputs, *self.outputs], [*inputs, *outputs], strict=True))
        names |= {it.name: it.name.removeprefix(_ROOT) for it in model.graph.initializer}
        onnx_weights.name_values(model.graph, names, axes)
        onnx_weights.write(model, path)

    def weights(self, source: Sequence[Descriptor] | torch.nn.Module) -> dict[str, Descriptor]:
        """For each input that is a weight, its data: contiguous, on the host. Missing ones are an error."""
        # A module does not tell which of its weights were offline, so there the file comes first.
        stored_first = isinstance(source, torch.nn.Module)
        if isinstance(source, torch.nn.Module):
            named = chain(
                source.named_parameters(remove_duplicate=False), source.named_buffers(remove_duplicate=False)
            )
            source = [Descriptor.of_tensor(tensor, name) for name, tensor in named]
        given = {weight.name: weight for weight in source}
        found, missing = {}, []
        with safe_open(self._file, "pt") if self._file else contextlib.nullcontext() as file:
            stored = set(file.keys()) if file else set()
            for value in self.model.graph.input[self._count :]:
                if value.name in self._own:
                    found[value.name] = self._own[value.name]
                    continue
                name = value.name.removeprefix(_ROOT)
                weight = given.get(name)
                if file and name in stored and (weight is None or weight.offline or stored_first):
                    tensor = file.get_tensor(name)
                    if weight and (tensor.dtype, tensor.shape) != (weight.dtype.torch_dtype, weight.shape):
                        raise optap.OptapError(
                            f"The weight {name!r} in {self._file} has another type or shape."
                        )
                elif weight is None or weight.offline:
                    missing.append(name)
                    continue
                else:
                    tensor = weight.to_tensor()
                found[value.name] = bindable([Descriptor.of_tensor(tensor.cpu().contiguous(), name)])[0]
        if missing:
            raise optap.OptapError(
                f"These weights are missing: {', '.join(missing)}. "
                "Offline ones must be in the safetensors file that the backend's option `weights` names."
            )
        return found

    def intermediates(
        self, call: ModuleCall, run: Callable[[dict[str, Descriptor], list[str]], Sequence[Descriptor] | None]
    ) -> tuple[list[Descriptor], dict[tuple[str, int], torch.Tensor]]:
        """What ``Executable.intermediates`` returns.

        ``run(weights, exposed)`` compiles and runs the model with the values `exposed` as further outputs.
        """
        labels, finals = self.label(call)._results, self.outputs
        exposed = [name for name in labels if name not in finals]
        results = list(run(self.weights(call[0]), exposed) or ())
        named, values = dict(zip([*finals, *exposed], results, strict=True)), {}
        for name, label in labels.items():
            value = named[name].to_tensor()
            value = torch.view_as_complex(value) if label.dtype.is_complex else value
            if value.shape == label.shape:
                values[label.address, label.visit] = value
        return results[: len(finals)], values

    def label(self, call: ModuleCall) -> "Labels":
        """Run `call` in PyTorch, to learn the addresses of this graph's nodes."""
        calls = cattrs.structure(json.loads(self._calls), list[ExportedCall])
        paired = label_calls(calls, call)
        by_origin = {node: index for index, each in enumerate(calls) for node in each.nodes}
        places: dict[str, dict[str, Any]] = {}
        for node in self.model.graph.node:
            if (index := by_origin.get(node.doc_string or node.output[0])) is not None:
                place: dict[str, Any] = {"module": calls[index].module}
                if index in paired:
                    place = {"address": paired[index][0].address, "visit": paired[index][0].visit}
                places |= dict.fromkeys([node.name, *node.output], place)
        computed = {name for node in self.model.graph.node for name in node.output}
        results = {name: label for label, name in paired.values() if name is not None and name in computed}
        return Labels(places, dict(sorted(results.items(), key=lambda item: item[1].order)))


@attrs.frozen(eq=False)
class Labels:
    """The addresses of a graph's nodes and values. `OnnxGraph.label` makes it, for a backend's profile."""

    _places: dict[str, dict[str, Any]]
    _results: dict[str, Label]  # by the name of the value that holds an operator's result

    @property
    def values(self) -> dict[tuple[str, int], str]:
        """For each address and visit that has one, the name of the value that holds its result."""
        return {(label.address, label.visit): name for name, label in self._results.items()}

    def locate(self, *names: str) -> dict[str, Any]:
        """The ``address`` and ``visit``, or else the ``module``, of the first name that is known.

        Runtimes name the nodes that they make by adding to the name of a node or a value.
        """
        for name in names:
            ends = [len(name), *(match.start() for match in re.finditer(r"[/_.:](?!\d)", name))]
            for end in sorted(ends, reverse=True):
                if name[:end] in self._places:
                    return self._places[name[:end]]
        return {}
