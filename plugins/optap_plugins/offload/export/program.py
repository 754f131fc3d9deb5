"""Export a module with torch.export, and learn for which shapes the exported program is right."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from optap import OptapError
from optap_plugins.offload._torch import size_conditions, size_formula
from optap_plugins.offload.batching.axes import Axis, Shapes, reshaped, shapes_of
from optap_plugins.offload.batching.probes import first_difference
from optap_plugins.offload.export.formulas import Formulas, to_formula
from optap_plugins.offload.export.weights import memory_of
from optap_plugins.offload.flattening.flat_module import FlatModule, Parts, plain_torch, result_leaves
from optap_plugins.offload.flattening.values import Leaf, Spec, part_names


class _ExportRoot(torch.nn.Module):
    """The module that `export` gives to torch.export. It appends the spec of each result to `results`."""

    def __init__(self, flat: FlatModule, results: list[Spec]) -> None:
        super().__init__()
        self.module = flat.module
        self.flat, self.keep = flat, results.append

    def forward(self, *parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The call goes through self.module, as only then does export learn the paths of shared modules.
        spec, outputs = attrs.evolve(self.flat, module=self.module)(parts)
        self.keep(spec)
        return tuple(outputs)


def export(
    flat: FlatModule, parts: Parts, varying: Sequence[Axis], result: Spec, trials: Sequence[Shapes]
) -> tuple[torch.export.ExportedProgram, Formulas]:
    """The exported program, in which the sizes of the `varying` axes are symbols, and its formulas.

    torch assumes that no varying size is 1. `trials` are shapes with such sizes, at which the program is
    checked against the module.
    """
    name = type(flat.module).__name__
    # First in PyTorch, so that a call that the module itself rejects fails with the module's own error.
    if flat.isolated().probe(parts)[0] != result:
        raise OptapError(f"The structure of {name}'s result changes with the sizes or values of its inputs.")
    axes = tuple({axis: torch.export.Dim.AUTO for i, axis in varying if i == n} for n in range(len(parts)))
    results: list[Spec] = []
    try:
        with (
            warnings.catch_warnings(),
            plain_torch(parts),
            _exportable_types([*flat.leaves, *result_leaves(result)]),
        ):
            # A forward may assign attributes, as nn.LSTM does. That is harmless on the scratch copy.
            warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
            root = _ExportRoot(flat.isolated(), results)
            shapes = (axes,) if parts else None
            program = torch.export.export(root, tuple(parts), dynamic_shapes=shapes, strict=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or repr(error)
        raise OptapError(
            f"torch.export cannot export {name}: {reason}\n"
            "Offload a submodule that avoids this, or use a backend that needs no export."
        ) from error
    if part_names(result_leaves(results[-1])) != part_names(result_leaves(result)):
        raise OptapError(f"{name} returns other values when it is exported than when it runs.")
    formulas = _formulas(program, parts)
    if trials := [it for it in dict.fromkeys(trials) if formulas.ones_in(it) and formulas.holds_for(it)]:
        scratch, exported = flat.isolated(), program.module(check_guards=False)
        right = [it for it in trials if _agrees(scratch, exported, formulas, reshaped(parts, it))]
        formulas = attrs.evolve(formulas, ones=[formulas.ones_in(it) for it in right])
    return program, formulas


@contextlib.contextmanager
def _exportable_types(named: Sequence[tuple[str, Leaf]]) -> Iterator[None]:
    """Let dtype plugins whose values torch cannot export substitute others during the export."""
    with contextlib.ExitStack() as stack:
        for plugin in {type(leaf.value_type): leaf.value_type for _, leaf in named}.values():
            if exporting := getattr(plugin, "exporting", None):
                stack.enter_context(exporting())
        yield


def _formulas(program: torch.export.ExportedProgram, parts: Parts) -> Formulas:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs: list[Any] = [values[str(name)] for name in program.graph_signature.user_inputs]
    outputs: list[Any] = [values[str(name)] for name in program.graph_signature.user_outputs]
    symbolic = [size for value in inputs for size in value.shape if isinstance(size, torch.SymInt)]

    def of(tensors: list[torch.Tensor]) -> list[list[Any]]:
        return [[to_formula(size_formula(size)) for size in tensor.shape] for tensor in tensors]

    conditions = [to_formula(it) for it in size_conditions(symbolic[0])] if symbolic else []
    # A weight that the forward reaches by a detour, such as a closure, is exported as a constant.
    weights = {memory_of(it) for it in program.state_dict.values()}
    constants = [it for it in program.constants.values() if isinstance(it, torch.Tensor)]
    copies_weights = any(isinstance(it, torch.nn.Parameter) or memory_of(it) in weights for it in constants)
    return Formulas(
        list(map(list, shapes_of(parts))), of(inputs), of(outputs), conditions, [], copies_weights
    )


def _agrees(flat: FlatModule, exported: torch.nn.Module, formulas: Formulas, parts: Parts) -> bool:
    """Whether the exported program and its formulas give what the module gives for `parts`."""
    try:
        expected = flat.probe(parts)[1]
        with plain_torch(parts):
            got = exported(*parts)
        inferred = formulas.output_shapes(shapes_of(parts))
        return first_difference(got, expected) is None and inferred in (None, shapes_of(expected))
    except Exception:
        return False
