"""Ranks that differ, lag or fail: what is recorded, and that nobody hangs."""

import contextlib
import os
import threading
from unittest import mock

import attrs
import pytest
import torch
import torch.distributed as dist
from torch import nn

import optap
from optap.features import RunFolder, load_config
from optap_plugins.analysis import find_nan, tune
from optap_plugins.cli.dry_run import dry_run
from optap_plugins.distributed import channel, reducer
from optap_plugins.distributed import tree as _tree
from optap_plugins.distributed.rank_group import RankGroup
from parallel_models import STATS, batch, by_site, mesh_of, net, stats_of
from ranks import on_ranks

pytestmark = pytest.mark.slow


def stats(**more):
    return {"features": [{"use": "stats", "stats": STATS, "tensors": ["activation"], **more}]}


def layer():
    torch.manual_seed(0)
    return nn.Linear(4, 4)


def data(rank, step=0):
    return torch.arange(8.0).view(2, 4) + 10 * rank + 100 * step


def of_ranks(ranks, step=0):
    return pytest.approx(stats_of(torch.cat([data(rank, step) for rank in ranks])))


def impatient(seconds=1.2):
    os.environ["OPTAP_RANK_TIMEOUT"] = str(seconds)


@contextlib.contextmanager
def feature(factory):
    def hook(self, register):
        register("mine", factory)

    name = optap.plugins.register(
        type("Plugin", (), {"optap_register_features": optap.hookimpl(hook)})(), "mine"
    )
    try:
        yield
    finally:
        optap.plugins.unregister(name)


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except optap.OptapError as error:
        return f"{type(error).__name__}: {error}"


def train(tap, model, rank, steps):
    for _ in range(steps):
        model(data(rank, tap.current_step))
        tap.step()


# Ranks that run different operators


