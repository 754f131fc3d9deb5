"""The check ``replicas_differ``. Ranks send checksums with their records, so it takes no collective."""

from typing import Any, Self

import attrs
import torch
from torch import nn

from optap import Finding
from optap.tracing import tensors_in
from optap_plugins import _torch
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import readable, sample, some_of
from optap_plugins.features.training.steps import OptimizerStep, part_label

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_KIND = "replicas_differ"
_BATCHES = 3  # that must be equal

_Key = tuple[str, tuple[object, ...]]  # a parameter's name, and which part of it


def _checksums(tensors: list[torch.Tensor]) -> list[int]:
    """Integer sums are exact in any order. A second one, over a sample, notices elements that swap places."""
    sums = []
    for tensor in tensors:
        bits = tensor.reshape(-1).view(_INTEGERS[tensor.itemsize])
        some = sample(bits).long()
        places = torch.arange(len(some), device=some.device)
        total = bits.sum(dtype=torch.int64 if tensor.itemsize == 8 else torch.int32)
        sums.append((total + (some * places).sum()).to(tensors[0].device))
    return torch.stack(sums).tolist() if sums else []


@attrs.frozen
class _Values:
    """For each key, the distinct checksums among some ranks, each with the lowest rank that has it."""

    by_key: dict[Any, dict[object, int]]

    @classmethod
    def of(cls, checksums: dict[Any, Any], rank: int) -> Self:
        return cls({key: {checksum: rank} for key, checksum in checksums.items()})

    def merge(self, other: Self) -> Self:
        merged = {key: dict(values) for key, values in self.by_key.items()}
        for key, values in other.by_key.items():
            ours = merged.setdefault(key, {})
            ours |= {value: min(rank, ours.get(value, rank)) for value, rank in values.items()}
            merged[key] = dict(sorted(ours.items(), key=lambda item: item[1])[:2])  # two prove a difference
        return type(self)(merged)

    def differing(self) -> list[Any]:
        return [key for key, values in self.by_key.items() if len(values) > 1]


@attrs.frozen
class _Replicas:
    """The partial of `ReplicasDiffer`: what some ranks hold of one model as an optimizer is about to step."""

    ranks: int
    weights: _Values
    gradients: _Values
    start: _Values
    """Under one key, a checksum of all plain parameters before the first step."""
    batches: _Values
    """Under one key, the checksums of the latest inspected batches."""
    bound: frozenset[_Key]
    """The weights that DDP or their placements declare to be replicas, and those of `_beside`."""
    is_data_parallel: bool | None
    """Whether each rank should have a batch of its own. None if only equal weights can tell."""
    source: str | None
    call_source: str | None

    def merge(self, other: Self) -> Self:
        names = ("weights", "gradients", "start", "batches")
        values = {name: getattr(self, name).merge(getattr(other, name)) for name in names}
        return attrs.evolve(self, ranks=self.ranks + other.ranks, bound=self.bound | other.bound, **values)

    def result(self) -> dict[str, Any]:
        if self.ranks < 2:
            details = {"needs": "a tap that merges several ranks"}
            found: Finding | None = Finding(_KIND, "No other rank took part.", level="note", details=details)
        else:
            found = self._of_weights() or self._of_batches()
        return {} if found is None else found.to_record()["values"]

    def _of_weights(self) -> Finding | None:
        # Without DDP, weights are replicas if they all began equal, or if their gradients are reduced.
        began_equal, unreduced = not self.start.differing(), set(self.gradients.differing())
        keys = [
            key
            for key in self.weights.differing()
            if key in self.bound
            or (not key[1] and (began_equal or key in self.gradients.by_key.keys() - unreduced))
        ]
        if not keys:
            return None
        names, ranks = list(dict.fromkeys(name for name, _ in keys)), self.weights.by_key[keys[0]].values()
        if unreduced.intersection(keys):
            cause = "So do the gradients: they are not reduced over the ranks."
            advice = (
                "Call the model through DDP, leave no_sync() for the last micro-batch, "
                "or all-reduce each gradient."
            )
        elif not began_equal:
            cause = "They differed before the first step."
            advice = "Seed all ranks alike before the model is made, or broadcast the weights from rank 0."
        else:
            cause = "The gradients agree, so the ranks apply different updates, or one changes its weights."
            advice = (
                "Look for a learning rate, a clipping or a write to the weights that depends on the rank."
            )
        message = f"Ranks {' and '.join(map(str, ranks))} have different values of {some_of(names)}. {cause}"
        place = {"parameter": names[0], "source": self.source, "details": {"parameters": names}}
        return Finding(_KIND, message, level="fault", advice=advice, title="Replicas differ", **place)

    def _of_batches(self) -> Finding | None:
        is_data_parallel = (
            not self.start.differing() if self.is_data_parallel is None else self.is_data_parallel
        )
        if not is_data_parallel or not self.batches.by_key or self.batches.differing():
            return None
        return Finding(
            _KIND,
            f"All {self.ranks} ranks get the same batch, so further ranks add no data.",
            level="fault",
            advice="Give the loader a DistributedSampler, or seed the data of each rank with its rank.",
            title="The same batch on all ranks",
            source=self.call_source,
        )


