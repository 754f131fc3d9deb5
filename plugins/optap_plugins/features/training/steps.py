"""Describe each step of an optimizer: its loss, its learning rate and the norms of its gradients."""

import itertools
import math
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from optap.features import FeatureTap, local_part
from optap.provisional import is_capturing_graph
from optap.tracing import Handle, watch_optimizers
from optap_plugins.autotap import heap
from optap_plugins.autotap.frames import script_line
from optap_plugins.features.training.losses import Backward, LossWatch

_CHUNK = 1 << 18  # elements
_gradient_of = operator.attrgetter("grad")
_kind_of = operator.attrgetter("__class__", "layout", "requires_grad", "dtype", "device")
_USUAL = torch.Tensor, torch.strided, False, torch.float32  # on any one device


def _norms(gradients: list[torch.Tensor]) -> torch.Tensor:
    """The L2 norm of each, in one launch for each device and dtype. All end up on the first one's device."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for place, gradient in enumerate(gradients):
        groups[gradient.device, gradient.dtype].append(place)
    norms: list[Any] = [None] * len(gradients)
    for (_, dtype), places in groups.items():
        wide = {"dtype": torch.float32} if dtype.itemsize < 4 else {}
        found = torch._foreach_norm([gradients[place] for place in places], 2, **wide)
        for place, norm in zip(places, found, strict=True):
            norms[place] = norm if len(groups) == 1 else norm.to(gradients[0].device, torch.float32)
    return torch.stack(norms) if norms else torch.zeros(0)


def gradient_norms(parameters: list[nn.Parameter]) -> torch.Tensor:
    """The L2 norm of this rank's part of each one's gradient."""
    gradients = list(map(_gradient_of, parameters))
    # In the usual case no Python runs for each gradient.
    kinds = set(map(_kind_of, gradients))
    is_usual = len(kinds) == 1 and kinds.pop()[:-1] == _USUAL
    if is_usual and (not gradients[0].is_cpu or max(map(torch.Tensor.numel, gradients)) <= 4 * _CHUNK):
        return torch.stack(torch._foreach_norm(gradients))
    return _norms(list(map(_values, gradients)))


def part_label(tensor: Any) -> tuple[object, ...]:
    """A label that is equal on the ranks which hold the same part of tensors that are laid out alike."""
    if type(tensor) is torch.Tensor or not hasattr(tensor, "placements"):
        return ()
    mesh = tensor.device_mesh
    places = zip(mesh.get_coordinate() or (), tensor.placements, strict=False)
    return mesh.mesh_dim_names, *((repr(how), None if how.is_replicate() else at) for at, how in places)


def _values(gradient: Any) -> torch.Tensor:
    if type(gradient) is not torch.Tensor or gradient.requires_grad:
        gradient = local_part(gradient)[0]
    values: torch.Tensor = gradient.coalesce().values() if gradient.is_sparse else gradient
    if values.numel() > 4 * _CHUNK and values.is_cpu and values.is_contiguous():
        # The CPU sums in one float32, which is 0.3% off for a large embedding. So take it in pieces.
        wide = torch.promote_types(values.dtype, torch.float32)
        return torch.stack(
            [torch.linalg.vector_norm(one, dtype=wide) for one in values.view(-1).split(_CHUNK)]
        )
    return values


@attrs.define(eq=False)
class OptimizerStep:
    """One step of one optimizer, as it is about to change the weights. `StepWatch` makes it.

    Its tensors stay on their device. `read` gives it `loss`, `norms` and `grad_norm`, in one transfer.
    """

    optimizer: Optimizer
    number: int
    """Tells the script's optimizers apart: 0 for the first that has stepped."""
    owner: FeatureTap
    """The tap of the first model whose parameters it holds."""
    backwards: list[Backward]
    """The backward passes since any optimizer last stepped."""
    parameters: list[nn.Parameter]
    """Those that it holds and that have a gradient."""
    device_norms: torch.Tensor
    """For each of `parameters`, the L2 norm of this rank's part of its gradient, unscaled."""
    lr: float | torch.Tensor | None
    """The largest learning rate of its groups."""
    source: str | None
    """``file:line`` of the call of ``step()``."""
    groups: list[dict[str, Any]] = attrs.field(init=False)
    """Its ``param_groups`` as they are now, before a scheduler changes them."""
    loss: float | None = attrs.field(init=False)
    norms: list[float] = attrs.field(init=False)
    grad_norm: float = attrs.field(init=False)
    """Of this rank's gradients."""

    @groups.default
    def _copy_groups(self) -> list[dict[str, Any]]:
        return list(map(dict, self.optimizer.param_groups))

    @property
    def device_loss(self) -> torch.Tensor | None:
        """The sum of the losses of `backwards`."""
        return total_loss(self.backwards)

    def read(self, *more: torch.Tensor) -> list[list[float]]:
        """It returns the numbers of the vectors in `more`, which go in the same transfer."""
        loss, norms = total_loss(self.backwards), self.device_norms
        if norms.is_cpu and not more:
            self.norms, self.loss, others = norms.tolist(), None if loss is None else loss.item(), []
        else:
            vectors = [norms, norms[:0] if loss is None else loss.view(1), *more]
            numbers = iter(torch.cat([one.to(norms) for one in vectors]).tolist())
            self.norms, losses, *others = (list(itertools.islice(numbers, one.numel())) for one in vectors)
            self.loss = losses[0] if losses else None
        self.grad_norm = math.hypot(*self.norms)
        return others


