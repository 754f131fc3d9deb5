"""``record`` under `attach`, and what `diff` makes of it. The scoreboard has the commands on many ranks."""

import copy
import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional

import optap
from optap._cli import main
from optap.features import RunFolder
from optap_plugins.analysis import diff
from optap_plugins.report import report

SAMPLE = Path(__file__).parents[2] / "data" / "v1" / "recorded"


@pytest.fixture(autouse=True)
def _alone():
    gc.freeze()  # hides the loss scalers that other tests have left behind
    yield
    gc.unfreeze()


def net(*middle, width=16):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(20, width), nn.Linear(width, width), nn.Tanh(), *middle, nn.Linear(width, 20)
    )


def train(folder, model=None, *, steps=3, parts=1, rows=4, padded=0, seed=0, each=lambda *_: None, **options):
    """Record some steps. `each(step, model)` is called before each update."""
    model = model or net()
    optimizer, data = torch.optim.AdamW(model.parameters(), lr=0.01), torch.Generator().manual_seed(1)
    device = next(model.parameters()).device
    torch.manual_seed(seed)
    with optap.attach(model, {"features": [{"use": "record", **options}]}, out=folder) as tap, tap.outside():
        for step in range(steps):
            ids, labels = torch.randint(20, (2, rows, 12), generator=data).to(device)
            labels[:padded, 2:] = -100
            for x, y in zip(ids.chunk(parts), labels.chunk(parts), strict=True):
                (functional.cross_entropy(model(x).flatten(0, 1), y.flatten()) / parts).backward()
            each(step, model)
            optimizer.step()
            optimizer.zero_grad()
            tap.step()
    return folder


def place(found):
    return found.outcome, found.step, found.phase, found.culprit


class Nudge(nn.Module):
    """Moves one row to the next floats, unseen, or does that to a gradient."""

    def __init__(self, where=None):
        super().__init__()
        self.where = where

    def forward(self, x):
        y = x * 1.0
        if self.where == "forward":
            with optap.untraced():
                x.data[0, 0] = x.data[0, 0].nextafter(torch.tensor(9.0))
        z = x.sin() + y
        if self.where == "backward":
            y.register_hook(lambda gradient: gradient.nextafter(torch.tensor(9.0)))
        return z


