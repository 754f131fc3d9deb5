"""ONNX Runtime, with inputs and outputs bound by pointer."""

import functools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy
import torch

import optap
from optap.runtime import Cancellation, Computation, Descriptor, ElementType
from optap_plugins.backends.labels import ModuleCall
from optap_plugins.backends.onnx_graph import OnnxBackend, OnnxGraph, bindable, require
from optap_plugins.files import temporary_folder
from optap_plugins.repro import OnnxRunner, onnx_runtime

__all__ = ["OnnxRuntime"]

Provider = str | tuple[str, Mapping[str, Any]]

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_IN_GPU_BUILD = (_CUDA, "TensorrtExecutionProvider")
# The two packages install the same module, so the one must go before the other comes.
_INSTALL_GPU = "Run: pip uninstall onnxruntime && pip install onnxruntime-gpu."
_FATAL_ONLY = 4  # errors come as exceptions, and need not be logged as well
# An empty tensor has no address, and ONNX Runtime refuses a null pointer.
_NOWHERE = numpy.zeros(8, numpy.int64)


def _runtime() -> Any:
    # Recent builds send usage data from the moment that they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = require("onnxruntime", "onnxruntime onnx onnxscript")
    runtime.disable_telemetry_events()
    return runtime


def _session_options(threads: int) -> Any:
    options = _runtime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    # Threads that spin on after a run take the cores from the PyTorch code that follows.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def cpu_session(path: Path) -> Any:
    """An ordinary session for an ONNX file, on as many threads as torch uses."""
    return _runtime().InferenceSession(str(path), _session_options(torch.get_num_threads()), providers=[_CPU])


def _providers(given: str | Sequence[Provider] | None) -> tuple[Provider, ...] | None:
    if given is None:
        return None
    return (
        (given,)
        if isinstance(given, str)
        else tuple(it if isinstance(it, str) else (it[0], it[1]) for it in given)
    )


def _name(provider: Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


def _with_defaults(provider: Provider, gpus: Sequence[int]) -> Provider:
    """Left alone, the CUDA provider takes the first GPU, and rounds float32 factors to TF32."""
    if _name(provider) != _CUDA:
        return provider
    given = {} if isinstance(provider, str) else provider[1]
    return _CUDA, {"use_tf32": 0, **({"device_id": gpus[0]} if gpus else {}), **given}


def _uses_tf32(provider: Provider) -> bool:
    options = {} if isinstance(provider, str) else provider[1]
    return _name(provider) == _CUDA and str(options.get("use_tf32")).lower() in ("1", "true")


@attrs.frozen(kw_only=True)
class OnnxRuntime(OnnxBackend):
    """Runs the module on ONNX Runtime.

    Options:
        providers: Execution providers, each a name or (name, options). Default: CUDA for inputs on a GPU,
            else the CPU. CUDA computes in full float32 unless its options say ``use_tf32: 1``.
        threads: Threads within one operator. Default: as many as torch uses.
        optimization: How far the graph is optimized: none, basic, extended or all.
        dynamic_shapes: False compiles one graph with static shapes for each size.
        weights: A safetensors file that holds the weights which are offline.
        transform: A function that changes the ``onnx.ModelProto``, with its weights, or returns another.
    """

    providers: tuple[Provider, ...] | None = attrs.field(default=None, converter=_providers)
    threads: int = attrs.field(
        factory=torch.get_num_threads, validator=[attrs.validators.instance_of(int), attrs.validators.gt(0)]
    )
    optimization: str = attrs.field(default="all", validator=attrs.validators.in_(tuple(_LEVELS)))

    def __attrs_post_init__(self) -> None:
        available = _runtime().get_available_providers()
        super().__attrs_post_init__()
        for name in map(_name, self.providers or ()):
            if name not in available:
                hint = f" {_INSTALL_GPU}" if name in _IN_GPU_BUILD else optap.suggest(name, available)
                raise optap.ConfigError(f"This onnxruntime has no provider {name!r}.{hint}")

    def compile(self, computation: Computation, weights: Sequence[Descriptor]) -> "_Executable":
        gpus = [it.device_index for it in computation.inputs if it.memory == "cuda"]
        if gpus and _CUDA not in _runtime().get_available_providers():
            raise optap.ConfigError(
                f"The inputs are on a GPU, and this onnxruntime has no {_CUDA}. {_INSTALL_GPU} "
                "Or move the model and its inputs to the CPU."
            )
        providers = [_with_defaults(it, gpus) for it in self.providers or [_CUDA if gpus else _CPU]]
        loaded = self.load(computation)
        return _Executable(self, providers, loaded, loaded.weights(weights))


class _Executable:
    """What `OnnxRuntime` compiles. It keeps one session, and opens others for intermediates and profiles."""

    def __init__(
        self,
        backend: OnnxRuntime,
        providers: Sequence[Provider],
        graph: OnnxGraph,
        weights: dict[str, Descriptor],
    ) -> None:
        self._backend, self._providers, self.graph = backend, providers, graph
        self._session = self._open(weights)
        self.save = graph.save
        has_float32 = any(weight.dtype == ElementType.FLOAT32 for weight in weights.values())
        self.precision = "tf32" if has_float32 and any(map(_uses_tf32, providers)) else None

    @property
    def script_runner(self) -> OnnxRunner:
        return onnx_runtime(self._providers, _LEVELS[self._backend.optimization])

    def _open(
        self, weights: dict[str, Descriptor], exposed: Sequence[str] = (), folder: Path | None = None
    ) -> "_Session":
        """A session that also returns the values `exposed`. With `folder`, it writes a profile there."""
        import onnx

        runtime, backend = _runtime(), self._backend
        model = onnx.ModelProto()
        model.CopyFrom(self.graph.model)
        del model.graph.input[len(self.graph.inputs) :]
        for name, weight in weights.items():
            # A placeholder, whose data comes from the options. So no size is too large for the protobuf.
            tensor = model.graph.initializer.add(name=name, data_type=weight.dtype, dims=weight.shape)
            if weight.nbytes:
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="weights")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in exposed)

        options = _session_options(backend.threads)
        options.graph_optimization_level = getattr(
            runtime.GraphOptimizationLevel, _LEVELS[backend.optimization]
        )
        filled = {name: weight for name, weight in weights.items() if weight.nbytes}
        values = [_ort_value(runtime, weight) for weight in filled.values()]
        if values:
            options.add_external_initializers(list(filled), values)
        if folder is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
            options.optimized_model_filepath = str(folder / "optimized.onnx")
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "data"
            )
        session = runtime.InferenceSession(
            model.SerializeToString(), options, providers=list(self._providers), enable_fallback=False
        )
        if lost := [name for name in map(_name, self._providers) if name not in session.get_providers()]:
            raise optap.OptapError(f"onnxruntime could not start the provider {lost[0]}.")
        return _Session(session, self.graph.inputs, [*self.graph.outputs, *exposed])

    def run(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, cancel: Cancellation | None
    ) -> list[Descriptor] | None:
        return self._session.run(inputs, outputs, cancel)

    def intermediates(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, call: ModuleCall
    ) -> tuple[list[Descriptor], dict[tuple[str, int], torch.Tensor]]:
        return self.graph.intermediates(
            call, lambda weights, exposed: self._open(weights, exposed).run(inputs, None, None)
        )

    def profile(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, call: ModuleCall
    ) -> tuple[list[Descriptor] | None, list[dict[str, Any]]]:
        import onnx

        labels = self.graph.label(call)
        with temporary_folder("optap-profile-") as folder:
            session = self._open(self.graph.weights(call[0]), folder=folder)
            session.run(inputs, outputs, None)  # the first run also plans memory, and is not shown
            returned = session.run(inputs, outputs, None)
            recorded = json.loads(Path(session.session.end_profiling()).read_text(encoding="utf-8"))
            optimized = onnx.load(Path(folder, "optimized.onnx"), load_external_data=False)
        # A fused node has a new name, but still gives the value of the last operator in it.
        produces = {node.name: list(node.output) for node in optimized.graph.node}
        start = max(event["ts"] for event in recorded if event["name"] == "model_run")
        events = []
        for event in recorded:
            if event["ts"] >= start and event["name"].endswith("_kernel_time"):
                node, details = event["name"].removesuffix("_kernel_time"), event["args"]
                known = {"node": node, "kernel": details.get("op_name"), "provider": details.get("provider")}
                place = labels.locate(*produces.get(node, ()), node)
                events.append({"name": node, "ts": event["ts"], "dur": event["dur"], "args": known | place})
        return returned, events


