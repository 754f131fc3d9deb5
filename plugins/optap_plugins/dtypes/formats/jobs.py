"""Describe a built-in format to the kernel plugins."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import attrs
import torch

from optap_plugins.kernels import FormatJob, Kernel, Kernels

_NAMES = {
    "Fp8E4M3": "fp8_e4m3",
    "Fp8E5M2": "fp8_e5m2",
    "Int8": "int8",
    "Int4": "int4",
    "Float": "float",
    "MxFp8E4M3": "mxfp8_e4m3",
    "MxFp8E5M2": "mxfp8_e5m2",
    "MxFp6E2M3": "mxfp6_e2m3",
    "MxFp6E3M2": "mxfp6_e3m2",
    "MxFp4": "mxfp4",
    "MxInt8": "mxint8",
    "NvFp4": "nvfp4",
}


def _options(cls: type) -> list["attrs.Attribute[Any]"]:
    return [field for field in attrs.fields(cls) if field.init]


def _default(field: "attrs.Attribute[Any]", format: object) -> object:
    default: Any = field.default
    if not hasattr(default, "factory"):
        return default
    return default.factory(format) if default.takes_self else default.factory()


@functools.cache
def _option_reader(cls: type) -> Callable[[Any], Any] | None:
    """None for a third party's format. Even a subclass of a built-in one may round in another way."""
    if cls.__module__.rpartition(".")[0] != __package__ or cls.__name__ not in _NAMES:
        return None
    return operator.attrgetter(*(field.name for field in _options(cls)))


def job_of(format: Any, kind: type[FormatJob]) -> FormatJob | None:
    """None where the result depends on more than the tensor: on a seed, or on earlier steps."""
    cls = type(format)
    options = {field.name: getattr(format, field.name) for field in _options(cls)}
    if options["rounding"] != "nearest" or options.get("scaling") == "delayed":
        return None
    changed = frozenset(one.name for one in _options(cls) if options[one.name] != _default(one, format))
    return kind(_NAMES[cls.__name__], format.element_range, options, changed)


def kernel_for(format: Any, kind: type[FormatJob], tensor: torch.Tensor) -> Kernel | None:
    """The kernel that does the job `kind` for this format and tensor, if there is one."""
    kernels: Kernels | None = getattr(format, "_kernels", None)  # An old pickle has none.
    cls: Any = type(format)
    if not kernels or (read := _option_reader(cls)) is None or format.rounding != "nearest":
        return None
    # The options are part of the key, because they can be assigned to.
    key: Any = (kind, read(format))
    return kernels.find(tensor, key, lambda: job_of(format, kind))
