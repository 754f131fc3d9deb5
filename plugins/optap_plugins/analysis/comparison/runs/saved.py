"""A tape in a run folder: ``tape.json``, and safetensors files under ``tensors/``."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import attrs
import cattrs
import torch

import optap
from optap.features import RunFolder
from optap.provisional import atomic_write
from optap_plugins.analysis.comparison.distance import is_same
from optap_plugins.analysis.comparison.runs.tape import Results, Scalar, Tape, TapeCall, Value
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import dtype_name

TAPE, TENSORS, VERSION = "tape.json", "tensors", 1
_LARGEST_WEIGHT = 65_536


@attrs.frozen
class _File:
    """What ``tape.json`` holds. The first release wrote none of the fields that have defaults."""

    version: int
    files: list[str]
    example: list[int]
    outputs: dict[str, int]
    untapped: dict[str, int] | None
    has_gradients: bool
    values: list[Value]
    calls: list[TapeCall]
    gradients: dict[str, int] = attrs.Factory(dict)
    untapped_gradients: dict[str, int] = attrs.Factory(dict)
    trainable: list[str] = attrs.Factory(list)
    functions: list[TapeCall] = attrs.Factory(list)
    dtype: torch.dtype | None = None


def _dtype(name: str, _: Any) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def _to_option(value: Scalar) -> Any:
    return {"$float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(detailed_validation=False)
    converter.register_unstructure_hook(torch.dtype, dtype_name)
    converter.register_structure_hook(torch.dtype, _dtype)
    converter.register_unstructure_hook_func(lambda kind: kind == Scalar, _to_option)
    converter.register_structure_hook_func(
        lambda kind: kind == Scalar, lambda it, _: float(it["$float"]) if isinstance(it, dict) else it
    )
    optional = cattrs.override(omit_if_default=True)
    later = dict.fromkeys(("category", "forward", "generator", "untracked", "in_function"), optional)
    # In the file, an operator call is a "step".
    overrides: dict[type, dict[str, Any]] = {
        TapeCall: {"captured": cattrs.override(omit=True), **later},
        Value: {"made_by": cattrs.override(rename="step"), "function": optional},
        _File: {"calls": cattrs.override(rename="steps")},
    }
    for cls, fields in overrides.items():
        converter.register_unstructure_hook(
            cls, cattrs.gen.make_dict_unstructure_fn(cls, converter, **fields)
        )
        converter.register_structure_hook(cls, cattrs.gen.make_dict_structure_fn(cls, converter, **fields))
    return converter


def save(tape: Tape, folder: Path) -> None:
    """Finish a tape whose store spills into `folder`. The JSON comes last: without it, there is no tape."""
    assert tape.untapped is not None
    for number, value in enumerate(tape.values):
        # Small weights let a comparison say what differs. Large ones would be a second checkpoint.
        if value.is_state and math.prod(value.shape) <= _LARGEST_WEIGHT:
            tape.store.put(number, tape.store.get(number))
    tape.store.flush()
    content = _File(
        VERSION,
        tape.store.files,
        tape.example,
        tape.tapped.outputs,
        tape.untapped.outputs,
        tape.has_gradients,
        tape.values,
        tape.calls,
        tape.tapped.gradients,
        tape.untapped.gradients,
        tape.trainable,
        tape.functions,
        tape.dtype,
    )
    try:
        with atomic_write(folder / TAPE) as draft:
            draft.write_text(json.dumps(_converter().unstructure(content), allow_nan=False), encoding="ascii")
    except OSError as error:
        raise optap.OptapError(f"{folder / TAPE} cannot be written: {error}") from error


def load(run: RunFolder) -> Tape:
    """The tape, whose tensors stay on disk until they are needed."""
    path = run.path / TAPE
    if not path.is_file():
        raise optap.OptapError(
            f"{run.path} holds no saved run to compare with: it has no {TAPE}. "
            "Make one with save_run, or with `optap compare MODEL --save DIR`."
        )
    try:
        data = json.loads(path.read_bytes())
        if data["version"] > VERSION:
            raise optap.OptapError(f"{path} has version {data['version']}, which is too new. Upgrade optap.")
        file = _converter().structure(data, _File)
        store = TensorStore.open(run.path / TENSORS, file.files)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise optap.OptapError(f"The saved run in {run.path} is damaged or incomplete: {error!r}") from error
    tape = Tape(store, file.values, file.calls, file.example, Results(file.outputs, file.gradients))
    tape.has_gradients, tape.trainable, tape.functions = file.has_gradients, file.trainable, file.functions
    tape.dtype = file.dtype
    if file.has_gradients and not file.trainable:
        _add_up_gradients(tape)
    if file.untapped is not None:
        tape.untapped = Results(file.untapped, file.untapped_gradients or tape.tapped.gradients)
        for name, number in file.untapped.items():
            # The first release stored each untapped result, even if it equals the tapped one.
            tapped = file.outputs.get(name, number)
            if number not in store or (tapped in store and is_same(*tape.tensors((number, tapped)))):
                tape.untapped.outputs[name] = tapped
    return tape


def _add_up_gradients(tape: Tape) -> None:
    """The first release stored only each call's share of a parameter's gradient."""
    shares: dict[str, list[int]] = defaultdict(list)
    for call in tape.calls:
        for place, gradient in call.input_gradients.items():
            value = tape.values[call.inputs[place]]
            if value.origin == "parameter" and value.name and gradient in tape.store:
                shares[value.name].append(gradient)
    for name, (first, *others) in shares.items():
        total = sum(tape.tensors(others), tape.store.get(first)) if others else None
        tape.tapped.gradients[name] = first if total is None else tape.keep(total, "gradient")
    tape.trainable = list(shares)
