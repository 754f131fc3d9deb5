"""The formats to choose from, and the config that puts a choice into effect."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

import optap
from optap.tracing import Selector
from optap_plugins.features.quantization.site_format import INPUTS, FormatSpec, SiteFormat
from optap_plugins.plugin_specs import parse_spec, split_spec

Levels: TypeAlias = Mapping[str, int | None]
"""For each address, the place of its format among the candidates, or None to keep it as it is."""

_ROUNDABLE = (*INPUTS, "output")


@attrs.frozen
class CandidateFormat:
    """One of the formats that `tune` may give an operator: as a config names it, its label, and its size."""

    spec: FormatSpec
    label: str
    bits: float | None


def candidates(format: FormatSpec | Sequence[FormatSpec] | None) -> list[CandidateFormat]:
    """The formats, those with the fewest bits first."""
    found: dict[str, CandidateFormat] = {}
    for given in format if isinstance(format, list | tuple) else [] if format is None else [format]:
        spec = parse_spec(given, "format")
        made = SiteFormat.create(spec)
        found.setdefault(made.label, CandidateFormat(spec, made.label, getattr(made.format, "bits", None)))
    if not found:
        raise optap.ConfigError(
            "tune needs a format, such as 'int8', or a target. `optap plugins` lists them."
        )
    if len(found) > 1 and (unknown := [label for label, one in found.items() if one.bits is None]):
        raise optap.ConfigError(
            f"To choose among formats, tune needs their sizes, and {unknown[0]} has no attribute `bits`."
        )
    return sorted(found.values(), key=lambda one: one.bits or 0)


def with_finer_scales(format: CandidateFormat) -> list[CandidateFormat]:
    """The same format with a scale for each row and for each block, as far as those are finer."""
    scaling = getattr(SiteFormat.create(format.spec).format, "scaling", "")
    finer = {"tensor": ["row", "block"], "row": ["block"]}.get(scaling, [])
    name, options = split_spec(format.spec, "format")
    try:
        return [candidates({"name": name, **options, "scaling": it})[0] for it in finer]
    except optap.OptapError:  # a plugin's format whose option of this name has other values
        return []


@attrs.frozen
class RoundingScope:
    """Which operators and tensors `tune` may round. It writes the configs of the search and of the plan."""

    selector: Selector
    tensors: tuple[str, ...] | None = attrs.field()
    rules: tuple[str, ...]

    @tensors.validator
    def _check(self, _: object, tensors: tuple[str, ...] | None) -> None:
        if tensors == ():
            raise optap.ConfigError(f"tensors is empty. Choose from: {', '.join(_ROUNDABLE)}.")
        for name in tensors or ():
            if name not in _ROUNDABLE:
                hint = optap.suggest(str(name), _ROUNDABLE)
                raise optap.ConfigError(
                    f"tune rounds tensors of the forward pass, and {name!r} is none.{hint}"
                )

    def entry(
        self, use: object, *, select: Sequence[str] = (), exclude: Sequence[str] = (), **options: Any
    ) -> dict[str, Any]:
        core = {
            "select": list(select or self.selector.select),
            "exclude": [] if select else [*self.selector.exclude, *exclude],
            "tensors": list(self.tensors or ()),
        }
        return {"use": use, **options, **{key: value for key, value in core.items() if value}}

    def config(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        return {"version": 1, "features": entries, **({"rules": list(self.rules)} if self.rules else {})}

    def config_for(
        self, levels: Levels, formats: Sequence[CandidateFormat], visits: Mapping[str, set[int]]
    ) -> dict[str, Any]:
        """The config that gives each operator its level.

        The narrowest format in use keeps the user's selector, so it also takes operators that no batch ran.
        """
        by_visit = any("@" in text for text in (*self.selector.select, *self.selector.exclude))
        groups: dict[int, list[str]] = {}
        for address, level in levels.items():
            if level is not None:
                names = [f"{address}@{n}" for n in sorted(visits[address])] if by_visit else [address]
                groups.setdefault(level, []).extend(names)
        if not groups:
            return self.config([])
        first, *others = sorted(groups)
        specs = [copy.deepcopy(format.spec) for format in formats]
        taken = [name for level in others for name in groups[level]]
        entries = [self.entry("fake_quant", exclude=taken, format=specs[first])]
        entries += [self.entry("fake_quant", select=groups[level], format=specs[level]) for level in others]
        if keep := [address for address, level in levels.items() if level is None]:
            entries.append({"use": "keep_precision", "select": keep})
        return self.config(entries)
