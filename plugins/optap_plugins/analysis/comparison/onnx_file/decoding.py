"""The numbers that a file's quantized constants stand for, and the formats that they declare."""

import attrs
import torch
from onnx import TensorProto

from optap_plugins.analysis.comparison.onnx_file.graph import Graph, Node, type_name
from optap_plugins.capture.tensors import dtype_name


class UnreadFormatError(Exception):
    """A node is quantized in a way that optap cannot decode. It stays in the graph as it is."""


@attrs.frozen(eq=False)
class QuantizedConstant:
    """One constant of the file that is stored as integer codes."""

    names: tuple[str, ...]
    """The initializers of its codes, its scales and its zero points."""
    centred: torch.Tensor
    """The codes less their zero points, as float32."""
    scales: torch.Tensor
    """They broadcast to `centred`."""
    bits: int
    has_zero_points: bool
    block: tuple[int, ...]
    """For each axis, how many elements along it share a scale."""

    def decoded(self) -> torch.Tensor:
        return self.centred * self.scales


def required(graph: Graph, name: str) -> torch.Tensor:
    if (found := graph.constant(name)) is None:
        raise UnreadFormatError
    return found


def stored_type(graph: Graph, name: str) -> str:
    """The element type of a constant, as the file declares it."""
    stored = graph.stored(name)
    return (
        type_name(stored.data_type)
        if isinstance(stored, TensorProto)
        else dtype_name(required(graph, name).dtype)
    )


def code_range(element: str) -> tuple[int, int]:
    if "int" not in element:
        raise UnreadFormatError
    bits = int(element.rpartition("int")[2])
    return (0, 2**bits - 1) if element.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def linear(
    graph: Graph, codes: str, scale: str, zero: str, axis: int = 1, block: int = 0
) -> QuantizedConstant:
    """As ``DequantizeLinear`` reads its inputs. Without a `scale`, it is 1."""
    low, high = code_range(stored_type(graph, codes))
    values = required(graph, codes).float()
    scales = required(graph, scale).float() if scale else torch.ones(())
    zeros = required(graph, zero).float() if zero else torch.zeros(())
    names = tuple(graph.source(it) for it in (codes, scale, zero) if it)
    return _constant(names, values, scales, zeros, (low, high), axis, block)


def requantized(graph: Graph, quantize: Node, scale: str, zero: str) -> QuantizedConstant:
    """A weight that is stored in floats, which `quantize` rounds and a later node decodes."""
    weight, options = quantize.input(0), quantize.attributes
    limits = code_range(stored_type(graph, quantize.input(2)) if quantize.input(2) else "uint8")
    layout = options.get("axis", 1), options.get("block_size", 0)
    values = required(graph, weight).float()

    def read(codes: torch.Tensor, scale: str, zero: str) -> QuantizedConstant:
        zeros = required(graph, zero).float() if zero else torch.zeros(())
        names = tuple(graph.source(it) for it in (weight, scale, zero) if it)
        return _constant(names, codes, required(graph, scale).float(), zeros, limits, *layout)

    origin = read(torch.zeros_like(values), quantize.input(1), quantize.input(2))
    return read(((values / origin.scales).round() - origin.centred).clamp(*limits), scale, zero)


def matmul_n_bits(graph: Graph, node: Node) -> QuantizedConstant:
    """The weight of a ``MatMulNBits``, with a row for each output."""
    options = node.attributes
    rows, bits = options["N"], options.get("bits", 4)
    if node.input(4) or 8 % bits:  # the columns are in another order, or codes straddle bytes
        raise UnreadFormatError
    values = _unpacked(required(graph, node.input(1)).reshape(rows, -1), bits)[:, : options["K"]]
    scales = required(graph, node.input(2)).float().reshape(rows, -1)
    zeros = torch.tensor(2.0 ** (bits - 1))
    if node.input(3):
        zeros = required(graph, node.input(3)).reshape(rows, -1)
        zeros = (zeros.float() if zeros.is_floating_point() else _unpacked(zeros, bits))[:, : scales.shape[1]]
    names = tuple(graph.source(it) for it in node.proto.input[1:4] if it)
    return _constant(names, values, scales, zeros, (0, 2**bits - 1), 1, options["block_size"])


def gather_blocks(graph: Graph, node: Node) -> QuantizedConstant:
    """The table of a ``GatherBlockQuantized``."""
    options, (codes, scale, zero) = node.attributes, (node.input(it) for it in (0, 2, 3))
    axis, block, bits = (
        options.get("quantize_axis", 1),
        options.get("block_size", 128),
        options.get("bits", 4),
    )
    if stored_type(graph, codes) != "uint8":
        return linear(graph, codes, scale, zero, axis, block)
    scales, zeros = required(graph, scale).float(), torch.tensor(2.0 ** (bits - 1))
    if zero:
        zeros = _unpacked(required(graph, zero), bits)[..., : scales.shape[-1]]
    names = tuple(graph.source(it) for it in (codes, scale, zero) if it)
    return _constant(
        names, _unpacked(required(graph, codes), bits), scales, zeros, (0, 2**bits - 1), axis, block
    )


def _unpacked(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Along the last axis, with the first code in the low bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return packed.unsqueeze(-1).bitwise_right_shift(shifts).bitwise_and(2**bits - 1).flatten(-2).float()


def _constant(
    names: tuple[str, ...],
    values: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    limits: tuple[int, int],
    axis: int,
    block: int,
) -> QuantizedConstant:
    sizes = list(values.shape)
    axis = axis % max(values.dim(), 1)

    def spread(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 1:
            return tensor.reshape(())
        if block:
            return tensor.repeat_interleave(block, axis).narrow(axis, 0, sizes[axis])
        return tensor.reshape([-1 if at == axis else 1 for at in range(values.dim())])

    try:
        centred, spread_scales = values - spread(zeros), spread(scales)
        spread_scales.expand_as(centred)
    except (RuntimeError, IndexError) as error:
        raise UnreadFormatError from error
    if scales.numel() > 1:
        sizes = [(block or 1) if at == axis else 1 if block else size for at, size in enumerate(sizes)]
    low, high = limits
    bits, middle = (high - low).bit_length(), (low + high + 1) // 2
    # reduce_range keeps 7 bits in each byte, and no attribute says so.
    if bits == 8 and values.numel() and float(values.max() - values.min()) <= 128:
        bits = 7
    is_symmetric = bool((zeros == middle).all()) or (bits == 7 and low == 0 and bool((zeros == 64).all()))
    return QuantizedConstant(names, centred, spread_scales, bits, not is_symmetric, tuple(sizes))
