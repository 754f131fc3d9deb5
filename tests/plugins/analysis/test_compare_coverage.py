"""Results that are hard to judge, and what the verdict says about them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from optap_plugins.analysis import compare


class Net(nn.Module):
    def __init__(self, inside=None, end=None):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 8)
        self.inside, self.end = inside, end

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        if self.inside:
            self.inside(hidden)
        result = self.down(hidden)
        return self.end(result) if self.end else result


def run(reference, candidate, **options):
    example = torch.randn(12, 16, generator=torch.Generator().manual_seed(1))
    return compare(reference, candidate, example, progress=False, **options)


def doubles_a_slice(hidden):
    hidden[:, :4].mul_(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_through_a_view_is_blamed_and_not_its_reader(dtype):
    for ours, theirs in ((None, doubles_a_slice), (doubles_a_slice, None)):
        result = run(Net(ours), Net(theirs).to(dtype))
        assert (result.culprit, result.confirmed) == ("/mul_/0", True), str(result)
    assert run(Net(doubles_a_slice), Net(doubles_a_slice).to(dtype)).ok


def test_a_downcast_of_the_result_is_stray_unless_the_reference_has_it():
    result = run(Net(), Net(end=lambda it: it.half()))
    assert (result.culprit, result.suspects[0].reason, result.confirmed) == ("/half/0", "precision", True)
    assert run(Net(end=lambda it: it.half()), Net(end=lambda it: it.half())).outcome == "equal"


def test_results_that_are_all_nan_give_no_verdict():
    result = run(Net(end=lambda it: it * torch.nan), Net(end=lambda it: it * torch.nan))
    assert result.outcome == "unknown" and "all NaN" in result.unknown


def test_some_nans_on_both_sides_are_counted():
    def spoil(result):
        return torch.cat([result[:1] * torch.nan, result[1:]])

    result = run(Net(end=spoil), Net(end=spoil))
    assert result.outcome == "equal" and any(note.startswith("8 of the 96") for note in result.notes)
    assert not run(Net(), Net()).notes


def test_a_python_number_that_differs_is_named():
    result = run(Net(end=lambda it: (it, 1.5)), Net(end=lambda it: (it, 3.0)))
    assert any("1.5 in the reference and 3.0 in the candidate" in note for note in result.notes)
    assert not run(Net(end=lambda it: (it, 1.5)), Net(end=lambda it: (it, 1.5))).notes


@pytest.mark.parametrize("loss", [lambda it: it.softmax(-1).sum(), lambda it: F.layer_norm(it, (8,)).mean()])
def test_a_constant_loss_accuses_nothing(loss):
    result = run(Net(), Net().bfloat16(), loss=loss)
    assert result.outcome != "differs", str(result)


def test_a_parameter_that_only_the_reference_freezes_is_named():
    reference = Net()
    reference.up.weight.requires_grad_(False)
    assert any(note.startswith("up.weight is frozen") for note in run(reference, Net(), gradients=True).notes)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(32), nn.LayerNorm(32), nn.GroupNorm(4, 32)], ids=str)
def test_a_norm_that_autocast_leaves_alone_keeps_its_wide_weights(norm):
    model = nn.Sequential(nn.Linear(16, 32), norm).eval()
    with torch.no_grad():
        for tensor in (norm.weight, norm.bias):
            tensor.uniform_(1, 30)
    result = run(model, model, autocast=torch.bfloat16)
    assert result.outcome == "rounding", str(result)
    # One rounding of the result, by at most 2 ** -8, and none of the weights.
    assert result.rows[1].explained <= 1.25 * 2**-8
