"""The text of a script, from a `Repro` and its tensors."""

import re
import textwrap
from collections.abc import Mapping

import torch

from optap_plugins.repro.literals import comment, literal
from optap_plugins.repro.program import Input, Program, Repro

FIRST_LINE = (
    '"""Reproduces a numerical fault. It exits with 1 while that is there, with 0 once it is gone."""'
)
FAULTY, HEALTHY = "The fault is there.", "The fault is gone."

ERROR = '''def error_of(got, expected):
    """For each element, |got - expected| / (|expected| + a typical |expected|)."""
    if got.shape != expected.shape:
        return torch.tensor([math.inf])
    wide = torch.complex128 if got.is_complex() or expected.is_complex() else torch.float64
    got, expected = (it.detach().cpu().to(wide).flatten() for it in (got, expected))
    size = expected.abs()
    typical = size[size < 6e4].mean().nan_to_num()  # without the constants of masks
    error = ((got - expected).abs() / (size + typical)).nan_to_num(math.inf, math.inf)
    return error.masked_fill((got == expected) | (got.isnan() & expected.isnan()), 0)'''

_SHOW = '''def show(name, tensor, place):
    """Print a few elements, from that place on."""
    elements = ", ".join(f"{it:.9g}" for it in tensor.detach().flatten()[place : place + 6].tolist())
    print(f"{name:9} {tensor.dtype} {list(tensor.shape)}, from element {place}: {elements}")'''

_COMPARE = """def is_faulty(tensors):
    found = False
    for right, result in zip(expected(tensors), got(tensors), strict=True):
        errors = torch.cat([error_of(result, right), torch.zeros(1)])
        error, place = errors.max().item(), errors.argmax().item()
        show("expected:", right, place)
        show("got:", result, place)
        print(f"largest relative error: {error:.2g}, tolerance: {TOLERANCE}")
        found |= error > TOLERANCE
    return found"""

_FINITE = """def is_faulty(tensors):
    found = False
    for result in got(tensors):
        wrong = is_wrong(result).flatten()
        print("expected: no element is {words}")
        show("got:", result, int(wrong.int().argmax()) if wrong.any() else 0)
        print(f"{{int(wrong.sum())}} of {{len(wrong)}} elements are {words}")
        found |= bool(wrong.any())
    return found"""

_MAIN = f"""if __name__ == "__main__":
    try:
        faulty = is_faulty(load_file(data := Path(__file__).with_suffix(".safetensors")))
        if zlib.crc32(data.read_bytes()) != CHECKSUM:
            print(f"{{data.name}} has been changed or damaged since this script was written.")
    except Exception:
        traceback.print_exc()
        sys.exit(2)  # not 1, which means that the fault is there
    print("{FAULTY}" if faulty else "{HEALTHY}")
    sys.exit(int(faulty))"""

# Python exits with 1 on an error that nothing catches, so a missing package would pass for the fault.
_GUARDED = """import sys
import traceback

try:
{}
except Exception:
    traceback.print_exc()
    sys.exit(2)"""

# For names that any program may use, the import that a script needs if it does.
_IMPORTS = {name: f"import {name}" for name in ("contextlib", "math", "operator")}
_IMPORTS["F"] = "import torch.nn.functional as F"


def stored_form(tensor: torch.Tensor) -> tuple[torch.Tensor, str]:
    """The tensor as the file has it, and an expression with ``{}`` that makes the tensor from that.

    The order of the axes in memory decides which kernel runs, and safetensors does not keep it.
    """
    expression = "{}"
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
    is_permuted = not tensor.is_contiguous() and 0 not in tensor.stride() and order != sorted(order)
    if is_permuted:
        tensor = tensor.permute(order)
    if tensor.is_complex():
        tensor, expression = torch.view_as_real(tensor.resolve_conj()), "torch.view_as_complex({})"
    if is_permuted:
        expression += f".permute{literal(tuple(order.index(axis) for axis in range(len(order))))}"
    return tensor, expression


def _load(given: Input, tensor: torch.Tensor) -> str:
    expression = stored_form(tensor)[1].format(f"tensors[{literal(given.key)}]")
    changes = [literal(given.device)] * (given.device != "cpu") + [literal(given.dtype)] * (
        given.dtype != tensor.dtype
    )
    # A copy in any case, as an operator may write to it.
    copy = f".to({', '.join(changes)})" if changes else ".clone()"
    note = f"{list(tensor.shape)} {given.comment}"
    return f"{given.name} = {expression}{copy}  {comment(note)}"


def definitions(programs: Mapping[str, Program], tensors: Mapping[str, torch.Tensor], *more: str) -> str:
    """The imports, a function of each name for the `programs`, and then the blocks `more`."""
    sources = {name: program.source() for name, program in programs.items()}
    blocks = list(dict.fromkeys(it for source in sources.values() for it in source.definitions))
    functions = []
    for name, program in programs.items():
        loads = dict.fromkeys(_load(it, tensors[it.key]) for it in program.inputs)
        lines = [line and f"    {line}" for line in (*loads, *sources[name].body)]
        functions.append("\n".join([f"def {name}(tensors):", *lines]))
    code = "\n\n\n".join([*functions, *blocks, *more])
    imports = {it for source in sources.values() for it in source.imports} | {"import torch"}
    imports |= {line for name, line in _IMPORTS.items() if re.search(rf"(?<![\w.]){name}\.", code)}
    if is_script := _MAIN in more:
        imports |= {"import zlib", "from pathlib import Path", "from safetensors.torch import load_file"}
    head = "\n".join(sorted(imports, key=lambda it: (it.startswith("from"), it)))
    return (_GUARDED.format(textwrap.indent(head, "    ")) if is_script else head) + "\n\n\n" + code


def measure(repro: Repro) -> str:
    """The function by which a script tells wrong elements: ``error_of``, or ``is_wrong`` for a NaN."""
    if repro.expected is not None:
        return ERROR
    return f"def is_wrong(result):\n    return result.is{repro.nonfinite}()"


def script_of(repro: Repro, tensors: Mapping[str, torch.Tensor], tolerance: float, checksum: int) -> str:
    if repro.expected is None:
        programs = {"got": repro.got}
        check = [_FINITE.format(words="NaN" if repro.nonfinite == "nan" else "infinite")]
    else:
        programs = {"expected": repro.expected, "got": repro.got}
        check = [f"TOLERANCE = {literal(tolerance)}", _COMPARE]
    # Python looks for an encoding in comments on the first two lines, so no note stands there.
    head = [FIRST_LINE, "", *map(comment, repro.notes), comment(f"Seen with torch {torch.__version__}."), ""]
    return "\n".join(
        [
            *head,
            definitions(programs, tensors, measure(repro), _SHOW, *check, f"CHECKSUM = {checksum}", _MAIN),
            "",
        ]
    )
