"""Digests of what a compilation depends on: code, settings and weights."""

import enum
import hashlib
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from optap.runtime import Descriptor

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)
_DEPTH = 4


def digest(*items: object) -> str:
    return hashlib.sha256(repr(items).encode(errors="backslashreplace")).hexdigest()


def tensor_digest(tensor: torch.Tensor) -> str:
    if tensor.is_meta or tensor.is_quantized or tensor.layout is not torch.strided:
        return repr(tensor)
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
    data = flat.clone(memory_format=torch.contiguous_format) if flat.numel() < 2 else flat
    content = hashlib.sha256(data.view(torch.uint8).numpy().data).hexdigest() if flat.numel() else ""
    return f"{tensor.dtype}{tuple(tensor.shape)}{content}"


def weights_digest(weights: Sequence[Descriptor]) -> str:
    def content(weight: Descriptor) -> object:
        if weight.offline or not weight.parts():
            return weight.shape, id(weight.owner) if weight.owner is not None else None
        return [tensor_digest(part.to_tensor()) for part in weight.parts()]

    return digest(*((weight.name, content(weight)) for weight in weights))


def _code(code: types.CodeType) -> object:
    constants = [
        _code(it)
        if isinstance(it, types.CodeType)
        else sorted(map(repr, it))
        if isinstance(it, frozenset)
        else it
        for it in code.co_consts
    ]
    return code.co_code, code.co_names, constants


def class_digest(kinds: Iterable[type]) -> str:
    """The bytecode of classes, and the files that define them, where their helper functions mostly are."""
    bases = dict.fromkeys(base for kind in kinds for base in kind.__mro__)
    code: list[object] = []
    files: dict[str, None] = {}
    for base in bases:
        code.append(f"{base.__module__}.{base.__qualname__}")
        if base.__module__.partition(".")[0] in ("torch", "builtins"):
            continue
        for name, member in vars(base).items():
            if isinstance(member, PLAIN):
                code.append((name, member))
            elif callable(member) and isinstance(function := inspect.unwrap(member), types.FunctionType):
                code.append((name, _code(function.__code__)))
                files[function.__code__.co_filename] = None
    sources = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files if Path(file).is_file()]
    return digest(code, sources)


def settings(value: Any, depth: int = _DEPTH) -> object:
    """The plain data in `value`, in a form that is the same in every process."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, torch.Tensor):
        return tensor_digest(value)
    if isinstance(value, types.FunctionType):
        return _code(value.__code__)
    if not depth or isinstance(value, torch.nn.Module | types.ModuleType | type):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, Mapping):
        return [(settings(key, 1), settings(it, depth - 1)) for key, it in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        found = [settings(it, depth - 1) for it in value]
        return found if isinstance(value, list | tuple) else sorted(map(repr, found))
    return type(value).__qualname__, settings(getattr(value, "__dict__", None), depth - 1)


class FingerprintMode(TorchFunctionMode):
    """Lists the operators of one forward with their arguments, for the fingerprint of a `Compilation`.

    This sees what reading the code cannot: the effect of globals, closures and functions in other files.
    """

    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[object] = []
        self.constants: list[torch.Tensor] = []  # neither inputs, nor weights, nor computed from them
        self._numbers: dict[int, tuple[int, weakref.ref[torch.Tensor]]] = {}
        self._count = 0
        for tensor in known:
            self._number(tensor)

    def _number(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._count += 1
            self._numbers[id(value)] = self._count, weakref.ref(value)
        elif isinstance(value, list | tuple):
            for item in value:
                self._number(item)

    def _argument(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            number, reference = self._numbers.get(id(value), (0, None))
            if reference and reference() is value:
                return f"%{number}"
            self._number(value)
            try:
                content = tensor_digest(value)
            except (RuntimeError, TypeError):  # a wrapper without memory, as vmap makes them
                return tuple(value.shape)
            self.constants.append(value)
            return content
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, slice):
            return self._argument(("slice", value.start, value.stop, value.step))
        return value.tobytes() if hasattr(value, "tobytes") else settings(value, 1)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(getattr(func, "__self__", None), "__name__", ""), getattr(func, "__name__", "")
        self.calls.append((name, self._argument(args), self._argument(list(kwargs.items()))))
        result = func(*args, **kwargs)
        self._number(result)
        return result
