"""The harm of each format at each operator alone, from one forward and a few backward passes.

Rounding an operator's inputs changes its result by d, and so the model's output by J d. For a random v
with the metric's curvature as its covariance, the harm is the mean of (v . J d)^2. One backward pass of v
gives the gradient J^T v at every operator at once.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs
import torch

from optap.tracing import Call, Run, map_tensors, tensors_in
from optap_plugins.analysis.tuning.metrics import Distance, Reference
from optap_plugins.analysis.tuning.reasons import Reason, Tally, explain
from optap_plugins.analysis.tuning.runner import Trials


@attrs.define(eq=False)
class _Sums:
    """One operator's totals. The tensors are (formats, rounded tensors)."""

    names: list[str]
    tallies: list[dict[str, Tally]]
    change: torch.Tensor | None = None  # of the operator's own result, squared
    harm: torch.Tensor | None = None  # with one more column, for all tensors together
    blind: bool = False  # some call had no gradient


@attrs.define(eq=False)
class _Result:
    """One result of one call."""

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
    def __init__(self, trials: Trials, formats: int) -> None:
        self._trials = trials
        self._formats = formats
        self._sums = {
            # The weight comes first: its rounding is cached, and the first tensor is rounded most often.
            address: _Sums(
                sorted(operator.sizes, key=lambda name: name != "weight"), [{} for _ in range(formats)]
            )
            for address, operator in trials.operators.items()
        }
        self._anchors: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}
        self._results: list[_Result] = []
        self._products: dict[tuple[str, int], torch.Tensor] = {}
        self._shape: torch.Size | None = None
        self._gradients = False

    def run(self, references: Sequence[Reference], distance: Distance | None, draws: int, seed: int) -> None:
        """Without `distance` there is no backward pass, and only the reasons are found."""
        self._gradients = distance is not None
        weight = draws * sum(map(distance.weight, references)) if distance else 1
        runner = self._trials.runner
        with self._trials.unrounded(self._around), torch.set_grad_enabled(self._gradients):
            for number, reference in enumerate(references):
                self._shape = reference.shape
                try:
                    output = runner.call(reference.batch)
                    rows = None if distance is None else distance.reader.rows(output, reference)
                    runner.advance()
                    if number == 0 and rows is not None and reference.rows is not None:
                        self._trials.repeats = torch.equal(rows.detach().cpu(), reference.rows)
                    if distance is not None and rows is not None and rows.requires_grad and self._anchors:
                        generator = torch.Generator(rows.device).manual_seed((seed + 1 + number) % 2**63)
                        for _ in range(draws):
                            self._draw(rows, distance.probe(rows.detach(), generator), weight)
                            runner.advance()
                    del output, rows  # and with them the graph, before the next is built
                finally:
                    for result in self._results:
                        self._sums[result.address].blind |= not result.reached
                    self._results.clear()

    def harms(self, address: str) -> list[float | None]:
        """For each format; None where the gradient does not tell."""
        sums = self._sums[address]
        if sums.harm is None or sums.change is None or sums.blind:
            return [None] * self._formats
        pairs = zip(sums.harm[:, -1].tolist(), sums.change.sum(1).tolist(), strict=True)
        # A gradient of zero, as behind round() or sign(), says nothing about a step of finite size.
        return [harm if 0 < harm < math.inf or harm == change == 0 else None for harm, change in pairs]

    def reason(self, address: str, level: int) -> Reason:
        sums = self._sums[address]
        blame = sums.change if self.harms(address)[level] is None else sums.harm
        shares = {} if blame is None else dict(zip(sums.names, blame[level].tolist(), strict=False))
        return explain(sums.tallies[level], shares)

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
        sums.blind |= not tensors or not all(map(_is_real, tensors))
        for place, tensor in enumerate(tensors):
            variants = [[outputs[place] for outputs in steps] for steps in rounded]
            if not _is_real(tensor) or any(v.shape != tensor.shape for v in itertools.chain(*variants)):
                sums.blind = True
            elif tensor.numel():
                self._watch(call.address, tensor, variants)
        return result

    def _rounded(self, call: Call, run: Run, sums: _Sums, level: int) -> list[list[torch.Tensor]]:
        """The results with the first tensor rounded, with the first two, and so on."""
        tallies = sums.tallies[level]

        def observe(name: str, tensor: torch.Tensor, rounded: torch.Tensor) -> None:
            if name != "weight" or name not in tallies:
                tallies.setdefault(name, Tally()).add(tensor, rounded)

        steps = []
        for count in range(1, len(sums.names) + 1):
            observer = observe if count == len(sums.names) else None
            with self._trials.switch.only(level, sums.names[:count], observer):
                outputs = tensors_in(run())
            steps.append([output.clone() for output in outputs] if "out" in call.kwargs else outputs)
        return steps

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
        for level, steps in enumerate(variants):
            for place, (before, after) in enumerate(itertools.pairwise([exact, *steps])):
                torch.sub(after.detach().to(wide), before.detach(), out=errors[level, place])
        errors = errors.view(*errors.shape[:2], _groups(exact.shape, self._shape), -1)
        change = torch.linalg.vector_norm(errors, dim=(2, 3)).square()
        sums.change = change if sums.change is None else sums.change + change.to(sums.change.device)
        if tensor.grad_fn is None or not self._gradients:
            sums.blind = True
            return
        self._results.append(result := _Result(address, errors))
        tensor.grad_fn.register_prehook(partial(self._receive, result))

    def _receive(self, result: _Result, gradients: Any) -> None:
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
            harm = torch.cat([product, product.sum(1, keepdim=True)], 1).square().sum(-1) / weight
            sums.harm = harm if sums.harm is None else sums.harm + harm.to(sums.harm.device)
