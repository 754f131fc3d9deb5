"""Read the format of a quantized weight from what it declares: dtypes, shapes and attributes.

No library is imported for that. Tensor subclasses are read by the names that torchao gives their parts.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch.nn import functional as F

from optap_plugins.analysis.comparison.formats import _torch
from optap_plugins.analysis.comparison.formats.declared import FLOAT_ELEMENTS, WHOLE, Blocks, DeclaredFormat

_SATURATED = 0.75  # the part of the blocks that must reach the end of a range, for it to count as declared


@attrs.frozen(eq=False)
class QuantizedWeight:
    """What is known of one quantized weight. Its format is for the shape that `matrix_shape` gives."""

    name: str
    shape: tuple[int, ...]
    format: DeclaredFormat | None
    """None if it could not be read."""
    activations: DeclaredFormat | None = None
    """The format to which the other operand is rounded, with a row for each token."""
    kind: str = ""
    """How it is stored, for a message."""
    decode: Callable[[], torch.Tensor] | None = None
    """Gives the numbers that it stands for. None where those are not at hand."""
    input_scale: torch.Tensor | None = None
    """What the other operand is multiplied by first, as in AWQ. The weight has been divided by it."""

    def describe(self, format: DeclaredFormat | None = None) -> str:
        """With another `format`, that is named for the weight, as where it is seen transposed."""
        format = format or self.format
        if self.activations is None:
            return str(format)
        return f"{format}, on activations in {str(self.activations).replace('per row', 'per token')}"


def matrix_shape(shape: Sequence[int], *, is_convolution: bool = False) -> tuple[int, int]:
    """A row is a filter of a convolution, and else runs along the last axis."""
    rows = shape[0] if is_convolution else math.prod(shape[:-1])
    return rows, math.prod(shape) // max(rows, 1)


def block_of(size: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """A block's rows and columns, as `DeclaredFormat` has them."""
    rows, columns = (WHOLE if it >= max(whole, 2) else it for it, whole in zip(size, shape, strict=True))
    return rows, columns


def element_of(dtype: object) -> str | None:
    """The name of the elements that a dtype, or a library's word for one, stands for."""
    name = str(dtype).removeprefix("torch.").replace("fp", "float")
    if found := re.fullmatch(r"q?u?int([2-8])(x2)?", name):
        return f"int{found[1]}"
    return next((it for it in FLOAT_ELEMENTS if name.startswith(it)), None)


