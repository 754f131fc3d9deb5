"""The configs of Transformer Engine's debug tools."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

import optap
from optap_plugins.dialects.te_features import FEATURES, Entry, FeatureTranslation
from optap_plugins.dialects.te_layers import select_layers
from optap_plugins.dialects.te_targets import GEMMS, TENSORS, Target
from optap_plugins.dialects.te_values import SCHEDULE_KEYS, Value

NAMESPACE = "transformer_engine"
WHERE = "__where__"
# These need ``layers_only``. The other features take only GEMMs with a weight anyway.
_TAKE_ALL_OPERATORS = ("stats", "dump", "probe")


def _targets(feature: FeatureTranslation, whole: Target) -> list[Target]:
    targets = list(whole.spread("gemm", GEMMS)) if feature.per_gemm else [whole]
    if feature.per_tensor:
        targets = [inner for target in targets for inner in target.spread("tensor", TENSORS)]
    known = (*feature.options, *SCHEDULE_KEYS)
    for target in targets:
        for key, value in target.options.items():
            if key not in known:
                value.ignore(key, f"key of {whole.source.name}", known)
    kept = [t for t in targets if t.gemm is None or t.tensor is None or t.tensor in GEMMS[t.gemm]]
    if not kept:
        whole.source.notice(f"{whole.source.name} does nothing: it names no tensor that its GEMMs have.")
    return kept


def _entries(value: Value) -> Iterator[Entry]:
    if value.is_disabled:
        return
    feature = next((found for name, found in FEATURES.items() if name.lower() == value.name.lower()), None)
    if feature is None:
        value.ignore(value.name, "feature", [*FEATURES, NAMESPACE, "layers"])
        return
    for target in _targets(feature, Target(value, value.enabled_fields())):
        chosen = {"tensors": target.tensor, "gemms": target.gemm}
        common = {key: [name] for key, name in chosen.items() if name} | target.schedule()
        for entry in feature.entries(target):
            yield {**common, **entry, WHERE: target.source.where}


def _merged(entries: list[Entry], key: str) -> list[Entry]:
    """Entries that differ only in the list `key`, as one."""
    result: dict[str, Entry] = {}
    for entry in entries:
        rest = repr([(name, name == key or value) for name, value in entry.items() if name != WHERE])
        first = result.setdefault(rest, entry)
        if first is not entry and key in entry:
            result[rest] = first | {key: [*first[key], *entry[key]]}
    return list(result.values())


def _drop_overruled_exemptions(entries: list[Entry], section: Value) -> Iterator[Entry]:
    """Take the GEMMs that a section quantizes out of its own ``keep_precision`` entries.

    In optap such an entry always wins. In Transformer Engine the section's own quantization does.
    """
    rounded = {gemm for entry in entries if entry["use"] == "fake_quant" for gemm in entry["gemms"]}
    for entry in entries:
        gemms = entry.get("gemms", GEMMS)
        if entry["use"] != "keep_precision" or rounded.isdisjoint(gemms):
            yield entry
            continue
        section.notice(
            f"{section.name!r} both quantizes {', '.join(gemm for gemm in gemms if gemm in rounded)} and "
            "disables quantization there. It is quantized, as in Transformer Engine."
        )
        if rest := [gemm for gemm in gemms if gemm not in rounded]:
            yield entry | {"gemms": rest}


def _section(section: Value) -> list[Entry]:
    if section.is_disabled:
        return []
    fields = section.enabled_fields()
    if "layers" not in fields:
        raise section.error(f"{section.name!r} needs 'layers'.")
    select = select_layers(fields.pop("layers"))
    features = [
        feature
        for key, value in fields.items()
        for feature in (value.fields().values() if key == NAMESPACE else [value])
    ]
    if not features:
        section.notice(f"{section.name!r} is enabled, and has no feature.")
    entries = list(
        _drop_overruled_exemptions([entry for feature in features for entry in _entries(feature)], section)
    )
    return [
        entry | {"select": select, "layers_only": entry["use"] in _TAKE_ALL_OPERATORS}
        for entry in _merged(_merged(entries, "tensors"), "gemms")
    ]


@attrs.define
class TransformerEngine:
    """Reads the YAML files of Transformer Engine's debug tools (nvidia-dlfw-inspect) unchanged."""

    def recognizes(self, data: Mapping[str, Any]) -> bool:
        marks = {"enabled", "layers", NAMESPACE}
        is_optaps = isinstance(data.get("features"), list | str)
        return not is_optaps and any(
            isinstance(item, Mapping) and marks & set(item) for item in data.values()
        )

    def translate(self, data: Mapping[str, Any], where: Callable[..., str]) -> dict[str, Any]:
        notices: list[str] = []
        whole = Value(data, (), where, notices)
        try:
            entries = [entry for section in whole.fields().values() for entry in _section(section)]
            if not entries:
                whole.notice("nothing is enabled in this config.")
        finally:
            # An option that applies to several tensors has given its notice once for each.
            for notice in dict.fromkeys(notices):
                warnings.warn(notice, optap.OptapWarning, stacklevel=2)
        return {"features": entries}
