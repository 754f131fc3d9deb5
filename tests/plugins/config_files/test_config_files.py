"""Config files as people save them, and files that are no config."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import optap
from optap.features import load_config

YAML = 'version: 1\nfeatures:\n  - use: anything  # größe\n    select: "*.größe"\n    rate: 1e-3\n'
TOML = 'version = 1\n[[features]]\nuse = "anything"  # größe\nselect = "*.größe"\nrate = 1e-3\n'
EXPECTED = {"version": 1, "features": [{"use": "anything", "select": ["*.größe"], "rate": 0.001}]}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    class Plugin:
        @optap.hookimpl
        def optap_register_features(self, register):
            register("anything", lambda **options: options)

    folder = tmp_path_factory.mktemp("configs")

    def load(content, name="c.yaml"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(folder / name)

    name = optap.plugins.register(Plugin())
    yield load
    optap.plugins.unregister(name)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_and_line_end_gives_the_same_config(load, encoding, newline):
    for name, text in (("c.yaml", YAML), ("c.TOML", TOML), ("c.json", json.dumps(EXPECTED, indent="\t"))):
        config = load(text.replace("\n", newline).encode(encoding), name)
        assert config.to_dict() == EXPECTED
        assert config.entries[0].where().endswith(f"{name}:{ {'c.yaml': 3, 'c.TOML': 2, 'c.json': 4}[name] }")


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000.0),
        (".5", 0.5),
        ("010", 10),
        ("1_000", 1000),
        ("0x10", 16),
        ("1:30", "1:30"),
        ("-.inf", -float("inf")),
        ("2024-01-02", "2024-01-02"),
        ("'1e-3'", "1e-3"),
        ("!!str 3", "3"),
        ("Yes", True),
        ("FALSE", False),
        ("~", None),
        ("none", "none"),
    ],
)
def test_scalars_mean_what_people_mean(load, written, value):
    found = load(f"features:\n- use: anything\n  x: {written}").entries[0].options["x"]
    assert (found, type(found)) == (value, type(value))


def test_no_break_spaces_from_a_web_page_are_spaces(load):
    for name, text in (("c.yaml", YAML), ("c.toml", TOML)):
        assert load(text.replace(" ", "\N{NO-BREAK SPACE}"), name).to_dict() == EXPECTED


def test_a_module_name_that_looks_like_a_number_keeps_its_spelling(load):
    [entry] = load("features:\n- use: anything\n  select: [0, 1.10, on]\n  exclude: 1.20").entries
    assert (entry.selector.select, entry.selector.exclude) == (("0", "1.10", "on"), ("1.20",))


def test_anchors_and_merges_work_and_the_nearer_key_wins(load):
    text = "features:\n- &a {use: anything, select: 1.10, x: 1, y: 1}\n- y: 2\n  <<: *a\n- *a"
    entries = load(text).entries
    assert [entry.options for entry in entries] == [{"x": 1, "y": 1}, {"x": 1, "y": 2}, {"x": 1, "y": 1}]
    assert {entry.selector.select for entry in entries} == {("1.10",)}


WORDS = st.text("abc *:#-'\"\n[é", max_size=6)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(DATA, st.booleans())
def test_what_pyyaml_writes_reads_back(load, value, flow):
    text = yaml.safe_dump({"features": [{"use": "anything", "x": value}]}, default_flow_style=flow)
    assert load(text).entries[0].options == {"x": value}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.sampled_from([*"[]{}=,.:-#\"'\n *&!\\", "features", "a", "1", "<<", '"""'])), st.booleans()
)
def test_garbage_is_refused_with_the_files_name_and_never_crashes(load, parts, toml):
    with pytest.raises(optap.ConfigError, match=r"c\.(yaml|toml)"):
        load("wrong" + " =:"[1 if toml else 2] + " " + "".join(parts), "c.toml" if toml else "c.yaml")


TRICKY_TOML = '''\
block = [  # ] and [[features]] in a comment
  "a]", """
[[features]]
""",
]
sinks = [{use = "console"},
  {use = "csv", path = "a"}]
[[features]]
use = "anything"
rate.low = 1.5
[features.more]
every = 0
[[ features ]]
"use" = 'anything'
select = [
  "a",
  "b",
]
'''


def test_toml_has_lines_too(load):
    config = load(TRICKY_TOML, "c.toml")
    first, second = config.entries
    places = [
        config.sinks[0].where(),
        config.sinks[1].where(),
        first.where(),
        second.where(),
        second.where("b"),
    ]
    assert [place.rpartition(":")[2] for place in places] == ["6", "7", "8", "13", "17"]
    with pytest.raises(optap.ConfigError, match=r"c\.toml:19: .*'every' takes a whole number"):
        load(TRICKY_TOML + "every = 1.5\n", "c.toml")


def test_no_code_runs_from_a_tag(load, tmp_path):
    with pytest.raises(
        optap.ConfigError, match="c.yaml:1: the tag !!python/object/apply:os.mkdir is not allowed"
    ):
        load(f"features: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']")
    assert not (tmp_path / "made").exists()


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
REFUSED = {
    "large": ("c.yaml", "#" * 2**20 + "\n", "over 1 MB"),
    "deep": ("c.yaml", "a: " + "[" * 40 + "]" * 40, "more than 32 levels"),
    "very deep": ("c.yaml", "a: " + "[" * 100_000, "32 levels|nesting depth"),
    "deep toml": ("c.toml", "a = " + "[" * 100_000, "more than 32 levels"),
    "deep key": ("c.toml", "a." * 100_000 + "a = 1", "more than 32 levels"),
    "explosion": ("c.yaml", LAUGHS, "each use of an alias"),
    "cycle": ("c.yaml", "a: &a [*a]", "no finished anchor"),
    "twice": ("c.toml", "version = 1\nversion = 1\n", "c.toml:2: not valid TOML: a key is given twice"),
    "two documents": ("c.yaml", "features: []\n---\nsinks: []", "c.yaml:3: a second document"),
    "star": ("c.yaml", "features:\n- select: *.mlp", "c.yaml:2: .*in quotes"),
    "star word": ("c.yaml", "features:\n- select: *mlp", "c.yaml:2: .*in quotes"),
    "tab": ("c.yaml", "features:\n\t- use: a", "c.yaml:2: .*spaces, not tabs"),
    "misnamed": ("c.yaml", TOML, "end the file's name in .toml"),
    "binary": ("c.yaml", b"PK\x03\x04\x81\x00", "not a text file"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_is_no_config_is_refused_with_the_cause(load, case):
    name, content, message = REFUSED[case]
    with pytest.raises(optap.ConfigError, match=message):
        load(content, name)


def test_a_dict_that_holds_itself_is_refused():
    config = {"features": []}
    config["features"].append(config)
    with pytest.raises(optap.ConfigError, match="more than 32 levels"):
        load_config(config)


def test_a_missing_file_names_its_neighbour(tmp_path):
    (tmp_path / "optap.yml").touch()
    with pytest.raises(optap.ConfigError, match=r"no config file .*Did you mean .*optap\.yml"):
        load_config(tmp_path / "optap.yaml")
    with pytest.raises(optap.ConfigError, match="cannot be read"):
        load_config(tmp_path)