class Experts(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.router = layer()
        self.local = nn.Linear(4, 4)
        self.local.weight.data = torch.arange(16.0).view(4, 4).roll(rank // 2)  # two experts, equal in sum
        self.rare = layer()

    def forward(self, x, rare):
        x = self.local(self.router(x))
        return self.rare(x) if rare else x


@on_ranks(4, over=["flat", "deep"])
def experts(me, tree):
    config = stats(tensors=["activation", "weight"])
    config["features"].append({"use": "probe", "select": "rare"})
    model = Experts(me.rank)
    with mock.patch.object(_tree, "FAN_IN", 2 if tree == "deep" else 8):
        with optap.attach(model, config, out=me.folder):
            model(data(me.rank)[: 0 if me.rank == 2 else 2], rare=me.rank == 3)


def test_an_empty_batch_adds_nothing(experts):
    assert by_site(experts.records)["router/linear/0", "activation"]["values"] == of_ranks([0, 1, 3])


def test_each_weight_under_one_address_counts_once(experts):
    sites = by_site(experts.records)
    assert sites["router/linear/0", "weight"]["values"] == pytest.approx(stats_of(layer().weight))
    assert sites["local/linear/0", "weight"]["values"] == pytest.approx(stats_of(torch.arange(16).repeat(2)))


def test_an_operator_of_one_rank_is_recorded_and_listed_without_complaint(experts):
    assert ("rare/linear/0", "activation") in by_site(experts.records)
    rows = RunFolder(experts.folder).operators()
    assert [row["address"] for row in rows] == ["router/linear/0", "local/linear/0", "rare/linear/0"]
    assert experts.warnings == [[]] * 4


@on_ranks(2)
def stages(me):
    stage = nn.Sequential()
    stage.add_module(f"stage{me.rank}", layer())
    typo = error_of(optap.attach, stage, stats(select=["stage0", "stage2"]), out=me.folder)
    left_behind = me.folder.exists()
    dist.barrier()
    config = {"features": [*stats(select="stage1")["features"], {"use": "probe", "select": "*/conv2d"}]}
    with optap.attach(stage, config, out=me.folder) as tap:
        train(tap, stage, me.rank, 1)
    late = optap.Tap(stats(select="stage2"))
    late.add(stage, "stage")
    return typo, left_behind, error_of(late.detach)


def test_a_selector_may_match_on_one_pipeline_stage_only(stages):
    assert [(r["address"], r["values"]) for r in stages.records] == [("stage1/linear/0", of_ranks([1]))]


def test_a_selector_that_matches_on_no_rank_is_an_error_on_all(stages):
    for typo, left_behind, _ in stages.results:
        assert "'stage2' selects nothing" in typo
        assert not left_behind


def test_the_first_rank_alone_says_what_came_to_nothing(stages):
    assert [len(said) for said in stages.warnings] == [1, 0]
    assert "probe never fired" in stages.warnings[0][0]
    assert "'stage2' selects nothing" in stages.results[0][2]
    assert stages.results[1][2] is None


class OnOddRanks:
    def inspect_tensor_enabled(self, site, step):
        return site.rank % 2 == 1, None

    def inspect_tensor(self, site, tensor):
        site.record(top=tensor.max())


@on_ranks(4)
def answers(me):
    model = layer()
    config = {"features": [{"use": "mine", "tensors": ["activation"]}]}
    with feature(OnOddRanks), optap.attach(model, config, out=me.folder) as tap:
        train(tap, model, me.rank, 2)
        return tap.rank, tap.records


def test_features_may_answer_differently_on_each_rank_and_their_records_name_it(answers):
    found = [(record["step"], record["rank"], record["values"]["top"]) for record in answers.records]
    assert found == [(0, 1, 17), (0, 3, 37), (1, 1, 117), (1, 3, 137)]


def test_every_rank_reads_the_records_as_soon_as_the_step_has_ended(answers):
    assert answers.results == [(rank, answers.records) for rank in range(4)]


# Options


@on_ranks(2)
def per_rank(me):
    model = layer()
    config = {**stats(tensors=["activation", "weight"]), "per_rank": True}
    with optap.attach(model, config, out=me.folder) as tap:
        train(tap, model, me.rank, 1)


def test_per_rank_keeps_the_ranks_apart(per_rank):
    weight = pytest.approx(stats_of(layer().weight))
    found = [(record["rank"], record["values"]) for record in per_rank.records]
    assert found == [(0, of_ranks([0])), (0, weight), (1, of_ranks([1])), (1, weight)]


@on_ranks(4, over=["group", "mesh"])
def groups(me, kind):
    mesh, model = mesh_of(dp=2, tp=2)["dp"], layer()
    group = mesh if kind == "mesh" else mesh.get_group()
    with optap.attach(model, stats(), out=me.folder / str(me.rank % 2), group=group) as tap:
        train(tap, model, me.rank, 1)


def test_each_group_merges_its_own_ranks(groups):
    for first in range(2):
        [record] = optap.read_records(groups.folder / str(first))
        assert record["values"] == of_ranks([first, first + 2])


@on_ranks(2)
def alone(me):
    model, group = layer(), dist.new_group([1])
    if me.rank == 0:
        return [error_of(optap.attach, model, stats(), group=wrong) for wrong in (group, "dp", True)]
    with optap.attach(model, stats(), out=me.folder, group=False) as tap:
        train(tap, model, me.rank, 1)
    with optap.attach(model) as tap:
        tap.step()


def test_group_false_and_bare_hooks_need_no_other_rank(alone):
    assert [(record["rank"], record["values"]) for record in alone.records] == [(1, of_ranks([1]))]
    assert alone.warnings == [[], []]


@on_ranks(2)
def tuned_on_one_rank(me):
    if me.rank == 1:
        impatient()
        return tune(layer(), [data(0)], format="int8", max_error=0.1).met


def test_tune_needs_no_other_rank_and_says_how_to_skip_the_wait(tuned_on_one_rank):
    assert tuned_on_one_rank.results == [None, True]
    [], [warning] = tuned_on_one_rank.warnings
    assert "Not all ranks have called tune" in warning and "group=False" in warning


@on_ranks(2)
def asked_on_one_rank(me):
    if me.rank == 1:
        os.environ["OPTAP_RANK_TIMEOUT"] = "1"
        example = torch.full((4,), torch.nan)
        return find_nan(layer(), example).culprit, dry_run(load_config(stats()), layer(), example)


def test_find_nan_and_a_rehearsal_need_no_other_rank(asked_on_one_rank):
    assert asked_on_one_rank.results == [None, ("/linear/0", [{"/linear/0": ["activation"]}])]


def test_a_wrong_group_is_refused(alone):
    outside, *others = alone.results[0]
    assert "Rank 0 is not in this group" in outside
    assert all("ConfigError: group= takes a process group" in error for error in others)


# The run folder


@on_ranks(2)
def resumed(me):
    model, config = layer(), {**stats(every=2), "sinks": ["csv"]}
    with optap.attach(model, config, out=me.folder if me.rank == 0 else None) as first:
        train(first, model, me.rank, 4)
    refusal = error_of(optap.attach, model, config, out=me.folder)
    out = me.folder.with_name("elsewhere") if me.rank else me.folder
    with optap.attach(model, config, out=out, resume=True) as second:
        start = second.current_step
        train(second, model, me.rank, 2)
    return first.folder, second.folder, start, refusal


def test_one_folder_serves_the_job(resumed):
    assert [result[:2] for result in resumed.results] == [(resumed.folder, resumed.folder)] * 2
    assert not resumed.folder.with_name("elsewhere").exists()
    assert ["one folder serves the job" in "".join(said) for said in resumed.warnings] == [False, True]


def test_a_resumed_job_continues_its_step_count(resumed):
    assert [result[2] for result in resumed.results] == [4, 4]
    found = [(record["step"], record["values"]) for record in resumed.records]
    assert found == [(step, of_ranks([0, 1], step)) for step in (0, 2, 4)]
    assert RunFolder(resumed.folder).steps == 6


def test_a_folder_that_holds_a_run_is_refused_on_every_rank(resumed):
    assert all("holds a run already" in result[3] for result in resumed.results)


# Traffic


@on_ranks(2)
def traffic(me):
    counts = {}
    for select in ("head", "*"):
        model = net()
        with optap.attach(model, stats(select=select, every=2)) as tap:
            for step in range(2):
                model(batch())
                with (
                    mock.patch.object(
                        channel.StoreChannel,
                        "_request",
                        autospec=True,
                        side_effect=channel.StoreChannel._request,
                    ) as ask,
                    mock.patch.object(
                        channel.StoreChannel, "put", autospec=True, side_effect=channel.StoreChannel.put
                    ) as put,
                ):
                    tap.step()
                counts[select, step] = put.call_count if step == 0 else ask.call_count
    return counts


def test_a_due_step_sends_a_fixed_number_of_messages_and_an_idle_one_none(traffic):
    for counts, sent in zip(traffic.results, [2, 1], strict=True):
        assert counts == {("head", 0): sent, ("*", 0): sent, ("head", 1): 0, ("*", 1): 0}


@attrs.frozen
class Big:
    values: torch.Tensor

    def merge(self, other):
        return Big(self.values + other.values)

    def result(self):
        return {"sum": self.values.sum()}


def noise(rank):
    return torch.randint(2**40, (2_000_000,), generator=torch.Generator().manual_seed(rank))


@on_ranks(2)
def odd_partials(me):
    class Local(Big):
        pass

    class Mine:
        def inspect_tensor(self, site, tensor):
            site.accumulate(Big(noise(me.rank)) if site.step else Local(tensor))

    model = layer()
    with feature(Mine), optap.attach(model, {"features": [{"use": "mine", "tensors": "output"}]}) as tap:
        error = error_of(train, tap, model, me.rank, 1)
        train(tap, model, me.rank, 1)
    return error, tap.records


def test_a_partial_that_cannot_be_pickled_is_named_and_the_next_step_is_right(odd_partials):
    (_, records), (error, _) = odd_partials.results
    assert error.startswith("PluginError: Results travel between ranks pickled, and those of mine cannot be")
    assert [record.get("ranks") for record in records] == [1, None]


def test_a_partial_may_be_larger_than_a_store_takes_at_once(odd_partials):
    assert odd_partials.results[0][1][1]["values"] == {"sum": (noise(0) + noise(1)).sum()}


# Ranks out of step


@on_ranks(4, over=["first", "inner", "leaf"])
def uneven(me, longest):
    model, longest = layer(), {"first": 0, "inner": 2, "leaf": 3}[longest]
    with mock.patch.object(_tree, "FAN_IN", 2), optap.attach(model, stats(), out=me.folder) as tap:
        train(tap, model, me.rank, 2 if me.rank == longest else 1)
        if me.rank == longest:
            model(data(me.rank, 2))
    return longest


def test_ranks_may_take_different_numbers_of_steps(uneven):
    longest = uneven.results[:1]
    found = [(record["step"], record.get("ranks"), record["values"]) for record in uneven.records]
    assert found == [
        (0, None, of_ranks(range(4))),
        (1, 1, of_ranks(longest, 1)),
        (2, 1, of_ranks(longest, 2)),
    ]
    assert RunFolder(uneven.folder).steps == 3
    assert uneven.warnings == [[]] * 4


@on_ranks(2)
def crossed(me):
    """Rank 1 ends each step only after a collective that rank 0 enters after ending it."""
    model = layer()
    with optap.attach(model, stats(), out=me.folder) as tap:
        dist.barrier()
        with mock.patch.object(tap._reducer._rendezvous, "grace", 0.2):
            for step in range(3):
                model(data(me.rank, step))
                for action in (tap.step, dist.barrier)[:: -1 if me.rank else 1]:
                    action()


def test_steps_and_the_jobs_collectives_may_come_in_any_order(crossed):
    assert [record["values"] for record in crossed.records] == [of_ranks([0, 1], step) for step in range(3)]
    assert crossed.warnings == [[], []]


@on_ranks(2)
def restored(me):
    model = layer()
    with optap.attach(model, stats(), out=me.folder) as tap:
        tap.load_state_dict({**tap.state_dict(), "step": 50})
        train(tap, model, me.rank, 1)
        if me.rank == 0:
            tap.load_state_dict({**tap.state_dict(), "step": 7})
        train(tap, model, me.rank, 1)


def test_ranks_that_disagree_on_the_step_are_not_merged_in_silence(restored):
    found = [(record["step"], record["values"]) for record in restored.records]
    assert found == [(50, of_ranks([0, 1], 50)), (7, of_ranks([0], 7)), (51, of_ranks([1], 51))]
    [said] = restored.warnings[0]
    assert "at step 7 and others at step 51" in said


@on_ranks(2)
def late_backward(me):
    model = layer()
    with optap.attach(model, stats(tensors=["gradient"], every=5), out=me.folder) as tap:
        output = model(data(0))
        tap.step()
        output.backward(data(me.rank))
        tap.step()


def test_what_is_recorded_on_an_idle_step_is_not_lost(late_backward):
    assert [(r["step"], r["values"]) for r in late_backward.records] == [(0, of_ranks([0, 1]))]
    assert RunFolder(late_backward.folder).steps == 2


# Ranks that fail, or never come. Each barrier would time out if a rank were still waiting in optap.


@on_ranks(2, over=[0, 1])
def raising(me, culprit):
    model = layer()
    os.environ["OPTAP_RANK_TIMEOUT"] = "3600"
    with contextlib.suppress(ZeroDivisionError), optap.attach(model, stats(), out=me.folder) as tap:
        train(tap, model, me.rank, 1)
        dist.barrier()
        if me.rank == culprit:
            model(data(me.rank, 1))
            raise ZeroDivisionError
        dist.barrier()  # the culprit must leave the tap without this rank's help
        train(tap, model, me.rank, 2)
    if me.rank == culprit:
        dist.barrier()
    return culprit


def test_a_rank_that_raises_neither_waits_nor_is_waited_for(raising):
    found = [(record.get("ranks"), record["values"]) for record in raising.records]
    if raising.results[0] == 0:
        assert found[:2] == [(None, of_ranks([0, 1])), (1, of_ranks([0], 1))]
        kept = [(record["rank"], record["values"]) for record in raising.records[2:]]
        assert kept == [(1, of_ranks([1], 1)), (1, of_ranks([1], 2))]
    else:
        assert found == [(None, of_ranks([0, 1])), (None, of_ranks([0, 1], 1)), (1, of_ranks([0], 2))]


@on_ranks(2, over=[0, 1])
def only_one(me, attacher):
    impatient()
    model, config = layer(), stats(stop=100 + attacher)  # no other scenario's taps pair with these

    def work():
        with optap.attach(model, config, out=me.folder) as tap:
            train(tap, model, me.rank, 3)

    return attacher, error_of(work) if me.rank == attacher else None


def test_a_tap_on_one_rank_only_says_so(only_one):
    attacher, error = only_one.results[only_one.results[0][0]]
    [said] = only_one.warnings[attacher]
    assert "group=False" in said
    if attacher == 0:
        assert "without rank 1" in said
        found = [(record["ranks"], record["values"]) for record in only_one.records]
        assert found == [(1, of_ranks([0], step)) for step in range(3)]
    else:
        assert "Rank 0 has not attached within 1.2 s" in error


@on_ranks(2)
def stuck(me):
    model = layer()
    tap = optap.attach(model, stats(), out=me.folder)
    dist.barrier()
    if me.rank == 0:
        with mock.patch.multiple(tap._reducer._rendezvous, grace=0.1, timeout=0.3), tap:
            train(tap, model, 0, 1)
    dist.barrier()
    tap.detach()


def test_the_wait_for_a_stuck_rank_ends_with_its_name(stuck):
    assert [(record["ranks"], record["values"]) for record in stuck.records] == [(1, of_ranks([0]))]
    assert "stopped waiting for rank 1" in stuck.warnings[0][0]


@on_ranks(2)
def storeless(me):
    model = layer()
    with optap.attach(model, stats(), out=me.folder) as tap:
        train(tap, model, me.rank, 1)
        dist.barrier()
        gone = mock.Mock(side_effect=dist.DistNetworkError("Broken pipe"))
        tap._reducer._rendezvous.channel._store = mock.Mock(set=gone, check=gone)
        train(tap, model, me.rank, 2)


def test_the_job_goes_on_without_its_store(storeless):
    assert [record.get("ranks") for record in storeless.records if "rank" not in record] == [None, 1, 1]
    assert all(len(said) == 1 and "lost the job's store" in said[0] for said in storeless.warnings)


# In this process


def test_seventy_ranks_merge_through_three_levels(monkeypatch):
    store, local, size, found = dist.HashStore(), threading.local(), 70, {}
    monkeypatch.setattr(reducer, "find_rank_group", lambda _: RankGroup(store, (*range(size),), local.rank))
    models = [layer() for _ in range(size)]

    def work(rank):
        local.rank = rank
        with optap.attach(models[rank], stats(tensors=["activation", "weight"]), group="all") as tap:
            train(tap, models[rank], rank, 1)
        found[rank] = [record["values"] for record in tap.records]

    threads = [threading.Thread(target=work, args=[rank], daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(90)
    assert found[0] == [of_ranks(range(size)), pytest.approx(stats_of(layer().weight))]
    assert len(found) == size


@pytest.mark.parametrize("size", [1, 2, 8, 9, 64, 65, 1000, 1024])
def test_the_tree_reaches_every_rank_once(size):
    below = [branch[0] for index in range(size) for branch in _tree.subtrees(index, size)]
    assert sorted(below) == list(range(1, size))


def test_a_group_without_torch_distributed_is_refused():
    with pytest.raises(optap.ConfigError, match="not initialized"):
        optap.attach(layer(), stats(), group="world")


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_wrong_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("OPTAP_RANK_TIMEOUT", text)
    monkeypatch.setattr(reducer, "find_rank_group", lambda _: RankGroup(dist.HashStore(), (0, 1), 0))
    with pytest.raises(optap.ConfigError, match="OPTAP_RANK_TIMEOUT must be a number of seconds"):
        optap.attach(layer(), stats(), group="all")


def test_a_job_of_many_ranks_without_a_transport_fails_loudly(monkeypatch):
    launcher = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}
    for name, value in {**launcher, "OPTAP_BLOCK": "essential-distributed"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(optap.PluginError, match="no plugin merges their results"):
        optap.attach(layer(), stats())


@on_ranks(2)
def blocked_store(me):
    return error_of(optap.attach, layer(), {**stats(), "block": "optap:json_lines"}, out=me.folder)


def test_a_job_of_many_ranks_does_not_write_with_a_blocked_run_store(blocked_store):
    assert all("'json_lines' only, which is blocked" in error for error in blocked_store.results)
    assert not blocked_store.folder.exists()
