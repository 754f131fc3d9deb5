"""A third party's statistic gets all that a built-in one has."""

import csv
import json
from typing import get_args

import attrs
import jsonschema
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import optap
from optap._cli import main
from optap.features import config_schema, load_config
from optap_plugins.features.stats import feature
from optap_plugins.features.stats.summary import Stat
from optap_plugins.report import report
from parallel_models import mesh_of
from ranks import on_ranks
from report_runs import points

pytestmark = pytest.mark.usefixtures("on_device")


@attrs.frozen
class Moments:
    sums: torch.Tensor

    def merge(self, other):
        return Moments(self.sums + other.sums)

    def result(self):
        _, m1, m2, m3, m4 = (self.sums / self.sums[0]).tolist()
        return {"kurtosis": (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / (m2 - m1**2) ** 2}


class Kurtosis:
    def partial(self, tensor):
        return Moments(torch.stack([tensor.double().pow(n).sum() for n in range(5)]))


@attrs.define
class Total:
    key: str
    value: object

    def merge(self, other):
        self.value = self.value + other.value  # in place, so it returns nothing

    def result(self):
        return {self.key: self.value}


@attrs.frozen
class Above:
    threshold: float = 1.0

    def partial(self, tensor):
        return Total(f"above_{self.threshold:g}", (tensor > self.threshold).sum())


class PositiveRows:
    def partial(self, tensor):
        return Total("positive_rows", (tensor.sum(-1) > 0).sum())

    def shard_obstacle(self, shard):
        return "its rows are cut." if shard.splits([-1]) else None


class Plugin:
    @optap.hookimpl
    def optap_register_statistics(self, register):
        register("kurtosis", Kurtosis)
        register("above", Above)
        register("positive_rows", PositiveRows)


@pytest.fixture
def installed():
    name = optap.plugins.register(Plugin(), "shapes")
    yield
    optap.plugins.unregister(name)


def kurtosis(*tensors):
    x = torch.cat([tensor.detach().flatten() for tensor in tensors]).double()
    return pytest.approx(((x - x.mean()).pow(4).mean() / x.var(correction=0) ** 2).item())


def config(stats, tensors="activation", **more):
    return {"features": [{"use": "stats", "tensors": tensors, "stats": stats}], **more}


def values_of(x, stats):
    with optap.attach(model := nn.Tanh(), config(stats)) as tap:
        model(x)
    return tap.records[0]["values"]


def test_it_merges_over_visits_and_micro_batches_and_a_weight_counts_once(installed):
    layer, batches = nn.Linear(8, 8), [torch.randn(3, 8), torch.randn(5, 8) * 4]
    model = nn.Sequential(layer, layer)
    seen = [*batches, *map(layer, batches)]
    stats = ["kurtosis", {"name": "above", "threshold": 0}]
    with optap.attach(model, config(stats, ["activation", "weight"])) as tap:
        for x in batches:
            model(x)
    assert {record["tensor"]: record["values"] for record in tap.records} == {
        "activation": {"kurtosis": kurtosis(*seen), "above_0": sum(int((x > 0).sum()) for x in seen)},
        "weight": {"kurtosis": kurtosis(layer.weight), "above_0": int((layer.weight > 0).sum())},
    }


def test_values_come_in_the_configs_order_and_built_ins_share_one_pass(installed, monkeypatch):
    passes, summarize = [], feature.summarize
    monkeypatch.setattr(feature, "summarize", lambda *a, **k: passes.append(a[1]) or summarize(*a, **k))
    x = torch.tensor([-2.0, 0.5, 1.5, 4.0])
    values = values_of(x, ["max", "above", "Kurtosis", "mean", {"name": "above", "threshold": 2}, "above"])
    expected = {"max": 4, "above_1": 2, "kurtosis": kurtosis(x), "mean": 1, "above_2": 1}
    assert list(values.items()) == list(expected.items())
    assert passes == [("max", "mean")]


def test_it_gets_integers_nan_and_the_whole_batch_of_vmap_as_they_are(register):
    seen = []

    class Spy:
        def partial(self, tensor):
            seen.append(tensor.clone())
            return Total("calls", 1)

    register("statistics", spy=Spy)
    given = [torch.arange(4), torch.tensor([torch.nan, torch.inf]), torch.randn(5, 3)]
    with optap.attach(model := nn.Tanh(), config("spy")):
        model(given[0]), model(given[1]), torch.vmap(model)(given[2])
    torch.testing.assert_close(seen, given, equal_nan=True)


def test_no_value_is_read_before_the_step_ends(installed):
    stats = ["kurtosis", "above"]
    with optap.attach(model := nn.Tanh(), config(stats)), torch.profiler.profile() as profile:
        model(torch.randn(4)), model(torch.randn(4))
    names = {event.name for event in profile.events()}
    assert "aten::pow" in names and "aten::item" not in names


def test_it_shows_in_every_sink_and_in_the_report(installed, tmp_path, capsys):
    x = torch.randn(50)
    sinks = ["csv", "console", "structlog", {"use": "jsonl", "path": "copy.jsonl"}]
    with optap.attach(model := nn.Tanh(), config(["mean", "kurtosis"], sinks=sinks), out=tmp_path):
        model(x)
    assert next(optap.read_records(tmp_path))["values"]["kurtosis"] == kurtosis(x)
    assert json.loads((tmp_path / "copy.jsonl").read_text())["values"]["kurtosis"] == kurtosis(x)
    assert any("kurtosis" in row for row in csv.reader(next(tmp_path.glob("*.csv")).read_text().splitlines()))
    assert "kurtosis" in capsys.readouterr().err
    shown = points(report(tmp_path, progress=False).html)
    assert shown["activation", "kurtosis"] == [("/tanh/0", "", 0, kurtosis(x))]


def test_the_list_of_plugins_and_the_schema_have_it_while_it_is_registered():
    def is_known():
        listed = CliRunner().invoke(main, ["plugins", "--kind", "statistic"]).stdout
        described = CliRunner().invoke(main, ["plugins", "stats"]).stdout
        valid = jsonschema.Draft7Validator(config_schema()).is_valid(config(["mean", "kurtosis"]))
        return "kurtosis" in listed, "kurtosis" in described, valid

    assert is_known() == (False, False, False)
    name = optap.plugins.register(Plugin())
    try:
        assert is_known() == (True, True, True)
        jsonschema.validate(config([{"name": "above", "threshold": 2}]), config_schema())
    finally:
        optap.plugins.unregister(name)
    assert is_known() == (False, False, False)


def test_the_built_in_ones_are_registered():
    assert optap.plugins.names("statistic") == list(get_args(Stat))
    for name in get_args(Stat):
        assert list(optap.plugins.create("statistic", name).partial(torch.ones(2)).result()) == [name]


LOCAL = """
import optap

class Elements:
    def __init__(self, count=0):
        self.count = count
    def partial(self, tensor):
        return Elements(tensor.numel())
    def merge(self, other):
        return Elements(self.count + other.count)
    def result(self):
        return {"elements": self.count}

@optap.hookimpl
def optap_register_statistics(register):
    register("elements", Elements)
"""


def write_config(folder, *stats):
    (folder / "own_statistic.py").write_text(LOCAL)
    lines = [
        "plugins: [own_statistic.py]",
        "features:",
        "  - use: stats",
        "    tensors: output",
        "    stats:",
    ]
    (folder / "optap.yaml").write_text("\n".join([*lines, *(f"      - {stat}" for stat in stats)]))
    return folder / "optap.yaml"


def test_a_configs_own_file_may_hold_it_and_no_other_config_sees_it(tmp_path):
    with optap.attach(model := nn.ReLU(), write_config(tmp_path, "min", "elements")) as tap:
        model(torch.ones(3)), model(torch.ones(4))
    assert [record["values"] for record in tap.records] == [{"min": 1, "elements": 7}]
    with pytest.raises(optap.ConfigError, match="no choice 'elements'"):
        load_config(config("elements"))


def test_a_misspelled_name_is_refused_with_its_line_as_the_config_is_read(tmp_path):
    with pytest.raises(optap.ConfigError, match=r"optap.yaml:7: .*'elemnts'. Did you mean 'elements'"):
        load_config(write_config(tmp_path, "min", "elemnts"))


@pytest.mark.parametrize(
    ("stat", "message"),
    [
        ("{name: elemnts}", "Did you mean 'elements'"),
        ("{name: elements, cuont: 1}", "Did you mean 'count'"),
        ("{name: mean, dims: 1}", "It takes none"),
        ("{count: 1}", "a statistic is a name, or a mapping"),
    ],
)
def test_a_wrong_mapping_is_refused_with_its_line_before_the_model_runs(tmp_path, stat, message):
    with pytest.raises(optap.OptapError, match=f"optap.yaml:7: .*{message}"):
        optap.attach(nn.Tanh(), write_config(tmp_path, "min", stat))


def test_block_options_may_stand_beside_the_name():
    x, name = torch.tensor([1.0, 2, 8, 64]), "max_blockwise_dynamic_range"
    assert values_of(x, [{"name": name, "block_size": 2}]) == {name: 3}
    with pytest.raises(optap.ConfigError, match="two sets of options"):
        values_of(x, [name, {"name": name, "block_size": 2}])


def test_a_name_claimed_twice_must_be_given_in_full_and_the_default_stays_optaps(register):
    rival = register("statistics", mean=Above)
    x = torch.tensor([0.0, 4.0])
    with pytest.raises(optap.PluginError, match=f"claimed by 'optap:mean'.* and '{rival}:mean'"):
        values_of(x, ["mean"])
    assert values_of(x, ["optap:mean", f"{rival}:mean"]) == {"mean": 2, "above_1": 1}
    with optap.attach(model := nn.Tanh(), {"features": [{"use": "stats", "tensors": "activation"}]}) as tap:
        model(x)
    assert tap.records[0]["values"]["mean"] == 2


def test_a_subclass_of_a_built_in_one_runs_its_own_code(register):
    class Doubled(optap.plugins.get("statistic", "max")):
        def partial(self, tensor):
            return super().partial(tensor * 2)

    register("statistics", doubled=Doubled)
    assert values_of(torch.tensor([1.0, 3.0]), ["doubled"]) == {"max": 6}


def giving(partial):
    return type("Giving", (), {"partial": lambda self, tensor: partial()})


def with_methods(**methods):
    return type("Odd", (Total,), methods)("odd", 1)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (object, "'odd' has no method partial"),
        (giving(lambda: 0.5), r"'odd': partial\(\) must return an object with merge.*not a float"),
        (giving(lambda: with_methods(merge=lambda a, b: 2)), r"'odd': merge\(\) must return.*not a int"),
        (giving(lambda: with_methods(result=lambda a: 0.5)), r"'odd': result\(\) must return a mapping"),
        (giving(lambda: with_methods(result=lambda a: {1: 2})), "from names to values"),
        (giving(lambda: with_methods(result=lambda a: {"x": [object()]})), "'x' holds a object"),
        (giving(lambda: Total("x", torch.tensor(1j))), "'x' holds a complex"),
        (giving(lambda: Total("mean", 1)), "'mean' and 'odd' both give a value named 'mean'"),
        (giving(lambda: 1 / 0), "in the statistic 'odd'"),
    ],
)
def test_a_statistic_that_breaks_the_protocol_is_named(register, factory, message):
    register("statistics", odd=factory)
    with pytest.raises((optap.PluginError, ZeroDivisionError), match=message):
        with optap.attach(model := nn.Tanh(), config(["mean", "odd"])):
            model(torch.ones(2)), model(torch.ones(2))


