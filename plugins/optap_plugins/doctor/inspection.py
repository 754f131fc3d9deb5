"""Turn the hook on a model's operators on and off, for the steps and the calls that doctor inspects."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from optap.provisional import module_paths, watch_unaddressed
from optap.tracing import Call, Handle, Run, Selector
from optap_plugins.autotap.registry import unwrapped
from optap_plugins.doctor.context import ModelWatch
from optap_plugins.doctor.tape import ModelCall

_CALLS_A_STEP = 2  # of each module that the script calls, on an inspected step
_EVERYTHING = Selector("*")
_FUSED_IN_EVAL = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class EagerStance:
    """Turns torch.compile off for as long as any `Inspection` asks for that. A tap has one.

    Otherwise the compiler would meet the tap inside a compiled function. It would keep the broken graph for
    all later steps, or with ``fullgraph=True`` raise.
    """

    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._stance = contextlib.ExitStack()

    def hold(self, holder: object) -> None:
        if not self._holders and "torch._dynamo" in sys.modules:
            with contextlib.suppress(RuntimeError):  # torch refuses while a compiled model is being called
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        if holder in self._holders:
            self._holders.remove(holder)
            if not self._holders:
                self._stance.close()


class Inspection:
    """Decides when the operators of one model are tapped. Its `Doctor` tells it of calls and steps.

    The hook is usually added as the script calls the model. A model whose calls optap does not hear of, as
    inside a compiled function or through ``forward``, gets it for the whole of an inspected step.
    """

    def __init__(
        self,
        watch: ModelWatch,
        hook: Callable[[Call, Run], Any] | None,
        on_unaddressed: Callable[..., None],
        eager: EagerStance,
    ) -> None:
        self._watch, self._hook, self._on_unaddressed, self._eager = watch, hook, on_unaddressed, eager
        self._handle: Handle | None = None
        self._excluded: tuple[str, ...] = ()
        # By the module and its mode. A rollout without gradients must not use up the turns of training.
        self._calls: Counter[object] = Counter()  # in this step
        self._evaluations: Counter[object] = Counter()  # in the run
        self._evaluated: set[int] = set()  # the ids of the modules called in eval mode in this step
        self._most_training = 0
        self._backwards = 0  # before this step
        self._was_called_whole = False  # in this step, with gradients on
        self._is_forced = False  # this step began with the hook on
        self._is_unheard = False

    def begin_step(self) -> None:
        watch = self._watch
        if watch.backwards > self._backwards and not self._is_forced:
            self._is_unheard = not self._was_called_whole and watch.steps.is_trained(watch.tap)
        self._backwards, self._was_called_whole = watch.backwards, False
        self._calls.clear()
        self._evaluated.clear()
        self._is_forced = watch.is_inspected and self._is_unheard
        if self._is_forced or self._handle is not None:
            self._switch(self._is_forced)
        if self._is_forced and self._handle is not None:
            self._eager.hold(self)

    def before_call(self, call: ModelCall) -> None:
        watch, key = self._watch, (id(call.module), call.is_training, call.has_gradients)
        if call.has_gradients and not self._was_called_whole:
            model = watch.tap.model
            self._was_called_whole = call.module is model or unwrapped(call.module) is unwrapped(model)
        is_wanted = False
        if watch.is_inspected and (call.is_training or call.has_gradients):
            self._calls[key] += 1
            is_wanted = self._calls[key] <= _CALLS_A_STEP
        if not (call.is_training and call.has_gradients):
            # An evaluation may come on any step, and be long: its calls 1, 2, 4, 16, 64 and so on are tapped.
            number = self._evaluations[key] = self._evaluations[key] + 1
            is_wanted |= number <= 2 or (number.bit_count() == 1 and number.bit_length() % 2 == 1)
            is_wanted |= not call.is_training and self._has_other_modes(call.module)
        watch.is_call_inspected = is_wanted
        if is_wanted or self._handle is not None:
            self._switch(is_wanted)

    def _has_other_modes(self, module: nn.Module) -> bool:
        """Whether more of its parts are in training mode than in any evaluation so far. Once a step."""
        if id(module) in self._evaluated:
            return False
        self._evaluated.add(id(module))
        training = sum(one.training for one in module.modules())
        is_more, self._most_training = training > self._most_training, max(training, self._most_training)
        return is_more

    def after_call(self) -> None:
        """With gradients on, the hook stays for the recomputation of checkpoints."""
        if self._watch.call is not None and not (self._watch.call.has_gradients or self._is_forced):
            self._switch(False)

    def close(self) -> None:
        self._switch(False)

    def _switch(self, is_wanted: bool) -> None:
        watch = self._watch
        is_wanted = is_wanted and not watch.has_diverged
        excluded = _fused_paths(watch.tap.model) if is_wanted else ()
        if self._handle is not None and not (is_wanted and excluded == self._excluded):
            self._handle.remove()
            self._handle = None
        if is_wanted and self._handle is None and self._hook is not None and "" not in excluded:
            selector = Selector("*", excluded) if excluded else _EVERYTHING
            self._handle, self._excluded = watch.tap.around(selector, self._hook), excluded
        # It would hear of the calls in the excluded modules too, and so take them off their fused path.
        watch_unaddressed(watch.tap, None if self._handle is None or excluded else self._on_unaddressed)
        if self._handle is None:
            self._eager.release(self)


def _fused_paths(model: nn.Module) -> tuple[str, ...]:
    """The modules that take a fused path in eval mode. A tap would turn it off, and change results."""
    fused = [one for one in model.modules() if isinstance(one, _FUSED_IN_EVAL) and not one.training]
    paths = module_paths(model) if fused else {}
    return tuple(paths[id(one)] for one in fused if id(one) in paths)
