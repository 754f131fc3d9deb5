"""An ONNX file as the candidate of `compare`. Only this module of its package imports without ``onnx``."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import attrs

import optap
from optap_plugins.backends.onnx_graph import OnnxBackend

if TYPE_CHECKING:
    from optap_plugins.analysis.comparison.onnx_file.graph import Graph


def is_onnx_path(candidate: object) -> TypeGuard[str | os.PathLike[str]]:
    if not isinstance(candidate, str | os.PathLike):
        return False
    path = Path(candidate).expanduser()
    return path.suffix.lower() == ".onnx" and not path.is_dir()


@attrs.frozen(eq=False)
class OnnxFile:
    """A file that has been read, and the backend that is to run it."""

    path: Path
    graph: "Graph"
    backend: OnnxBackend
    backend_name: str

    @classmethod
    def open(cls, path: str | os.PathLike[str], backend: Any, options: Mapping[str, Any] | None) -> Self:
        """The default backend is ONNX Runtime."""
        backend = "onnxruntime" if backend is None else backend
        if isinstance(backend, str):
            name, made = backend, optap.plugins.create("backend", backend, **(options or {}))
        elif options or isinstance(backend, type):
            raise optap.ConfigError(
                f"Give the backend as a name with its options, or as an instance; not {backend!r}."
            )
        else:
            name, made = type(backend).__name__.lower(), backend
        if not isinstance(made, OnnxBackend):
            raise optap.ConfigError(f"The backend {name!r} does not read ONNX. Use onnxruntime or openvino.")
        # By now the backend has found onnx, or has said how to install it.
        from optap_plugins.analysis.comparison.onnx_file.reading import read_graph

        return cls(path := Path(path).expanduser(), read_graph(path), made, name)
