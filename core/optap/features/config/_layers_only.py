"""An entry's ``layers_only``: its feature meets only the GEMMs that have a weight."""

from typing import Any

from optap.features._site import Site

_QUESTIONS = ("inspect_tensor_enabled", "modify_tensor_enabled")


def _in_layer(site: Site) -> bool:
    return site.is_gemm and "weight" in site.inputs


class LayersOnly:
    """Wraps the feature of an entry with ``layers_only``, and declines every site outside a GEMM with a
    weight.

    It has exactly the methods that the feature has.
    """

    gemms_only = True

    def __init__(self, feature: Any) -> None:
        self._feature = feature

    def __dir__(self) -> list[str]:
        return dir(self._feature)

    def __getattr__(self, name: str) -> Any:
        if name in _QUESTIONS and hasattr(self._feature, name.removesuffix("_enabled")):
            ask = getattr(self._feature, name, lambda site, step: (True, None))
            return lambda site, step: ask(site, step) if _in_layer(site) else (False, None)
        member = getattr(self._feature, name)
        if name == "annotate":
            return lambda site: member(site) if _in_layer(site) else None
        return member
