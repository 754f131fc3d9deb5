"""The ranges of the number formats, to draw over a histogram."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import optap
from optap_plugins.plugin_specs import label_of, split_spec
from optap_plugins.report.runs import Run

_USUAL = "fp8_e4m3"


def format_ranges(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """The formats that the runs' configs name, then every installed one that has a range."""
    found: dict[str, dict[str, Any]] = {}
    for spec in (*_configured(runs), _USUAL, *optap.plugins.names("dtype")):
        # Not every dtype is a format with a range, and a run may name one that is not installed here.
        with contextlib.suppress(Exception):
            name, options = split_spec(spec, "format")
            if (label := label_of(name, options)) not in found:
                found[label] = {"name": label, **_describe(optap.plugins.create("dtype", name, **options))}
    return list(found.values())


def _configured(runs: Sequence[Run]) -> Iterator[Any]:
    for entry in (entry for run in runs for entry in run.entries):
        for value in filter(None, map(entry.get, ("format", "formats", "default_format"))):
            yield from value if isinstance(value, list) else [value]


def _describe(format: Any) -> dict[str, Any]:
    limits, scaling = format.element_range, "none"
    if hasattr(format, "encode"):
        # Stochastic rounding must not move the caller's random numbers.
        with optap.untraced(), torch.random.fork_rng(devices=[]):
            encoded = format.encode(torch.ones(2, 2, dtype=torch.float32, device="cpu"))
        if encoded.block_scales() is not None:
            scaling = "tensor" if encoded.block is None else "block"
    return {
        "largest": float(limits.largest),
        "normal": float(limits.smallest_normal),
        "smallest": float(limits.smallest_subnormal),
        "scaling": scaling,
    }
