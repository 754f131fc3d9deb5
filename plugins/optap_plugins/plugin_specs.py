"""How an option or an argument names a plugin: ``"int8"``, ``"int8(scaling=row)"`` or a mapping."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NewType

import yaml

import optap


def parse_spec(spec: Any, what: str) -> Any:
    """Read a label, such as ``int8(scaling=row)``, back into a name with options. `what` is for errors."""
    if isinstance(spec, Mapping):
        return {key: list(value) if isinstance(value, tuple) else value for key, value in spec.items()}
    if not isinstance(spec, str) or not (found := re.fullmatch(r"\s*([^()]+?)\s*\((.*)\)\s*", spec)):
        return spec
    options: dict[str, Any] = {"name": found[1]}
    for item in filter(str.strip, found[2].split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (equals and re.fullmatch(r"[\w.+-]+", value)):
            raise optap.ConfigError(f"{spec!r}: write a {what}'s options as in 'int8(scaling=row)'.")
        sizes = re.fullmatch(r"\d+(x\d+)+", value)
        options[key] = [int(size) for size in value.split("x")] if sizes else yaml.safe_load(value)
    return options


def split_spec(spec: Any, what: str) -> tuple[str, dict[str, Any]]:
    """The plugin's name and its options."""
    spec = parse_spec(spec, what) if isinstance(spec, str) else spec
    options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise optap.ConfigError(
            f"a {what} is a name, or a mapping such as {{name: NAME, OPTION: VALUE}}, not {spec!r}."
        )
    return name, options


def label_of(name: str, options: Mapping[str, Any]) -> str:
    """What results call the plugin: ``int8``, or ``int8(scaling=row)``."""
    written = ",".join(f"{key}={_brief(value)}" for key, value in options.items())
    return name.strip().lower() + (f"({written})" if written else "")


def _brief(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value).lower()


class RegisteredName(NewType):
    """The annotation of an option that names a plugin of one kind: a `Literal` of the names usable now.

    The core reads ``__supertype__`` whenever it checks or describes the option. So a config's errors,
    ``optap plugins`` and the JSON Schema all know the plugins of the moment, a config's own included.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.__name__ = self.__qualname__ = f"{kind}_name"

    @property
    def __supertype__(self) -> Any:  # type: ignore[override]
        usable = optap.plugins.names(self._kind)
        # A name that two plugins claim passes too, so that the look-up can say who they are.
        claimed_twice = [name.rpartition(":")[2] for name in usable if ":" in name]
        literal: Any = Literal
        return literal[tuple(dict.fromkeys([*usable, *claimed_twice]))]
