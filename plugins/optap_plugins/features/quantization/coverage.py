"""Tell how much of a model's matrix work ``fake_quant`` covers, and warn of the weights that it misses."""

import weakref
from typing import TYPE_CHECKING, Any

from torch import nn

from optap.provisional import warn
from optap_plugins.features.quantization.matrix_work import ProductCounter

if TYPE_CHECKING:
    from optap.features import FeatureTap

_MOST_FORWARDS = 8  # of parts of the model, such as its encoder and its decoder


class Coverage:
    """What all ``fake_quant`` entries on one model round. One may take a product that another passes by."""

    def __init__(self, model: nn.Module) -> None:
        self.rounded: set[str] = set()
        self._counter = ProductCounter(model)
        self._reported: set[str] = set()

    @staticmethod
    def of(model: nn.Module) -> "Coverage":
        # It holds the model, whose id therefore stays unique for as long as an entry holds it.
        return _by_model.get(id(model)) or _by_model.setdefault(id(model), Coverage(model))

    def watch(self, tap: "FeatureTap") -> None:
        """Count the products that an entry selects, in the first forward pass on which it is due."""
        forwards = 0

        def report(module: nn.Module, output: Any) -> None:
            nonlocal forwards
            forwards += 1
            if module is tap.model or forwards == _MOST_FORWARDS:
                for handle in handles:
                    handle.remove()
            self._counter.names.forget()
            self._warn(is_whole=tap.selector.select == ("*",) and not tap.selector.exclude)

        handles = tap.around("*", self._counter), tap.after_forward(report)

    def _warn(self, *, is_whole: bool) -> None:
        found = self._counter.found
        if skipped := found.skipped(self.rounded, lambda address: address not in self._reported):
            self._reported.update(skipped)
            of = "the model" if is_whole else "the selected modules"
            warn(found.warning(skipped, self.rounded, of=of))


_by_model: "weakref.WeakValueDictionary[int, Coverage]" = weakref.WeakValueDictionary()
