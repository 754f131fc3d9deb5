"""Padding, splitting and trimming never change a result: where they would, they are refused."""

import pytest
import torch
from torch import nn

import optap
from offloading import BACKENDS, Computing, Spy, mlp, needs_onnx, same

COUPLED = {
    "mean": lambda self, x: x - x.mean(0),
    "softmax": lambda self, x: x.softmax(0),
    "dynamic scale": lambda self, x: (x / x.abs().max() * 127).round() * x.abs().max() / 127,
    "fine dynamic scale": lambda self, x: (x / x.abs().max() * 32767).round() * x.abs().max() / 32767,
    "batch size": lambda self, x: x / x.shape[0],
    "loss": lambda self, x: (self.fc(x), x.square().mean()),
    "flip": lambda self, x: x.flip(0),
}
OUTPUTS = {
    "second axis": lambda self, x: self.fc(x).T,
    "multiple": lambda self, x: self.fc(x).flatten(),
    "stacked": lambda self, x: torch.cat([x, self.fc(x)]),
    "missing": lambda self, x: self.fc.bias * 2,  # of size 4, as the padded batch is
    "by chance": lambda self, x: self.fc(x)[:, :, None].expand(-1, 4, 4),
}


@pytest.mark.parametrize("function", COUPLED.values(), ids=COUPLED)
@pytest.mark.parametrize("example", [torch.zeros(1, 4), torch.ones(4, 4)], ids=["zeros", "ones"])
def test_rows_that_influence_each_other_are_neither_padded_nor_split(function, example):
    model = Computing(function)
    for strategy in ("pad", "bucket"):
        with pytest.raises(optap.OptapError, match="cannot pad the batch.*rows of the batch influence"):
            optap.offload(model, example, backend="eager", strategy=strategy, max_batch=4)
    fast = optap.offload(model, example, backend="eager", max_batch=4)
    same(fast(x := torch.randn(3, 4)), model(x))
    with pytest.raises(optap.OptapError, match="cannot split the batch.*rows of the batch influence"):
        fast(torch.randn(5, 4))


def test_batch_norm_in_training_is_refused_and_its_statistics_are_left_alone():
    model = nn.BatchNorm1d(4)
    with pytest.raises(optap.OptapError, match="BatchNorm in training"):
        optap.offload(model, torch.randn(4, 4), backend="eager", strategy="pad")
    assert model.num_batches_tracked == 0
    assert not model.running_mean.any()


def test_the_probe_can_be_turned_off():
    fast = optap.offload(
        Computing(COUPLED["softmax"]), torch.ones(4, 4), backend="eager", strategy="pad", probe=False
    )
    same(fast(torch.ones(1, 4)), torch.full((1, 4), 0.25))


@pytest.mark.parametrize(
    "function", [lambda self, x: x @ x.T, lambda self, x: x.cumsum(0)], ids=["twice", "causal"]
)
def test_what_can_be_padded_and_not_split_is_padded(function):
    model = Computing(function)
    fast = optap.offload(model, torch.randn(4, 4), backend=Spy(), strategy="pad")
    same(fast(x := torch.randn(3, 4)), model(x))
    with pytest.raises(optap.OptapError, match="cannot split"):
        fast(torch.randn(5, 4))


@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_are_trimmed_and_joined_wherever_their_batch_is(backend):
    model = Computing(lambda self, x: {name: function(self, x) for name, function in OUTPUTS.items()})
    fast = optap.offload(model, torch.randn(4, 4), backend=backend, strategy="pad")
    for rows in (0, 1, 2, 3, 4, 9):
        same(fast(x := torch.randn(rows, 4)), model(x))


def test_trimming_the_leading_axis_is_a_view_and_any_other_a_contiguous_slice():
    spy = Spy()
    fast = optap.offload(
        Computing(lambda self, x: (x + 1, x.T + 1)), torch.ones(4, 4), backend=spy, strategy="pad"
    )
    leading, other = fast(torch.ones(3, 4))
    assert leading.data_ptr() == spy.runs[0][1][0].pointer
    assert (other.shape, other.is_contiguous()) == ((4, 3), True)


