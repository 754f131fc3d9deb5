"""Values whose layout only their maker knows, such as a kernel library's packed weights."""

from typing import Any

import attrs
import torch

from optap.runtime import Descriptor, ElementType

__all__ = ["Opaque"]


@attrs.frozen(eq=False)
class Opaque:
    """Marks `payload` as a value to hand over untouched. Backends tell such values apart by `kind`."""

    payload: Any
    kind: str = ""
    shape: tuple[int, ...] = ()


@attrs.frozen
class External:
    """`Opaque` values and TorchScript objects. The descriptor's `owner` is the value itself."""

    def describe_value(self, value: Any, name: str) -> Descriptor | None:
        if not isinstance(value, Opaque | torch.ScriptObject):
            return None
        shape = tuple(value.shape) if isinstance(value, Opaque) else ()
        return Descriptor(name, ElementType.OPAQUE, shape, (0,) * len(shape), owner=value, value_type=self)

    def restore_value(self, descriptor: Descriptor) -> Any:
        return descriptor.owner
