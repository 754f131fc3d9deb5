"""Translate each feature of Transformer Engine into entries of optap's own features."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

import attrs

import optap
from optap_plugins.dialects.te_targets import GEMMS, Target
from optap_plugins.dialects.te_values import Value
from optap_plugins.features.quantization.quant_error import QuantStat
from optap_plugins.features.stats.summary import Stat

Entry = dict[str, Any]

# NVIDIA rounds an MX scale up, where the OCP standard rounds it down.
_FORMATS: dict[str, dict[str, Any]] = {
    "FP8E4M3": {"name": "fp8_e4m3"},
    "FP8E5M2": {"name": "fp8_e5m2"},
    "MXFP8E4M3": {"name": "mxfp8_e4m3", "scaling": "rceil"},
    "MXFP8E5M2": {"name": "mxfp8_e5m2", "scaling": "rceil"},
}
_RECIPES: dict[str, dict[str, Any]] = {
    "fp8_current_scaling": {"name": "fp8_e4m3"},
    "fp8_delayed_scaling": {"name": "fp8_e4m3", "scaling": "delayed"},
    "fp8_block_scaling": {"name": "fp8_e4m3", "block_size": 128},
    "mxfp8": _FORMATS["MXFP8E4M3"],
    "nvfp4": {"name": "nvfp4"},
}
_WEIGHT_TILES = {"fp8_block_scaling": 128, "nvfp4": 16}
_STAT_OPTIONS = {"max_blockwise_dynamic_range": ("block_size", "dims")}
_QUANT_STAT = re.compile(rf"(?:({'|'.join(_RECIPES)})_)?(.*?)(_columnwise)?", re.DOTALL)
# The GEMM that sums a tensor over its other axis.
_COLUMNWISE = {"activation": "wgrad", "weight": "dgrad", "gradient": "wgrad"}


def _spec(format: dict[str, Any]) -> Any:
    return format if len(format) > 1 else format["name"]


def _listed_stats(target: Target) -> list[Value]:
    stats = target.need("stats")
    if not stats.items():
        stats.notice("an empty 'stats' logs nothing.")
    return stats.items()


def _stat_options(stat: str, options: Value) -> Iterator[tuple[str, Any]]:
    known = _STAT_OPTIONS.get(stat, ())
    for key, value in options.fields().items():
        if key in known:
            yield key, value.data
        else:
            value.ignore(key, f"option of {stat}", known)


def _stats(target: Target) -> Iterator[Entry]:
    # The built-in names stay known where a plugin claims one too, so that the error says so.
    registered = map(str.lower, optap.plugins.names("statistic"))
    known = dict.fromkeys(["cur_amax", *get_args(Stat), *registered])
    plain = []
    for item in _listed_stats(target):
        # A statistic with options is a mapping from its name.
        for name, options in item.data.items() if isinstance(item.data, Mapping) else [(item.text(), None)]:
            stat = str(name).lower()
            if stat not in known:
                item.ignore(str(name), "statistic", known)
            elif options is None:
                plain.append(stat.removeprefix("cur_"))
            else:
                given = dict(_stat_options(stat, item.fields()[name]))
                yield _stats_entry(target, [stat.removeprefix("cur_")]) | given
    if plain:
        yield _stats_entry(target, plain)


def _stats_entry(target: Target, stats: list[str]) -> Entry:
    entry: Entry = {"use": "stats", "stats": stats}
    if "max_blockwise_dynamic_range" in stats and target.tensor in ("activation", "weight"):
        entry["both_orientations"] = True
    return entry


def _hybrid(target: Target) -> str:
    """The element of the per-tensor recipes, whose default has the wider range for the backward pass."""
    return "FP8E4M3" if target.tensor in GEMMS["fprop"] else "FP8E5M2"


def _recipe_format(recipe: str, target: Target, gemm: str | None) -> dict[str, Any]:
    """The format that a recipe, with its defaults, gives this tensor. `gemm` is set for a columnwise one."""
    format = _RECIPES[recipe]
    if recipe in ("fp8_current_scaling", "fp8_delayed_scaling"):
        return format | _FORMATS[_hybrid(target)]
    if target.tensor == "weight" and recipe in _WEIGHT_TILES:
        return format | {"block_size": [_WEIGHT_TILES[recipe]] * 2}
    if recipe == "nvfp4" and gemm == "wgrad":
        return format | {"hadamard": 16}
    return format


def _quant_stats(target: Target, default_recipe: str | None = None) -> Iterator[Entry]:
    groups: dict[tuple[str | None, str | None], list[str]] = {}
    for item in _listed_stats(target):
        recipe, stat, columnwise = _QUANT_STAT.fullmatch(item.text().lower()).groups()  # type: ignore[union-attr]
        gemm = _COLUMNWISE.get(str(target.tensor)) if columnwise else None
        if stat not in get_args(QuantStat):
            item.ignore(item.text(), "statistic", get_args(QuantStat))
        elif columnwise and gemm is None:
            item.notice(f"{item.text()!r} is ignored for {target.tensor}, which is no input of a GEMM.")
        else:
            groups.setdefault((recipe or default_recipe, gemm), []).append(stat)
    for (recipe, gemm), stats in groups.items():
        entry: Entry = {"use": "quant_stats", "stats": stats, **({"gemms": [gemm]} if gemm else {})}
        if recipe is None:
            yield entry | {"default_format": _spec(_FORMATS[_hybrid(target)])}
        else:
            yield entry | {"formats": [_spec(_recipe_format(recipe, target, gemm))]}


def _rounding(target: Target, name: str) -> Entry:
    format = _FORMATS[name]
    if "margin" in target.options and (margin := target.options["margin"].number(0)):
        if name.startswith("MX"):
            target.options["margin"].notice(f"'margin' has no meaning for {name}, and is ignored.")
        else:
            format = format | {"margin": margin}
    return {"use": "fake_quant", "format": _spec(format)}


def _fake_quant(target: Target) -> Iterator[Entry]:
    given = target.need("quant_format")
    name = re.sub(r"^(?=E\dM\d$)", "FP8", given.text().upper())
    if name not in _FORMATS:
        raise given.error(f"there is no quant_format {given.text()!r}.{optap.suggest(name, _FORMATS)}")
    yield _rounding(target, name)


def _per_tensor_scaling(target: Target) -> Iterator[Entry]:
    yield _rounding(target, _hybrid(target))


def _dump(target: Target) -> Iterator[Entry]:
    high_precision, encoded = target.flag("high_precision_tensor"), target.flag("quantized_tensor")
    if high_precision or encoded:
        yield {"use": "dump", "high_precision": high_precision, "encoded": encoded}
    else:
        target.source.notice("nothing is dumped without 'high_precision_tensor' or 'quantized_tensor'.")


def _probe(target: Target) -> Iterator[Entry]:
    yield {"use": "probe", "inspect_only_once": target.flag("inspect_only_once")}


@attrs.frozen
class FeatureTranslation:
    """How the dialect translates one feature of Transformer Engine. `FEATURES` has one for each.

    `entries` makes optap's entries for one `Target`, and `options` are the keys that it reads. `per_gemm` and
    `per_tensor` say whether the feature lists GEMMs and tensors, each of which is then a target.
    """

    entries: Callable[[Target], Iterator[Entry]]
    options: tuple[str, ...] = ()
    per_gemm: bool = False
    per_tensor: bool = True


_FAKE_QUANT = FeatureTranslation(_fake_quant, ("quant_format", "margin"), per_gemm=True)
_KEEP_LAYER = FeatureTranslation(lambda target: iter([{"use": "keep_precision"}]), per_tensor=False)
_KEEP_GEMM = attrs.evolve(_KEEP_LAYER, per_gemm=True)

FEATURES = {
    "LogTensorStats": FeatureTranslation(_stats, ("stats",)),
    "LogFp8TensorStats": FeatureTranslation(_quant_stats, ("stats",)),
    "LogNvfp4TensorStats": FeatureTranslation(lambda target: _quant_stats(target, "nvfp4"), ("stats",)),
    "FakeQuant": _FAKE_QUANT,
    "FakeQuantFp8": _FAKE_QUANT,
    "PerTensorScaling": FeatureTranslation(_per_tensor_scaling, ("margin",), per_gemm=True),
    "DisableQuantizationGEMM": _KEEP_GEMM,
    "DisableFP8GEMM": _KEEP_GEMM,
    "DisableQuantizationLayer": _KEEP_LAYER,
    "DisableFP8Layer": _KEEP_LAYER,
    "DumpTensors": FeatureTranslation(_dump, ("high_precision_tensor", "quantized_tensor")),
    "TestDummyFeature": FeatureTranslation(_probe, ("inspect_only_once",)),
}
