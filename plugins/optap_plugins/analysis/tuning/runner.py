"""Real runs of the model over batches, with a format at each operator."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from torch import nn

import optap
from optap.tracing import Call, Handle, Run, Selector, map_tensors, tensors_in
from optap_plugins.analysis.tuning.formats import Levels
from optap_plugins.analysis.tuning.guard import StartingPoint
from optap_plugins.analysis.tuning.metrics import Metric, RowMetric
from optap_plugins.analysis.tuning.ranks import Ranks
from optap_plugins.analysis.tuning.references import OutputReader, Reference
from optap_plugins.analysis.tuning.switchable_quant import RoundedOperator, SwitchableQuant
from optap_plugins.examples import Example, split_example
from optap_plugins.features.quantization.matrix_work import SKIPPED, MatrixWork, ProductCounter
from optap_plugins.features.quantization.parameter_names import ParameterNames
from optap_plugins.features.quantization.scales import Scales
from optap_plugins.features.quantization.smooth import ScaledParameters

_UNUSED = ".*(never fired|no operator that ran matched)"


@attrs.define(eq=False)
class Runner:
    """Runs the model over batches, under whatever taps it has. `Evaluator` and `tune` use it."""

    model: nn.Module
    start: StartingPoint
    on_batch: Callable[[], None]
    """Called once for each batch that some rank has run."""
    ranks: Ranks = attrs.Factory(Ranks)

    def advance(self) -> None:
        for _ in range(self.ranks.size):
            self.on_batch()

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
        totals = []
        for number, counts in self.ranks.share(len(references)):
            output = self.call(references[number].batch)
            if counts:
                totals.append(metric.total(output, references[number]))
            del output  # before the next is made
            self.advance()
        total = sum(self.ranks.in_order(totals))
        return math.inf if math.isnan(total) else total / sum(map(metric.weight, references))

    def value_under(
        self, config: Mapping[str, Any], metric: Metric, references: Sequence[Reference]
    ) -> float:
        """The metric as the user will see it, with nothing but `config` attached."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", SKIPPED, optap.OptapWarning)  # tune has given its own
            if self.ranks.size > 1:  # an operator may run in the batches of another rank only
                warnings.filterwarnings("ignore", _UNUSED, optap.OptapWarning)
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
        self.matrix_work = MatrixWork()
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
            self._smoothing = None
        if scales is not None:
            self._smoothing = self._tap.before("*", ScaledParameters(self.runner.model, scales))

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
        runner, found, first_batch = self.runner, dict[str, RoundedOperator](), dict[str, int]()
        counter, counts, names = ProductCounter(runner.model), True, ParameterNames(runner.model)
        weight_names: dict[int, str | None] = {}

        def record_source(call: Call, run: Run) -> Any:
            result = run(in_place=True)
            if (operator := found.get(call.address)) is not None:
                operator.source = operator.source or call.source
                if runner.ranks.size > 1:  # FSDP's gathered parameters are the model's only for now
                    weight_names.update({key: names.of(weight) for key, weight in operator.weights.items()})
            return result

        def count_work(call: Call, run: Run) -> Any:
            return counter(call, run) if counts and not held_out else run(in_place=True)

        references = [reader.new_reference(batch) for batch in batches]
        self.quant.found = found
        with (
            # This first run also shows which parameters the model writes to, so that they can be put back.
            self._tap.before("*", runner.start.state.back_up),
            self._tap.around("*", count_work),
            self.unrounded(record_source),
        ):
            for number, counts in runner.ranks.share(len(batches)):
                which = f"{'held-out batch' if held_out else 'batch'} {number}"
                self._fill(references[number], which, keep=counts, whole=whole)
                first_batch = dict.fromkeys(found, number) | first_batch
                runner.advance()
        self.quant.found = None
        reader.agree()
        if not held_out:
            self._take_operators(found, first_batch, counter.found, weight_names)
        return references

    def _fill(self, reference: Reference, which: str, *, keep: bool, whole: bool) -> None:
        output = self._first_call(reference.batch, which)
        rows = reference.reader.fill(reference, output, keep=keep)
        if whole:
            if keep:
                reference.keep_output(output)
        elif rows is not None and (rows.isnan() | rows.isposinf()).any():
            raise optap.OptapError(
                f"On {which}, the output has a NaN or inf before anything is rounded. "
                "`optap nan` finds where it is born."
            )

    def _take_operators(
        self,
        found: dict[str, RoundedOperator],
        first_batch: Mapping[str, int],
        work: MatrixWork,
        names: Mapping[int, str | None],
    ) -> None:
        """Take the operators that any rank has found, in the order in which one process would meet them."""
        ranks = self.runner.ranks
        if ranks.size > 1:
            here = [
                (first_batch[at], at, attrs.evolve(one, weights={}), list(map(names.get, one.weights)))
                for at, one in found.items()
            ]
            every = sorted((row for rows in ranks.gather(here) for row in rows), key=lambda row: row[0])
            found, parameters = {}, ParameterNames(self.runner.model).parameters()
            for _, address, operator, weights in every:
                operator.weights = {id(parameters[name]): parameters[name] for name in weights if name}
                found.setdefault(address, operator).merge(operator)
        self.operators |= found
        for theirs in ranks.gather(work):
            self.matrix_work.merge(theirs)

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
