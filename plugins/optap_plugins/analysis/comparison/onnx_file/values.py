"""The values of one run of a graph, and the search for the one that equals a tensor of the reference."""

import itertools
import math
from collections.abc import Callable, Iterator

import attrs
import torch

from optap_plugins.analysis.comparison.distance import distance, sample_of
from optap_plugins.analysis.comparison.onnx_file.graph import Graph
from optap_plugins.analysis.comparison.onnx_file.running import Tensors
from optap_plugins.capture import TensorStore

_MOST_AXES = 5  # beyond it, there are too many orders to try
_MASK = -9000.0


@attrs.frozen
class Match:
    """A value of the graph, and how to lay it out as the reference has it."""

    name: str
    order: tuple[int, ...] | None
    """The order of its axes, without those of size 1. None if they stay as they are."""
    shape: tuple[int, ...]
    """What it is reshaped to after that."""
    is_complex: bool = False
    """Its last axis holds the real and the imaginary part."""

    def laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor if self.order is None else tensor.squeeze().permute(self.order)
        if self.is_complex:
            return torch.view_as_complex(tensor.reshape(*self.shape, 2).contiguous())
        return tensor.reshape(self.shape)

    def restored(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """The inverse of `laid_out`, for a value that is `like` the graph's. Another size stays as it is."""
        tensor = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to("cpu", like.dtype)
        if tensor.numel() != like.numel():
            return tensor
        if self.order is not None:
            inverse = [self.order.index(axis) for axis in range(len(self.order))]
            tensor = tensor.reshape(like.squeeze().permute(self.order).shape).permute(inverse)
        return tensor.reshape(like.shape)


def without_masks(tensor: torch.Tensor) -> torch.Tensor:
    """In float64 on the host, with 0 for what is not finite or stands for minus infinity."""
    tensor = tensor.detach().to("cpu", torch.float64)
    return (
        tensor
        if math.isfinite(norm := float(tensor.norm())) and norm < -_MASK
        else (tensor.masked_fill(~(tensor > _MASK) | tensor.isinf(), 0))
    )


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Without the elements that are masked on both sides, whose size would hide any error of the others."""
    if got.shape == expected.shape and got.is_floating_point() and got.numel() and bool(got.min() < _MASK):
        is_masked = (got < _MASK) & (expected.to(got.device) < _MASK)
        got, expected = got.masked_fill(is_masked, 0), expected.to(got.device).masked_fill(is_masked, 0)
    found = distance(got, expected)
    return math.inf if found is None else found.rel_l2


def sampled_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """From 0 to 2, for two samples: the norm of their difference over the larger of their norms."""
    return float((got - expected).norm()) / (max(float(got.norm()), float(expected.norm())) or 1.0)


class GraphValues:
    """What one run has exposed. It also gives the graph's constants."""

    def __init__(self, graph: Graph, store: TensorStore, tensors: Tensors, prefix: str) -> None:
        """It takes the `tensors` out of their dict. Runs that share a store need a `prefix` each."""
        self.graph, self._store, self._prefix = graph, store, prefix
        self._by_size: dict[tuple[int, bool], list[str]] = {}
        self._norms: dict[str, float] = {}
        for name in list(tensors):
            store.put(prefix + name, tensor := tensors.pop(name))
            self._by_size.setdefault((tensor.numel(), tensor.is_floating_point()), []).append(name)

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._store or self.graph.stored(name) is not None

    def get(self, name: str) -> torch.Tensor:
        if self._prefix + name in self._store:
            return self._store.get(self._prefix + name)
        constant = self.graph.constant(name)
        assert constant is not None
        return constant

    def of(self, match: Match) -> torch.Tensor:
        return match.laid_out(self.get(match.name))

    def nearest(
        self, expected: torch.Tensor, within: float, allows: Callable[[str], bool], *, any_layout: bool
    ) -> tuple[Match, float] | None:
        """The value that is closest to `expected`, and its relative error. Of equal ones it is the first."""
        if expected.is_complex() or not expected.numel():
            return None
        plain = without_masks(expected)
        if expected.numel() > 1 and bool(plain.min() == plain.max()):
            return None  # zeros and masks are like too many others
        norm, sample, best = float(plain.norm()), sample_of(plain), None
        for name in filter(allows, self._by_size.get((expected.numel(), expected.is_floating_point()), ())):
            if name not in self._norms:
                self._norms[name] = float(without_masks(self.get(name)).norm())
            if abs(self._norms[name] - norm) > within * norm:  # no layout changes the norm
                continue
            for match, rough in self.layouts(name, sample, tuple(expected.shape), any_layout=any_layout):
                if (
                    rough <= max(10 * within, 0.01)
                    and (error := relative_error(self.of(match), expected)) <= within
                ):
                    if best is None or error < 0.9 * best[1]:
                        best = match, error
                    break
            if best is not None and best[1] < 1e-6:
                break
        return best

    def layouts(
        self, name: str, sample: torch.Tensor, shape: tuple[int, ...], *, any_layout: bool = True
    ) -> Iterator[tuple[Match, float]]:
        """The ways to give a value that `shape`, each with its rough error against a `sample`."""
        tensor = self.get(name).squeeze()
        if not any_layout and tensor.shape != tuple(it for it in shape if it != 1):
            return
        yield Match(name, None, shape), sampled_error(without_masks(sample_of(tensor)), sample)
        if any_layout and tensor.dim() <= _MOST_AXES:
            for order in itertools.islice(itertools.permutations(range(tensor.dim())), 1, None):
                rough = sampled_error(without_masks(sample_of(tensor.permute(order))), sample)
                yield Match(name, order, shape), rough
