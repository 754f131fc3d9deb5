import json
from typing import Literal

import attrs
import pytest
from click.testing import CliRunner

import optap
from optap._cli import main
from optap.features import load_config


@attrs.define
class Gauge:
    """Measures [bold]things[/bold].

    Options:
        limit: the most that passes.
    """

    limit: float
    modes: tuple[Literal["a", "b"], ...] = ("a",)
    block: int | tuple[int, int] | None = None


@pytest.fixture(autouse=True)
def _gauge(register):
    register("features", gauge=Gauge, heavy="no_such_module:Heavy")


def run(*arguments):
    return CliRunner().invoke(main, ["plugins", *arguments])


def test_the_list_has_kind_name_distribution_and_status_and_says_why_one_failed():
    result = run()
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["sink", "csv", "optap", "ok"] in rows
    assert ["feature", "heavy", "test0", "failed"] in rows
    assert (result.exit_code, "No module named 'no_such_module'" in result.stdout) == (0, True)


def test_the_list_of_one_kind_comes_as_json():
    rows = json.loads(run("--json", "--kind", "sink").stdout)
    assert {"kind": "sink", "name": "csv", "distribution": "optap", "status": "ok", "detail": ""} in rows
    assert {row["kind"] for row in rows} == {"sink"}


def test_a_name_shows_its_text_and_options():
    text = run("Gauge").stdout
    for part in (
        "Measures [bold]things[/bold].",
        "limit (required)",
        "the most that passes.",
        'default ["a"]',
    ):
        assert part in text
    [found] = json.loads(run("test0:gauge", "--json").stdout)
    limit = {"name": "limit", "type": "a number", "required": True, "default": None}
    assert found["options"][0] == {**limit, "meaning": "the most that passes."}


def test_every_built_in_plugin_can_be_shown():
    shown = json.loads(run("optap", "--json").stdout)
    assert len(shown) == sum(row.distribution == "optap" for row in optap.plugins.status())
    assert run("optap").exit_code == 0


def test_an_unknown_name_is_a_usage_error_with_the_nearest_one():
    result = run("gage")
    assert (result.exit_code, "Did you mean 'gauge'?" in result.stderr) == (2, True)


VALID = [
    {"version": 1, "features": ["stats", {"use": "gauge", "limit": 1, "modes": "b", "block": [1, 128]}]},
    {
        "features": {
            "use": "test0:gauge",
            "limit": 0.5,
            "select": ["a"],
            "tensors": "weight",
            "windows": [[0, 5]],
        }
    },
    {"sinks": ["console", {"use": "csv", "path": "a.csv"}], "per_rank": True, "block": "x"},
]
INVALID = [
    {"version": 2},
    {"feature": []},
    {"features": ["gauge"]},
    {"features": [{"use": "absent"}]},
    {"features": [{"limit": 1}]},
    {"sinks": [{"use": "csv", "every": 1}]},
    *(
        {"features": [{"use": "gauge", "limit": 1, **wrong}]}
        for wrong in (
            {"limit": "1"},
            {"modes": ["c"]},
            {"block": [1]},
            {"every": 2.5},
            {"evry": 1},
            {"gemms": "x"},
        )
    ),
]


def test_the_schema_agrees_with_the_config_reader():
    validator = pytest.importorskip("jsonschema").Draft7Validator
    schema = json.loads(run("--schema").stdout)
    validator.check_schema(schema)
    for config in VALID:
        validator(schema).validate(config)
        load_config(config)
    for config in INVALID:
        assert not validator(schema).is_valid(config), config
        with pytest.raises(optap.ConfigError):
            load_config(config)
