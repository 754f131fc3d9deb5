"""Have a backend write what it has compiled, under the names of the module's arguments and results."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from optap import OptapError
from optap.provisional import warn
from optap_plugins.offload.batching.axes import Axis, Shapes, reshaped, shapes_of, size_on, with_size
from optap_plugins.offload.bound_executable import BoundExecutable
from optap_plugins.offload.export.compilation import Compilation
from optap_plugins.offload.export.formulas import Formulas
from optap_plugins.offload.export.sharing import as_backend_errors

_LARGEST = 4097  # the size up to which a saved graph's conditions are looked at
_MOST_TRIALS = 32


def save(compilation: Compilation, bound: BoundExecutable, shapes: Shapes, path: Path) -> None:
    """`bound` is the executable for inputs of `shapes`."""
    backend, axes = compilation.options.backend_name, compilation.input_axes
    if not hasattr(bound.executable, "save"):
        raise OptapError(
            f"The backend {backend} has no file format. Offload to one that has, as onnxruntime."
        )
    if path.is_dir():
        raise OptapError(f"{path} is a folder. Name the file.")
    names = {
        axis: f"{name}_{number}" if number > 1 else name
        for name, each in (("batch", axes.batch), ("sequence", axes.seq))
        for number, group in enumerate(_independent(compilation, bound.formulas, each), start=1)
        for axis in group
    }
    with as_backend_errors(compilation.options, f"save {compilation.name}"):
        bound.executable.save(
            path, compilation.weights.descriptors, compilation.input_names, compilation.output_names, names
        )
    if bound.formulas is not None and compilation.options.backend.dynamic_shapes:
        _warn_of_other_paths(compilation, bound.formulas, shapes, path)


def _independent(
    compilation: Compilation, formulas: Formulas | None, axes: Sequence[Axis]
) -> list[list[Axis]]:
    """`axes`, in groups that must have one size. A runtime relies on it that axes of one name do.

    The example has them all at one size, which may be chance, as with an encoder's and a decoder's length.
    """
    if formulas is None or not axes:
        return [list(axes)]
    by_symbol: dict[str, list[Axis]] = {}
    for index, axis in axes:
        by_symbol.setdefault(str(formulas.inputs[index][axis]), []).append((index, axis))
    shapes = shapes_of(compilation.example)
    size = max(size_on(shapes, axes), 3)  # a size of 1 would broadcast

    def runs_with_shorter(shorter: Sequence[Axis]) -> bool:
        sizes = with_size(with_size(shapes, axes, size), shorter, size - 1)
        return not compilation.rejects(reshaped(compilation.example, sizes))

    _, *others = by_symbol.values()
    subsets = (it for count in range(len(others)) for it in itertools.combinations(others, count + 1))
    rest, groups = list(axes), []
    for subset in itertools.islice(subsets, _MOST_TRIALS):
        group = list(itertools.chain(*subset))
        remaining = [axis for axis in rest if axis not in group]
        if set(group) <= set(rest) and runs_with_shorter(group) and runs_with_shorter(remaining):
            groups.append(group)
            rest = remaining
    return [rest, *groups]


def _warn_of_other_paths(compilation: Compilation, formulas: Formulas, shapes: Shapes, path: Path) -> None:
    """An offloaded module exports again for a size at which its graph would be wrong, and a file cannot."""
    for name, axes in (("batch size", compilation.input_axes.batch), ("length", compilation.input_axes.seq)):
        varying = [it for it in axes if it in formulas.varying()]
        sizes = {size: with_size(shapes, varying, size) for size in range(1, _LARGEST + 1)} if varying else {}
        excluded = (size for size, it in sizes.items() if not formulas.admits(it))
        for size in itertools.islice(excluded, 2):
            # Beyond its last position, say, the module itself fails.
            if not compilation.rejects(reshaped(compilation.example, sizes[size])):
                warn(
                    f"{path.name} takes any {name}, and may be wrong at {size} and others, where "
                    f"{compilation.name} takes another path. Those need a file that is made from such a call."
                )
                break
