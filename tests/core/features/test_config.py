import json
from typing import Literal

import attrs
import pytest

import optap
from optap.features import Config, load_config


@attrs.define
class Meter:
    threshold: float = attrs.field(default=1.0, validator=attrs.validators.gt(0))
    stats: list[Literal["min", "max", "l2_norm"]] = attrs.Factory(list)
    format: str = "int8"

    def __attrs_post_init__(self):
        if self.format == "crash":
            raise KeyError("inner")
        if self.format != "int8":
            raise optap.ConfigError(f"There is no format {self.format!r}.")


@pytest.fixture(autouse=True)
def _meter(register):
    register("features", meter=Meter)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, name="optap.yaml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return load_config(name)

    return load


def entry(**keys):
    return load_config({"features": [{"use": "meter", **keys}]}).entries[0]


def test_none_is_an_empty_config_and_a_config_is_itself():
    config = load_config(None)
    assert config == Config()
    assert load_config(config) is config


def test_core_keys_stay_in_the_core_and_the_rest_reach_the_factory():
    found = entry(
        select="*.mlp/mul", exclude="a.mlp", tensors="Weight", gemms=["FPROP"], every=2, stats="MAX"
    )
    assert (found.tensors, found.gemms, found.options) == (("weight",), ("fprop",), {"stats": ["max"]})
    assert found.selector.matches("b.mlp/mul/0")
    assert not found.selector.matches("a.mlp/mul/0")
    assert found.create() == Meter(stats=["max"])


def test_an_entry_with_only_a_name_takes_everything_on_every_step():
    [found] = load_config({"features": "METER"}).entries
    assert (found.use, found.selector.select, found.tensors, found.gemms) == ("meter", ("*",), None, None)
    assert all(map(found.schedule.due, range(5)))


def test_instances_share_nothing_with_each_other_or_the_callers_dict():
    stats = ["min"]
    found = entry(stats=stats)
    stats.append("max")
    found.create().stats.append("l2_norm")
    assert found.create().stats == ["min"]


@pytest.mark.parametrize(
    ("keys", "due"),
    [
        ({"every": 5}, [0, 5, 10, 15]),
        ({"every": 5, "start": 3}, [5, 10, 15]),
        ({"start": 2, "stop": 4}, [2, 3, 4]),
        ({"stop": 0}, [0]),
        ({"windows": [[0, 1], [8, 9]]}, [0, 1, 8, 9]),
        ({"windows": [3, 4]}, [3, 4]),
        ({"windows": [[18, None]]}, [18, 19]),
        ({"windows": [[1, 5], [9, 30]], "every": 4, "stop": 13}, [4, 12]),
    ],
)
def test_a_step_is_due_when_it_meets_every_condition(keys, due):
    assert list(filter(entry(**keys).schedule.due, range(20))) == due


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evry: 10", "optap.yaml:4: meter has no option 'evry'. Did you mean 'every'?"),
        ("treshold: 1", "optap.yaml:4: meter has no option 'treshold'. Did you mean 'threshold'?"),
        (
            "stats:\n      - min\n      - l2norm",
            "optap.yaml:6: meter: 'stats' has no choice 'l2norm'. Did you mean 'l2_norm'?",
        ),
        ("tensors: [weights]", "optap.yaml:4: 'tensors' has no choice 'weights'. Did you mean 'weight'?"),
        ("gemms: fwd", "optap.yaml:4: 'gemms' has no choice 'fwd'."),
        ("tensors: []", "optap.yaml:4: an empty 'tensors' selects nothing."),
        ("select: []", "optap.yaml:4: An empty list selects nothing."),
        ("select:", "optap.yaml:4: An empty list selects nothing."),
        ("select:\n      - a\n      - a/b/c", "optap.yaml:6: 'a/b/c': the part after the operator"),
        ("every: 2.5", "optap.yaml:4: meter: 'every' takes a whole number, not 2.5."),
        ("every: true", "optap.yaml:4: meter: 'every' takes a whole number, not True."),
        ("every: '3'", "optap.yaml:4: meter: 'every' takes a whole number, not '3'. Leave out the quotes."),
        ("every: 0", "optap.yaml:4: 'every' must be 1 or more"),
        ("stop: -1", "optap.yaml:4: 'stop' must be 0 or more"),
        ("windows: [[5, 2]]", "optap.yaml:4: a window is [first step, last step]"),
        ("windows: [[1, 2, 3]]", "optap.yaml:4: meter: 'windows' takes a list of 2 values"),
        ("start: 5\n    stop: 4", "optap.yaml:3: this schedule has no step."),
        ("every: 10\n    windows: [[1, 9]]", "optap.yaml:3: this schedule has no step."),
        ("threshold: -1", "optap.yaml:4: meter: 'threshold' must be > 0"),
        ("format: int9", "optap.yaml:4: There is no format 'int9'."),
        ("format: crash", "optap.yaml:3: meter failed to start: KeyError: 'inner'"),
        ("use: meter", "optap.yaml:4: 'use' is given twice; first at optap.yaml:3."),
    ],
)
def test_an_error_in_an_entry_gives_file_line_and_cause(load, line, message):
    with pytest.raises(optap.OptapError) as caught:
        load(f"version: 1\nfeatures:\n  - use: meter\n    {line}\n").entries[0].create()
    assert str(caught.value).startswith(message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("feature: []", "optap.yaml:1: a config has no key 'feature'. Did you mean 'features'?"),
        ("features: []\nevery: 3", "optap.yaml:2: 'every' belongs in an entry"),
        ("features:\n- use: metre", "optap.yaml:2: There is no feature 'metre'. Did you mean 'meter'?"),
        ("features:\n- meter: {}", "optap.yaml:2: this entry needs 'use:'"),
        ("features:\n- 3", "optap.yaml:2: a feature is a name or a mapping"),
        ("sinks:\n- consol", "optap.yaml:2: There is no sink 'consol'. Did you mean 'console'?"),
        ("sinks:\n- use: csv\n  pth: a", "optap.yaml:3: csv has no option 'pth'. Did you mean 'path'?"),
        ("\nrules: [absent]", "optap.yaml:2: There is no operator rules 'absent'."),
        ("\nplugins: absent.py", "optap.yaml:2: The plugin 'absent' failed to load: there is no file"),
        ("block: meter\nfeatures: [meter]", "optap.yaml:2: The feature 'meter' is blocked."),
        ("per_rank: 'false'", "optap.yaml:1: 'per_rank' takes true or false, not 'false'."),
        ("novelty: 1\nversion: 2", "optap.yaml:2: this config has version 2, and optap"),
        ("- use: meter", "optap.yaml:1: a config is a mapping"),
        ("# nothing\n", "optap.yaml: the file is empty."),
    ],
)
def test_an_error_at_the_top_gives_file_line_and_cause(load, text, message):
    with pytest.raises(optap.ConfigError) as caught:
        load(text)
    assert str(caught.value).startswith(message)


