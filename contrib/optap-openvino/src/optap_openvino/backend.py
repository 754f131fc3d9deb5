"""Compile the exported ONNX graph with OpenVINO, and run it on the caller's memory."""

import math
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch

import optap
from optap.runtime import Cancellation, Computation, Descriptor, ElementType
from optap_openvino._tensors import copied, openvino, shared
from optap_plugins.backends.onnx_graph import ModuleCall, OnnxBackend, OnnxGraph, OnnxRunner, bindable

__all__ = ["OpenVino"]

# OpenVINO reports the mean over all runs, and the first is slow.
_PROFILED_RUNS = 5
_PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_SPELLINGS = {**{short: name for name, short in _PRECISIONS.items()}, "fp32": "float32", "fp16": "float16"}


def _precision(given: str | torch.dtype | None) -> str | None:
    name = str(given).removeprefix("torch.")
    return None if given is None else _SPELLINGS.get(name, name)


@attrs.frozen(kw_only=True)
class OpenVino(OnnxBackend):
    """Runs the module on OpenVINO.

    Options:
        device: CPU, GPU, NPU and so on.
        precision: float32, bfloat16 or float16. Default: the module's own, where OpenVINO's is often less.
        threads: Threads on the CPU. Default: as many as torch uses.
        config: Further properties for ``compile_model``.
        dynamic_shapes: False compiles one graph with static shapes for each size.
        weights: A safetensors file that holds the weights which are offline.
        transform: A function that changes the ``onnx.ModelProto``, with its weights, or returns another.
    """

    device: str = "CPU"
    precision: str | None = attrs.field(
        default=None, converter=_precision, validator=attrs.validators.in_((None, *_PRECISIONS))
    )
    threads: int = attrs.field(
        factory=torch.get_num_threads, validator=[attrs.validators.instance_of(int), attrs.validators.gt(0)]
    )
    config: Mapping[str, Any] = attrs.Factory(dict)

    def __attrs_post_init__(self) -> None:
        openvino()
        super().__attrs_post_init__()

    def compile(self, computation: Computation, weights: Sequence[Descriptor]) -> "_Executable":
        loaded = self.load(computation)
        used = loaded.weights(weights)
        _check_integers(used.values())
        precision = self.precision or _own_precision([*bindable(computation.inputs), *used.values()])
        properties: dict[str, Any] = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": _PRECISIONS[precision],
        }
        if self.precision in (None, "float32"):
            # Otherwise OpenVINO also quantizes some activations on the fly.
            properties["EXECUTION_MODE_HINT"] = "ACCURACY"
        if self.device.partition(".")[0] == "CPU":
            # Pinning would outlast the run, and tie the caller's thread to one core.
            properties |= {"INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False}
        return _Executable(loaded, used, self.device, properties | dict(self.config), self.precision)


def _own_precision(values: Sequence[Descriptor]) -> str:
    if wide := [it.name for it in values if it.dtype is ElementType.FLOAT64 and it.shape]:
        raise optap.OptapError(
            f"{wide[0]!r} is float64, and OpenVINO computes in float32 at most. "
            "To accept that, pass backend_options={'precision': 'float32'}."
        )
    floats = {str(it.dtype.torch_dtype).removeprefix("torch.") for it in values} & set(_PRECISIONS)
    return floats.pop() if len(floats) == 1 else "float32"


def _check_integers(values: Iterable[Descriptor]) -> None:
    for value in values:
        if value.dtype is ElementType.INT64 and 0 not in value.shape:
            low, high = map(int, value.to_tensor().aminmax())
            if low < -(2**31) or high >= 2**31:
                raise optap.OptapError(
                    f"{value.name!r} holds {max(low, high, key=abs)}, and OpenVINO would cut it to 32 bits. "
                    "Use smaller numbers, or another backend."
                )


class _Executable:
    """What `OpenVino` compiles. It keeps one model, and compiles others for intermediates and profiles."""

    def __init__(
        self,
        graph: OnnxGraph,
        weights: dict[str, Descriptor],
        device: str,
        properties: dict[str, Any],
        asked: str | None,
    ) -> None:
        self.graph, self._device, self._properties = graph, device, properties
        self._model = self._compile(weights)
        self.save = graph.save
        actual = self._model.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.precision = _SPELLINGS.get(actual, actual)
        if asked not in (None, self.precision):
            message = f"OpenVINO computes in {self.precision}: this {device} has no {asked}."
            warnings.warn(message, optap.OptapWarning, stacklevel=2)

    @property
    def script_runner(self) -> OnnxRunner:
        lines = (
            'sys.modules.setdefault("openvino_telemetry", None)  # else the import sends usage data',
            "import openvino",
            "core = openvino.Core()",
            "compiled = core.compile_model(core.read_model(model.SerializeToString()), device, properties)",
            "given = {it: arrays[name] for it in compiled.inputs for name in it.get_names() & set(arrays)}",
            "results = compiled(given).to_tuple()",
        )
        return OnnxRunner(lines, ("import sys",), {"device": self._device, "properties": self._properties})

    def _compile(self, weights: dict[str, Descriptor], exposed: Sequence[str] = (), **more: Any) -> "_Model":
        import onnx

        runtime = openvino()
        core, proto = runtime.Core(), onnx.ModelProto()
        proto.CopyFrom(self.graph.model)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in exposed)
        model = core.read_model(proto.SerializeToString())
        for parameter in model.get_parameters():
            if (weight := weights.get(parameter.get_friendly_name())) is not None:
                constant = runtime.op.Constant(shared(weight), shared_memory=False)
                for user in parameter.output(0).get_target_inputs():
                    user.replace_source_output(constant.output(0))
                model.remove_parameter(parameter)
        model.validate_nodes_and_infer_types()
        kept = [parameter.get_friendly_name() for parameter in model.get_parameters()]
        compiled = core.compile_model(model, self._device, self._properties | more)
        return _Model(compiled, [self.graph.inputs.index(name) for name in kept])

    def run(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, cancel: Cancellation | None
    ) -> list[Descriptor] | None:
        return self._model.run(inputs, outputs, cancel)

    def intermediates(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, call: ModuleCall
    ) -> tuple[list[Descriptor], dict[tuple[str, int], torch.Tensor]]:
        return self.graph.intermediates(
            call, lambda weights, exposed: self._compile(weights, exposed).run(inputs, None, None)
        )

    def profile(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, call: ModuleCall
    ) -> tuple[list[Descriptor] | None, list[dict[str, Any]]]:
        labels = self.graph.label(call)
        model = self._compile(self.graph.weights(call[0]), PERF_COUNT=True)
        request = model.compiled.create_infer_request()
        for _ in range(_PROFILED_RUNS):
            returned = model.infer(request, inputs, outputs, None)
        nodes = model.compiled.get_runtime_model().get_ordered_ops()
        details = {node.get_friendly_name(): node.get_rt_info() for node in nodes}
        # OpenVINO gives durations and no start times, so the events are laid end to end.
        events, now = [], 0.0
        for node in request.profiling_info:
            if node.status == node.Status.EXECUTED:
                known = details.get(node.node_name)
                fused = known["originalLayersNames"].astype(str).split(",") if known else []
                place = labels.locate(*reversed(fused), node.node_name)
                duration = node.real_time.total_seconds() * 1e6
                about = {"node": node.node_name, "kernel": node.node_type, "implementation": node.exec_type}
                events.append({"name": node.node_name, "ts": now, "dur": duration, "args": about | place})
                now += duration
        return returned, events


