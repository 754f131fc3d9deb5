"""Number formats: what a dtype plugin defines to be one, and the round trip through it."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import attrs
import torch
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import handle_torch_function, has_torch_function_unary

from optap._errors import ConfigError, OptapError, PluginError
from optap._pickles import loads_old_fields
from optap._torch import is_transformed
from optap.plugins import _catalog
from optap.plugins._coerce import build, check_options
from optap.runtime._elements import ElementType
from optap.runtime._hadamard import hadamard_transform

_PLAIN = {str, int, float, bool, type(None)}


class NumberFormat(Protocol):
    """What a ``dtype`` plugin defines to be a number format: `round_trip`, and optionally

    - ``encode(tensor) -> Encoded``, whose ``decode()`` equals `round_trip` bit for bit;
    - ``bits``, the bits for each element, block scales included;
    - ``element_range``, an `ElementRange`;
    - ``seeded(seed)``, if it rounds at random: the same format, with draws that `seed` fixes.
      It returns itself when its options make it deterministic;
    - ``end_step()``, ``state_dict()`` and ``load_state_dict(state)``, if it learns from the tensors
      that it sees. Each site then gets a deep copy. What it learns counts from the next `end_step`.
    """

    def round_trip(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new tensor of the same shape and dtype, rounded. Blocks and rows run along the last axis.

        `tensor` is detached and has elements. It may have any strides, and must stay as it is.
        """


@attrs.frozen
class ElementRange:
    """The magnitudes that one element of a format can have, before scaling. Statistics of underflow read it.

    For integers, `smallest_normal` and `smallest_subnormal` are both the distance between two neighbours.
    """

    largest: float
    smallest_normal: float
    smallest_subnormal: float


@loads_old_fields()
@attrs.frozen(eq=False)
class Encoded:
    """A tensor as a format stores it. An element is ``(value - zero_point) * (scale * tensor_scale)``.

    `codes` has the tensor's shape. A code's value is the code itself, or its entry in `codebook`.
    `block` is the size of a block along each of the last axes, and `scales` and `zero_points` have one
    entry for each block. Without `block`, they have one for the tensor.
    """

    codes: torch.Tensor
    scales: torch.Tensor | None = None
    block: tuple[int, ...] | None = attrs.field(default=None, kw_only=True)
    zero_points: torch.Tensor | None = attrs.field(default=None, kw_only=True)
    tensor_scale: torch.Tensor | None = attrs.field(default=None, kw_only=True)
    codebook: torch.Tensor | None = attrs.field(default=None, kw_only=True)
    nans: torch.Tensor | None = attrs.field(default=None, kw_only=True)
    """Where the tensor is NaN, for a format that has no code for it."""
    packed_as: ElementType | None = attrs.field(default=None, kw_only=True)
    """For codes of under 8 bits, the element type that a descriptor packs them into."""
    dtype: torch.dtype = attrs.field(default=torch.float32, kw_only=True)
    """The dtype that `decode` gives."""
    hadamard_signs: torch.Tensor | None = attrs.field(default=None, kw_only=True)
    """If the codes hold the tensor's random Hadamard transform, which `decode` undoes: its signs."""

    def block_scales(self) -> torch.Tensor | None:
        """The dequantizing scale of each block in float32, with `tensor_scale` in it."""
        if self.scales is None:
            return self.tensor_scale
        return self.scales.float() if self.tensor_scale is None else self.scales.float() * self.tensor_scale

    def spread(self, per_block: torch.Tensor) -> torch.Tensor:
        """Repeat one value for each block, so that the result broadcasts against `codes`."""
        for axis, size in enumerate(self.block or (), start=-len(self.block or ())):
            if per_block.dim() and per_block.shape[axis] > 1:
                per_block = per_block.repeat_interleave(size, axis).narrow(axis, 0, self.codes.shape[axis])
        return per_block

    def decode(self) -> torch.Tensor:
        """The real values. Scaling never takes one beyond the finite range of `dtype`."""
        if self.codebook is None:
            values = self.codes.to(torch.float32, copy=True)
        else:
            flat = self.codebook.float().index_select(0, self.codes.reshape(-1).int())
            values = flat.view(self.codes.shape)
        if self.zero_points is not None:
            values -= self.spread(self.zero_points)
        if (scales := self.block_scales()) is not None:
            # A transformed value may lie beyond `dtype`, and still come back within it.
            limit = _largest(self.dtype if self.hadamard_signs is None else torch.float32)
            values.mul_(self.spread(scales)).clamp_(-limit, limit)
        if self.nans is not None:
            values.masked_fill_(self.nans, torch.nan)
        if self.hadamard_signs is not None:
            limit = _largest(self.dtype)
            values = hadamard_transform(values, self.hadamard_signs, inverse=True).clamp_(-limit, limit)
        return values.to(self.dtype)