def _ort_value(runtime: Any, weight: Descriptor) -> Any:
    # NumPy has no bfloat16 or float8, so the data goes as integers of its size, with the ONNX type.
    tensor = weight.to_tensor()
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        tensor.view(same_size).numpy(), int(weight.dtype)
    )


@functools.cache
def _device(memory: str, index: int) -> Any:
    return _runtime().OrtDevice.make(memory, index)._get_c_device()


class _Session:
    """An inference session that runs on the memory of descriptors, for `_Executable`.

    It binds through the objects under onnxruntime's Python wrappers, which cost more than a small run.
    """

    def __init__(self, session: Any, inputs: list[str], outputs: list[str]) -> None:
        self.session, self._inputs, self._outputs = session, inputs, outputs
        self._native = session._sess
        self._local = threading.local()
        self._new_options = _runtime().RunOptions
        self._options = self._run_options()

    def _run_options(self) -> Any:
        options = self._new_options()
        options.log_severity_level = _FATAL_ONLY
        return options

    def run(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, cancel: Cancellation | None
    ) -> list[Descriptor] | None:
        inputs, outputs = bindable(inputs), None if outputs is None else bindable(outputs)
        # What the runtime allocates stays in its binding, so only one with our own buffers is used again.
        binding = getattr(self._local, "binding", None) if outputs is not None else None
        if binding is None:
            binding = self.session.io_binding()._iobinding
            if outputs is not None:
                self._local.binding = binding
        for name, it in zip(self._inputs, inputs):  # noqa: B905
            if it.memory != "cpu":
                torch.accelerator.current_stream(it.device).synchronize()
            pointer = it.pointer or _NOWHERE.ctypes.data
            binding.bind_input(name, _device(it.memory, it.device_index), int(it.dtype), it.shape, pointer)
        if outputs is None:
            for name in self._outputs:
                binding.bind_output(name, _device("cpu", 0))
        else:
            for name, it in zip(self._outputs, outputs):  # noqa: B905
                pointer = it.pointer or _NOWHERE.ctypes.data
                binding.bind_output(
                    name, _device(it.memory, it.device_index), int(it.dtype), it.shape, pointer
                )
        options = self._options
        if cancel is not None:
            options = self._run_options()
            cancel.on_cancel(functools.partial(setattr, options, "terminate", True))
        self._native.run_with_iobinding(binding, options)
        return [_copied(value) for value in binding.get_outputs()] if outputs is None else None


def _copied(value: Any) -> Descriptor:
    element = ElementType(value.element_type())
    copy = torch.empty(value.shape(), dtype=element.torch_dtype, device="cpu")
    if copy.numel():
        copy.copy_(
            Descriptor("", element, tuple(copy.shape), copy.stride(), value.data_ptr(), value).to_tensor()
        )
    return Descriptor.of_tensor(copy)
