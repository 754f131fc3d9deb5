"""The ``quant_stats`` feature."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_args

import attrs
import torch

import optap
from optap_plugins.features.quantization.format_states import FormatStates
from optap_plugins.features.quantization.quant_error import NEED_ENCODING, QuantError, QuantStat, measure
from optap_plugins.features.quantization.sharded_format import obstacle
from optap_plugins.features.quantization.site_format import (
    IN_USE,
    INPUTS,
    FormatSpec,
    SiteFormat,
    format_in_use,
    is_quantized_by_default,
    samples,
)
from optap_plugins.features.quantization.unrounded import RESULTS, Unrounded

if TYPE_CHECKING:
    from optap.features import Site


@attrs.define(kw_only=True)
class QuantStats:
    """What a number format does to a tensor: the one that ``fake_quant`` applies there, or several to try.

    Options:
        stats: the statistics to record. Default: all that the format has.
        formats: formats to try side by side, without applying them. Values are named as in ``mxfp4.mse``.
        default_format: without formats, the format to try where none is in use.
        all_ops: try formats on every selected operator, as in fake_quant.
    """

    stats: tuple[QuantStat, ...] | None = None
    formats: tuple[FormatSpec, ...] = ()
    default_format: FormatSpec | None = None
    all_ops: bool = False
    _tried: dict[str, FormatStates] = attrs.field(init=False, repr=False)
    _before: Unrounded = attrs.field(init=False, factory=Unrounded, repr=False)
    _warned: set[str] = attrs.field(init=False, factory=set, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.formats and self.default_format:
            raise optap.ConfigError("'default_format' stands in for the format in use. Leave out formats.")
        if self.stats is not None and not self.stats:
            raise optap.ConfigError(f"'stats' is empty. Choose from: {', '.join(get_args(QuantStat))}.")
        specs = [self.default_format] if self.default_format else self.formats
        self._tried = {format.label: FormatStates(format) for format in map(SiteFormat.create, specs)}

    @property
    def default_tensors(self) -> tuple[str, ...]:
        return INPUTS if self._tried else (*INPUTS, "gradient", *RESULTS)

    def annotate(self, site: "Site") -> None:
        if not self.formats:
            self._before.ask(site)

    def inspect_tensor_enabled(self, site: "Site", step: int) -> bool:
        tries = bool(self._tried) and (self.all_ops or is_quantized_by_default(site))
        return tries or (not self.formats and IN_USE in site.notes)

    def inspect_tensor(self, site: "Site", tensor: torch.Tensor) -> None:
        axes = tensor.dim() - site.mapped_axes
        tensor = self._before.take(site, tensor)
        if site.repeated or not tensor.is_floating_point():
            return
        if self.formats:
            formats = {f"{label}.": states.at(site) for label, states in self._tried.items()}
        elif in_use := format_in_use(site):
            formats = {"": in_use}
        else:
            formats = {"": next(iter(self._tried.values())).at(site)}
        formats = {prefix: format for prefix, format in formats.items() if self._fits(format, site)}
        if not formats:
            return
        stats = tuple(dict.fromkeys(self.stats or get_args(QuantStat)))
        for format in formats.values():
            self._warn_of_missing(format)
        alone, parts = samples(site, tensor, tensor.dim() - axes)
        totals = {prefix: measure(format, alone, parts, stats) for prefix, format in formats.items()}
        in_use_labels = frozenset(format.label for prefix, format in formats.items() if not prefix)
        site.accumulate(QuantError(stats, tensor.numel(), totals, in_use_labels))

    def end_step(self, step: int) -> None:
        self._before.clear()
        for states in self._tried.values():
            states.end_step()

    def state_dict(self) -> dict[str, Any]:
        return {label: state for label, states in self._tried.items() if (state := states.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for label, states in self._tried.items():
            states.load_state_dict(state.get(label, {}))

    def _fits(self, format: SiteFormat, site: "Site") -> bool:
        reason = obstacle(format, site)
        if reason and reason not in self._warned:
            self._warned.add(reason)
            message = f"quant_stats leaves out the {site.tensor} of {site.address}, and its like: {reason}."
            warnings.warn(message, optap.OptapWarning, stacklevel=2)
        return not reason

    def _warn_of_missing(self, format: SiteFormat) -> None:
        if format.label in self._warned:
            return
        self._warned.add(format.label)
        needs = {"encode": NEED_ENCODING, "element_range": ("overflows%",)}
        for member, stats in needs.items():
            missing = [stat for stat in self.stats or () if stat in stats]
            if missing and not hasattr(format.format, member):
                message = f"quant_stats leaves out {', '.join(missing)}: {format.label} defines no {member}."
                warnings.warn(message, optap.OptapWarning, stacklevel=2)
                return