def test_recording_changes_no_bit_of_the_training(device, tmp_path):
    models = [net(nn.Dropout(0.1)).to(device) for _ in range(2)]
    train(tmp_path / "a", models[0], parts=2)
    optimizer, data = torch.optim.AdamW(models[1].parameters(), lr=0.01), torch.Generator().manual_seed(1)
    torch.manual_seed(0)
    for _ in range(3):
        ids, labels = torch.randint(20, (2, 4, 12), generator=data).to(device)
        for x, y in zip(ids.chunk(2), labels.chunk(2), strict=True):
            (functional.cross_entropy(models[1](x).flatten(0, 1), y.flatten()) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


def test_a_recorded_step_waits_for_the_device_once(accelerator, count_syncs):
    model, x = net().to(accelerator), torch.randint(20, (4, 12)).to(accelerator)
    optimizer = torch.optim.SGD(model.parameters())
    with optap.attach(model, {"features": [{"use": "record"}]}) as tap, tap.outside():
        for _ in range(2):  # the first step copies the sketches' weights to the device
            with count_syncs() as counted:
                model(x).sum().backward()
                optimizer.step()
                tap.step()
    assert counted.syncs == 1


def test_a_mean_of_means_is_named_with_its_line_only_if_the_parts_are_unequal(device, tmp_path):
    def run(name, **options):
        return train(tmp_path / name, net().to(device), **options)

    assert diff(run("a"), run("b", parts=2)).outcome == "rounding"
    found = diff(run("c", padded=2), run("d", padded=2, parts=2))
    assert place(found) == ("differs", 0, "forward", "/cross_entropy/0") and "unequally" in found.cause
    file, line = found.source.rsplit(":", 1)
    assert "cross_entropy" in Path(file).read_text().splitlines()[int(line) - 1]


def test_a_weight_may_be_initialised_through_a_view_while_recording(tmp_path):
    model = net()
    with optap.attach(model, {"features": [{"use": "record"}]}, out=tmp_path / "a") as tap, tap.outside():
        embedding = nn.Embedding(5, 4, padding_idx=2)
        hidden = model(torch.arange(4))
        with torch.no_grad():
            row = hidden[0].zero_()
        assert not embedding.weight[2].any() and not row.detach().any()


@pytest.mark.parametrize("is_seen", [True, False])
def test_clipping_does_not_hide_a_factor(device, tmp_path, is_seen):
    def run(name, factor, divisor):
        model = net().to(device)
        optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(20, device=device).view(2, 10)
        config = {"features": [{"use": "record", "operators": is_seen}]}
        with optap.attach(model, config, out=tmp_path / name) as tap, tap.outside():
            for _ in range(2):
                (model(ids).square().mean() * factor).backward()
                for parameter in model.parameters():
                    parameter.grad /= divisor
                assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.1
                optimizer.step()
                optimizer.zero_grad()
                tap.step()
        return tmp_path / name

    reference = run("a", 1.0, 1.0)
    found = diff(reference, run("b", 4.0, 1.0))
    if is_seen:
        assert place(found) == ("differs", 0, "forward", "/mul/0")
        assert "4.00 times as large before clipping" in found.cause
        assert diff(reference, run("c", 4.0, 4.0)).ok
        assert diff(reference, run("d", 1.0, 0.5)).cause.startswith("Before clipping, every gradient is 2.00")
    else:
        assert found.outcome == "unknown" and "Clipping would hide" in found.cause


def test_the_rounding_of_a_large_gradients_norm_is_no_fault(tmp_path):
    def run(shards):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2048, 4096), nn.Linear(4096, 2))
        with optap.attach(model, {"features": [{"use": "record"}]}, out=tmp_path / str(shards)) as tap:
            with tap.outside():
                model(torch.randn(2, 2048)).sum().backward()
                pieces = [piece for one in model.parameters() for piece in one.grad.chunk(shards)]
                nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, nn.utils.get_total_norm(pieces))
                torch.optim.SGD(model.parameters()).step()
        return tmp_path / str(shards)

    assert diff(run(1), run(16)).ok


def test_an_operator_is_named_although_the_runs_pad_differently(device, tmp_path):
    def run(name, length, activation):
        model = net(activation).to(device)
        optimizer = torch.optim.SGD(model.parameters())
        ids = functional.pad(torch.arange(1, 19, device=device).view(3, 6), (0, length - 6))
        with (
            optap.attach(model, {"features": [{"use": "record"}]}, out=tmp_path / name) as tap,
            tap.outside(),
        ):
            functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten(), ignore_index=0).backward()
            optimizer.step()
        return tmp_path / name

    reference = run("a", 6, nn.SiLU())
    found = diff(reference, run("b", 9, nn.SiLU()))
    assert found.ok and "5 operators were compared" in found.notes[0]
    assert place(diff(reference, run("c", 9, nn.GELU()))) == ("differs", 0, "forward", "3/gelu/0")


def test_the_size_grows_neither_with_the_batch_nor_with_the_width(tmp_path):
    small = train(tmp_path / "a", steps=1)
    large = train(tmp_path / "b", net(width=256), steps=1, rows=64, parts=4)
    sizes = [(folder / "records.jsonl").stat().st_size for folder in (small, large)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.04)


@pytest.mark.parametrize(
    ("options", "full"),
    [
        ({}, [*range(17), 32]),
        ({"every": 10}, [0, 10, 20, 30]),
        ({"full": [[3, 4], [32, None]]}, [3, 4, 32, 33]),
    ],
)
def test_the_first_steps_are_full_and_then_ever_fewer_unless_a_schedule_says(tmp_path, options, full):
    records = optap.read_records(train(tmp_path / "a", steps=34, **options))
    assert [record["step"] for record in records if record["values"]["is_full"]] == full


