"""Call an ONNX file as the PyTorch model that it was exported from is called."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import onnx
import torch
from torch import nn

import optap
from optap_plugins.backends.onnx_runtime import cpu_session
from optap_plugins.examples import Example, split_example
from optap_plugins.offload.flattening.flat_module import FlatModule, Signature
from optap_plugins.offload.flattening.values import build


class CallForm:
    """The structure of the exported call's arguments and result. It turns them into arrays and back."""

    def __init__(self, model: nn.Module, example: Example, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        self._signature = Signature(model)
        self._shapes = {
            it.name: [dim.dim_param or dim.dim_value for dim in it.type.tensor_type.shape.dim]
            for it in inputs
        }
        args, kwargs = split_example(example)
        written, parts = self._signature.flatten(args, kwargs)
        self._arguments, order = self._signature.canonical(written)
        flat = FlatModule(model, self._arguments, written, len(args))
        self._result = flat.isolated().probe([parts[index] for index in order])[0]

    def feed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, numpy.ndarray]:
        tensors = self._tensors(args, kwargs)
        if misfit := self._misfit(tensors):
            raise optap.OptapError(
                f"{misfit} Beside the batch size and the sequence length, a size is free if it varies among "
                "the batches that are tuned on, and torch.export can leave it so."
            )
        return {name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}

    def takes(self, batch: Example) -> bool:
        """Whether the batch has the sizes that are fixed in the file."""
        return not self._misfit(self._tensors(*split_example(batch)))

    def _misfit(self, tensors: Mapping[str, torch.Tensor]) -> str:
        for name, shape in self._shapes.items():
            sizes = tensors[name].shape
            pairs = zip(shape, sizes, strict=False)
            if len(shape) != len(sizes) or any(isinstance(it, int) and it != size for it, size in pairs):
                return (
                    f"The ONNX model takes {name} in the shape ({', '.join(map(str, shape))}), "
                    f"and this call has {tuple(sizes)}."
                )
        return ""

    def _tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        written, parts = self._signature.flatten(args, kwargs)
        arguments, order = self._signature.canonical(written)
        if arguments != self._arguments:
            given, exported = (", ".join(name for name, _ in it) for it in (arguments, self._arguments))
            raise optap.OptapError(
                f"The ONNX model was exported for a call with ({exported}), and this call has ({given})"
                f"{', in another form' if given == exported else ''}. All batches must have one form."
            )
        return dict(zip(self._shapes, (parts[index] for index in order), strict=True))

    def result(self, arrays: Sequence[numpy.ndarray]) -> Any:
        return build(self._result, map(torch.from_numpy, arrays))


class OnnxModule(nn.Module):
    """An ONNX Runtime session that stands in for a PyTorch model. It has no parameters and no gradient."""

    def __init__(self, path: Path, form: CallForm) -> None:
        super().__init__()
        self._session, self._form = cpu_session(path), form

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._form.result(self._session.run(None, self._form.feed(args, kwargs)))
