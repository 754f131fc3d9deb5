"""Note the gradients' norms just before a script clips them itself, or tests them for NaN.

By the time that the optimizer steps, such a script may have removed all signs of a spike or of a NaN.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import torch
from torch import nn

from optap.tracing import tensors_in
from optap_plugins.features.training.steps import gradient_norms

_MEASURES = ("norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm", "pow", "__pow__", "square")
_TESTS = ("isnan", "isinf", "isfinite", "nan_to_num", "nan_to_num_")
_CLAMPS = ("clamp", "clamp_", "clip", "clip_", "_foreach_clamp_min_", "_foreach_clamp_max_")
_SCALINGS = ("mul_", "div_", "_foreach_mul_", "_foreach_div_")
WATCHED = frozenset((*_MEASURES, *_TESTS, *_CLAMPS, *_SCALINGS))
"""The names of the operators that `GradientEdits` needs to see."""


@attrs.define(eq=False)
class EarlierNorms:
    """The norms of gradients, some time before the optimizer's step. A `Tape` keeps them."""

    parameters: list[nn.Parameter]
    """One for each norm. It is empty for a single norm of all gradients."""
    device_norms: torch.Tensor
    is_before_clipping: bool = False
    norms: list[float] = attrs.Factory(list)
    """They are read back with the numbers of the optimizer's step."""


class GradientEdits:
    """Follows what a script does with the gradients of one backward pass. The `Recorder` makes it."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = models
        self._by_address: dict[int, nn.Parameter] | None = None
        self._has_measured = self._has_tested = self._has_clipped = False

    def before(self, name: str, args: tuple[Any, ...]) -> EarlierNorms | None:
        """The script is about to run an operator in `WATCHED`. Its first test and clip each give norms."""
        self._has_measured |= name in _MEASURES
        # Unless the script has taken a norm, to scale gradients is to average them or to undo a loss scale.
        is_clip = name in _CLAMPS or (name in _SCALINGS and self._has_measured)
        is_test = name in _TESTS and not self._has_tested
        if self._has_clipped or not (is_clip or is_test) or not (tensors := tensors_in(args[:1])):
            return None
        if self._by_address is None:
            parameters = itertools.chain.from_iterable(model.parameters() for model in self._models)
            self._by_address = {at: one for one in parameters if (at := _address(one.grad))}
        may_be_norm = is_test and self._has_measured and not tensors[0].dim()
        if not (may_be_norm or _address(tensors[0]) in self._by_address):
            return None
        self._has_tested, self._has_clipped = True, is_clip
        found = [one for one in self._by_address.values() if one.grad is not None]
        self._by_address = None  # ``p.grad = p.grad.nan_to_num()`` moves them before they are clipped
        return EarlierNorms(found, gradient_norms(found), is_clip)


def _address(tensor: torch.Tensor | None) -> int:
    """Where its memory begins, which ``grad.data`` and ``grad[:]`` share. 0 unless it is plain and dense."""
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return tensor.data_ptr() if tensor is not None and is_dense else 0
