"""Hand the parameters of a model to the features, as an optimizer steps them."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from optap.features._active_feature import ActiveFeature
from optap.features._call_sites import CallSites
from optap.features._site_runner import CallPlan, SiteAction, SiteRunner
from optap.features.results._shards import local_part, with_local_part
from optap.tracing import watch_optimizers
from optap.tracing._tracer import Tracer

_NO_CALL = CallSites((), None)
_NO_MODULE = 0  # the key under which a feature's answers on parameters are kept, in place of a module's id


def _as_applied(gradient: torch.Tensor, optimizer: Optimizer) -> torch.Tensor:
    """A parameter's gradient, dense, as `optimizer` is about to apply it."""
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    # A GradScaler leaves it to a fused optimizer to divide by the loss scale.
    if isinstance(scale := getattr(optimizer, "grad_scale", None), torch.Tensor):
        local = local_part(gradient)[0]
        gradient = with_local_part(gradient, local / scale.to(local.device))
    return gradient


class _ParameterRunner(SiteRunner):
    """A `SiteRunner` for one parameter in one step of an optimizer. There is no call, and so no operator."""

    _is_parameter = True

    def __init__(
        self, tracer: Tracer, name: str, parameter: nn.Parameter, features: list[ActiveFeature]
    ) -> None:
        self.plan = CallPlan(_NO_CALL)
        self.address = name
        self.features = features
        self.old: torch.Tensor | None = None  # this rank's part before the step, if a feature takes `update`
        self._where = (name, name.rpartition(".")[0], "parameter", 0, tracer.step)
        self._forward = 0
        self._parameter = parameter
        self._tracer = tracer

    def wants(self, tensor: str) -> bool:
        """Ask the features whether they take `tensor`, and plan for those that do."""
        actions = []
        for feature in self.features:
            if tensor.partition(".")[0] in feature.parameter_tensors:
                action = SiteAction(feature, tensor, None, None, True, {})
                if feature.enabled("inspect_tensor", _NO_MODULE, self.site(action)):
                    actions.append(action)
                else:
                    feature.declined = True
        self.plan.inspect[tensor] = actions
        return bool(actions)


class ParameterSites:
    """Calls the features that take `PARAMETER_TENSORS` on one model. A `ModelSession` with any makes one."""

    def __init__(self, tracer: Tracer, features: list[ActiveFeature]) -> None:
        self._tracer = tracer
        self._features = features
        # By optimizer, the parameters that it is stepping. An optimizer may step another inside itself.
        self._stepping: dict[int, dict[nn.Parameter, _ParameterRunner]] = {}
        self._copies: dict[object, torch.Tensor] = {}  # made for `update`, and kept for the next step
        self._spare: dict[object, torch.Tensor] = {}  # those of the last step, to be written over
        self._watch = watch_optimizers(self)

    def close(self) -> None:
        self._watch.remove()
        self._stepping, self._copies, self._spare = {}, {}, {}

    def end_step(self) -> None:
        self._stepping.clear()  # what a step that raised has left
        self._copies, self._spare = {}, self._copies

    def _copy(self, values: torch.Tensor, runner: _ParameterRunner) -> torch.Tensor:
        """On a CPU, the page faults of a new copy cost ten times as much as writing over an old one."""
        key = runner.address, values.shape, values.dtype, values.device, torch.is_inference_mode_enabled()
        copy = self._spare.pop(key).copy_(values) if key in self._spare else values.clone()
        is_due_next = any(one.config.schedule.due(self._tracer.step + 1) for one in runner.features)
        if is_due_next and copy.is_cpu and type(copy) is torch.Tensor:
            self._copies[key] = copy
        return copy

    def _runners(self, optimizer: Optimizer) -> Iterator[tuple[nn.Parameter, _ParameterRunner]]:
        tracer = self._tracer
        due = [feature for feature in self._features if feature.config.schedule.due(tracer.step)]
        if not due:
            return
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        held -= {id(parameter) for outer in self._stepping.values() for parameter in outer}
        for parameter, names in tracer.index.parameters().items():
            if id(parameter) not in held:
                continue
            takers = [f for f in due if f.config.selector.matches_parameter(*names)]
            if takers:
                yield parameter, _ParameterRunner(tracer, names[0], parameter, takers)

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self._stepping.pop(id(optimizer), None)
        runners = self._stepping[id(optimizer)] = dict(self._runners(optimizer))
        with torch.no_grad():
            for parameter, runner in runners.items():
                if runner.wants("value"):
                    runner.inspect("value", parameter)
                if parameter.grad is None:
                    continue  # torch's optimizers pass it by
                if runner.wants("grad"):
                    runner.inspect("grad", _as_applied(parameter.grad, optimizer))
                if runner.wants("update"):
                    runner.old = self._copy(local_part(parameter)[0], runner)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        runners = self._stepping.pop(id(optimizer), {})
        with torch.no_grad():
            for parameter, runner in runners.items():
                old, runner.old = runner.old, None
                if old is not None:
                    # In 16 bits the difference itself would be rounded.
                    wide = torch.promote_types(old.dtype, torch.float32)
                    new, old = local_part(parameter)[0].to(wide), old.to(wide)
                    change = torch.sub(new, old, out=old) if type(old) is torch.Tensor else new - old
                    runner.inspect("update", with_local_part(parameter, change))
                for key, state in optimizer.state.get(parameter, {}).items():
                    if isinstance(state, torch.Tensor) and key != "step" and runner.wants(f"state.{key}"):
                        runner.inspect(f"state.{key}", state)
