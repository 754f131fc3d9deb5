"""Two ways to call one model that must give the same results, for ``optap compare --against``."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.nn.utils.rnn import pad_sequence

import optap
from optap_huggingface._inputs import Batch

Way: TypeAlias = Callable[[Any, Batch], dict[str, torch.Tensor]]

_CACHES = ("cache", "past_key_values", "cache_params", "state")
_PER_TOKEN = ("input_ids", "token_type_ids", "attention_mask")
_DECODE_STEPS = 3
_LEAST_TOKENS = 4


def two_ways(model: Any, example: Batch, against: str) -> tuple[Way, Way]:
    """The plain way, and the one with a ``cache``, ``padding`` or a ``batch``."""

    def refuse(reason: str) -> optap.ConfigError:
        return optap.ConfigError(f"--against {against} does not apply to {type(model).__name__}: {reason}.")

    if "input_ids" in example and "pixel_values" in example:
        raise refuse("it scores each text against each image, so its rows are not independent")
    if against == "batch":
        return partial(_alone, _of_one_length), _batched
    if against == "cache" and not (_decodes(model) and _cache_name(model)):
        raise refuse("it has no decoder with a cache")
    if against == "padding" and not ("input_ids" in example and _accepts(model, "attention_mask")):
        raise refuse("it takes no tokens with an attention_mask")
    tokens = _decoded(model) if against == "cache" else "input_ids"
    if tokens not in example or min(row[tokens].shape[1] for row in _rows(example)) < _LEAST_TOKENS:
        raise refuse(f"each row of its example needs {_LEAST_TOKENS} tokens or more")
    return (_uncached, _cached) if against == "cache" else (partial(_alone, _of_other_lengths), _padded)


def _accepts(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _decodes(model: Any) -> bool:
    is_causal = any(getattr(module, "is_causal", False) is True for module in model.modules())
    return bool(model.can_generate() or model.config.is_encoder_decoder or is_causal)


def _cache_name(model: Any) -> str | None:
    return next((name for name in _CACHES if _accepts(model, name)), None)


def _decoded(model: Any) -> str:
    """The argument that holds the tokens which the decoder reads."""
    return "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"


def _result(output: Any) -> tuple[str, torch.Tensor]:
    """The first of a model's results: its logits, or its last hidden state."""
    return next((name, it) for name, it in output.items() if isinstance(it, torch.Tensor))


# The rows of the example


def _rows(example: Batch) -> list[Batch]:
    """Each as a batch of one, without its padding."""
    count = len(next(iter(example.values())))
    rows = [{name: tensor[at : at + 1] for name, tensor in example.items()} for at in range(count)]
    if "input_ids" not in example or "attention_mask" not in example:
        return rows
    return [_tokens(row, row["attention_mask"][0].bool()) for row in rows]


def _tokens(row: Batch, index: slice | torch.Tensor) -> Batch:
    return {name: tensor[:, index] if name in _PER_TOKEN else tensor for name, tensor in row.items()}


def _several(example: Batch) -> list[Batch]:
    """A single row is joined by two that are rotated along their last axis."""
    rows = _rows(example)
    return (
        rows
        if len(rows) > 1
        else [{name: it.roll(by, -1) for name, it in rows[0].items()} for by in (0, 3, 5)]
    )


def _of_one_length(example: Batch) -> list[Batch]:
    rows = _several(example)
    if "input_ids" not in example:
        return rows
    length = min(row["input_ids"].shape[1] for row in rows)
    return [_tokens(row, slice(length)) for row in rows]


def _of_other_lengths(example: Batch) -> list[Batch]:
    rows = _several(example)
    if len(lengths := {row["input_ids"].shape[1] for row in rows}) > 1:
        return rows
    length, parts = lengths.pop(), len(rows) + 1
    return [_tokens(row, slice(max(length * (parts - at) // parts, 2))) for at, row in enumerate(rows)]


def _stacked(rows: list[Batch]) -> Batch:
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


# Alone, in a batch, and padded


def _call(model: Any, batch: Batch) -> tuple[str, torch.Tensor]:
    """A decoder gets its positions as ``generate`` gives them: counted from the first real token."""
    if _pads_left(model) and "attention_mask" in batch and _accepts(model, "position_ids"):
        batch = batch | {"position_ids": (batch["attention_mask"].cumsum(-1) - 1).clamp(min=0)}
    return _result(model(**batch))


def _pads_left(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def _is_per_token(model: Any, name: str, result: torch.Tensor) -> bool:
    """Whether the second axis runs over the tokens that were padded."""
    return name == "start_logits" or (result.dim() == 3 and not model.config.is_encoder_decoder)


def _alone(rows_of: Callable[[Batch], list[Batch]], model: Any, example: Batch) -> dict[str, torch.Tensor]:
    results = [_call(model, row) for row in rows_of(example)]
    return {results[0][0]: torch.cat([tensor[0] for _, tensor in results])}


def _batched(model: Any, example: Batch) -> dict[str, torch.Tensor]:
    name, result = _call(model, _stacked(_of_one_length(example)))
    return {name: result.flatten(0, 1)}


def _padded(model: Any, example: Batch) -> dict[str, torch.Tensor]:
    rows = [{"attention_mask": torch.ones_like(it["input_ids"]), **it} for it in _of_other_lengths(example)]
    side = "left" if _pads_left(model) else "right"
    token = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    batch = {
        name: pad_sequence([row[name][0] for row in rows], True, token * (name == "input_ids"), side)
        for name in rows[0]
    }
    name, result = _call(model, batch)
    is_per_token = _is_per_token(model, name, result)
    return {name: result[batch["attention_mask"].bool()] if is_per_token else result.flatten(0, 1)}


# With a cache and without


def _for_decoding(example: Batch) -> Batch:
    """The rows have no padding, so the mask, which would have to grow with each step, is left out."""
    batch = _stacked(_of_one_length(example))
    return {name: it for name, it in batch.items() if name not in ("attention_mask", "token_type_ids")}


def _uncached(model: Any, example: Batch) -> dict[str, torch.Tensor]:
    name, result = _result(model(**_for_decoding(example), use_cache=False))
    return {name: result[:, -_DECODE_STEPS - 1 :]}


def _cached(model: Any, example: Batch) -> dict[str, torch.Tensor]:
    """Fill the cache with the start of each row, and then feed the last tokens one at a time."""
    given: dict[str, Any] = _for_decoding(example)
    tokens, cache = given.pop(_decoded(model)), _cache_name(model) or ""
    results, start = [], 0
    for part in tokens.split([tokens.shape[1] - _DECODE_STEPS] + [1] * _DECODE_STEPS, 1):
        if _accepts(model, "cache_position"):
            given["cache_position"] = torch.arange(start, start + part.shape[1], device=part.device)
        output = model(**{_decoded(model): part}, **given, use_cache=True)
        name, result = _result(output)
        results.append(result[:, -1:])
        if output.get(cache) is None:
            raise optap.ConfigError(f"{type(model).__name__} returns no {cache} with use_cache=True.")
        given, start = {cache: output[cache]}, start + part.shape[1]
        if model.config.is_encoder_decoder:
            given["encoder_outputs"] = (output.encoder_last_hidden_state,)
    return {name: torch.cat(results, 1)}
