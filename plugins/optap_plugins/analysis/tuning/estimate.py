"""The raw loss of each format at each operator alone, from one forward and a few backward passes.

Rounding an operator's inputs changes its result by d, and so the model's output by J d. For a random v
with the metric's curvature as its covariance, the raw loss is the mean of (v . J d)^2. One backward pass
of v gives the gradient J^T v at every operator at once.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import attrs
import torch

import optap
from optap.provisional import supports_dtype
from optap.tracing import Call, Run, map_tensors, tensors_in
from optap_plugins.analysis.tuning.metrics import RowMetric
from optap_plugins.analysis.tuning.reasons import Reason, RoundingStats, explain
from optap_plugins.analysis.tuning.references import Reference
from optap_plugins.analysis.tuning.runner import Evaluator


@attrs.define(eq=False)
class _OperatorSums:
    """`Estimator`'s totals for one operator. The tensors have the shape (formats, rounded tensors)."""

    names: list[str]
    rounding_stats: list[dict[str, RoundingStats]]
    change: torch.Tensor | None = None  # of the operator's own result, squared
    raw_loss: torch.Tensor | None = None  # with one more column, for all tensors together
    lacks_gradient: bool = False  # some call had no gradient

    def to_host(self) -> None:
        self.change, self.raw_loss = (None if it is None else it.cpu() for it in (self.change, self.raw_loss))
        for by_name in self.rounding_stats:
            for stats in by_name.values():
                stats.settle()

    def merge(self, other: "_OperatorSums") -> None:
        """Count in the sums of another rank."""
        if other.change is not None:
            self.change = _added(self.change, other.change)
        if other.raw_loss is not None:
            self.raw_loss = _added(self.raw_loss, other.raw_loss)
        self.lacks_gradient |= other.lacks_gradient
        for ours, theirs in zip(self.rounding_stats, other.rounding_stats, strict=True):
            for name, stats in theirs.items():
                ours.setdefault(name, RoundingStats()).merge(stats)


def _added(total: torch.Tensor | None, term: torch.Tensor) -> torch.Tensor:
    """In float64, the order of the terms, and so the number of ranks, changes no digit that matters."""
    term = term.double() if supports_dtype(term.device, torch.float64) else term
    return term if total is None else total + term.to(total.device)


@attrs.define(eq=False)
class _CallResult:
    """The rounding errors of one result of one call, which `Estimator` holds until its gradient arrives."""

    address: str
    errors: torch.Tensor  # (formats, rounded tensors, groups, elements)
    reached: bool = False