def _largest(dtype: torch.dtype) -> float:
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


@functools.lru_cache(maxsize=256, typed=True)
def _maker(name: str, revision: object, /, **options: Any) -> Callable[[], Any]:
    factory = _catalog.get("dtype", name)
    checked = check_options(factory, name, options)
    made = build(factory, name, checked)
    return functools.partial(factory, **checked) if hasattr(made, "end_step") else lambda: made


def _create(name: str, options: dict[str, Any]) -> Any:
    # A look-up costs as much as rounding a small tensor, so its result stands until the plugins change.
    revision = _catalog.revision()
    if revision is None or (options and not set(map(type, options.values())) <= _PLAIN):
        return _catalog.create("dtype", name, **options)
    return _maker(name, revision, **options)()


def _round_trip(tensor: torch.Tensor, format: NumberFormat) -> torch.Tensor:
    result = format.round_trip(tensor) if tensor.numel() else tensor
    if not isinstance(result, torch.Tensor) or result.shape != tensor.shape:
        found = f"shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else repr(result)
        raise PluginError(
            f"{type(format).__name__}.round_trip must return a tensor of shape {tuple(tensor.shape)}, "
            f"not {found}."
        )
    if result is tensor or result.dtype != tensor.dtype:
        return result.to(tensor.dtype, copy=True)
    return result


class _StraightThrough(torch.autograd.Function):
    """The round trip for `fake_quantize` under autograd: its gradient is that of the identity."""

    @staticmethod
    def forward(tensor: torch.Tensor, format: NumberFormat) -> torch.Tensor:
        # Autograd refuses in-place ops on a view that a Function returns.
        return _round_trip(tensor.detach(), format).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: None) -> torch.Tensor:
        return tangent.clone()

    @staticmethod
    def vmap(info: Any, axes: Any, tensor: torch.Tensor, format: NumberFormat) -> tuple[torch.Tensor, int]:
        # Each sample has scales of its own, as if it had come alone.
        return torch.stack([fake_quantize(sample, format) for sample in tensor.unbind(axes[0])]), 0


def fake_quantize(tensor: torch.Tensor, format: str | NumberFormat, **options: Any) -> torch.Tensor:
    """Round `tensor` through a number format and back. The gradient passes straight through.

    `format` is a name, with its `options`, or a format made by ``optap.plugins.create("dtype", name)``.
    Blocks and rows run along the last axis. The result is a new tensor of the same shape and dtype.
    """
    if not isinstance(tensor, torch.Tensor):
        raise OptapError(f"fake_quantize rounds a tensor, not {type(tensor).__name__}.")
    if has_torch_function_unary(tensor):
        # One operator to a tracer, whatever the format runs inside.
        result: torch.Tensor = handle_torch_function(fake_quantize, (tensor,), tensor, format, **options)
        return result
    if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout if tensor.is_floating_point() else tensor.dtype
        raise OptapError(f"fake_quantize rounds dense floating-point tensors, and this one is {kind}.")
    if hasattr(tensor, "placements"):
        raise OptapError(
            "fake_quantize cannot tell whether a DTensor's shards share scales. Use the fake_quant feature, "
            "which can; or round full_tensor(), or to_local() for scales of each shard's own."
        )
    if options and not isinstance(format, str):
        raise ConfigError(f"Options ({', '.join(options)}) go with a format's name, not with {format!r}.")
    made = _create(format, options) if isinstance(format, str) else format
    if not hasattr(made, "round_trip") or isinstance(made, type):
        raise ConfigError(f"{format!r} is no number format. Give a name, such as one of `optap plugins`.")
    if tensor.requires_grad or is_transformed() or unpack_dual(tensor).tangent is not None:
        result = _StraightThrough.apply(tensor, made)  # type: ignore[no-untyped-call]
        return result
    return _round_trip(tensor, made)
