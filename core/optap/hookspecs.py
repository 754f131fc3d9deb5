"""The hooks that a plugin can implement.

Each ``optap_register_*`` hook is called once, with ``register(name, factory)``. The factory may be
the string ``"package.module:attribute"``, which is imported at first use.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import pluggy

__all__ = ["Register", "RegisterKind"]

Register: TypeAlias = Callable[[str, Callable[..., Any] | str], None]


class RegisterKind(Protocol):
    """The function that `optap_add_kinds` is given."""

    def __call__(self, kind: str, hook: str, description: str = "") -> None: ...


hookspec = pluggy.HookspecMarker("optap")
hookimpl = pluggy.HookimplMarker("optap")


@hookspec
def optap_add_kinds(register: RegisterKind) -> None:
    """New kinds of plugin, as in ``register("exporter", "optap_register_exporters", "What one does.")``.

    Any plugin can then implement that hook, and ``optap.plugins.create("exporter", name)`` finds its factory.
    """


@hookspec
def optap_register_features(register: Register) -> None:
    """Features, for ``use:``. ``factory(**options)`` gives an object that inspects or modifies tensors."""


@hookspec
def optap_register_dtypes(register: Register) -> None:
    """Value types and number formats. ``factory(**options)`` gives an object that describes or rounds."""


@hookspec
def optap_register_backends(register: Register) -> None:
    """Runtimes, for ``offload(backend=)``. ``factory(**options)`` gives an object that compiles."""


@hookspec
def optap_register_batch_strategies(register: Register) -> None:
    """Strategies, for ``offload(strategy=)``. ``factory(**options)`` gives an object that picks sizes."""


@hookspec
def optap_register_sinks(register: Register) -> None:
    """Destinations of records, for ``sinks:``. ``factory(**options)`` gives an object that writes."""


@hookspec
def optap_register_operator_rules(register: Register) -> None:
    """Sets of rules, for ``rules:``. ``factory()`` gives `OperatorRule` and `ModuleRule` objects."""


@hookspec
def optap_register_config_dialects(register: Register) -> None:
    """Other tools' configs. ``factory()`` gives an object that recognises and translates them."""


@hookspec
def optap_register_config_formats(register: Register) -> None:
    """Syntaxes of config files. ``factory()`` gives an `optap.provisional.ConfigFormat`."""


@hookspec
def optap_register_rank_transports(register: Register) -> None:
    """Ways to merge the results of many ranks. ``factory()`` gives an `optap.provisional.RankTransport`."""


@hookspec
def optap_register_run_stores(register: Register) -> None:
    """What reads and writes run folders. ``factory()`` gives an `optap.provisional.RunStore`."""


@hookspec
def optap_register_model_loaders(register: Register) -> None:
    """Loaders for ``name:WHAT`` on the command line. ``factory()`` gives an object that loads a model."""


@hookspec
def optap_register_commands(register: Register) -> None:
    """Subcommands of ``optap``. The factory is the `click.Command` itself."""


@hookspec
def optap_register_offload_engines(register: Register) -> None:
    """The engine behind ``offload``. ``factory()`` gives an `optap.provisional.OffloadEngine`.

    The first that is not blocked does the work, and optap's own comes first.
    """
