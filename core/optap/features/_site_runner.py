"""Call the features on the tensors of one operator call."""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs
import torch

from optap import _torch
from optap._errors import OptapError, PluginError
from optap.features._active_feature import ActiveFeature
from optap.features._call_sites import CallSites, SiteKey
from optap.features._site import Site
from optap.features.results._shards import local_part, shard_of
from optap.tracing import Call
from optap.tracing._roles import part_of

_PARTIAL = (
    "The {} of {} is a Partial DTensor: each rank holds one term of a sum that is still to come, and optap "
    "gathers no tensor. Records of such tensors describe the terms, and say `partial: true`. "
    "For the sum, select the operator that takes it next."
)
_LATE = "A backward pass of {} ran after its tap was detached, so its gradients are not recorded."
_UNREADABLE = "The {} of {} is a {}, whose values optap cannot read. Features skip such tensors."


@attrs.frozen
class SiteAction:
    """One feature at one site, with what its `Site` will say. The `Planner` makes these."""

    feature: ActiveFeature
    tensor: str
    gemm: str | None
    axes: tuple[int, ...] | None
    op_named: bool
    notes: dict[str, Any]


@attrs.frozen
class CallPlan:
    """The actions at one address in one step: inspectors by tensor, and modifiers by tensor and GEMM."""

    sites: CallSites
    inspect: dict[str, list[SiteAction]] = attrs.Factory(dict)
    modify: dict[SiteKey, list[SiteAction]] = attrs.Factory(dict)


