"""The ``fake_quant`` and ``keep_precision`` features."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import torch

import optap
from optap.provisional import is_capturing_graph
from optap_plugins.features.quantization.coverage import Coverage
from optap_plugins.features.quantization.format_states import FormatStates
from optap_plugins.features.quantization.last_activation import LastActivation
from optap_plugins.features.quantization.sharded_format import round_distributed
from optap_plugins.features.quantization.site_format import (
    EXEMPT,
    IN_USE,
    IN_USE_GEMM,
    INPUTS,
    FormatSpec,
    SiteFormat,
    is_quantized_by_default,
)
from optap_plugins.features.quantization.unrounded import send_unrounded
from optap_plugins.features.quantization.weight_cache import WeightCache

if TYPE_CHECKING:
    from optap.features import FeatureTap, Site


@attrs.define(kw_only=True)
class FakeQuant:
    """Rounds tensors through a number format, with a straight-through gradient. Parameters stay as they are.

    It takes the GEMMs that have a weight, and any operator that the selector names. It warns of a weight in
    any other product.

    Options:
        format: a name, as in ``mxfp4``, or a name with options, as in ``{name: int8, scaling: row}``.
        all_ops: take every selected operator, named or not.
        cache_mb: the memory for reusing quantized weights on the CPU, in millions of bytes.
        reduce_scales: agree on a scale that spans the shards of a DTensor, by one all-reduce for each tensor.
    """

    default_tensors: ClassVar[tuple[str, ...]] = INPUTS
    hooks_only_watch: ClassVar[bool] = True

    format: FormatSpec
    all_ops: bool = False
    cache_mb: float = attrs.field(default=1000.0, validator=attrs.validators.ge(0))
    reduce_scales: bool = False
    _states: FormatStates = attrs.field(init=False, repr=False)
    _cache: WeightCache = attrs.field(init=False, repr=False)
    _last: LastActivation = attrs.field(init=False, factory=LastActivation, repr=False)
    _coverage: Coverage | None = attrs.field(init=False, default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        self._states = FormatStates(SiteFormat.create(self.format))
        # A random format rounds a weight differently for each micro-batch, so its results are not cached.
        self._cache = WeightCache(0 if self._states.template.is_random else self.cache_mb * 1e6)

    @property
    def gemms_only(self) -> bool:
        return not self.all_ops

    def attach(self, tap: "FeatureTap") -> None:
        if not tap.is_outside:
            self._coverage = Coverage.of(tap.model)
            self._coverage.watch(tap)

    def annotate(self, site: "Site") -> None:
        if self._takes(site) and not site.notes.get(EXEMPT):
            site.notes[IN_USE] = self._states.at(site)
            site.notes[IN_USE_GEMM] = site.gemm

    def modify_tensor_enabled(self, site: "Site", step: int) -> bool:
        # The answer holds for one step: keep_precision has its own schedule, and a GEMM may appear later.
        enabled = self._takes(site) and not site.notes.get(EXEMPT)
        if enabled and self._coverage is not None:
            self._coverage.rounded.add(site.address)
        return enabled

    def modify_tensor(self, site: "Site", tensor: torch.Tensor) -> torch.Tensor:
        format = self._states.at(site)
        if not tensor.is_cpu and is_capturing_graph():
            _check_capturable(format)
        elif not site.recomputing and site.notes.get(IN_USE) is format:
            send_unrounded(site, tensor)
        if hasattr(tensor, "placements"):
            return round_distributed(format, site, tensor, reduces=self.reduce_scales)
        if site.tensor == "weight" and site.is_gemm and not tensor.requires_grad:
            return self._cache.get(site, tensor, lambda: format.round_trip(site, tensor))
        if site.tensor == "activation" and site.gemm == "fprop" and self.cache_mb and format.is_pure:
            return self._last.round_trip(format, site, tensor)
        return format.round_trip(site, tensor)

    def end_step(self, step: int) -> None:
        self._clear_caches()
        self._states.end_step()

    def detach(self) -> None:
        self._coverage = None
        self._clear_caches()

    def state_dict(self) -> dict[str, Any]:
        return self._states.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._clear_caches()
        self._states.load_state_dict(state)

    def _clear_caches(self) -> None:
        self._cache.clear()
        self._last.clear()

    def _takes(self, site: "Site") -> bool:
        # The result of an in-place operator on a parameter would be written into that parameter.
        if site.inputs[:1] == ("weight",) and (site.op.endswith("_") or site.op == "setitem"):
            return False
        return self.all_ops or is_quantized_by_default(site)


def _check_capturable(format: SiteFormat) -> None:
    if format.has_history or format.is_random:
        what = "draw the same random numbers" if format.is_random else "use the history as it is now"
        raise optap.OptapError(
            f"fake_quant cannot apply {format.label} inside a CUDA graph: every replay would {what}. "
            "Run these steps without the graph, or choose a format that rounds to nearest and has no history."
        )


@attrs.define
class KeepPrecision:
    """Exempts operators, or some of their GEMMs or tensors, from every ``fake_quant`` entry, in any order."""

    def annotate(self, site: "Site") -> None:
        site.notes[EXEMPT] = True
        site.notes.pop(IN_USE, None)
