"""Call an ONNX file as the PyTorch model that it was exported from is called."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

import optap
from optap_plugins.backends.onnx_runtime import cpu_session
from optap_plugins.examples import Example, split_example
from optap_plugins.offload.flattening.flat_module import FlatModule, Signature
from optap_plugins.offload.flattening.values import build


class CallForm:
    """The structure of the exported call's arguments and result. It turns them into arrays and back."""

    def __init__(self, model: nn.Module, example: Example, inputs: Sequence[str]) -> None:
        self._signature, self._inputs = Signature(model), inputs
        args, kwargs = split_example(example)
        written, parts = self._signature.flatten(args, kwargs)
        self._arguments, order = self._signature.canonical(written)
        flat = FlatModule(model, self._arguments, written, len(args))
        self._result = flat.isolated().probe([parts[index] for index in order])[0]

    def feed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, numpy.ndarray]:
        written, parts = self._signature.flatten(args, kwargs)
        arguments, order = self._signature.canonical(written)
        if arguments != self._arguments:
            given, exported = (", ".join(name for name, _ in it) for it in (arguments, self._arguments))
            raise optap.OptapError(
                f"The ONNX model was exported for a call with ({exported}), and this call has ({given})"
                f"{', in another form' if given == exported else ''}. All batches must have one form."
            )
        arrays = (parts[index].contiguous().numpy(force=True) for index in order)
        return dict(zip(self._inputs, arrays, strict=True))

    def result(self, arrays: Sequence[numpy.ndarray]) -> Any:
        return build(self._result, map(torch.from_numpy, arrays))


class OnnxModule(nn.Module):
    """An ONNX Runtime session that stands in for a PyTorch model. It has no parameters and no gradient."""

    def __init__(self, path: Path, form: CallForm) -> None:
        super().__init__()
        self._session, self._form = cpu_session(path), form

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._form.result(self._session.run(None, self._form.feed(args, kwargs)))