class ReplicasDiffer:
    """Finds weights that should be equal on all ranks and are not, and ranks that all get the same batch."""

    needs = "several ranks"

    def __init__(self) -> None:
        self._start: int | None = None
        self._began: dict[str, int] = {}  # see `_beside`
        self._inputs: list[torch.Tensor] = []
        self._batches: list[int] = []
        self._wrapper: nn.Module | None = None
        self._call_source: str | None = None
        self._sent = -1

    def after_call(self, context: CheckContext, output: Any) -> None:
        if (
            context.rank is None
            or not (context.is_inspected_everywhere and context.is_learning)
            or context.call is None
        ):
            return context.skip_until_inspected()
        if isinstance(context.call.module, nn.parallel.DistributedDataParallel):
            self._wrapper = context.call.module
        given = map(readable, tensors_in((context.call.args, context.call.kwargs)))
        data = [one for one in given if one is not None]
        if context.call.module is not self._wrapper:
            # A model that takes just a vector of integers may embed positions, which are equal everywhere.
            data = [one for one in data if one.dim() > 1 or one.is_floating_point()]
        if len(self._inputs) < 16:
            self._inputs += [sample(one, 4096) for one in data]
        self._call_source = self._call_source or context.call.source

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if context.rank is None or not context.is_inspected_everywhere or self._sent == context.step:
            return context.skip_until_inspected()
        stepped = {one for one, norm in zip(step.parameters, step.norms, strict=True) if norm > 0}
        if not any(map(context.name_of, stepped)):
            return
        self._sent = context.step
        self._send(context, stepped, step)

    def _beside(self, context: CheckContext, step: OptimizerStep) -> dict[_Key, nn.Parameter]:
        """The optimizer's tensors that are in no model, such as a temperature. DDP does not reduce them.

        The key has each one's first checksum, so that it is compared only among ranks where it began equal.
        """
        held = enumerate(one for group in step.groups for one in group["params"])
        found = {
            f"{type(step.optimizer).__name__}.params.{at}": one
            for at, one in held
            if not (context.is_in_a_model(one) or part_label(one))
        }
        new = self._of({(name, ()): one for name, one in found.items() if name not in self._began})
        self._began |= {name: checksum for (name, _), checksum in new.items()}
        return {(name, (self._began.get(name),)): one for name, one in found.items()}

    def _send(self, context: CheckContext, stepped: set[nn.Parameter], step: OptimizerStep) -> None:
        assert context.rank is not None
        context.note_checked()
        wrapper = self._wrapper or context.model
        is_ddp = isinstance(wrapper, nn.parallel.DistributedDataParallel)
        apart = getattr(wrapper, "parameters_to_ignore", ())
        parameters = {
            (name, part_label(one)): one for name, one in context.parameters.items() if name not in apart
        }
        has_shards = any(part for _, part in parameters)
        if is_ddp:
            parameters |= self._beside(context, step)
        weights = self._of(parameters)
        gradients = self._of({key: one.grad for key, one in parameters.items() if one in stepped})
        if self._start is None:
            self._start = hash(tuple(value for (_, part), value in weights.items() if not part))
        if self._inputs:
            self._batches = [*self._batches, hash(tuple(_checksums(self._inputs)))][-_BATCHES:]
            self._inputs = []
        is_fsdp = any(map(_torch.is_fsdp_module, context.model.modules()))
        partial = _Replicas(
            1,
            _Values.of(weights, context.rank),
            _Values.of(gradients, context.rank),
            _Values.of({None: self._start}, context.rank),
            _Values.of({None: tuple(self._batches)} if len(self._batches) == _BATCHES else {}, context.rank),
            frozenset(key for key in parameters if is_ddp or key[1]),
            True if is_ddp or is_fsdp else False if has_shards else None,
            step.source,
            self._call_source,
        )
        context.merge_over_ranks(_KIND, partial)

    def _of(self, tensors: dict[_Key, Any]) -> dict[_Key, int]:
        local = {key: values for key, tensor in tensors.items() if (values := readable(tensor)) is not None}
        return dict(zip(local, _checksums(list(local.values())), strict=True))