def _is_real(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested


def _groups(shape: torch.Size, output: torch.Size | None) -> int:
    """Into how many parts a result falls whose effects on the output are close to independent.

    Each part is squared on its own, and so counts as a draw of its own. The tokens of a sequence model
    are such parts. The pixels of an image are not: pooling adds their errors up.
    """
    if not shape or not output or not shape.numel():
        return 1
    if len(output) == 3 and shape[:-1] in (output[:2], output[1::-1], (output[0] * output[1],)):
        return output[0] * output[1]
    return shape[0] if shape[0] == output[0] else 1


class Estimator:
    """Estimates the raw loss of each operator in each format, and finds why. `score_operators` runs it."""

    def __init__(self, evaluator: Evaluator, formats: int, addresses: Iterable[str] | None = None) -> None:
        self._evaluator = evaluator
        self._formats = formats
        self._sums = self._new_sums(evaluator.operators if addresses is None else addresses)
        self._anchors: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}
        self._results: list[_CallResult] = []
        self._products: dict[tuple[str, int], torch.Tensor] = {}
        self._shape: torch.Size | None = None
        self._gradients = False

    def _new_sums(self, addresses: Iterable[str]) -> dict[str, _OperatorSums]:
        return {
            # The weight comes first: its rounding is cached, and the first tensor is rounded most often.
            address: _OperatorSums(
                sorted(self._evaluator.operators[address].sizes, key=lambda name: name != "weight"),
                [{} for _ in range(self._formats)],
            )
            for address in addresses
        }

    def run(self, references: Sequence[Reference], metric: RowMetric | None, draws: int, seed: int) -> None:
        """Without `metric` there is no backward pass, and only the reasons are found."""
        self._gradients = metric is not None
        weight = draws * sum(map(metric.weight, references)) if metric else 1
        ranks, sums, failure = self._evaluator.runner.ranks, self._sums, None
        try:
            with self._evaluator.unrounded(self._around), torch.set_grad_enabled(self._gradients):
                for number, counts in ranks.share(len(references)):
                    self._sums = sums if counts else self._new_sums(sums)
                    self._run_batch(references[number], number, metric, draws, seed, weight)
        except (optap.OptapError, optap.OptapWarning):
            raise
        except Exception as error:  # all ranks must learn of it, to go on in the same way
            failure = error
        self._sums = sums
        if ranks.size > 1:
            self._merge_ranks(failure)
        if failure is not None:
            raise failure

    def _run_batch(
        self,
        reference: Reference,
        number: int,
        metric: RowMetric | None,
        draws: int,
        seed: int,
        weight: float,
    ) -> None:
        runner, self._shape = self._evaluator.runner, reference.shape
        try:
            output = runner.call(reference.batch)
            rows = None if metric is None else reference.rows_of(output)
            runner.advance()
            if number == 0 and rows is not None and (expected := reference.load_rows()) is not None:
                self._evaluator.repeats = torch.equal(rows.detach().cpu(), expected)
                del expected
            if metric is not None and rows is not None and rows.requires_grad and self._anchors:
                generator = torch.Generator(rows.device).manual_seed((seed + 1 + number) % 2**63)
                for _ in range(draws):
                    self._draw(rows, metric.probe(rows.detach(), generator), weight)
                    runner.advance()
        finally:
            for result in self._results:
                self._sums[result.address].lacks_gradient |= not result.reached
            self._results.clear()

    def _merge_ranks(self, failure: Exception | None) -> None:
        evaluator = self._evaluator
        for sums in self._sums.values():
            sums.to_host()
        every = evaluator.runner.ranks.gather((self._sums, evaluator.repeats, failure and repr(failure)))
        if failure is None and (theirs := next((text for *_, text in every if text), None)):
            raise RuntimeError(f"On another rank: {theirs}")
        self._sums, evaluator.repeats, _ = every[0]
        for other, *_ in every[1:]:
            for address, sums in other.items():
                self._sums[address].merge(sums)

    def raw_losses(self, address: str) -> list[float | None]:
        """The operator's estimate for each format, or None where the gradient gives none."""
        sums = self._sums[address]
        if sums.raw_loss is None or sums.change is None or sums.lacks_gradient:
            return [None] * self._formats
        pairs = zip(sums.raw_loss[:, -1].tolist(), sums.change.sum(1).tolist(), strict=True)
        # A gradient of zero, as behind round() or sign(), says nothing about a change of finite size.
        return [
            raw_loss if 0 < raw_loss < math.inf or raw_loss == change == 0 else None
            for raw_loss, change in pairs
        ]

    def __contains__(self, address: str) -> bool:
        return address in self._sums

    def by_tensor(self, address: str, level: int, *, by_gradient: bool) -> dict[str, float]:
        """What rounding each tensor adds: to the raw loss, or else to the squared error of the operator."""
        sums = self._sums[address]
        losses = sums.raw_loss if by_gradient else sums.change
        return {} if losses is None else dict(zip(sums.names, losses[level].tolist(), strict=False))

    def reason(self, address: str, level: int) -> Reason:
        shares = self.by_tensor(address, level, by_gradient=self.raw_losses(address)[level] is not None)
        return explain(self._sums[address].rounding_stats[level], shares)

    def _around(self, call: Call, run: Run) -> Any:
        sums = self._sums.get(call.address)
        if sums is None:
            return run(in_place=True)
        if call.recomputing:
            return map_tensors(run(), self._anchored)
        with torch.no_grad():
            rounded = [self._rounded(call, run, sums, level) for level in range(self._formats)]
        result = map_tensors(run(), self._anchored)
        tensors = tensors_in(result)
        # Beside its values an operator may give indices, and no gradient shows what changes those.
        sums.lacks_gradient |= not tensors or not all(map(_is_real, tensors))
        for place, tensor in enumerate(tensors):
            variants = [[outputs[place] for outputs in stages] for stages in rounded]
            if not _is_real(tensor) or any(v.shape != tensor.shape for v in itertools.chain(*variants)):
                sums.lacks_gradient = True
            elif tensor.numel():
                self._watch(call.address, tensor, variants)
        return result

    def _rounded(self, call: Call, run: Run, sums: _OperatorSums, level: int) -> list[list[torch.Tensor]]:
        """The results with the first tensor rounded, with the first two, and so on."""
        rounding_stats = sums.rounding_stats[level]

        def observe(name: str, tensor: torch.Tensor, rounded: torch.Tensor) -> None:
            if name != "weight" or name not in rounding_stats:
                rounding_stats.setdefault(name, RoundingStats()).add(tensor, rounded)

        stages = []
        for count in range(1, len(sums.names) + 1):
            observer = observe if count == len(sums.names) else None
            with self._evaluator.quant.only(level, sums.names[:count], observer):
                outputs = tensors_in(run())
            stages.append([output.clone() for output in outputs] if "out" in call.kwargs else outputs)
        return stages

    def _anchored(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` plus a zero that needs a gradient, so that backward comes here in a frozen model."""
        if not (self._gradients and torch.is_grad_enabled() and _is_real(tensor)):
            return tensor
        key = tensor.device, tensor.dtype
        if key not in self._anchors:
            self._anchors[key] = torch.zeros((), device=key[0], dtype=key[1], requires_grad=True)
        return tensor + self._anchors[key]

    def _watch(self, address: str, tensor: torch.Tensor, variants: list[list[torch.Tensor]]) -> None:
        sums, exact = self._sums[address], tensor.detach()
        wide = torch.promote_types(exact.dtype, torch.float32)
        errors = exact.new_empty((self._formats, len(sums.names), *exact.shape), dtype=wide)
        for level, stages in enumerate(variants):
            for place, (before, after) in enumerate(itertools.pairwise([exact, *stages])):
                torch.sub(after.detach().to(wide), before.detach(), out=errors[level, place])
        errors = errors.view(*errors.shape[:2], _groups(exact.shape, self._shape), -1)
        change = torch.linalg.vector_norm(errors, dim=(2, 3)).square()
        sums.change = _added(sums.change, change)
        if tensor.grad_fn is None or not self._gradients:
            sums.lacks_gradient = True
            return
        self._results.append(result := _CallResult(address, errors))
        tensor.grad_fn.register_prehook(partial(self._receive, result))

    def _receive(self, result: _CallResult, gradients: Any) -> None:
        if gradients[0] is None:
            return
        result.reached = True
        errors = result.errors
        product = (errors * gradients[0].reshape(errors.shape[2:])).sum(-1)
        # Visits share their weights, so their errors are alike and add up before they are squared.
        key = result.address, errors.shape[2]
        earlier = self._products.get(key)
        self._products[key] = product if earlier is None else earlier + product.to(earlier.device)

    def _draw(self, rows: torch.Tensor, probe: torch.Tensor, weight: float) -> None:
        anchors = list(self._anchors.values())
        torch.autograd.grad(rows, anchors, probe.to(rows.dtype), retain_graph=True, allow_unused=True)
        products, self._products = self._products, {}
        for (address, _), product in products.items():
            sums = self._sums[address]
            raw_loss = torch.cat([product, product.sum(1, keepdim=True)], 1).square().sum(-1) / weight
            sums.raw_loss = _added(sums.raw_loss, raw_loss)