class SiteRunner:
    """Carries out a `CallPlan` for one call. `run_operator` hands it each tensor, forward and backward.

    Backward hooks keep it alive, so it holds no tensor but the parameter.
    """

    _is_parameter = False  # its tensors are those of a parameter, and not of a call

    def __init__(self, call: Call, plan: CallPlan, parameter: torch.Tensor | None) -> None:
        self.plan = plan
        self.address = call.address
        self._where = (call.address, call.module, call.op, call.visit, call.step)
        self._forward = call.forward
        self._parameter = parameter
        self._weights = call._scope.forward.weights
        self._tracer = call._scope.forward.tracer

    def site(
        self, action: SiteAction, index: int = 0, recomputing: bool = False, weight: object = None
    ) -> Site:
        sites, feature = self.plan.sites, action.feature
        repeated = weight is not None and feature.buffer.has_weight(
            feature.key(self._where[4], self.address, action.tensor, action.gemm), weight
        )
        return Site(
            *self._where,
            action.tensor,
            action.gemm,
            index,
            sites.inputs,
            sites.axes is not None,
            action.axes,
            action.op_named,
            action.notes,
            self._parameter if action.tensor == "weight" or self._is_parameter else None,
            repeated,
            recomputing,
            feature,
            self._forward,
            weight,
        )

    def _identity(self, name: str, tensor: torch.Tensor) -> object:
        """A key that is the same for each use of one weight, so that it counts once in a step.

        Experts may be slices of one parameter, and a weight that a hook computes is new on every call.
        """
        if name != "weight":
            return None
        parameter = self._parameter
        is_whole = parameter is None or parameter is tensor or parameter.numel() == tensor.numel()
        part = () if is_whole else part_of(tensor, self._weights)
        return id(parameter) if isinstance(parameter, torch.nn.Parameter) else None, part

    def inspect(self, name: str, tensor: torch.Tensor, index: int = 0) -> None:
        actions = self.plan.inspect.get(name)
        if not actions:
            return
        if self._tracer.notices_graph_capture():
            for action in actions:
                action.feature.fired = True  # the entry is right, so it is not to be reported as unused
            return
        weight, mapped = self._identity(name, tensor), 0
        with contextlib.ExitStack() as stack:
            if weight is not None:
                stack.enter_context(actions[0].feature.buffer.weight_lock)
            if _torch.is_transformed():
                axes = tensor.dim()
                stack.enter_context(_torch.transforms_off())
                tensor = _torch.untransformed(tensor)
                mapped = tensor.dim() - axes
            if _torch.any_autocast() and torch.amp.is_autocast_available(tensor.device.type):
                stack.enter_context(torch.autocast(tensor.device.type, enabled=False))
            # Ranks hold copies of a parameter's gradient, update and state as they do of the weight itself.
            held_like = "weight" if self._is_parameter else name
            replicas = actions[0].feature.buffer.replica_key(self._tracer.model, held_like, tensor)
            if replicas is not None:
                stack.callback(replicas.release)
            tensor, shard = local_part(tensor)
            if shard is not None and shard.partial:
                self._tracer.notify("partial", _PARTIAL.format(name, self.address))
            if type(tensor) is not torch.Tensor:
                if (values := _values_of(tensor)) is None:
                    return self._tracer.notify(
                        type(tensor), _UNREADABLE.format(name, self.address, type(tensor).__name__)
                    )
                tensor = values
            for action in actions:
                feature = action.feature
                if feature.closed:
                    if "grad" in name:
                        self._tracer.notify("late", _LATE.format(self._tracer.index.name))
                elif not feature.accepts("inspect_tensor", tensor):
                    feature.skipped = True
                else:
                    site = self.site(action, index, False, weight)
                    site.shard, site._replicas, site._device = shard, replicas, tensor.device
                    if mapped:
                        site.mapped_axes = mapped
                        site.summed_axes = action.axes and tuple(
                            a if a < 0 else a + mapped for a in action.axes
                        )
                    self._call(feature, feature.plugin.inspect_tensor, site, tensor)

    def modify(
        self,
        key: SiteKey,
        tensor: torch.Tensor,
        index: int = 0,
        *,
        recomputing: bool = False,
        detach: bool = False,
    ) -> torch.Tensor:
        """What the modifiers make of `tensor`; the tensor itself if they all leave it."""
        actions = self.plan.modify.get(key)
        if not actions:
            return tensor
        self._tracer.notices_graph_capture()  # a module may begin the capture inside its own forward
        given = value = tensor.detach() if detach else tensor
        weight = self._identity(key[0], tensor)
        for action in actions:
            feature = action.feature
            if feature.accepts("modify_tensor", value):
                site = self.site(action, index, recomputing, weight)
                if value is not given:  # what an earlier modifier made is no cast or view of the parameter
                    site.parameter = None
                site.shard, site._device = shard_of(value), value.device
                site._replicas = replicas = feature.buffer.replica_key(self._tracer.model, key[0], value)
                result = self._call(feature, feature.plugin.modify_tensor, site, value)
                if replicas is not None:
                    replicas.release()
                if not (
                    isinstance(result, torch.Tensor) and result.dtype is value.dtype and _fits(result, value)
                ):
                    raise PluginError(
                        f"{feature.config.use}.modify_tensor was given {_kind(value)} as the {action.tensor} "
                        f"of {self.address}, and must return the same, not {_kind(result)}."
                    )
                value = result
        return tensor if value is given else value

    def _call(
        self,
        feature: ActiveFeature,
        method: Callable[[Site, torch.Tensor], Any],
        site: Site,
        tensor: torch.Tensor,
    ) -> Any:
        feature.fired = True
        try:
            return method(site, tensor)
        except Exception as error:
            if not isinstance(error, OptapError):
                error.add_note(f"optap: in {feature.config.use}, at the {site.tensor} of {self.address}")
            raise


def _values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A subclass with its own kernels, such as a quantized weight, lacks most that a feature needs."""
    if not _torch.has_own_kernels(tensor) or tensor.is_nested or not _torch.has_data(tensor):
        return tensor

    def copy() -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    # Tensor.dequantize itself would give float32, whatever the dtype.
    for read in (copy,) if type(tensor).dequantize is torch.Tensor.dequantize else (tensor.dequantize, copy):
        with contextlib.suppress(Exception):  # each subclass refuses in its own way
            if type(values := read()) is torch.Tensor:
                return values
    return None


def _fits(result: torch.Tensor, value: torch.Tensor) -> bool:
    return value.is_nested or result.shape == value.shape


def _kind(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
