"""The option ``adjust_offset``: return quantized int8 results as uint8, with the same real values."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from optap.runtime import ElementType
from optap_plugins.offload.flattening.flat_module import Parts
from optap_plugins.offload.flattening.values import Container, Leaf, Spec, build


def build_unsigned(spec: Spec, named: Sequence[tuple[str, Leaf]], outputs: Parts) -> Any:
    return build(_unsigned(spec), iter(_shifted(named, outputs)))


def _is_signed(leaf: Leaf) -> bool:
    return leaf.dtype is ElementType.INT8 and bool(leaf.fields)


def _unsigned(spec: Spec) -> Spec:
    if isinstance(spec, Container):
        items, attributes = (
            tuple((key, _unsigned(it)) for key, it in x) for x in (spec.items, spec.attributes)
        )
        return attrs.evolve(spec, items=items, attributes=attributes)
    if isinstance(spec, Leaf) and _is_signed(spec):
        return attrs.evolve(
            spec,
            dtype=ElementType.UINT8,
            fields=tuple(dict.fromkeys(("scales", "zero_points", *spec.fields))),
        )
    return spec


def _shifted(named: Sequence[tuple[str, Leaf]], outputs: Parts) -> list[torch.Tensor]:
    """Raise int8 elements and their zero points by 128, which leaves the real values as they are."""
    found, rest = [], iter(outputs)
    for _, leaf in named:
        data, fields = next(rest), {field: next(rest) for field in leaf.fields}
        if _is_signed(leaf):
            scales = fields["scales"]
            zero_points = fields.get("zero_points", torch.zeros_like(scales, dtype=torch.int64))
            wide = zero_points.int() if zero_points.dtype is torch.int8 else zero_points
            data = data.view(torch.uint8) ^ 128
            fields = {"scales": scales, "zero_points": zero_points, **fields} | {"zero_points": wide + 128}
        found += [data, *fields.values()]
    return found
