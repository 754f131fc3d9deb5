"""A tape in a run folder: ``tape.json``, and safetensors files under ``tensors/``."""

import json
import math
from pathlib import Path
from typing import Any

import attrs
import cattrs
import torch

import optap
from optap.features import RunFolder
from optap.provisional import atomic_write
from optap_plugins.analysis.comparison.tape import Scalar, Tape, TapeCall, Value
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import dtype_name

TAPE, TENSORS, VERSION = "tape.json", "tensors", 1
_LARGEST_WEIGHT = 65_536


@attrs.frozen
class _File:
    version: int
    files: list[str]
    example: list[int]
    outputs: dict[str, int]
    untapped: dict[str, int] | None
    has_gradients: bool
    values: list[Value]
    calls: list[TapeCall]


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
    # In the file, an operator call is a "step".
    overrides: dict[type, dict[str, Any]] = {
        TapeCall: {"captured": cattrs.override(omit=True), "category": cattrs.override(omit_if_default=True)},
        Value: {"made_by": cattrs.override(rename="step")},
        _File: {"calls": cattrs.override(rename="steps")},
    }
    for cls, fields in overrides.items():
        converter.register_unstructure_hook(
            cls, cattrs.gen.make_dict_unstructure_fn(cls, converter, **fields)
        )
        converter.register_structure_hook(cls, cattrs.gen.make_dict_structure_fn(cls, converter, **fields))
    return converter


def save(tape: Tape, untapped: dict[str, torch.Tensor] | None, folder: Path) -> None:
    """Finish a tape whose store spills into `folder`. The JSON comes last: without it, there is no tape."""
    kept = None if untapped is None else {name: tape.keep(it, "unseen") for name, it in untapped.items()}
    for number, value in enumerate(tape.values):
        # Small weights let a comparison say what differs. Large ones would be a second checkpoint.
        if value.is_state and math.prod(value.shape) <= _LARGEST_WEIGHT:
            tape.store.put(number, tape.store.get(number))
    tape.store.flush()
    content = _File(
        VERSION,
        tape.store.files,
        tape.example,
        tape.outputs,
        kept,
        tape.has_gradients,
        tape.values,
        tape.calls,
    )
    try:
        with atomic_write(folder / TAPE) as draft:
            draft.write_text(json.dumps(_converter().unstructure(content), allow_nan=False), encoding="ascii")
    except OSError as error:
        raise optap.OptapError(f"{folder / TAPE} cannot be written: {error}") from error


def load(run: RunFolder) -> tuple[Tape, dict[str, torch.Tensor] | None]:
    """The tape, whose tensors stay on disk until they are needed, and the results of the untapped run."""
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
        untapped = (
            None
            if file.untapped is None
            else {k: store.get(n) for k, n in file.untapped.items() if n in store}
        )
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise optap.OptapError(f"The saved run in {run.path} is damaged or incomplete: {error!r}") from error
    return Tape(store, file.values, file.calls, file.example, file.outputs, file.has_gradients), untapped