def is_code_dtype(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype != torch.bool


def used_range(format: DeclaredFormat, codes: torch.Tensor, scales: torch.Tensor | None) -> DeclaredFormat:
    """For fewer bits that are kept in bytes: the format with the range that the blocks of `codes` fill.

    Scales that are too large also leave codes unused, but then the blocks do not end at one code.
    """
    lowest, highest = int(codes.min()), int(codes.max())
    bits = max(2, (highest - lowest).bit_length())
    is_floored = scales is not None and scales.numel() > 1 and bool(scales.min() == scales.max())
    if bits >= 8 or is_floored:
        return format
    blocks = Blocks(format, codes).values if format.block != (WHOLE, WHOLE) else codes.reshape(1, -1)
    low, high = blocks.amin(1), blocks.amax(1)
    half = 2 ** (bits - 1)
    start = 0 if lowest >= 0 else -half
    if lowest < start or highest >= start + 2 * half:
        return format
    is_full = (high == start + 2 * half - 1) | (low <= start + 1)
    return attrs.evolve(format, element=f"int{bits}") if is_full.float().mean() >= _SATURATED else format


def read_tensor(tensor: torch.Tensor, name: str, *, is_convolution: bool = False) -> QuantizedWeight | None:
    """For one of torch's quantized tensors, or a subclass that holds codes. None for any other tensor."""
    shape = () if tensor.is_nested else tuple(tensor.shape)
    if tensor.is_quantized:
        format = _torch_format(tensor, is_convolution)
        return QuantizedWeight(name, shape, format, None, str(tensor.dtype), tensor.dequantize)
    parts, attributes = _torch.parts_of(tensor)
    if not any(is_code_dtype(it.dtype) or it.dtype == torch.int32 for it in parts.values()):
        return None
    kind = type(tensor).__name__
    format = _subclass_format(shape, parts, attributes, is_convolution)
    is_known, activations = _activation_format(parts, attributes)
    if format is None or not is_known:
        return QuantizedWeight(name, shape, None, kind=kind)
    input_scale = parts.get("act_pre_scale")

    def probe() -> torch.Tensor:
        identity = torch.eye(shape[-1], dtype=tensor.dtype, device=tensor.device)
        weight = F.linear(identity, tensor).T
        return weight if input_scale is None else weight / input_scale

    decode = None
    if type(tensor).dequantize is not torch.Tensor.dequantize:
        decode = tensor.dequantize
    elif len(shape) == 2 and activations is None:
        decode = probe
    return QuantizedWeight(name, shape, format, activations, kind, decode, input_scale)


def _torch_format(tensor: torch.Tensor, is_convolution: bool) -> DeclaredFormat | None:
    if (element := element_of(tensor.dtype)) is None:
        return None
    if tensor.qscheme() == torch.per_tensor_affine:
        return DeclaredFormat(element, has_zero_points=tensor.q_zero_point() != 0)
    if tensor.q_per_channel_axis() != 0 or not (tensor.dim() == 2 or is_convolution):
        return None
    return DeclaredFormat(element, (1, WHOLE), bool(tensor.q_per_channel_zero_points().any()))


def _subclass_format(
    shape: tuple[int, ...], parts: dict[str, torch.Tensor], attributes: dict[str, Any], is_convolution: bool
) -> DeclaredFormat | None:
    codes = next((parts[it] for it in ("qdata", "int_data", "packed_weights") if it in parts), None)
    scales = next((parts[it] for it in ("scale", "scale_and_zero", "group_scale") if it in parts), None)
    size = attributes.get("block_size")
    if codes is None or len(shape) < 2 or not (scales is not None or "bit_width" in attributes):
        return None
    matrix = matrix_shape(shape, is_convolution=is_convolution)
    if isinstance(size, int):
        size = (1,) * (len(shape) - 1) + (size,)
    elif size is None and scales is not None and scales.numel() in (1, matrix[0]):
        size = shape if scales.numel() == 1 else (1, *shape[1:])
    if not isinstance(size, Sequence) or len(size) != len(shape):
        return None
    block = block_of(matrix_shape(size, is_convolution=is_convolution), matrix)
    declared = attributes.get("target_dtype") or attributes.get("elem_dtype")
    bits = attributes.get("bit_width") or 8 * codes.nbytes // math.prod(shape)
    if declared is not None or codes.is_floating_point():
        element = element_of(declared or codes.dtype)
    elif scales is not None and scales.dtype == torch.float8_e4m3fn:  # NVFP4 says no more than that
        element = "float4_e2m1" if bits == 4 else None
    else:
        element = element_of(f"int{bits - bool(attributes.get('reduce_range'))}")
    if element is None:
        return None
    zeros = next((parts[it] for it in ("zero_point", "scale_and_zero", "group_zero") if it in parts), None)
    kind = "float"
    if scales is not None and "e8m0" in str(scales.dtype):
        kind = "e8m0"
    elif scales is not None and scales.dtype == torch.float8_e4m3fn and "per_tensor_scale" not in parts:
        kind = "e4m3" if element == "float4_e2m1" else kind
    return DeclaredFormat(element, block, zeros is not None and bool(zeros.any()), kind)


def _activation_format(
    parts: dict[str, torch.Tensor], attributes: dict[str, Any]
) -> tuple[bool, DeclaredFormat | None]:
    """Whether the attributes say what becomes of the activations, and their format if they have one."""
    if word := attributes.get("activation_quantization") or attributes.get("act_mapping_type"):
        word = str(getattr(word, "value", word))
        is_known = word in ("int8_asym_per_token", "symmetric", "asymmetric")
        return is_known, DeclaredFormat("int8", (1, WHOLE), "asym" in word)
    if (options := attributes.get("act_quant_kwargs")) is None:
        return "activation_dtype" not in attributes or attributes["activation_dtype"] == torch.bfloat16, None
    if isinstance(size := getattr(options, "block_size", None), int):
        if (element := element_of(getattr(options, "elem_dtype", "float4_e2m1"))) is None:
            return False, None
        has_scale = getattr(options, "use_dynamic_per_tensor_scale", False) or "act_per_tensor_scale" in parts
        kind = "e8m0" if hasattr(options, "elem_dtype") else "float" if has_scale else "e4m3"
        return True, DeclaredFormat(element, (1, size), scales=kind)
    granularity = getattr(options, "granularity", None)
    size = getattr(granularity, "group_size", None) or getattr(granularity, "block_size", [None])[-1]
    blocks = {"PerTensor": (WHOLE, WHOLE), "PerRow": (1, WHOLE), "PerToken": (1, WHOLE)}
    block = blocks.get(type(granularity).__name__, (1, size) if size else None)
    element = element_of(
        getattr(options, "float8_dtype", "int7" if getattr(options, "reduce_range", 0) else "int8")
    )
    if block is None or element is None:
        return False, None
    format = DeclaredFormat(element, block, "ASYM" in str(getattr(options, "mapping_type", "")))
    return True, with_static_scale(format, parts["act_quant_scale"]) if "act_quant_scale" in parts else format


def with_static_scale(format: DeclaredFormat, scale: torch.Tensor) -> DeclaredFormat:
    element = FLOAT_ELEMENTS.get(format.element)
    largest = element.largest if element else 2 ** (int(format.element.removeprefix("int")) - 1)
    return attrs.evolve(format, block=(WHOLE, WHOLE), static_range=largest * float(scale.float().max()))


def read_packed(op: str, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> QuantizedWeight | None:
    """For a call of torch.ao's modules, which pass their weights as opaque objects. None for any other."""
    flat = [it for arg in args for it in (arg if isinstance(arg, list | tuple) else [arg])]
    packed = next((it for it in flat if isinstance(it, torch.ScriptObject)), None)
    if packed is None or "quantized" not in op:
        return None
    op = op.removeprefix("quantized::")
    if op == "linear_dynamic_fp16":
        shape = tuple(_torch.unpack(op, packed).shape)
        half = DeclaredFormat("float16", scales="none")
        return QuantizedWeight(name, shape, half, None, op, lambda: _torch.unpack(op, packed))
    if op != "linear_dynamic" and not op.startswith("embedding"):
        return QuantizedWeight(name, (), None, kind=f"the packed weights of {op}")
    weight = read_tensor(_torch.unpack(op, packed), name)
    assert weight is not None
    # The unpacked tensor is a copy, which is not kept.
    weight = attrs.evolve(weight, decode=lambda: _torch.decode(op, packed))
    if op != "linear_dynamic":
        return weight
    is_reduced = kwargs.get("reduce_range", args[2] if len(args) > 2 else False)
    return attrs.evolve(
        weight, activations=DeclaredFormat("int7" if is_reduced else "int8", has_zero_points=True)
    )
