"""An offloaded module is called as its original is, and stands wherever that stood."""

import copy
import dataclasses
import io
from typing import NamedTuple

import pytest
import torch
from torch import nn

import optap
from offloading import BACKENDS, Computing, Spy, mlp, needs_onnx, same
from optap.runtime import BackendError


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Result:
    pair: Pair
    extras: dict
    width: int
    note: str | None = None


class Nested(nn.Module):
    def forward(self, x, mask=None, *, gain=1.0, more=()):
        x = gain * (x if mask is None else x * mask) + sum(it["shift"] for it in more)
        return Result(Pair(*x.aminmax(dim=1)), {"all": [x, None]}, x.shape[1], "done")


@pytest.mark.parametrize("backend", BACKENDS)
def test_arguments_and_results_keep_their_structure(backend):
    model = Nested()
    fast = optap.offload(model, torch.randn(2, 4), backend=backend, max_batch=2)
    x, mask = torch.randn(3, 4), torch.rand(3, 4) > 0.5
    for args, kwargs in [
        ((x,), {}),
        ((x, mask), {"gain": 2, "more": [{"shift": x}]}),
        ((), {"x": x, "mask": None}),
    ]:
        got, expected = fast(*args, **kwargs), model(*args, **kwargs)
        assert (type(got), got.width, got.note, got.extras["all"][1]) == (Result, 4, "done", None)
        same(got.pair, expected.pair)


def test_a_call_structure_is_compiled_once_however_it_is_spelled():
    spy, x, mask = Spy(), torch.randn(2, 4), torch.rand(2, 4)
    fast = optap.offload(Nested(), x, backend=spy)
    fast(x=x), fast(x, None), fast(x, gain=1.0), fast(torch.randn(5, 4))
    assert len(spy.graphs) == 1
    same(fast(mask=mask, x=x).pair, fast(x, mask).pair)
    assert len(spy.graphs) == 2


def test_equal_numbers_of_different_types_are_different_arguments():
    model, x = Computing(lambda self, x, by: x * by), torch.ones(2, 4, dtype=torch.int32)
    fast = optap.offload(model, (x, 1), backend=Spy())
    assert [fast(x, by).dtype for by in (1, 1.0)] == [torch.int32, torch.float32]
    with pytest.warns(optap.OptapWarning, match="compiled more than 8 times"):
        assert [int(fast(x, by)[0, 0]) for by in range(10)] == list(range(10))


@pytest.mark.parametrize("backend", BACKENDS)
def test_inputs_may_have_any_layout(backend):
    model, base = mlp(), torch.randn(3, 4, 4, 8)
    fast = optap.offload(model, base[..., :4], backend=backend)
    views = [
        base[..., ::2],
        base[..., 4:].mT,
        base[:1, ..., :4].expand(3, -1, -1, -1),
        base.view(-1)[5:197].view(3, 4, 4, 4),
    ]
    views += [
        views[0].contiguous(memory_format=torch.channels_last),
        torch.view_as_complex(base.view(3, 4, 4, 4, 2)).conj().imag,
    ]
    for view in views:
        same(fast(view), model(view))


def test_an_input_is_copied_only_for_a_backend_that_needs_it():
    spy, x = Spy(), torch.randn(4, 4)
    fast = optap.offload(mlp(), x, backend=spy)
    fast(x[1:]), fast(x.T)
    assert spy.runs[0][0][0].pointer == x[1:].data_ptr()
    assert spy.runs[1][0][0].is_contiguous
    seen = []
    optap.offload(Computing(lambda self, x: seen.append(x) or x), x, backend="eager")(x.T)
    assert (seen[-1].data_ptr(), seen[-1].stride()) == (x.data_ptr(), (1, 4))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_result_never_changes_afterwards(backend):
    model, x = Computing(lambda self, x: (self.fc(x), x, x, self.fc.bias)), torch.randn(2, 4)
    fast = optap.offload(model, x, backend=backend)
    with torch.no_grad():
        results, expected = fast(x), tuple(it.clone() for it in model(x))
        fast(x.add_(1))
        model.fc.bias.add_(1)
        fast(x)
    same(results, expected)


def test_an_unsupported_argument_is_named():
    fast = optap.offload(Nested(), torch.randn(2, 4), backend="eager")
    with pytest.raises(optap.OptapError, match=r"'more.0.shift' is of type _io.StringIO"):
        fast(torch.randn(2, 4), more=[{"shift": io.StringIO()}])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_call_that_the_module_rejects_fails_with_its_message(backend):
    fast = optap.offload(mlp(), torch.randn(2, 4), backend=backend)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.randn(2, 5))
    assert fast(torch.randn(2, 4)).shape == (2, 3)


