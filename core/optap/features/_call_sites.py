"""The sites that a call has, and those of them that an entry takes."""

import functools
from typing import TypeAlias

import attrs

from optap.tracing._rules import Axes, GemmAxes

SiteKey: TypeAlias = tuple[str, str | None]  # tensor, gemm

GRADIENT_OF = {"activation": "dgrad", "weight": "wgrad", "other": "other_grad"}
GEMM_OF = {"activation": "dgrad", "weight": "wgrad", "other": "wgrad"}  # the GEMM of its gradient
BACKWARD = frozenset({"gradient", *GRADIENT_OF.values()})
_GEMM_INPUTS = ("activation", "weight", "other", "gradient")
# The GEMMs in which each tensor is modified if the entry names none.
_OWN_GEMMS = {
    **dict.fromkeys(("activation", "weight", "other", "output"), ("fprop",)),
    "gradient": ("dgrad", "wgrad"),
    **{GRADIENT_OF[name]: (gemm,) for name, gemm in GEMM_OF.items()},
}


@attrs.frozen(cache_hash=True)
class CallSites:
    """The sites that a call has, which follow from its inputs and from whether it is a GEMM.

    The `Planner` makes one for each address, and `selected_sites` picks an entry's sites from it.
    """

    inputs: tuple[str, ...]  # for a GEMM, left and right
    axes: GemmAxes | None  # None unless it is a GEMM

    @functools.cached_property
    def summed_axes(self) -> dict[SiteKey, Axes | None]:
        """Every site of the call, with the axes that its GEMM sums over."""
        if self.axes is None:
            names = (*self.inputs, "output", "gradient", *(GRADIENT_OF[name] for name in self.inputs))
            return {(name, None): None for name in names}
        left, right = self.inputs
        of_left, of_right = (GEMM_OF[name] for name in self.inputs)
        return {
            (left, "fprop"): self.axes.forward[0],
            (right, "fprop"): self.axes.forward[1],
            ("output", "fprop"): None,
            ("gradient", of_left): self.axes.left_grad[0],
            (right, of_left): self.axes.left_grad[1],
            (GRADIENT_OF[left], of_left): None,
            (left, of_right): self.axes.right_grad[0],
            ("gradient", of_right): self.axes.right_grad[1],
            (GRADIENT_OF[right], of_right): None,
        }

    def with_gemm(self, key: SiteKey) -> SiteKey:
        """`key` with a GEMM. If an inspector names none, it shares the notes and axes of the first."""
        name, gemm = key
        return key if gemm or self.axes is None else (name, _OWN_GEMMS[name][0])


@functools.lru_cache(maxsize=4096)
def selected_sites(
    sites: CallSites,
    method: str,
    tensors: tuple[str, ...] | None,
    gemms: tuple[str, ...] | None,
    default_tensors: tuple[str, ...],
) -> tuple[SiteKey, ...]:
    """The sites at which an entry inspects, modifies or (any other `method`) only leaves notes."""
    keys = [(name, gemm) for name, gemm in sites.summed_axes if gemms is None or gemm in gemms]
    if method not in ("inspect_tensor", "modify_tensor"):
        return tuple(key for key in keys if tensors is None or key[0] in tensors)
    wanted = tensors or (_GEMM_INPUTS if gemms else default_tensors)
    keys = [key for key in keys if key[0] in wanted]
    if gemms is not None:
        return tuple(keys)
    if method == "inspect_tensor":
        return tuple(dict.fromkeys((name, None) for name, _ in keys))
    return tuple((name, gemm) for name, gemm in keys if gemm is None or gemm in _OWN_GEMMS[name])
