"""A tape in a run folder: ``tape.json``, and safetensors files under ``tensors/``."""

import json
import math
import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import cattrs
import torch

import optap
from optap.features import RunFolder
from optap_plugins.analysis.comparison.distance import is_same
from optap_plugins.analysis.comparison.formats.reading import QuantizedWeight
from optap_plugins.analysis.comparison.runs.quantized import find_layers
from optap_plugins.analysis.comparison.runs.tape import QuantizedLayer, Results, Scalar, Tape, TapeCall, Value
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
    quantized: list[QuantizedLayer] = attrs.Factory(list)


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
    later = dict.fromkeys(
        ("category", "forward", "generator", "untracked", "in_function", "shortcut"), optional
    )
    # In the file, an operator call is a "step".
    overrides: dict[type, dict[str, Any]] = {
        TapeCall: {"captured": cattrs.override(omit=True), **later},
        Value: {"made_by": cattrs.override(rename="step"), "function": optional},
        QuantizedWeight: dict.fromkeys(("decode", "input_scale"), cattrs.override(omit=True)),
        _File: {"calls": cattrs.override(rename="steps"), "quantized": optional},
    }
    for cls, fields in overrides.items():
        converter.register_unstructure_hook(
            cls, cattrs.gen.make_dict_unstructure_fn(cls, converter, **fields)
        )
        converter.register_structure_hook(cls, cattrs.gen.make_dict_structure_fn(cls, converter, **fields))
    return converter


def save(tape: Tape, folder: Path) -> None:
    """Finish a tape whose store spills into `folder`."""
    assert tape.untapped is not None
    for number, value in enumerate(tape.values):
        # Small weights let a comparison say what differs. Large ones would be a second checkpoint.
        if value.is_state and math.prod(value.shape) <= _LARGEST_WEIGHT:
            tape.store.put(number, tape.store.get(number))
    layers = find_layers(tape)
    for layer in layers:
        if (weight := layer.weight).decode is not None and math.prod(weight.shape) <= _LARGEST_WEIGHT:
            tape.store.put(f"decoded {layer.call}", weight.decode())
        if weight.input_scale is not None:
            tape.store.put(f"input scale {layer.call}", weight.input_scale)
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
        layers,
    )
    data = {**_converter().unstructure(content), "tensors_crc32": tape.store.checksum()}
    text = json.dumps({**data, "crc32": _checksum(data)}, allow_nan=False)
    (folder / TAPE).write_text(text, encoding="ascii")


def _checksum(data: dict[str, Any]) -> int:
    """Of the content and not the text, so that a tool may indent the file.

    The devices are left out: one is only a hint where to replay, and any name will do.
    """
    content = json.loads(json.dumps({**data, "values": [{**it, "device": None} for it in data["values"]]}))
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def load(run: RunFolder) -> Tape:
    """The tape, checked as a whole. Its tensors stay on disk until they are needed."""
    path = run.path / TAPE
    if not path.is_file():
        raise optap.OptapError(
            f"{run.path} holds no saved run to compare with: it has no {TAPE}. "
            "Make one with save_run, or with `optap compare MODEL --save DIR`."
        )
    try:
        data = json.loads(path.read_bytes())
        if is_known := data["version"] <= VERSION:
            file, store = _read(data, run.path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(run.path, f"{TAPE} cannot be used: {error!r}") from error
    except optap.OptapError as error:
        raise damaged(run.path, str(error)) from error
    if not is_known:
        raise optap.OptapError(f"{path} has version {data['version']}, which is too new. Upgrade optap.")
    tape = Tape(store, file.values, file.calls, file.example, Results(file.outputs, file.gradients))
    tape.has_gradients, tape.trainable, tape.functions = file.has_gradients, file.trainable, file.functions
    tape.dtype, tape.quantized = file.dtype, [_with_tensors(it, store) for it in file.quantized]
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


def damaged(folder: Path, reason: str) -> optap.OptapError:
    return optap.OptapError(
        f"The saved run in {folder} is damaged or incomplete: {reason}. Copy it again, or save it again."
    )


def _read(data: dict[str, Any], folder: Path) -> tuple[_File, TensorStore]:
    has_checksums = "crc32" in data or "tensors_crc32" in data  # the first release wrote none
    if has_checksums and data.pop("crc32") != _checksum(data):
        raise ValueError("it has changed since it was written")
    file = _converter().structure(data, _File)
    store = TensorStore.open(folder / TENSORS, file.files)
    if has_checksums and data["tensors_crc32"] != store.checksum():
        raise optap.OptapError(f"the files in {TENSORS}/ are not those that were saved with {TAPE}")
    # Every tensor is read now: later on, a check that fails to read one would take that for a finding.
    for number, value in enumerate(file.values):
        if number in store and ((tensor := store.get(number)).dtype, tensor.shape) != (
            value.dtype,
            value.shape,
        ):
            raise ValueError(f"value {number} has another type or shape than its tensor")
    numbers = [*file.example, *file.outputs.values(), *(value.root for value in file.values)]
    for call in file.calls:
        numbers += [
            *call.inputs,
            *call.outputs,
            *call.input_gradients.values(),
            *call.output_gradients.values(),
        ]
    if not all(0 <= number < len(file.values) for number in numbers):
        raise ValueError("it names a value that it does not have")
    if not all(it.call in it.steps and max(it.steps) < len(file.calls) for it in file.quantized):
        raise ValueError("a quantized layer names a call that it does not have")
    return file, store


def unexplained_zeros(tape: Tape, reference: Tape) -> bool:
    """Whether a file without checksums ends in zeros that the reference's tensors do not have in their place.

    An interrupted copy leaves such zeros, so a difference from that run proves nothing.
    """
    doubtful = [number for number in range(len(tape.values)) if tape.store.is_doubtful(number)]
    if not doubtful:
        return False
    theirs = dict(zip(tape.example, reference.example, strict=False))
    for results in filter(None, (tape.tapped, tape.untapped)):
        outputs = reference.tapped.outputs
        theirs |= {number: outputs[name] for name, number in results.outputs.items() if name in outputs}
    calls = {call.key: call for call in reference.calls}
    for call in tape.calls:
        if (other := calls.get(call.key)) is not None:
            theirs |= zip(call.inputs, other.inputs, strict=False)
            theirs |= zip(call.outputs, other.outputs, strict=False)
            for ours, others in (
                (call.input_gradients, other.input_gradients),
                (call.output_gradients, other.output_gradients),
            ):
                theirs |= {number: others[place] for place, number in ours.items() if place in others}

    def has_the_same_zeros(number: int) -> bool:
        if number not in theirs or not reference.store.has_plain(theirs[number]):
            return False
        ours, other = tape.store.get(number), reference.store.get(theirs[number]).cpu()
        if ours.shape != other.shape:
            return False
        # The last elements in the file are those that lie last in memory.
        order = sorted(range(ours.dim()), key=ours.stride().__getitem__, reverse=True)
        is_set, is_theirs_set = ((it.permute(order) != 0).flatten() for it in (ours, other))
        return not is_theirs_set[int(is_set.nonzero()[-1]) + 1 if is_set.any() else 0 :].any()

    return not all(map(has_the_same_zeros, doubtful))


def _with_tensors(layer: QuantizedLayer, store: TensorStore) -> QuantizedLayer:
    decoded, scale = f"decoded {layer.call}", f"input scale {layer.call}"
    weight = attrs.evolve(
        layer.weight,
        decode=partial(store.get, decoded) if decoded in store else None,
        input_scale=store.get(scale) if scale in store else None,
    )
    return attrs.evolve(layer, weight=weight)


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
