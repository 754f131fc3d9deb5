"""``trim=False``: outputs keep their padding, after the real rows and positions."""

import pytest
import torch

import optap
from offloading import BACKENDS, Computing, mlp, same


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_have_the_padded_size_and_the_real_rows_first(backend):
    model = mlp()
    fast = optap.offload(model, torch.randn(4, 4), backend=backend, strategy="pad", trim=False)
    for rows, size in [(1, 4), (4, 4), (6, 8), (0, 0)]:
        x = torch.randn(rows, 4)
        found = fast(x)
        assert found.shape == (size, 3)
        same(found[:rows], model(x))


def test_a_padded_sequence_stays_padded_also_in_a_split_batch():
    model = Computing(lambda self, x: self.fc(x).cumsum(1))
    options = {"backend": "eager", "strategy": "pad", "max_seq": 8, "seq_axes": 1}
    fast, x = optap.offload(model, torch.randn(2, 5, 4), trim=False, **options), torch.randn(3, 6, 4)
    assert fast(x).shape == (4, 8, 4)
    same(fast(x)[:3, :6], model(x))


def test_no_padding_lies_between_real_rows():
    class TwoInFour:
        needs_dynamic_shapes = False

        def split(self, batch, max_batch):
            return [(min(2, batch - start), 4) for start in range(0, batch, 2)]

    model, x = mlp(), torch.randn(5, 4)
    found = optap.offload(model, x[:2], backend="eager", strategy=TwoInFour(), trim=False)(x)
    assert found.shape == (2 + 2 + 4, 3)
    same(found[:5], model(x))


def test_an_output_that_holds_the_batch_twice_has_padding_after_each():
    model, x = Computing(lambda self, x: torch.cat([x, -x])), torch.randn(6, 4)
    found = optap.offload(model, x[:4], backend="eager", strategy="pad", trim=False)(x)
    same(found.view(2, 8, 4)[:, :6], torch.stack([x, -x]))


def test_trim_takes_only_true_or_false():
    with pytest.raises(optap.ConfigError, match="trim must be True or False"):
        optap.offload(mlp(), torch.randn(2, 4), backend="eager", trim="no")