def test_a_transformer_engine_config_may_name_it(installed):
    logged = {"enabled": True, "tensors": ["activation"], "stats": ["mean", "kurtosis"]}
    layers = {"layer_types": ["fc1"]}
    section = {"enabled": True, "layers": layers, "transformer_engine": {"LogTensorStats": logged}}
    assert load_config({"log": section}).entries[0].options["stats"] == ("mean", "kurtosis")


def whole():
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(1)).exp() - 1.5


def seeded_layer():
    torch.manual_seed(0)
    return nn.Linear(8, 8)


@on_ranks(2, over=("batches", "rows", "columns"))
def split(rank, how):
    name = optap.plugins.register(Plugin())
    model, x = seeded_layer(), rank.share(whole())
    if how != "batches":
        model, x = nn.Tanh(), distribute_tensor(whole(), mesh_of(tp=2), [Shard(int(how == "columns"))])
    stats = ["positive_rows", "max", "kurtosis", {"name": "above", "threshold": 0}]
    with optap.attach(model, config(stats, ["activation", "weight"]), out=rank.folder):
        model(x)
    optap.plugins.unregister(name)
    return how


@pytest.mark.slow
@pytest.mark.cpu_only("the ranks run on the CPU")
def test_it_merges_over_ranks_and_shards_or_is_left_out_with_its_reason(split):
    def expected(x):
        rows = {} if split.results[0] == "columns" else {"positive_rows": int((x.sum(-1) > 0).sum())}
        return {**rows, "max": x.max().item(), "kurtosis": kurtosis(x), "above_0": int((x > 0).sum())}

    weight = {"weight": expected(seeded_layer().weight)} if split.results[0] == "batches" else {}
    assert {r["tensor"]: r["values"] for r in split.records} == {"activation": expected(whole()), **weight}
    told = any("leaves out positive_rows" in text and "rows are cut" in text for text in split.warnings[0])
    assert told == (split.results[0] == "columns")