def total_loss(backwards: list[Backward]) -> torch.Tensor | None:
    if len(backwards) == 1:
        return backwards[0].loss
    losses = [one.loss for one in backwards if one.loss is not None]
    if len(losses) < 2:
        return losses[0] if losses else None
    return torch.stack([loss.to(losses[0].device, torch.float32) for loss in losses]).sum()


class StepWatch:
    """Makes an `OptimizerStep` whenever an optimizer steps a tapped model.

    The instances of one entry on all of a tap's models share it, since one loss may reach several models.
    """

    def __init__(self) -> None:
        self.losses = LossWatch()
        self.on_begin: Callable[[], None] = lambda: None
        """Called first of all as any optimizer is about to step."""
        self.before: list[Callable[[OptimizerStep], None]] = []
        self.after: list[Callable[[OptimizerStep], None]] = []
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """Those that have stepped a tapped model, each with its number."""
        self.with_losses: set[int] = set()
        """The numbers of those that have had a backward pass of their own."""
        self.takes_turns = False
        """Whether such optimizers alternate, as in a GAN, and do not just follow one another."""
        self._latest_with_loss: int | None = None
        self._numbered = 0
        self._inputs: dict[FeatureTap, dict[str, Any]] = {}  # see `_adopt`
        self._foreign: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hooks: dict[FeatureTap, list[Any]] = {}
        self._owners: dict[int, FeatureTap] = {}  # by a parameter's id
        self._running: dict[int, OptimizerStep] = {}  # by the optimizer's id
        self._watch: Handle | None = None
        self._refreshed = -1  # the step in which the parameters were last listed

    @classmethod
    def of(cls, tap: FeatureTap) -> "StepWatch":
        """The entry's watch, which from now on includes the model of `tap`."""
        watch: StepWatch = tap.shared.get(cls) or tap.shared.setdefault(cls, cls())
        if tap not in watch._hooks:
            watch._hooks[tap] = []
            watch._refresh(tap)
        watch._watch = watch._watch or watch_optimizers(watch)
        return watch

    def remove(self, tap: FeatureTap) -> None:
        for hook in self._hooks.pop(tap, ()):
            hook.remove()
        self._inputs.pop(tap, None)
        self._owners = {key: owner for key, owner in self._owners.items() if owner is not tap}
        self._running.clear()
        if not self._hooks and self._watch is not None:
            self._watch.remove()
            self._watch = None

    def is_trained(self, tap: FeatureTap) -> bool:
        """Whether the model of `tap` has a weight that takes gradients."""
        return bool(self._hooks.get(tap))

    def is_listed(self, parameter: torch.Tensor) -> bool:
        """Whether this is a parameter of a tapped model."""
        return id(parameter) in self._owners

    def parameters_of(self, tap: FeatureTap) -> dict[str, nn.Parameter]:
        """The model's parameters by name, and what an optimizer trains through it if it is frozen."""
        return tap.named_parameters() | self._inputs.get(tap, {})

    def _refresh(self, tap: FeatureTap) -> None:
        """List the model's parameters anew: a script may replace, unfreeze or shard them at any time."""
        for hook in self._hooks[tap]:
            hook.remove()
        parameters = list(self.parameters_of(tap).values())
        hooks = self.losses.hook(parameters)
        self._hooks[tap] = hooks and hooks + self.losses.hook_results(tap.model)
        self._owners.update(dict.fromkeys(map(id, parameters), tap))

    def _refresh_all(self) -> None:
        if self._hooks and (step := next(iter(self._hooks)).current_step) != self._refreshed:
            self._refreshed = step
            self._owners.clear()
            for tap in reversed(self._hooks):
                self._refresh(tap)

    def _owner_of(self, held: list[nn.Parameter]) -> FeatureTap | None:
        return next(filter(None, map(self._owners.get, map(id, held))), None)

    def _adopt(self, optimizer: Optimizer, held: list[nn.Parameter]) -> FeatureTap | None:
        """Where all models are frozen, tensors of no module count for the first: a prompt, or an image."""
        if optimizer in self._foreign or not held or any(self._hooks.values()):
            return None
        tap = next((tap for tap in self._hooks if tap.named_parameters()), None)
        if tap is None or any(heap.holds(module, held[0]) for module in heap.instances(nn.Module)):
            self._foreign.add(optimizer)
            return None
        self._inputs[tap] = {f"{type(optimizer).__name__}.params.{at}": one for at, one in enumerate(held)}
        self._refresh(tap)
        return tap

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self.on_begin()
        self._running.pop(id(optimizer), None)
        if is_capturing_graph():
            return
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if (owner := self._owner_of(held)) is None:
            self._refresh_all()
            owner = self._owner_of(held)
        if owner is None:
            # An optimizer of master copies holds none of the model's own parameters.
            owner = next((tap for tap in self._hooks if self.losses.pending and self.is_trained(tap)), None)
            owner = owner or self._adopt(optimizer, held)
        if owner is None or self._running:  # an optimizer inside another is part of that one's step
            return
        backwards = self.losses.take()
        if not owner.is_due:
            return
        parameters = [parameter for parameter in held if parameter.grad is not None]
        number = self.optimizers.get(optimizer)
        if not backwards and number is None:
            self._refresh_all()
        elif not backwards and len(self.optimizers) == 1:
            # The watched weights have got no gradient, so watch those that do.
            self._hooks[owner][:0] = self.losses.hook(parameters) if len(self._hooks[owner]) < 512 else ()
        if number is None:
            number = self.optimizers[optimizer] = self._numbered
            self._numbered += 1
        norms = gradient_norms(parameters)
        # A GradScaler leaves it to a fused optimizer to divide by the loss scale.
        if isinstance(scale := getattr(optimizer, "grad_scale", None), torch.Tensor):
            norms = norms / scale.to(norms.device)
        source = script_line(sys._getframe(1))
        step = OptimizerStep(optimizer, number, owner, backwards, parameters, norms, _lr(optimizer), source)
        self._running[id(optimizer)] = step
        if backwards and number != self._latest_with_loss:
            self.takes_turns |= number in self.with_losses
            self.with_losses.add(number)
            self._latest_with_loss = number
        for callback in tuple(self.before):
            callback(step)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if (step := self._running.pop(id(optimizer), None)) is not None:
            self.losses.take()  # of the further calls of a closure, as L-BFGS makes
            for callback in tuple(self.after):
                callback(step)

    def end_step(self) -> None:
        self._running.clear()  # what a step that raised has left


def _lr(optimizer: Optimizer) -> float | torch.Tensor | None:
    if len(groups := optimizer.param_groups) == 1 and type(rate := groups[0].get("lr")) is float:
        return rate
    rates = [group["lr"] for group in groups if group.get("lr") is not None]
    if any(isinstance(rate, torch.Tensor) for rate in rates):
        tensors = [torch.as_tensor(rate, dtype=torch.float32).reshape(()) for rate in rates]
        return torch.stack([rate.to(tensors[0].device) for rate in tensors]).max()
    return max(map(float, rates), default=None)
