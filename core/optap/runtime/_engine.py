"""What `offload` and `Offloaded` need of the plugin that does their work, and how they find it."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import torch

from optap import plugins
from optap._errors import PluginError
from optap.runtime._options import Options
from optap.runtime._protocols import Inspection


class OffloadRunner(Protocol):
    """Compiles one module and runs its calls. The engine makes one for each `Offloaded`.

    `call`, `submit`, `inspect`, `profile`, `save` and `refresh` do what `Offloaded` documents for them.
    """

    @property
    def module(self) -> torch.nn.Module:
        """The PyTorch module."""

    @property
    def options(self) -> Options:
        """The options in force. `start` may fill in a ``max_batch`` that was left out."""

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Compile for the example call, and return the backend's precision if it states one."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]: ...

    def inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inspection: ...

    def profile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]: ...

    def save(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Sequence[Any]]:
        """The executable for a call, the ``call`` that its ``intermediates`` take, and its inputs."""

    def refresh(self) -> None: ...


class OffloadEngine(Protocol):
    """What an ``offload_engine`` plugin implements. `offload` calls these methods in this order."""

    def resolve_options(self, **arguments: Any) -> Options:
        """Check the keyword arguments of `offload`, all but ``submodule`` and ``timeout``."""

    def example_call(
        self, model: torch.nn.Module, example: Any, path: str
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that the module at `path` gets when `model`, whose path is "", runs `example`."""

    def runner(
        self, module: torch.nn.Module, options: Options, timeout: float | None, path: str
    ) -> OffloadRunner:
        """A runner that has compiled nothing yet. Copying or unpickling an `Offloaded` calls this too."""


def find_engine() -> OffloadEngine:
    """The first engine that is not blocked. optap's own comes first, so installing one changes nothing."""
    for name in plugins.names("offload_engine"):
        engine: OffloadEngine = plugins.create("offload_engine", name)
        return engine
    unusable = [
        f" The {row.kind} {row.name!r} is blocked."
        if row.status == "blocked"
        else f" The plugin {row.name!r} failed to load: {row.detail}"
        for row in plugins.status()
        if row.kind in ("offload_engine", "plugin")
    ]
    raise PluginError(
        "Offloading needs an offload engine, and no plugin provides one."
        + ("".join(unusable) or " optap comes with one: reinstall it.")
    )
