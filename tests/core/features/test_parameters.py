"""Features on parameters: the value, the gradient, the update and the optimizer's state."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.optim import optimizer as torch_optimizer

import optap
from optap.features import PARAMETER_TENSORS


class Keep:
    default_tensors = PARAMETER_TENSORS

    def __init__(self):
        self.seen = {}

    def inspect_tensor(self, site, tensor):
        assert (site.step, site.address, site.tensor) not in self.seen
        self.seen[site.step, site.address, site.tensor] = tensor.clone()


def net(device="cpu"):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)


def keeping(model, **entry):
    keep = Keep()
    return optap.attach(model, {"features": [{"use": keep, **entry}]}), keep.seen


def step(model, optimizer, tap=None, x=None):
    optimizer.zero_grad()
    model(torch.ones(3, 4) if x is None else x).square().sum().backward()
    optimizer.step()
    if tap is not None:
        tap.step()


def test_each_tensor_is_that_of_a_plain_run_with_accumulation_and_clipping(device):
    model, batches = net(device), torch.randn(2, 3, 4).to(device)

    def train(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in batches:
            model(batch).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return optimizer.state

    before, plain = copy.deepcopy(model), copy.deepcopy(model)
    states = train(plain)
    tap, seen = keeping(model)
    with tap:
        train(model)
    expected = {}
    for (name, new), old in zip(plain.named_parameters(), before.parameters(), strict=True):
        tensors = {"value": old, "grad": new.grad, "update": new - old}
        tensors |= {f"state.{key}": states[new][key] for key in ("exp_avg", "exp_avg_sq")}
        expected |= {(0, name, tensor): value.detach() for tensor, value in tensors.items()}
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_update_is_right_in_each_step_although_the_model_changes_its_dtype(device):
    model, expected = net(device), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tap, seen = keeping(model, select="0.weight", tensors="update")
    with tap:
        for at, dtype in enumerate([torch.bfloat16, torch.bfloat16, torch.float32, torch.float32]):
            old = model.to(dtype)[0].weight.detach().clone()
            step(model, optimizer, tap, torch.ones(3, 4, dtype=dtype).to(device))
            expected[at, "0.weight", "update"] = model[0].weight.detach().float() - old.float()
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("every", "is_kept"), [(1, [True, True, False]), (2, [False, False, False])])
def test_the_copy_for_an_update_is_kept_only_while_steps_in_a_row_take_it(every, is_kept):
    model, storages, found = net(), [], []

    class FirstTwo:
        default_tensors = ("update",)

        def inspect_tensor_enabled(self, site, step):
            return step < 2

        def inspect_tensor(self, site, tensor):
            storages.append(weakref.ref(tensor.untyped_storage()))

    optimizer = torch.optim.SGD(model.parameters())
    with optap.attach(
        model, {"features": [{"use": FirstTwo(), "select": "0.weight", "every": every}]}
    ) as tap:
        for _ in range(3):
            step(model, optimizer, tap)
            found.append(storages[0]() is not None)
    assert found == is_kept


@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_is_without_the_loss_scale(fused):
    model, x = net(), torch.randn(3, 4)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
    tap, seen = keeping(model, select="0.weight", tensors="grad")
    with tap:
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
    torch.testing.assert_close(seen, {(0, "0.weight", "grad"): expected})


@pytest.mark.parametrize("by_keyword", [False, True])
def test_with_a_closure_the_gradient_is_the_one_that_it_computes(by_keyword):
    model, x = net(), torch.randn(3, 4)
    expected = torch.autograd.grad(model(x).square().sum(), model[2].bias)[0]
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().sum()).backward()
        return loss

    tap, seen = keeping(model, select="2.bias", tensors="grad")
    with tap:
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    torch.testing.assert_close(seen, {(0, "2.bias", "grad"): expected})


def test_an_optimizer_inside_another_counts_once():
    class Halving(torch.optim.SGD):
        def step(self):
            super().step()
            self.inner.step()

    model = net()
    inner, outer = torch.optim.SGD(model.parameters(), lr=1), Halving(model.parameters(), lr=1)
    outer.inner = inner
    tap, seen = keeping(model, select="2.bias", tensors=["grad", "update"])
    with tap:
        step(model, outer)
    torch.testing.assert_close(seen[0, "2.bias", "update"], -2 * seen[0, "2.bias", "grad"])


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ({"select": "0"}, ["0.weight", "0.bias"]),
        ({"select": "*.bias"}, ["0.bias", "2.bias"]),
        ({"exclude": ["*.bias", "0"]}, ["2.weight"]),
        ({"select": r"re:^2\.w"}, ["2.weight"]),
    ],
)
def test_a_selector_takes_modules_and_names_of_parameters(entry, names):
    model = net()
    tap, seen = keeping(model, tensors="grad", **entry)
    with tap:
        step(model, torch.optim.SGD(model.parameters()))
    assert [name for _, name, _ in seen] == names


def test_a_tied_weight_has_one_site_that_either_name_selects():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    tap, seen = keeping(nn.DataParallel(model), select="1.weight", tensors="grad")
    with tap:
        step(model, torch.optim.SGD(model.parameters()))
    assert list(seen) == [(0, "0.weight", "grad")]


def test_an_update_that_bfloat16_rounds_away_is_zero_in_the_statistics():
    model = nn.Sequential(nn.RMSNorm(4)).bfloat16()
    entry = {"use": "stats", "tensors": ["update", "grad"], "stats": "zero_fraction"}
    with optap.attach(model, {"features": [entry]}) as tap:
        step(model, torch.optim.AdamW(model.parameters(), lr=5e-4), tap, torch.ones(3, 4).bfloat16())
    found = {(r["address"], r["tensor"]): r["values"]["zero_fraction"] for r in tap.records}
    assert found == {("0.weight", "grad"): 0, ("0.weight", "update"): 1}


def test_a_sparse_gradient_comes_dense():
    model = nn.Embedding(3, 1, sparse=True)
    tap, seen = keeping(model, tensors="grad")
    with tap:
        model(torch.tensor([2, 2, 0])).sum().backward()
        torch.optim.SparseAdam(model.parameters()).step()
    assert seen[0, "weight", "grad"].tolist() == [[1], [0], [2]]


def test_it_keeps_to_its_schedule_taps_no_operator_and_leaves_no_hook():
    model = net()
    optimizer = torch.optim.SGD(model.parameters())
    tap, seen = keeping(model, select="2.bias", tensors="grad", every=2)
    with tap:
        assert "forward" not in vars(model)
        for _ in range(4):
            step(model, optimizer, tap)
    assert [at for at, _, _ in seen] == [0, 2]
    assert not optimizer._optimizer_step_post_hooks and not torch_optimizer._global_optimizer_pre_hooks


def test_one_entry_takes_both_calls_and_parameters():
    model = net()
    tap, seen = keeping(model, select="2", tensors=["wgrad", "grad"])
    with tap:
        step(model, torch.optim.SGD(model.parameters()))
    assert torch.equal(seen[0, "2/linear/0", "wgrad"], seen[0, "2.weight", "grad"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"use": "fake_quant", "format": "bf16"}, "can only be inspected"),
        ({"use": "stats", "gemms": "wgrad"}, "is in no GEMM"),
        ({"use": "stats", "select": "*/linear"}, "selects only operator calls"),
        ({"use": "stats", "select": "0.wieght"}, "selects nothing"),
    ],
)
def test_an_entry_that_could_take_no_parameter_is_refused(entry, message):
    with pytest.raises(optap.ConfigError, match=message):
        optap.attach(net(), {"features": [{"tensors": "grad", **entry}]})


def test_without_an_optimizer_it_says_why_it_never_fired():
    model = net()
    with pytest.warns(optap.OptapWarning, match="no optimizer stepped a parameter"), keeping(model)[0]:
        model(torch.ones(4)).sum().backward()


@pytest.mark.parametrize(
    "entry", [{"use": "dump"}, {"use": "quant_stats", "formats": "int8"}, {"use": "probe"}]
)
def test_the_other_built_in_inspectors_take_them_too(entry, tmp_path):
    model = net()
    config = {"features": [{**entry, "select": "2.weight", "tensors": PARAMETER_TENSORS}]}
    with optap.attach(model, config, out=tmp_path) as tap:
        step(model, torch.optim.SGD(model.parameters(), momentum=0.9))
    found = {(record["address"], record["tensor"]) for record in tap.records}
    assert found == {("2.weight", name) for name in ("value", "grad", "update", "state.momentum_buffer")}
