"""Have a backend write what it has compiled, under the names of the module's arguments and results."""

import itertools
from pathlib import Path

from optap import OptapError
from optap.provisional import warn
from optap_plugins.offload.batching.axes import Shapes, reshaped, with_size
from optap_plugins.offload.bound_executable import BoundExecutable
from optap_plugins.offload.export.compilation import Compilation
from optap_plugins.offload.export.formulas import Formulas
from optap_plugins.offload.export.sharing import as_backend_errors

_LARGEST = 4097  # the size up to which a saved graph's conditions are looked at


def save(compilation: Compilation, bound: BoundExecutable, shapes: Shapes, path: Path) -> None:
    """`bound` is the executable for inputs of `shapes`."""
    backend, axes = compilation.options.backend_name, compilation.input_axes
    if not hasattr(bound.executable, "save"):
        raise OptapError(
            f"The backend {backend} has no file format. Offload to one that has, as onnxruntime."
        )
    if path.is_dir():
        raise OptapError(f"{path} is a folder. Name the file.")
    names = dict.fromkeys(axes.batch, "batch") | dict.fromkeys(axes.seq, "sequence")
    with as_backend_errors(compilation.options, f"save {compilation.name}"):
        bound.executable.save(
            path, compilation.weights.descriptors, compilation.input_names, compilation.output_names, names
        )
    if bound.formulas is not None and compilation.options.backend.dynamic_shapes:
        _warn_of_other_paths(compilation, bound.formulas, shapes, path)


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
                    f"{path} takes any {name}, and may be wrong at {size} and others, where "
                    f"{compilation.name} takes another path. For those, pass such a call to save."
                )
                break