class Pooled(nn.Module):
    """Attention and a mean, under a mask of the kind `style`."""

    def __init__(self, style):
        super().__init__()
        self.style = style

    def forward(self, x, mask=None):
        if mask is None:
            return x, x.mean(1)
        visible = {"ones": lambda: mask > 0, "hides": lambda: ~mask, "additive": lambda: mask == 0}[
            self.style
        ]()
        weights = (x @ x.mT).masked_fill(~visible[:, None], -1e9).softmax(-1)
        mixed = weights @ x
        return mixed, (mixed * visible[..., None]).sum(1) / visible.sum(1, keepdim=True)

    def inputs(self, rows, length):
        visible = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
        masks = {"ones": visible.long(), "hides": ~visible, "additive": (~visible).float() * -1e9}
        return torch.randn(rows, length, 4), masks[self.style]


@pytest.mark.parametrize("style", ["ones", "hides", "additive"])
def test_sequences_are_padded_with_what_the_mask_hides(style):
    model, spy = Pooled(style), Spy()
    fast = optap.offload(model, model.inputs(2, 4), backend=spy, strategy="pad", max_batch=3, max_seq=8)
    for rows, length in ((1, 1), (2, 5), (7, 8)):
        same(fast(*(inputs := model.inputs(rows, length))), model(*inputs))
    assert {inputs[0].shape for inputs, _ in spy.runs} == {(3, 8, 4)}
    with pytest.raises(optap.OptapError, match="cannot pad the sequence.*no mask hides them"):
        fast(torch.randn(2, 5, 4))
    with pytest.raises(optap.OptapError, match="'x' has a length of 9, above max_seq=8"):
        fast(*model.inputs(1, 9))


@pytest.mark.parametrize(
    "function", [lambda self, x: x.amax(1), lambda self, x: x[:, -1], lambda self, x: x.mean(1)]
)
def test_sequences_are_not_padded_without_a_mask(function):
    with pytest.raises(optap.OptapError, match="cannot pad the sequence"):
        optap.offload(Computing(function), torch.rand(2, 5, 4), backend="eager", strategy="pad", max_seq=8)


@needs_onnx
@pytest.mark.parametrize("shape", [(1, 1, 4), (0, 3, 4)])
def test_an_example_of_size_0_or_1_fixes_no_size(shape, exports):
    model = Computing(lambda self, x: self.fc(x).reshape(x.shape[0], 4 * x.shape[1]))
    fast = optap.offload(model, torch.randn(shape), max_batch=4, cache=False)
    for rows, length in ((1, 1), (1, 5), (3, 1), (4, 7), (9, 2), (0, 2)):
        same(fast(x := torch.randn(rows, length, 4)), model(x))
    assert len(exports) == 1


@needs_onnx
@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x + 1 if x.shape[0] == 1 else x - 1,
        lambda self, x: x[:, :1].squeeze(),
        lambda self, x: x + 1 if x.shape[0] > 5 else x - 1,
    ],
    ids=["branch at 1", "squeeze", "branch at 6"],
)
def test_a_size_at_which_the_module_behaves_otherwise_gets_its_own_graph(function):
    model = Computing(function)
    fast = optap.offload(model, torch.randn(3, 4))
    for rows in (1, 2, 7):
        same(fast(x := torch.randn(rows, 4)), model(x))


@needs_onnx
def test_padding_across_a_branch_on_the_size_is_refused():
    model = Computing(lambda self, x: x + 1 if x.shape[0] > 5 else x - 1)
    with pytest.raises(optap.OptapError, match="depends on the size"):
        optap.offload(model, torch.randn(3, 4), strategy="pad", max_batch=8)