@pytest.mark.parametrize(
    ("backend", "message"),
    [("eager", "index out of range"), pytest.param("onnxruntime", "idx=9", marks=needs_onnx)],
)
def test_a_backends_error_comes_through_and_the_next_call_works(backend, message):
    model, ids = nn.Embedding(5, 2), torch.tensor([[1, 4]])
    fast = optap.offload(model, ids, backend=backend)
    with pytest.raises(BackendError, match=f"{backend} failed to run Embedding.*{message}"):
        fast(torch.tensor([[1, 9]]))
    same(fast(ids), model(ids))


def test_gradients_are_an_error_and_never_silently_missing():
    model, x = mlp(), torch.randn(2, 4)
    fast = optap.offload(model, x, backend="eager")
    with pytest.raises(optap.OptapError, match="'input' requires gradients"):
        fast(x.clone().requires_grad_())
    with pytest.raises(optap.OptapError, match="has no gradients"):
        fast(x).relu_().sum().backward()
    with pytest.raises(optap.OptapError, match="vmap"):
        torch.vmap(fast)(x[None])
    model.requires_grad_(False)
    assert not fast(x).requires_grad


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.filterwarnings("ignore:The weights of Sequential were made under inference_mode")
def test_autocast_and_inference_mode_leave_no_mark(backend):
    model, x = mlp(), torch.randn(2, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        fast = optap.offload(mlp(), x.clone(), backend=backend)
        inside = fast(x.clone())
    same(inside, model(x))
    same(fast(x), model(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_submodule_is_replaced_in_place_and_put_back(backend):
    model, x = nn.Sequential(nn.Linear(6, 4), nn.Sequential(mlp(), nn.Tanh())).eval(), torch.randn(5, 6)
    block, keys = model[1][0], list(model.state_dict())
    with torch.no_grad():
        expected = model(x)
        fast = optap.offload(model, x[:1], backend=backend, submodule="1.0")
        assert (model[1][0], fast.original, list(model.state_dict())) == (fast, block, keys)
        same(model(x), expected)
        same(optap.offload(model, x, backend=backend)(x), expected)
    assert fast.restore() is block is model[1][0]


def test_a_tap_sees_one_operator_and_nothing_inside():
    model, x, seen = nn.Sequential(mlp(), nn.Tanh()), torch.randn(2, 4), []
    optap.offload(model, x, backend="eager", submodule="0", max_batch=2, strategy="pad")
    with optap.attach(model) as tap, torch.no_grad():
        tap.after("*", lambda call, out: seen.append(call.address))
        model(torch.randn(5, 4))
    assert seen == ["0/offloaded/0", "1/tanh/0"]


@needs_onnx
def test_a_tapped_module_is_exported_untapped():
    model, x = mlp(), torch.randn(2, 4)
    expected = model(x)
    with optap.attach(model) as tap:
        tap.after("*/linear", lambda call, out: out * 0)
        assert not model(x).any()
        same(optap.offload(model, x, strategy="pad", max_batch=3)(x), expected)


def test_copies_use_their_own_weights():
    model, x = nn.Sequential(mlp()), torch.randn(2, 4)
    optap.offload(model, x, backend="eager", submodule="0")
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        twin.load_state_dict({name: torch.zeros_like(it) for name, it in model.state_dict().items()})
        assert not twin(x).any()
        assert twin[0].restore() is twin[0]
    assert model(x).all()


def test_the_originals_attributes_show_and_its_methods_do_not_pose_as_offloaded():
    fast = optap.offload(nn.Linear(4, 2), torch.randn(2, 4), backend="eager")
    assert (fast.out_features, fast.weight.shape, fast.backend, fast.precision) == (
        2,
        (2, 4),
        "eager",
        "float32",
    )
    assert not fast.eval().original.training
    with pytest.raises(AttributeError, match="Only forward is offloaded"):
        fast.reset_parameters()


def test_it_runs_inside_a_compiled_model():
    model, x = nn.Sequential(mlp(), nn.Tanh()), torch.randn(2, 4)
    with torch.no_grad():
        expected = model(x)
        optap.offload(model, x, backend=(spy := Spy()), submodule="0")
        same(torch.compile(model, backend="eager")(x), expected)
    assert spy.sizes == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch": 0}, "max_batch must be a positive integer"),
        ({"timeout": -1}, "timeout must be"),
        ({"backend": "eagre"}, "Did you mean 'eager'"),
        ({"backend_options": {"thread": 1}}, "eager has no option 'thread'"),
        ({"backend": object()}, "lacks compile"),
        ({"batch_from": "inptu"}, "Did you mean 'input'"),
        ({"batch_axes": {"inptu": 0}}, "Did you mean 'input'"),
        ({"batch_axes": {"input": 2}}, "no axis 2"),
        ({"batch_axes": "0"}, "batch_axes takes an axis"),
        ({"seq_axes": 0}, "both the batch and the sequence"),
        ({"output_shapes": {"logits": (1,)}}, "'logits', which is no output"),
        ({"submodule": "3"}, "no submodule '3'"),
        ({"offline": "wieght"}, "which is no weight"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(optap.OptapError, match=message):
        optap.offload(mlp(), torch.randn(2, 4), **{"backend": "eager", **options})
