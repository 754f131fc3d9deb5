"""The ``probe`` feature."""

from typing import TYPE_CHECKING, Self

import attrs
import torch

if TYPE_CHECKING:
    from optap.features import Site


@attrs.define
class _Counts:
    """The partial that `Probe` accumulates: how often it was asked, and how often called."""

    asked: int = 0
    called: int = 0

    def merge(self, other: Self) -> Self:
        return type(self)(self.asked + other.asked, self.called + other.called)

    def result(self) -> dict[str, int]:
        return {"asked": self.asked, "called": self.called}


@attrs.define(kw_only=True)
class Probe:
    """Only counts how often it is asked and called at each site in a step: a measure of optap's own cost.

    Options:
        inspect_only_once: answer "no, and do not ask again", in place of "yes, for this step".
    """

    inspect_only_once: bool = False
    _counts: dict[tuple[object, ...], _Counts] = attrs.field(init=False, factory=dict, repr=False)

    def inspect_tensor_enabled(self, site: "Site", step: int) -> bool | tuple[bool, None]:
        self._counts_of(site).asked += 1
        return (False, None) if self.inspect_only_once else True

    def inspect_tensor(self, site: "Site", tensor: torch.Tensor) -> None:
        self._counts_of(site).called += 1

    def end_step(self, step: int) -> None:
        self._counts.clear()

    def _counts_of(self, site: "Site") -> _Counts:
        # Handed over once and then counted up, since the core takes only one partial a step for a weight.
        key = (site.model, site.address, site.tensor, site.gemm, site.index)
        if (counts := self._counts.get(key)) is None:
            counts = self._counts[key] = _Counts()
            site.accumulate(counts)
        return counts
