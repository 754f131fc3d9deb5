"""A number format at a site: what ``fake_quant``, ``quant_stats``, ``dump`` and ``tune`` share."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import torch

import optap
from optap.runtime import Encoded, NumberFormat
from optap_plugins.plugin_specs import label_of, split_spec

if TYPE_CHECKING:
    from optap.features import Site

FormatSpec: TypeAlias = str | dict[str, Any]
"""``"int8"``, ``"int8(scaling=row)"`` or ``{"name": "int8", "scaling": "row"}``."""

IN_USE = "format"
"""The note that holds the `SiteFormat` of ``fake_quant``. It is absent where the site is exempt."""
IN_USE_GEMM = "format_gemm"
"""The note that names the GEMM in which that format is applied. An inspector's site may have no GEMM."""
EXEMPT = "keep_precision"
"""The note that ``keep_precision`` sets."""

INPUTS = ("activation", "weight", "other")


def is_quantized_by_default(site: "Site") -> bool:
    """A GEMM with a weight, or an operator that the selector names."""
    return site.op_named or (site.is_gemm and "weight" in site.inputs)


@attrs.frozen(eq=False)
class SiteFormat:
    """A number format with its label, as ``fake_quant``, ``quant_stats``, ``dump`` and ``tune`` apply it.

    Its blocks and rows run along the axes that a site's GEMM sums over, or else along the last axis.
    """

    label: str
    """``int8``, or ``int8(scaling=row)``."""
    format: NumberFormat

    @classmethod
    def create(cls, spec: FormatSpec) -> "SiteFormat":
        """Call this in a feature's constructor, where the config's own plugins are visible."""
        name, options = split_spec(spec, "format")
        format = optap.plugins.create("dtype", name, **options)
        if not hasattr(format, "round_trip"):
            raise optap.ConfigError(f"{name!r} describes values, and is no number format.")
        return cls(label_of(name, options), format)

    @property
    def learns(self) -> bool:
        """Whether the format keeps state, so that each site needs its own `fork`."""
        return hasattr(self.format, "end_step")

    @property
    def has_history(self) -> bool:
        """Whether its results depend on earlier steps. A built-in scaled format may keep state unused."""
        return self.learns and getattr(self.format, "scaling", "delayed") == "delayed"

    def fork(self) -> "SiteFormat":
        """A copy with the present state. Rounding with the copy leaves this format's state as it is."""
        return SiteFormat(self.label, copy.deepcopy(self.format)) if self.learns else self

    @property
    def is_random(self) -> bool:
        return hasattr(self.format, "seeded") and self.format.seeded(0) is not self.format

    @property
    def is_pure(self) -> bool:
        """Whether the format itself says that equal tensors round alike."""
        return hasattr(self.format, "seeded") and not self.is_random and not self.learns

    def round_trip(self, site: "Site", tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` rounded, with the same strides and a straight-through gradient."""
        format, order = self._seeded(site), axis_order(site, tensor)
        if order is None:
            return optap.fake_quantize(tensor, format)
        result = optap.fake_quantize(arrange(site, tensor), format)
        result = result.reshape([tensor.shape[axis] for axis in order])
        result = result.permute([order.index(axis) for axis in range(tensor.dim())])
        # Other strides would make a convolution choose another layout, which a later view() may not allow.
        return result if result.stride() == tensor.stride() else torch.empty_like(tensor).copy_(result)

    def encode(self, site: "Site", tensor: torch.Tensor) -> Encoded | None:
        """The codes and scales of ``arrange(site, tensor)``, or None if the format has no encoding."""
        format = self._seeded(site)
        return format.encode(arrange(site, tensor.detach())) if hasattr(format, "encode") else None

    def _seeded(self, site: "Site") -> Any:
        format: Any = self.format
        if not self.is_random:
            return format
        # The seed depends on the GEMM, and an inspector must draw the same numbers as fake_quant.
        as_applied = copy.copy(site)
        as_applied.gemm = site.notes.get(IN_USE_GEMM, site.gemm)
        return format.seeded(as_applied.seed)


def format_in_use(site: "Site") -> SiteFormat | None:
    """The format that ``fake_quant`` applies here on this step. Using it changes no history."""
    found: SiteFormat | None = site.notes.get(IN_USE)
    return found and found.fork()


def axis_order(site: "Site", tensor: torch.Tensor) -> list[int] | None:
    """The tensor's axes with the summed ones last, or None if the last axis is the one already."""
    if not site.summed_axes or not tensor.dim():
        return None
    summed = [axis % tensor.dim() for axis in site.summed_axes]
    if summed == [tensor.dim() - 1]:
        return None
    return [axis for axis in range(tensor.dim()) if axis not in summed] + summed


def arrange(site: "Site", tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as the format sees it: in `axis_order`, with the summed axes merged into one."""
    order = axis_order(site, tensor)
    return tensor if order is None else tensor.permute(order).flatten(-len(site.summed_axes or ()))


def samples(site: "Site", tensor: torch.Tensor, mapped: int) -> tuple["Site", Sequence[torch.Tensor]]:
    """The parts that are rounded on their own, which under vmap are the samples, and a site for them."""
    if not mapped:
        return site, [tensor]
    summed = site.summed_axes and tuple(a if a < 0 else a - site.mapped_axes for a in site.summed_axes)
    return attrs.evolve(site, summed_axes=summed, mapped_axes=0), tensor.flatten(0, mapped - 1).unbind()


def encoded_tensors(encoded: Encoded) -> dict[str, torch.Tensor]:
    """The tensors of `encoded` to store, under the names of its fields."""
    fields = attrs.asdict(encoded, recurse=False)
    return {name: value.contiguous() for name, value in fields.items() if isinstance(value, torch.Tensor)}
