"""Where each thread is: in which module, of which forward, of which tracers.

All of it hangs from one thread-local name, ``state.scope``. Whoever changes that puts the old value
back in a ``finally``, so no exception can leave anything behind.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch

if TYPE_CHECKING:
    from optap.tracing._journal import Journal
    from optap.tracing._plan import Plan, Table
    from optap.tracing._tracer import Tracer

_F = TypeVar("_F", bound=Callable[..., Any])
# The casts and views of parameters by id: each with its parameter, and the part of it that it was made from.
Weights = dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor], tuple[object, ...]]]


class Forward:
    """One outermost call of a tapped model."""

    __slots__ = ("journal", "number", "plan", "recomputing", "step", "tracer", "visits", "weights")

    def __init__(self, tracer: "Tracer", plan: "Plan", step: int, number: int) -> None:
        self.tracer = tracer
        self.plan = plan
        self.step = step
        self.number = number  # within the step
        self.visits: dict[int, int] = {}
        self.weights: Weights = {}
        self.journal: Journal | None = None
        self.recomputing = False

    def again(self) -> "Forward":
        """This forward as it stands now, for a checkpoint to run on from."""
        copy = Forward(self.tracer, self.plan, self.step, self.number)
        copy.visits, copy.weights, copy.journal = dict(self.visits), dict(self.weights), self.journal
        copy.recomputing = True
        return copy


class Scope:
    """One call of a module, as one tracer sees it. `next` is the same moment for the next tracer."""

    __slots__ = ("counts", "forward", "key", "next", "prefix", "resting", "table", "visit", "watching")

    def __init__(self, forward: Forward, key: int = 0, table: "Table | None" = None, visit: int = 0) -> None:
        self.forward = forward
        self.key = key  # the module's id
        self.table = table  # None where operators have no hooks or no addresses
        self.visit = visit
        self.counts: dict[str, int] = {}
        self.prefix = ""  # inside a composite that was opened on request
        self.next: Scope | None = None
        self.watching = table is not None  # the mode must be on
        # The one tracer, if no module without hooks needs a scope of its own here.
        self.resting: Tracer | None = None

    def __iter__(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None and scope.forward is not None:
            yield scope
            scope = scope.next

    def copy(self) -> "Scope":
        """The same call: the copy counts on with the original."""
        copy = Scope(self.forward, self.key, self.table, self.visit)
        copy.counts, copy.prefix = self.counts, self.prefix
        return copy


def link(scopes: Iterable[Scope]) -> Scope:
    """Chain new scopes, one for each tracer, and return the first."""
    head = None
    for scope in reversed(list(scopes)):
        scope.next = head
        scope.watching = (
            scope.table is not None
            or scope.forward.tracer.bystander is not None
            or (head is not None and head.watching)
        )
        head = scope
    if head is None:
        return OUTSIDE
    if head.next is None and not head.watching:
        head.resting = head.forward.tracer
    return head


class Paused(Scope):
    """In a hook, or in `untraced`."""

    __slots__ = ("bystanders",)

    def __init__(self, bystanders: "tuple[Bystander, ...]" = ()) -> None:
        super().__init__(_NO_FORWARD)
        self.bystanders = bystanders


_NO_FORWARD: Any = None
OUTSIDE = Scope(_NO_FORWARD)
PAUSED = Paused()


class _State(threading.local):
    scope: Scope = OUTSIDE
    # While a checkpoint is recomputed: the outermost calls that it has yet to repeat.
    replay: "dict[Tracer, Iterator[Forward]] | None" = None


state = _State()


@overload
def untraced() -> "contextlib._GeneratorContextManager[None]": ...
@overload
def untraced(function: _F, /) -> _F: ...
def untraced(function: Any = None, /) -> Any:
    """A context manager and decorator: in it, this thread's operators have no address and meet no hook."""
    return _paused() if function is None else _paused()(function)


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    outer = state.scope
    try:
        if not isinstance(outer, Paused):
            bystanders = (scope.forward.tracer.bystander for scope in outer)
            state.scope = Paused(tuple(bystander for bystander in bystanders if bystander is not None))
        yield
    finally:
        state.scope = outer


def is_tracing() -> bool:
    """Whether an operator that this thread calls now is seen by a tap."""
    return any(scope.table is not None for scope in state.scope)


Bystander = Callable[[tuple[Any, ...], dict[str, Any], Any], None]