def test_an_error_in_a_dict_gives_the_keys_that_lead_to_it():
    with pytest.raises(optap.ConfigError, match=r"^features\[1\]\.stats\[1\]: .*'mx'.*'max'"):
        load_config({"features": ["meter", {"use": "meter", "stats": ["min", "mx"]}]})
    assert entry().where() == "features[0]"


def test_each_selector_knows_its_line(load):
    [found] = load("features:\n- use: meter\n  select:\n  - a\n  - b\n  exclude: c\n").entries
    assert [found.where(pattern) for pattern in (None, "a", "b", "c")] == [
        f"optap.yaml:{n}" for n in (2, 4, 5, 6)
    ]


def test_to_dict_is_json_that_reads_back_to_the_same_config(register, tmp_path):
    register("operator_rules", mine=list)
    keys = {"select": "a/linear", "exclude": ["b"], "tensors": "weight", "windows": [0, 9], "stats": ("min",)}
    source = {
        "features": [{"use": "test0:meter", "every": 3, **keys}, "meter"],
        "sinks": ["console", {"use": "csv", "path": tmp_path / "a.csv"}],
        "rules": "mine",
        "block": "other",
        "per_rank": True,
    }
    config = load_config(source)
    again = load_config(json.loads(json.dumps(config.to_dict())))
    assert again == config != load_config({**source, "features": "meter"})
    assert (again.rules, again.block, again.per_rank) == (("mine",), ("other",), True)
    assert again.to_dict()["features"][0]["use"] == "test0:meter"


def test_a_local_plugin_is_found_from_the_config_file_and_holds_for_that_config_alone(tmp_path):
    (tmp_path / "beside_config.py").write_text(
        "import optap\n"
        "@optap.hookimpl\n"
        "def optap_register_features(register):\n"
        "    register('local', lambda size=1: ('made', size))\n"
    )
    (tmp_path / "a.yaml").write_text("plugins: beside_config.py\nfeatures: [{use: local, size: 3}]")
    config = load_config(tmp_path / "a.yaml")
    assert load_config(config.to_dict()).entries[0].create() == ("made", 3)
    assert "local" not in optap.plugins.names("feature")
    with config.plugin_scope():
        assert "local" in optap.plugins.names("feature")


class Steps:
    def recognizes(self, data):
        return "steps" in data

    def translate(self, data, where):
        return {"features": [{"use": "meter", "every": data["steps"], "__where__": where("steps")}]}


def test_a_dialect_translates_and_errors_point_into_the_original(register, load):
    register("config_dialects", steps=Steps)
    config = load("\nsteps: 4")
    assert (config.dialect, config.to_dict()["features"]) == ("steps", [{"use": "meter", "every": 4}])
    with pytest.raises(optap.ConfigError, match="^optap.yaml:2: 'every' must be 1"):
        load("\nsteps: 0")


def test_no_dialect_can_take_over_a_config_of_optaps_own(register):
    register("config_dialects", greedy=type("Greedy", (Steps,), {"recognizes": lambda self, data: True}))
    assert load_config({"features": ["meter"]}).dialect is None


def test_two_dialects_that_claim_a_file_are_both_named(register):
    register("config_dialects", one=Steps, two=Steps)
    with pytest.raises(optap.ConfigError, match="'one' and 'two'"):
        load_config({"steps": 1})


def test_a_broken_dialect_does_not_stop_the_others(register):
    register("config_dialects", broken=lambda: 1 / 0, steps=Steps)
    with pytest.warns(optap.OptapWarning, match="'broken' failed"):
        assert load_config({"steps": 1}).dialect == "steps"