def test_a_fault_between_the_full_steps_is_no_all_clear(tmp_path):
    def spoil(step, model):
        if step == 5:
            model[1].weight.grad.neg_()

    options = {"steps": 9, "full": [[0, 2], [8, 8]], "command": {"script": "train.py"}}
    reference = train(tmp_path / "a", **options)
    assert diff(reference, train(tmp_path / "b", parts=2, **options)).ok
    found = diff(reference, train(tmp_path / "c", parts=2, each=spoil, **options))
    assert not found.ok and found.phase == "weights" and found.step in (6, 7)
    assert found.commands[1] == f"optap record -o {tmp_path}/c-again --full 4:7 --steps 8 train.py"


def test_other_masks_are_named_as_that_and_both_remedies_work(tmp_path):
    def compared(draws, parts):
        reference = train(tmp_path / f"a-{draws}", net(nn.Dropout(0.2)), draws=draws)
        return diff(
            reference, train(tmp_path / draws, net(nn.Dropout(0.2)), draws=draws, seed=1, parts=parts)
        )

    found = compared("own", 1)
    assert place(found) == ("unknown", 0, "forward", "3/dropout/0") and "dropout masks" in found.cause
    assert (compared("same", 1).outcome, compared("none", 2).outcome) == ("equal", "rounding")


def test_without_operators_other_masks_are_not_blamed_and_a_factor_is(tmp_path):
    def run(name, **options):
        return train(tmp_path / name, net(nn.Dropout(0.2)), operators=False, **options)

    def double(_, model):
        for parameter in model.parameters():
            parameter.grad *= 2

    reference = run("a")
    assert "dropout masks" in diff(reference, run("b", seed=1)).cause
    assert diff(reference, run("c", each=double)).cause.startswith("Every gradient is 2.00 times as large.")


@pytest.mark.parametrize(("phase", "culprit"), [("forward", "3/sin/0"), ("backward", "3/add/0")])
def test_exact_names_the_first_operator_that_is_one_float_off(tmp_path, phase, culprit):
    runs = [train(tmp_path / str(where), net(Nudge(where))) for where in (None, phase)]
    assert diff(*runs).outcome == "rounding"
    assert place(diff(*runs, exact=True)) == ("differs", 0, phase, culprit)
    assert diff(runs[0], runs[0], exact=True).outcome == "equal"


def test_a_second_reference_measures_the_noise(tmp_path):
    def run(seed, size=0.01):
        def shake(_, model):
            for parameter in model.parameters():
                parameter.grad *= 1 + size * torch.randn_like(parameter)

        return train(tmp_path / str(seed), seed=seed, each=shake)

    first, second, third = run(1), run(2), run(3)
    assert place(diff(first, third))[:3] == ("differs", 0, "gradients")
    assert diff(first, third, noise=second).ok
    assert place(diff(first, run(4, size=1.0), noise=second))[:3] == ("differs", 0, "gradients")


def test_an_extra_layer_that_renumbers_the_others_is_no_fault(tmp_path):
    assert (
        diff(train(tmp_path / "a"), train(tmp_path / "b", net(nn.Identity(), nn.Flatten(2)))).outcome
        == "equal"
    )


def test_of_two_optimizers_that_take_turns_the_first_is_blamed_and_not_what_follows(tmp_path):
    def run(name, rate):
        torch.manual_seed(0)
        both = nn.ModuleDict({"maker": nn.Linear(4, 8), "critic": nn.Sequential(nn.Linear(8, 8), nn.Tanh())})
        makers, critics = (
            torch.optim.SGD(both[key].parameters(), lr) for key, lr in (("maker", 0.1), ("critic", rate))
        )
        with optap.attach(both, {"features": [{"use": "record"}]}, out=tmp_path / name) as tap, tap.outside():
            for _ in range(2):
                made = both.maker(torch.randn(6, 4))
                for optimizer, loss in (
                    (critics, lambda x: both.critic(x.detach())),
                    (makers, lambda x: -both.critic(x)),
                ):
                    optimizer.zero_grad()
                    loss(made).mean().backward()
                    optimizer.step()
                tap.step()
        return tmp_path / name

    reference = run("a", 0.1)
    assert diff(reference, run("b", 0.1)).outcome == "equal"
    assert place(diff(reference, run("c", 0.2))) == ("differs", 0, "update", "critic.0.weight")


