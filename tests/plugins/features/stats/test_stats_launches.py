"""On a device, the default statistics take few operators, and lose no accuracy for it."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optap_plugins.features.stats import device as on_device
from optap_plugins.features.stats.measure import summarize
from stats_oracle import assert_stats

DEFAULT = ("min", "max", "mean", "std")


class Launches(TorchDispatchMode):
    """The dispatched operators that are no views, and the bytes of the largest tensor that one returns."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.names.append(func.__name__)
            self.largest = max(self.largest, getattr(result, "nbytes", 0))
        return result


@pytest.mark.parametrize("may_hold_mask", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_8192_by_8192_tensor_takes_at_most_12_launches(dtype, may_hold_mask):
    x = torch.empty(8192, 8192, dtype=dtype, device="meta")
    for tensor in (x, x.T):
        with Launches() as launches:
            summarize(tensor, DEFAULT, may_hold_mask=may_hold_mask)
        assert 0 < len(launches.names) <= 12, launches.names
        assert launches.largest <= 2**28


@pytest.mark.parametrize("shape", [(16, 64), (50, 77), (1, 1), (3, 1001)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64])
def test_the_pieces_add_up_to_the_whole(device, monkeypatch, shape, dtype):
    monkeypatch.setattr(on_device, "PIECE", 512)
    ramp = torch.arange(math.prod(shape)).view(shape) / 10
    for values in (torch.randn(shape) * 9 + ramp, torch.randn(shape) + 1e6, torch.randn(shape) * 1e18):
        x = values.to(device, dtype)
        for tensor in (x, x.T, x[:, ::2]):
            assert_stats(summarize(tensor, DEFAULT, on_host=False).result(), [tensor.cpu()])


def test_an_infinity_is_the_mean(device, monkeypatch):
    monkeypatch.setattr(on_device, "PIECE", 4)
    values = summarize(
        torch.tensor([1, math.inf, 2, 3, 4, 5, 6, 7], device=device), DEFAULT, on_host=False
    ).result()
    assert (values["min"], values["max"], values["mean"]) == (1, math.inf, math.inf)
    assert math.isnan(values["std"])


def test_extremes_of_two_dtypes_merge_exactly(device):
    narrow = summarize(torch.tensor([1.0, 2.0], device=device).bfloat16(), DEFAULT, on_host=False)
    wide = summarize(torch.tensor([0.999, 2.001], dtype=torch.float64), DEFAULT)
    values = narrow.merge(wide).result()
    assert (values["min"], values["max"]) == (0.999, 2.001)


def test_the_extremes_of_integers_merge_among_ranks(device):
    a, b = (summarize(torch.arange(n, device=device), DEFAULT, on_host=False).on_host() for n in (3, 5))
    assert a.merge(b).result()["max"] == 4
