"""What each thread is running: which module, in which forward pass, for which tracers.

All of it is reached from one thread-local, ``state.scope``. Code that changes it puts the old value back in a
``finally``, so an exception leaves nothing behind. Its value is one of:

- `OUTSIDE`, when no tapped module is running;
- a chain of `Scope` objects, one for each tracer, inside a tapped module;
- a `Paused`, inside a hook or `untraced`.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar, cast, overload

import torch
from torch import nn

from optap.tracing._hook_table import HookPlan, ModuleHooks
from optap.tracing._index import ModuleIndex
from optap.tracing._rules import Rules

_F = TypeVar("_F", bound=Callable[..., Any])
# Tensors that are casts or views of parameters. By id: (the tensor, its parameter, `_roles.part_of` it).
Weights = dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor], tuple[object, ...]]]
# It is given the arguments, the keyword arguments and the result of a call that has no address.
UnaddressedCallback = Callable[[tuple[Any, ...], dict[str, Any], Any], None]


class TracerProtocol(Protocol):
    """What the code that runs during a forward needs of a `Tracer`, whose module imports that code.

    `Tracer` is the only implementation, and documents each member.
    """

    model: nn.Module
    rules: Rules
    order: tuple[bool, int]
    is_outside: bool
    on_unaddressed_call: UnaddressedCallback | None
    before_forward: list[Callable[..., object]]
    after_forward: list[Callable[..., object]]

    @property
    def index(self) -> ModuleIndex: ...

    def begin(self) -> "ForwardPass": ...

    def hold(self, plan: HookPlan) -> None: ...

    def release(self, plan: HookPlan) -> None: ...

    def notify(self, topic: object, message: str) -> None: ...

    def notices_graph_capture(self) -> bool: ...


class ForwardPass:
    """One outermost call of a tapped model, for one tracer.

    `Tracer.begin` makes it. All the scopes of that call share it, and `Call` reads its step and number.
    """

    __slots__ = ("effects", "number", "plan", "recomputing", "step", "tracer", "visits", "weights")

    def __init__(self, tracer: TracerProtocol, plan: HookPlan, step: int, number: int) -> None:
        self.tracer = tracer
        self.plan = plan  # the hooks as they were when the pass began
        self.step = step
        self.number = number  # within the step
        self.visits: dict[int, int] = {}  # by a module's id, the number of its latest call, from 0
        self.weights: Weights = {}
        self.effects: Any = None  # the `HookEffects` that checkpointing keeps here, from its first checkpoint
        self.recomputing = False  # this is a snapshot, used during backward

    def snapshot(self) -> "ForwardPass":
        """A copy of this pass as it stands, from which a checkpoint's recomputation goes on counting."""
        copy = ForwardPass(self.tracer, self.plan, self.step, self.number)
        copy.visits, copy.weights, copy.effects = dict(self.visits), dict(self.weights), self.effects
        copy.recomputing = True
        return copy


class Scope:
    """One call of a module, for one tracer. `_scopes` makes it, and the mode counts operators in it.

    With several tracers, their scopes for the same call are chained by `next`, outermost tracer first.
    Iterating over a scope gives the chain from there on. The chain is no stack: the scope of the parent
    module is kept in a local variable of whoever replaced it.
    """

    __slots__ = ("counts", "forward", "idle_tracer", "key", "needs_mode", "next", "prefix", "table", "visit")

    def __init__(
        self, forward: ForwardPass, key: int = 0, table: ModuleHooks | None = None, visit: int = 0
    ) -> None:
        self.forward = forward
        self.key = key  # the module's id
        self.table = table  # None where operators have no hooks or no addresses
        self.visit = visit  # how often the module was called before in this forward pass
        self.counts: dict[str, int] = {}  # by an operator's name, the number of its latest call, from 0
        self.prefix = ""  # "name." inside the composite operator `name`, if that was opened on request
        self.next: Scope | None = None
        self.needs_mode = table is not None  # this scope, or a later one of the chain, must see operators
        # Set if there is just one tracer and it needs no mode here. A module of that tracer without hooks
        # can then run in this scope instead of opening its own, which makes such modules nearly free.
        self.idle_tracer: TracerProtocol | None = None

    def __iter__(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None and scope.forward is not None:
            yield scope
            scope = scope.next

    def copy(self) -> "Scope":
        """A scope for the same call that can go in another chain. Both share one dict of counts."""
        copy = Scope(self.forward, self.key, self.table, self.visit)
        copy.counts, copy.prefix = self.counts, self.prefix
        return copy


def link(scopes: Iterable[Scope]) -> Scope:
    """Chain new scopes, one for each tracer, and return the first."""
    head = None
    for scope in reversed(list(scopes)):
        scope.next = head
        scope.needs_mode = (
            scope.table is not None
            or scope.forward.tracer.on_unaddressed_call is not None
            or (head is not None and head.needs_mode)
        )
        head = scope
    if head is None:
        return OUTSIDE
    if head.next is None and not head.needs_mode:
        head.idle_tracer = head.forward.tracer
    return head


class Paused(Scope):
    """The scope inside a hook or `untraced`: operators get no address, and modules open no scope."""

    __slots__ = ("callbacks",)

    def __init__(self, callbacks: tuple[UnaddressedCallback, ...] = ()) -> None:
        super().__init__(_NO_FORWARD)
        self.callbacks = callbacks  # the `on_unaddressed_call` of the tracers that `untraced` paused


_NO_FORWARD: Any = None
OUTSIDE = Scope(_NO_FORWARD)
PAUSED = Paused()


class _State(threading.local):
    """The tracing state of one thread. `state` is the one instance."""

    scope: Scope = OUTSIDE
    # While a checkpoint is recomputed: the forward passes that it has yet to repeat, for each tracer.
    pending_forwards: dict[TracerProtocol, Iterator[ForwardPass]] | None = None
    hidden_tracers = 0  # tracers with a lower serial number than this begin no forward pass in this thread


state = _State()


@overload
def untraced() -> "_Pause": ...
@overload
def untraced(function: _F, /) -> _F: ...
def untraced(function: Any = None, /) -> Any:
    """A context manager and decorator: in it, this thread's operators have no address and meet no hook."""
    return _Pause() if function is None else _Pause()(function)


class _Pause:
    """What `untraced` returns. Hooks enter one several times a step, and a generator would cost more."""

    __slots__ = ("_outer",)

    def __call__(self, function: _F) -> _F:
        @functools.wraps(function)
        def paused(*args: Any, **kwargs: Any) -> Any:
            with _Pause():
                return function(*args, **kwargs)

        return cast(_F, paused)

    def __enter__(self) -> None:
        self._outer = outer = state.scope
        if outer is OUTSIDE:
            state.scope = PAUSED
        elif not isinstance(outer, Paused):
            callbacks = (scope.forward.tracer.on_unaddressed_call for scope in outer)
            state.scope = Paused(tuple(callback for callback in callbacks if callback is not None))

    def __exit__(self, *_: object) -> None:
        state.scope = self._outer


def is_untraced() -> bool:
    """Whether this thread is in a hook or in `untraced`."""
    return isinstance(state.scope, Paused)


def is_tracing() -> bool:
    """Whether an operator that this thread calls now is seen by a tap."""
    return any(scope.table is not None for scope in state.scope)