def test_without_an_optimizer_there_is_no_all_clear(tmp_path):
    for name in "ab":
        model = net()
        with optap.attach(model, {"features": [{"use": "record"}]}, out=tmp_path / name):
            model(torch.arange(8)).sum().backward()
    found = diff(tmp_path / "a", tmp_path / "b")
    assert found.outcome == "unknown" and "no torch.optim optimizer" in found.cause


def test_the_command_prints_json_and_saves_what_the_report_draws(tmp_path):
    runs = [str(train(tmp_path / str(parts), parts=parts, padded=2)) for parts in (1, 2)]
    done = CliRunner().invoke(main, ["diff", *runs, "--json", "-o", str(tmp_path / "out")])
    printed = json.loads(done.stdout)
    assert (done.exit_code, printed["ok"], printed["culprit"]) == (1, False, "/cross_entropy/0")
    assert printed["settings"] == {"backward passes in a step": [1, 2]}
    [finding] = report(tmp_path / "out").conclusions
    assert (finding.kind, finding.address, finding.step) == ("runs_part", "/cross_entropy/0", 0)
    drawn = {(one["step"], one.get("address")) for one in optap.read_records(tmp_path / "out")}
    assert {(0, "1/linear/0"), (2, "1/linear/0"), (2, None)} <= drawn
    assert CliRunner().invoke(main, ["diff", runs[0], runs[0]]).exit_code == 0


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda values: values.update(version=2), "Upgrade optap"),
        (lambda values: values["nodes"][3].update(inputs=[[99, 0]]), "step 0 is damaged"),
        (lambda values: values["parameters"][0]["tensors"]["grad"]["mean"].update(numbers="AAAA"), "damaged"),
        (lambda values: values.update(nodes=7), "damaged"),
    ],
)
def test_a_damaged_record_is_an_error_that_names_the_run(tmp_path, spoil, says):
    good = train(tmp_path / "a", steps=1)
    [record] = copy.deepcopy(list(optap.read_records(good)))
    spoil(record["values"])
    with RunFolder.create(tmp_path / "b", config={"features": [{"use": "record"}]}) as run:
        run.write(0, [record])
    with pytest.raises(optap.OptapError, match=f"{tmp_path}/b.*{says}"):
        diff(good, tmp_path / "b")


def test_a_copy_that_was_cut_short_gets_no_all_clear_but_a_shorter_run_does(tmp_path):
    whole = train(tmp_path / "a")
    file = shutil.copytree(whole, tmp_path / "b") / "records.jsonl"
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:2]))
    found = diff(whole, tmp_path / "b")
    assert found.outcome == "unknown" and "lost records" in found.cause
    assert diff(whole, train(tmp_path / "c", steps=2)).outcome == "equal"


def test_a_run_of_another_feature_is_refused(tmp_path):
    RunFolder.create(tmp_path / "a").close()
    with pytest.raises(optap.OptapError, match="without the feature record"):
        diff(tmp_path / "a", tmp_path / "a")


def test_the_stored_sample_agrees_with_a_new_run_and_shows_a_new_fault(tmp_path):
    """The sample was made by ``train(folder, exact_net(), steps=3, full=[[0, 1]])``. Never regenerate it."""
    sample = shutil.copytree(SAMPLE, tmp_path / "sample")
    found = diff(sample, train(tmp_path / "a", exact_net(), parts=2))
    assert found.ok and found.notes[0].startswith(
        "In steps 0 to 1 the runs agree: 5 parameters and 4 operators"
    )
    other = exact_net()
    other[2] = nn.Sigmoid()
    assert place(diff(sample, train(tmp_path / "b", other))) == ("differs", 0, "forward", "2/sigmoid/0")


def exact_net():
    """Its weights do not depend on how a release of torch initialises them."""
    model = net()
    for number, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) * (7 + 4 * number) % 23 / 32 - 0.34375).view_as(
            parameter
        )
    return model
