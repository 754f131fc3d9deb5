"""Real runs of the model over batches, with a format at each operator."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap.tracing import Call, Handle, Run, Selector, map_tensors, tensors_in
from optap_plugins.analysis.tuning.formats import Levels
from optap_plugins.analysis.tuning.guard import StartingPoint
from optap_plugins.analysis.tuning.metrics import Metric, RowMetric
from optap_plugins.analysis.tuning.references import OutputReader, Reference
from optap_plugins.analysis.tuning.switchable_quant import RoundedOperator, SwitchableQuant
from optap_plugins.examples import Example, split_example
from optap_plugins.features.quantization.scales import Scales
from optap_plugins.features.quantization.smooth import ScaledParameters


@attrs.define(eq=False)
class Runner:
    """Runs the model over batches, under whatever taps it has. `Evaluator` and `tune` use it."""

    model: nn.Module
    start: StartingPoint
    advance: Callable[[], None]
    """Called after each batch."""

    def call(self, batch: Example) -> Any:
        """Run the model on a copy of `batch`, since it may write to its input or fill a cache."""
        arguments = split_example(batch)
        # One copy for each tensor, since attention runs other operators if its query is not its key.
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors_in(arguments)}
        try:
            args, kwargs = copy.deepcopy(arguments, {id(m): m for m in self.model.modules()} | copies)
        except Exception:  # whatever an object raises that cannot be copied
            args, kwargs = map_tensors(arguments, lambda tensor: copies[id(tensor)])
        return self.model(*args, **kwargs)

    def raw_loss(self, metric: Metric, references: Sequence[Reference]) -> float:
        """Run all batches, and give the metric's total divided by its weight. NaN counts as inf."""
        self.start.rewind()
        total = 0.0
        for reference in references:
            total += metric.total(self.call(reference.batch), reference)
            self.advance()
        return math.inf if math.isnan(total) else total / sum(map(metric.weight, references))

    def value_under(
        self, config: Mapping[str, Any], metric: Metric, references: Sequence[Reference]
    ) -> float:
        """The metric as the user will see it, with nothing but `config` attached."""
        with optap.attach(self.model, config, group=False):
            return metric.reported_value(self.raw_loss(metric, references))


class Evaluator:
    """Runs the model with a chosen format at each operator, for the ranking and the search.

    `tune` makes one, around the tap that holds its `SwitchableQuant`.
    """

    def __init__(self, runner: Runner, tap: optap.Tap, quant: SwitchableQuant, selector: Selector) -> None:
        self.runner = runner
        self.quant = quant
        self.operators: dict[str, RoundedOperator] = {}
        self.count = 0
        self.repeats = False
        """Whether a second unrounded run is known to give the reference again."""
        self._tap = tap
        self._start = tap.state_dict()
        self._selector = selector
        self._smoothing: Handle | None = None

    def smooth(self, scales: Scales | None) -> None:
        """From now on, run the model as if these scales were folded into it, in place of any earlier ones."""
        if self._smoothing is not None:
            self._smoothing.remove()
        self._smoothing = scales and self._tap.before("*", ScaledParameters(self.runner.model, scales))

    def _set(self, levels: Levels, unlisted: int | None) -> None:
        self.quant.levels, self.quant.unlisted = levels, unlisted
        # The count of forwards starts again, so a stochastic format draws as it does under a new tap.
        self._tap.load_state_dict(self._start)

    @contextlib.contextmanager
    def unrounded(self, around: Callable[[Call, Run], Any], *, everywhere: bool = False) -> Iterator[None]:
        """Start a run in the model's own precision, with a hook on the selected operators or on all."""
        self._set({}, None)
        self.runner.start.rewind()
        with self._tap.around("*" if everywhere else self._selector, around):
            yield

    def raw_loss(
        self, levels: Levels, metric: Metric, references: Sequence[Reference], *, unlisted: int | None
    ) -> float:
        """One real run with these formats. `unlisted` is the level of the operators that `levels` lacks."""
        self._set(levels, unlisted)
        self.count += 1
        return self.runner.raw_loss(metric, references)

    def references(
        self, batches: Sequence[Example], reader: OutputReader, *, whole: bool, held_out: bool
    ) -> list[Reference]:
        """Run `batches` unrounded. Those that are not `held_out` also show which operators there are."""
        found: dict[str, RoundedOperator] = {} if held_out else self.operators

        def record_source(call: Call, run: Run) -> Any:
            result = run(in_place=True)
            if (operator := found.get(call.address)) is not None and operator.source is None:
                operator.source = call.source
            return result

        references = []
        self.quant.found = found
        # This first run also shows which parameters the model writes to, so that they can be put back.
        with self._tap.before("*", self.runner.start.state.back_up), self.unrounded(record_source):
            for number, batch in enumerate(batches):
                which = f"{'held-out batch' if held_out else 'batch'} {number}"
                output = self._first_call(batch, which)
                references.append(reference := reader.reference(batch, output))
                if whole:
                    reference.output = map_tensors(output, torch.clone)  # the model may reuse its buffers
                elif (
                    reference.rows is not None and (reference.rows.isnan() | reference.rows.isposinf()).any()
                ):
                    raise optap.OptapError(
                        f"On {which}, the output has a NaN or inf before anything is rounded. "
                        "`optap nan` finds where it is born."
                    )
                self.runner.advance()
        self.quant.found = None
        return references

    def noise(self, metric: RowMetric, first: Reference) -> float:
        """How far a second unrounded run is from the reference."""
        if self.repeats or not metric.weight(first):
            return 0.0
        self._set({}, None)
        return metric.reported_value(self.runner.raw_loss(metric, [first]))

    def _first_call(self, batch: Example, which: str) -> Any:
        try:
            return self.runner.call(batch)
        except (optap.OptapError, optap.OptapWarning):
            raise
        except Exception as error:
            raise optap.OptapError(
                f"The model fails on {which}, a {type(batch).__name__}: {type(error).__name__}: {error}\n"
                "A batch is a tensor, a tuple of arguments or a mapping of keyword arguments."
            ) from error
