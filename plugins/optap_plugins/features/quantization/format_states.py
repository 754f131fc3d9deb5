"""The copies, one for each site, of a format that learns from what it sees."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from optap_plugins.features.quantization.site_format import SiteFormat

if TYPE_CHECKING:
    from optap.features import Site


@attrs.define
class FormatStates:
    """Gives each site its own copy of a format that keeps state, such as a history of amax values.

    ``fake_quant`` and ``quant_stats`` hold one for each format. A format without state is not copied.
    """

    template: SiteFormat
    _forks: dict[str, SiteFormat] = attrs.field(init=False, factory=dict)

    def at(self, site: "Site") -> SiteFormat:
        if not self.template.learns:
            return self.template
        # Visits share a history, as they share their weights.
        parts = (site.address, site.tensor, site.gemm)
        return self._fork(" ".join(str(part) for part in parts if part))

    def end_step(self) -> None:
        for format in self._formats().values():
            format.end_step()

    def state_dict(self) -> dict[str, Any]:
        return {key: state for key, format in self._formats().items() if (state := format.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self.template.learns:
            return
        for key in state:
            self._fork(key)
        # The copies are updated in place, because this step's site notes refer to them.
        fresh: Any = self.template.format
        for key, format in self._formats().items():
            format.load_state_dict(state[key] if key in state else fresh.state_dict())

    def _fork(self, key: str) -> SiteFormat:
        return self._forks.get(key) or self._forks.setdefault(key, self.template.fork())

    def _formats(self) -> dict[str, Any]:
        return {key: fork.format for key, fork in self._forks.items()}
