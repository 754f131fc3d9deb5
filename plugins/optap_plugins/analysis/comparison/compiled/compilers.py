"""Find the compiled regions of a model, and run the model with a backend of optap's in their place."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias

import attrs
import torch
from torch.fx import GraphModule

from optap_plugins._torch import stance_for_each
from optap_plugins.analysis.comparison.compiled import _torch

Backend: TypeAlias = Callable[[GraphModule, list[Any]], Callable[..., Any]]


@attrs.frozen
class Compiler:
    """What one call of ``torch.compile`` was given."""

    backend: Backend
    """With the mode and the options."""
    dynamic: bool | None = None
    fullgraph: bool = False

    @classmethod
    def of(cls, context: Any, forced: Backend | None) -> Self:
        backend = forced or _torch.backend_of(context)
        return cls(backend, _torch.dynamic_of(context), bool(context.fullgraph))

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of ``torch.compile`` that choose this backend."""
        return _torch.arguments_of(self.backend)

    @property
    def name(self) -> str:
        backend = self.arguments["backend"]
        return backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)


@attrs.define
class Regions:
    """The regions under ``torch.compile`` that ran eagerly. `run_eagerly` makes it."""

    forced: Backend | None = None
    """The backend that the user's stance forces on them."""
    owner: object = None
    """Whose regions are running now, such as one side of a comparison."""
    _seen: dict[object, dict[object, Compiler]] = attrs.Factory(dict)

    def note(self, context: Any) -> None:
        seen = self._seen.setdefault(self.owner, {})
        if context not in seen:
            seen[context] = Compiler.of(context, self.forced)

    def of(self, owner: object = None) -> list[Compiler]:
        """The compilers of those that ran while `owner` was set."""
        return list(self._seen.get(owner, {}).values())

    def as_compiled(self) -> contextlib.AbstractContextManager[Any]:
        """In this block, they run as the user has compiled them."""
        return torch.compiler.set_stance("default", force_backend=self.forced)  # type: ignore[no-any-return,unused-ignore]

    def through(
        self, backend: Callable[[int, Compiler, GraphModule, list[Any]], Callable[..., Any]]
    ) -> contextlib.AbstractContextManager[Any]:
        """In this block, Dynamo traces them anew and gives `backend` each graph, numbered from 0."""
        graphs = 0
        # Regions with equal backends share their graphs, as they do in the user's cache.
        known: list[tuple[Compiler, Backend]] = []

        def numbered(compiler: Compiler, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            nonlocal graphs
            compiled = backend(graphs, compiler, graph, inputs)
            graphs += 1
            return compiled

        def choose(context: Any) -> Backend:
            compiler = Compiler.of(context, self.forced)
            if (found := next((it for other, it in known if other == compiler), None)) is None:
                known.append((compiler, found := lambda graph, inputs: numbered(compiler, graph, inputs)))
            return found

        return stance_for_each(choose)


@contextlib.contextmanager
def run_eagerly() -> Iterator[Regions]:
    """In the block, ``torch.compile`` does nothing, so tapping its regions leaves its caches alone."""
    if not _torch.may_compile():
        yield Regions()
        return
    regions = Regions(_torch.forced_backend())
    with stance_for_each(regions.note):
        yield regions