class _Model:
    """A compiled model with its idle inference requests, for `_Executable`.

    `used` are the positions, among the graph's inputs, of those that OpenVINO kept.
    """

    def __init__(self, compiled: Any, used: list[int]) -> None:
        self.compiled, self._used = compiled, used
        self._idle: list[Any] = []

    def run(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, cancel: Cancellation | None
    ) -> list[Descriptor] | None:
        if outputs is None:
            # A used request still points at an earlier result, which it would overwrite.
            return self.infer(self.compiled.create_infer_request(), inputs, None, cancel)
        try:
            request = self._idle.pop()
        except IndexError:
            request = self.compiled.create_infer_request()
        self.infer(request, inputs, outputs, cancel)
        if not (cancel and cancel.cancelled):
            self._idle.append(request)
        return None

    def infer(
        self,
        request: Any,
        inputs: Sequence[Descriptor],
        outputs: Sequence[Descriptor] | None,
        cancel: Cancellation | None,
    ) -> list[Descriptor] | None:
        flat, targets = bindable(inputs), bindable(outputs or ())
        _check_integers(flat)
        sources, buffers = [shared(flat[index]) for index in self._used], [shared(it) for it in targets]
        for index, tensor in enumerate(sources):
            request.set_input_tensor(index, tensor)
        for index, tensor in enumerate(buffers):
            request.set_output_tensor(index, tensor)
        if cancel is None:
            request.infer(share_outputs=True)
        else:
            _infer_cancellably(request, cancel)
        if outputs is None:
            return [Descriptor.of_tensor(copied(tensor)) for tensor in request.output_tensors]
        # OpenVINO resizes an output that it finds too large, and would leave the rest of ours unwritten.
        for index, target in enumerate(targets):
            if (tensor := request.get_output_tensor(index)).size != math.prod(target.shape):
                raise RuntimeError(f"{target.name!r} has the shape {tensor.shape}, not {target.shape}.")
        return None


def _infer_cancellably(request: Any, cancel: Cancellation) -> None:
    lock, running = threading.Lock(), [request]

    def stop() -> None:
        with lock:  # a late cancellation must not hit the request's next user
            for each in running:
                each.cancel()

    request.start_async()
    cancel.on_cancel(stop)
    try:
        request.wait()
    finally:
        with lock:
            running.clear()
