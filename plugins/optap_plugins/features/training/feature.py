"""The ``training`` feature."""

import math
from collections import defaultdict
from typing import Any, Self

import attrs
import torch

from optap.features import FeatureTap
from optap_plugins.features.training.steps import OptimizerStep, StepWatch, part_label, total_loss


@attrs.frozen
class _Totals:
    """The partial of `Training`: one optimizer's step, on some of the ranks."""

    losses: list[Any]
    rates: list[Any]
    norms: list[tuple[object, Any]]
    """The norms of gradients, each with the part of the model that it is of."""

    def on_host(self) -> Self:
        norms = list({(part, float(norm)): None for part, norm in self.norms})
        return type(self)([*map(float, self.losses)], [*map(float, self.rates)], norms)

    def merge(self, other: Self) -> Self:
        rates = [max(rates)] if (rates := self.rates + other.rates) else []
        norms = list(dict.fromkeys(self.norms + other.norms))  # equal ones are those of replicas
        return type(self)(self.losses + other.losses, rates, norms)

    def result(self) -> dict[str, float]:
        values = {}
        if self.losses:
            values["loss"] = sum(map(float, self.losses)) / len(self.losses)
        if self.rates:
            values["lr"] = float(self.rates[0])
        if self.norms:
            values["grad_norm"] = math.hypot(*(float(norm) for _, norm in self.norms))
        return values


def _totals(step: OptimizerStep) -> _Totals:
    norms = step.device_norms
    if step.owner.rank is None:
        parts: list[tuple[object, Any]] = [((), torch.linalg.vector_norm(norms))]
    else:
        places: dict[object, list[int]] = defaultdict(list)
        for place, parameter in enumerate(step.parameters):
            places[part_label(parameter.grad)].append(place)
        each = norms.unbind()
        parts = [(part, torch.stack([each[at] for at in ats]).norm()) for part, ats in places.items()]
    loss, lr = step.device_loss, step.lr
    return _Totals([] if loss is None else [loss], [] if lr is None else [lr], parts)


@attrs.define
class Training:
    """Records the loss that is differentiated, the learning rate and the gradient norm of each step."""

    _tap: FeatureTap = attrs.field(init=False, repr=False)
    _watch: StepWatch = attrs.field(init=False, repr=False)
    _latest: dict[int, _Totals] = attrs.field(init=False, factory=dict, repr=False)  # by optimizer
    _has_work: bool = attrs.field(init=False, default=False, repr=False)

    def attach(self, tap: FeatureTap) -> None:
        self._tap, self._watch = tap, StepWatch.of(tap)
        self._watch.before.append(self._on_optimizer)
        self._watch.losses.callbacks.append(self._note_work)

    def _note_work(self, _: object) -> None:
        """Leave an empty partial, so that a tap which is detached now knows that it has a step to end."""
        if self._tap.is_due and not self._has_work:
            self._has_work = True
            self._tap.accumulate(None, _Totals([], [], []))

    def _on_optimizer(self, step: OptimizerStep) -> None:
        if step.owner is self._tap:
            self._note_work(step)
            self._latest[step.number] = _totals(step)

    def end_step(self, step: int) -> None:
        latest, self._latest, self._has_work = self._latest, {}, False
        for order, totals in enumerate(latest.values()):
            self._tap.accumulate(None, totals, tensor=f"optimizer {order + 1}" if order else None)
        self._watch.end_step()
        if self._watch.losses.pending and self._watch.is_trained(self._tap):
            # The script updates its weights by hand, or a GradScaler has skipped the update.
            loss = total_loss(self._watch.losses.take())
            if loss is not None and self._tap.is_due and not latest:
                self._tap.accumulate(None, _Totals([loss], [], []))

    def detach(self) -> None:
        self._watch.before.remove(self._on_optimizer)
        self._watch.losses.callbacks.remove(self._note_work)
        self._watch.remove(self._tap)