@needs_onnx
def test_an_axis_that_is_seen_to_vary_becomes_dynamic(exports):
    model = nn.Conv2d(2, 3, 3, stride=2)
    fast = optap.offload(model, torch.randn(1, 2, 8, 8), cache=False, max_batch=2)
    for side in (8, 11, 14, 21):
        same(fast(x := torch.randn(3, 2, side, side + 1)), model(x))
    assert len(exports) <= 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_shapes_that_depend_on_the_data_run_and_are_never_split(backend):
    model = Computing(lambda self, x: x[x[:, 0] > 0])
    fast = optap.offload(model, torch.randn(3, 4), backend=backend, max_batch=8, output_shapes={0: (6, 4)})
    for x in (torch.randn(6, 4), -torch.ones(2, 4)):
        same(fast(x), model(x))
    with pytest.raises(optap.OptapError, match=r"\(7, 4\), which exceeds its bound"):
        fast(torch.ones(7, 4))
    with pytest.raises(optap.OptapError, match="cannot split"):
        fast(torch.randn(9, 4))


def test_outputs_are_allocated_from_hints_and_bounded_by_them():
    fast = optap.offload(mlp(), torch.ones(2, 4), backend=Spy(), output_shapes={"output": (5, 3)})
    result = fast(torch.ones(2, 4))
    assert (result.shape, result.untyped_storage().nbytes()) == ((2, 3), 5 * 3 * 4)
    with pytest.raises(
        optap.OptapError, match=r"'output' has the shape \(6, 3\), which exceeds its bound \(5, 3\)"
    ):
        fast(torch.ones(6, 4))


def test_shapes_are_inferred_without_data_and_once_for_each_size():
    seen = []
    model = Computing(lambda self, x: seen.append(type(x) is torch.Tensor) or self.fc(x))
    fast = optap.offload(model, torch.ones(2, 4), backend=Spy())
    seen.clear()
    for _ in range(3):
        fast(torch.ones(7, 4))
    assert seen == [False, True, True, True]


def test_axes_can_be_named_for_each_input():
    class Lookup(nn.Module):
        def forward(self, table, steps):
            return (steps @ table.T).softmax(-1)

    options = {
        "batch_from": "steps",
        "batch_axes": {"table": None, "steps": 1},
        "seq_axes": {"table": None, "steps": 0},
    }
    spy, table = Spy(), torch.randn(2, 4)
    fast = optap.offload(
        Lookup(),
        (table, torch.randn(2, 2, 4)),
        backend=spy,
        strategy="pad",
        max_batch=3,
        max_seq=6,
        **options,
    )
    same(fast(table, steps := torch.randn(5, 4, 4)), Lookup()(table, steps))
    assert [[it.shape for it in inputs] for inputs, _ in spy.runs] == [[(2, 4), (6, 3, 4)]] * 2


def test_an_input_whose_size_equals_the_batch_by_chance_is_left_alone():
    model, bias = Computing(lambda self, x, bias: self.fc(x) + bias), torch.randn(4)
    fast = optap.offload(model, (torch.randn(4, 4), bias), backend="eager", strategy="pad")
    for rows in (1, 3, 9):
        same(fast(x := torch.randn(rows, 4), bias), model(x, bias))


def test_an_input_that_turns_out_to_broadcast_is_left_alone():
    model, shift = Computing(lambda self, x, shift: x + shift), torch.randn(1, 4)
    fast = optap.offload(model, (torch.randn(1, 4), shift), backend="eager", max_batch=2)
    same(fast(x := torch.randn(5, 4), shift), x + shift)


def test_a_flag_for_rare_values_is_not_taken_from_the_first_piece():
    model, x = Computing(lambda self, x: (x, (x > 100).any())), torch.randn(4, 4)
    fast = optap.offload(model, x, backend="eager", max_batch=2)
    same(fast(x), model(x))
    x[3, 0] = 1000
    with pytest.raises(optap.OptapError, match="no batch axis, and differs between the pieces"):
        fast(x)


def test_a_maximum_over_integers_of_the_batch_rules_out_splitting():
    model, x = Computing(lambda self, x, lengths: x / lengths.max()), torch.randn(4, 4)
    fast = optap.offload(model, (x[:2], torch.tensor([3, 3])), backend="eager", max_batch=2)
    with pytest.raises(optap.OptapError, match="changes with the other rows"):
        fast(x, torch.tensor([1, 2, 3, 4]))
