"""Tap the operators of a run function too, which join, cut and weight what the model's forwards return."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import attrs

import optap
from optap.tracing import Call, Run
from optap_plugins.analysis.comparison.case import Settings, Side
from optap_plugins.analysis.comparison.runs.recording import keep_if_new, record
from optap_plugins.analysis.comparison.runs.runner import Hook, ModelRun, ModelRunner
from optap_plugins.analysis.comparison.runs.tape import Results, Tape
from optap_plugins.capture import TensorStore

OUTSIDE = "<run>"
"""The module in the addresses of a run function's own operators. The root module has the empty name."""


class _OutsideCall:
    """A `Call` of a run function, under an address that no call of the model has. Hooks get it."""

    def __init__(self, call: Call) -> None:
        vars(self).update(_call=call, module=OUTSIDE, address=OUTSIDE + call.address)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._call, name, value)


def _renaming(hook: Hook, call: Call, run: Run) -> Any:
    return hook(cast(Call, _OutsideCall(call)), run)


class _OutsideRunner(ModelRunner):
    """A runner whose hooks also see the run function's operators. `with_outside` makes it."""

    @contextlib.contextmanager
    def run(self, *hooks: Hook, gradients: bool = False, inventory: bool = False) -> Iterator[ModelRun]:
        with (
            super().run(*hooks, gradients=gradients, inventory=inventory) as run,
            optap.Tap(group=False) as tap,
        ):
            if hooks and (function := self.options.function) is not None:
                block = tap.outside()
                for hook in hooks:
                    tap.around("*", partial(_renaming, hook))

                def tapped(model: Any, example: Any) -> Any:
                    with block:
                        return function(model, example)

                run.options = attrs.evolve(run.options, function=tapped)
            yield run


def with_outside(stack: contextlib.ExitStack, side: Side, settings: Settings) -> Side:
    """The side with a new tape that has its run function's operators too. The old tape is closed."""
    assert side.runner is not None and side.tape.untapped is not None
    if side.runner.options.function is None:
        return side
    fields = attrs.fields(ModelRunner)
    runner = _OutsideRunner(**{str(it.alias): getattr(side.runner, it.name) for it in fields})
    old, tape = side.tape, Tape(stack.enter_context(TensorStore(memory_mb=settings.memory_mb)))

    def moved(numbers: dict[str, int], tapped: dict[str, int]) -> dict[str, int]:
        return {name: keep_if_new(tape, old.store.get(it), tapped.get(name)) for name, it in numbers.items()}

    settings.bars.stage("Recording the run function", None)
    record(runner, tape, settings.bars.advance)
    tape.untapped = Results(
        moved(side.tape.untapped.outputs, tape.tapped.outputs),
        moved(side.tape.untapped.gradients, tape.tapped.gradients),
    )
    old.store.close()
    return attrs.evolve(side, tape=tape, runner=runner)
