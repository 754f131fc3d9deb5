"""What `diff` makes of the updates that a GradScaler skips."""

import gc

import pytest
import torch
from torch import nn

import optap
from optap_plugins.analysis import diff


@pytest.fixture(autouse=True)
def _alone():
    gc.freeze()  # hides the loss scalers that other tests have left behind
    yield
    gc.unfreeze()


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, 20), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 20))


def batch(step):
    return torch.randint(20, (4, 12), generator=torch.Generator().manual_seed(step))


def place(found):
    return found.outcome, found.step, found.phase, found.culprit


def train_scaled(
    folder,
    overflows=(),
    *,
    layers=(3,),
    kind=torch.optim.AdamW,
    fused=None,
    entry=None,
    after=lambda *_: None,
):
    """Train with a GradScaler and two optimizers. In the steps `overflows`, those of `layers` are skipped."""
    model, scaler = net(), torch.amp.GradScaler("cpu")
    optimizers = [kind(part.parameters(), lr=0.01, fused=fused) for part in (model[:2], model[2:])]
    with optap.attach(model, {"features": [{"use": "record", **(entry or {})}]}, out=folder) as tap:
        for step in range(6):
            scaler.scale(model(batch(step)).square().mean()).backward()
            for layer in layers if step in overflows else ():
                model[layer].bias.grad *= torch.inf
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
            after(step, model)
            tap.step()
    return folder


def test_a_skip_of_one_of_two_optimizers_is_no_fault(tmp_path):
    skipping = train_scaled(tmp_path / "a", [2])
    found = diff(train_scaled(tmp_path / "b"), skipping)
    assert place(found) == ("unknown", 2, "update", None) and "candidate's loss scaler skips" in found.cause
    found = diff(skipping, train_scaled(tmp_path / "c", [2]))
    assert found.ok and "steps 0 to 1 and 3 to 5 the runs agree" in found.notes[0]
    assert "The loss scalers of both runs skip step 2." in found.notes


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_skip_in_a_step_that_is_not_recorded_is_no_fault(tmp_path, kind):
    def run(name, overflows):
        return train_scaled(tmp_path / name, overflows, kind=kind, entry={"every": 4})

    skipping = run("a", [2])
    found = diff(run("b", []), skipping)
    assert (found.outcome, found.step) == ("unknown", 4) and "skipped different updates" in found.cause
    assert diff(skipping, run("c", [2])).ok


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("entry", [{}, {"full": [[0, 1], [4, 5]]}])
@pytest.mark.parametrize("layers", [(1,), (1, 3)])
def test_skips_of_different_optimizers_in_one_step_are_no_fault(tmp_path, kind, entry, layers):
    def run(name, layers):
        return train_scaled(tmp_path / name, [2], layers=layers, kind=kind, entry=entry)

    other = run("a", layers)
    found = diff(run("b", (3,)), other)
    assert place(found) == ("unknown", 2, "update", None) and "different optimizers" in found.cause
    assert diff(other, run("c", layers)).ok


@pytest.mark.parametrize(("entry", "step"), [({}, 2), ({"full": [[0, 1], [4, 5]]}, 3), ({"every": 4}, 4)])
def test_skips_of_different_fused_optimizers_are_no_fault(tmp_path, entry, step):
    def run(name, layers, fused=True):
        return train_scaled(tmp_path / name, [2], layers=layers, fused=fused, entry=entry)

    first = run("a", (1,))
    assert place(diff(first, run("b", (3,)))) == ("unknown", step, "update", None)
    assert diff(first, run("c", (1,), fused=None)).ok


@pytest.mark.parametrize(("entry", "step"), [({}, 5), ({"every": 4}, 4)])
def test_a_skip_of_one_optimizer_is_seen_without_a_record_of_the_next_step(tmp_path, entry, step):
    found = diff(train_scaled(tmp_path / "a", entry=entry), train_scaled(tmp_path / "b", [step], entry=entry))
    assert place(found) == ("unknown", step, "update", None) and "loss scaler skips" in found.cause


def test_weights_that_both_scripts_change_after_a_skipped_update_are_no_fault(tmp_path):
    def run(name, overflows, fused=None, twice=None):
        def decay(step, model):
            model[0].weight.data.mul_(0.81 if step == twice else 0.9)

        return train_scaled(tmp_path / name, overflows, layers=(1, 3), fused=fused, after=decay)

    skipping = run("a", [2])
    assert place(diff(run("b", []), skipping)) == ("unknown", 2, "update", None)
    assert diff(run("c", [2], fused=True), skipping).ok
    found = diff(run("d", [2], fused=True, twice=2), skipping)
    assert place(found) == ("differs", 3, "weights", "0.weight")


def train_in_turns(folder, skipped=None, faster_from=None):
    """Each optimizer has a backward pass of its own, as in a GAN. The turn `skipped` overflows in step 2."""
    model, scaler = net(), torch.amp.GradScaler("cpu")
    parts = model[:2], model[2:]
    optimizers = [torch.optim.AdamW(part.parameters(), lr=0.01) for part in parts]
    with optap.attach(model, {"features": [{"use": "record"}]}, out=folder) as tap:
        for step in range(5):
            optimizers[1].param_groups[0]["lr"] *= 2 if step == faster_from else 1
            for turn, optimizer in enumerate(optimizers):
                model.zero_grad()
                scaler.scale(model(batch(2 * step + turn)).square().mean()).backward()
                parts[turn][1].bias.grad *= torch.inf if (step, turn) == (2, skipped) else 1
                scaler.step(optimizer)
            scaler.update()
            tap.step()
    return folder


@pytest.mark.parametrize("turns", [(None, 0), (None, 1), (0, 1)])
def test_a_skip_where_optimizers_take_turns_is_no_fault(tmp_path, turns):
    skipping = train_in_turns(tmp_path / "a", turns[1])
    found = diff(train_in_turns(tmp_path / "b", turns[0]), skipping)
    assert place(found) == ("unknown", 2, "update", None) and "loss scaler" in found.cause
    assert diff(skipping, train_in_turns(tmp_path / "c", turns[1])).ok


def test_a_step_whose_second_turn_differs_is_not_said_to_agree(tmp_path):
    found = diff(train_in_turns(tmp_path / "a"), train_in_turns(tmp_path / "b", faster_from=2))
    assert place(found)[:3] == ("differs", 2, "update")
    assert found.notes[0].startswith("In steps 0 to 1 the runs agree")


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_as_many_skips_in_other_unrecorded_steps_are_no_fault(tmp_path, kind):
    runs = [train_scaled(tmp_path / str(step), [step], kind=kind, entry={"every": 4}) for step in (2, 3)]
    found = diff(*runs)
    assert (found.outcome, found.step) == ("unknown", 4) and "skipped updates" in found.cause
