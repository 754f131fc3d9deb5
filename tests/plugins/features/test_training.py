"""The loss, the learning rate and the gradient norm of each step."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from optap_plugins.autotap import ScriptObserver
from optap_plugins.report import report

CONFIG = {"features": ["training"]}


@pytest.fixture(autouse=True)
def _alone():
    # Hide the optimizers and loss scalers that other tests have left behind.
    gc.freeze()
    yield
    gc.unfreeze()


def net(device="cpu"):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)


def norm(model):
    return torch.cat([p.grad.flatten().cpu().double() for p in model.parameters()]).norm().item()


def values(tap):
    return [record["values"] for record in tap.records]


def test_it_records_the_sum_of_the_micro_batches_the_scheduled_rate_and_the_norm(device):
    model, expected = net(device), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with optap.attach(model, CONFIG) as tap:
        for step in range(3):
            optimizer.zero_grad()
            losses = [model(x).square().mean() / 2 for x in torch.randn(2, 5, 4).to(device)]
            for loss in losses:
                loss.backward()
            total = sum(loss.item() for loss in losses)
            expected.append(pytest.approx({"loss": total, "lr": 0.1 / 2**step, "grad_norm": norm(model)}))
            optimizer.step()
            scheduler.step()
            tap.step()
    assert values(tap) == expected


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_is_taken_out_also_on_a_step_that_is_skipped(fused):
    model, x = net(), torch.randn(5, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0, fused=fused), torch.amp.GradScaler("cpu")
    (loss := model(x).square().mean()).backward()
    expected = {"loss": loss.item(), "lr": 0, "grad_norm": norm(model)}
    with optap.attach(model, CONFIG) as tap:
        for overflows in (True, False):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            model[0].bias.grad += torch.inf if overflows else 0
            scaler.step(optimizer)
            scaler.update()
            tap.step()
    assert values(tap)[0]["loss"] == pytest.approx(loss.item())
    assert values(tap)[1] == pytest.approx(expected)


def test_a_reentrant_checkpoint_is_no_further_loss_and_no_optimizer_is_needed():
    model, x = net(), torch.randn(5, 4, requires_grad=True)
    with optap.attach(model, CONFIG) as tap:
        hidden = checkpoint(model[:2], x, use_reentrant=True)
        (loss := checkpoint(model[2], hidden, use_reentrant=True).sum()).backward()
    assert values(tap) == [{"loss": loss.item()}]


def test_each_optimizer_of_a_gan_has_its_own_loss():
    generator, critic = nn.Linear(4, 4), net()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (critic, generator)]
    losses = []
    with optap.Tap(CONFIG) as tap, ScriptObserver(tap):
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad()
            losses.append(sign * critic(generator(torch.randn(5, 4))).mean())
            losses[-1].backward()
            optimizer.step()
    found = {record["model"]: record["values"]["loss"] for record in tap.records}
    assert found == {"Sequential": losses[0].item(), "Linear": losses[1].item()}


def test_a_model_that_is_first_called_inside_a_closure_has_its_first_step():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"features": ["training", {"use": "stats", "select": "2.bias", "tensors": "update"}]}
    with optap.Tap(config) as tap, ScriptObserver(tap):
        optimizer.step(lambda: model(torch.ones(4)).sum().backward())
    by_feature = {record["feature"]: record["values"] for record in tap.records}
    assert by_feature["training"]["grad_norm"] == pytest.approx(norm(model))
    assert by_feature["stats"]["mean"] == pytest.approx(-0.1)


def test_the_report_draws_the_three_curves(tmp_path):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"features": ["training", {"use": "stats", "tensors": ["grad", "state", "update"]}]}
    with optap.attach(model, config, out=tmp_path) as tap:
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            tap.step()
    result = report(tmp_path)
    page = result.html
    assert all(title in page for title in ("Training", "Gradient norm", "Learning rate"))
    assert not [one for one in result.conclusions if one.level in ("fault", "warning")]


def test_the_norm_of_a_large_gradient_is_exact_to_five_digits():
    model = nn.Linear(2048, 4096, bias=False)
    model.weight.grad = torch.randn_like(model.weight)
    with optap.attach(model, CONFIG) as tap:
        torch.optim.SGD(model.parameters()).step()
    assert values(tap)[0]["grad_norm"] == pytest.approx(norm(model), rel=2e-5)
