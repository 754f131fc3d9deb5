"""The ``hf:NAME`` model loader."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
import transformers

import optap
from optap_huggingface._inputs import Batch, Inputs
from optap_huggingface._two_ways import Way, two_ways


@attrs.define
class HuggingFace:
    """Loads hf:NAME, a model on the Hugging Face Hub or in a folder, for evaluation in float32."""

    def load(self, what: str, *, dtype: torch.dtype | None, meta: bool) -> tuple[torch.nn.Module, Batch]:
        config, model_class = _look_up(what)
        inputs = Inputs(what, config, model_class)
        dtype = dtype or torch.float32
        if meta:
            with torch.device("meta"):
                model = model_class(config).to(dtype)
        else:
            model = model_class.from_pretrained(what, config=config, dtype=dtype)
        example = inputs.example()
        if meta:
            # A meta tensor has no values. The library reads those of a mask, and with neither
            # mask nor cache those of the positions.
            example.pop("attention_mask", None)
            _set_caching(model.config, True)
        return model.eval(), {
            name: tensor.to("meta" if meta else None, dtype if tensor.is_floating_point() else None)
            for name, tensor in example.items()
        }

    def batches(self, what: str, texts: Sequence[str], *, batch_size: int, max_length: int) -> list[Batch]:
        return Inputs(what, *_look_up(what)).batches(texts, batch_size, max_length)

    def two_ways(self, model: Any, example: Batch, *, against: str) -> tuple[Way, Way]:
        return two_ways(model, example, against)


def _look_up(name: str) -> tuple[Any, Any]:
    """The model's config, and the class that its weights were saved from."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise optap.ConfigError(
            f"hf:{name} is no model that transformers can load, from the Hub or from a folder: {error}\n"
            "For a model that brings its own code, write a factory and name it as file.py:factory."
        ) from error
    # A cache among the outputs is no tensor: it can be neither compared nor exported.
    _set_caching(config, False)
    for architecture in config.architectures or ():
        if model_class := getattr(transformers, architecture, None):
            return config, model_class
    if type(config) not in transformers.MODEL_MAPPING:
        raise optap.ConfigError(f"hf:{name} names no architecture that transformers has.")
    base = transformers.MODEL_MAPPING[type(config)]
    return config, base[0] if isinstance(base, tuple | list) else base


def _set_caching(config: Any, on: bool) -> None:
    for part in (config, config.get_text_config()):
        if hasattr(part, "use_cache"):
            part.use_cache = on
