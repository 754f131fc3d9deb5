"""Hugging Face models for optap: the ``hf:NAME`` loader and a Trainer callback."""

from typing import TYPE_CHECKING, Any

import optap
from optap.hookspecs import Register

if TYPE_CHECKING:
    from optap_huggingface._callback import OptapCallback

__all__ = ["OptapCallback"]


@optap.hookimpl
def optap_register_model_loaders(register: Register) -> None:
    register("hf", "optap_huggingface._loader:HuggingFace")


def __getattr__(name: str) -> Any:
    # Plugin discovery imports this module, and must not pay for importing transformers.
    if name == "OptapCallback":
        from optap_huggingface._callback import OptapCallback

        return OptapCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
