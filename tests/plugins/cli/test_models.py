import sys

import click
import pytest
import torch
from click.testing import CliRunner

import optap
from optap_plugins.cli.models import ModelSource, call_model, load_model, model_options

FACTORIES = """
import torch
from factory_sizes import WIDTH

def make():
    print("building")
    return torch.nn.Linear(WIDTH, 2), torch.ones(1, WIDTH)

def huge():
    return torch.nn.Linear(10**6, 10**6), torch.ones(1, 10**6)

def with_text(texts=("default",)):
    batches = ({"input": torch.tensor([len(text)])} for text in texts)
    return torch.nn.Embedding(20, 2), torch.tensor([0]), batches

def model_only():
    return torch.nn.Tanh()

def broken():
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder, width in (("old", "WIDTH"), ("new", "5")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "factory_net.py").write_text(FACTORIES.replace("(WIDTH, 2)", f"({width}, 2)"))
    (tmp_path / "old" / "factory_sizes.py").write_text("WIDTH = 3")
    (tmp_path / "factory_sizes.py").write_text("WIDTH = 3")
    yield
    for name in [name for name in sys.modules if name.startswith(("factory_", "old"))]:
        del sys.modules[name]


@pytest.mark.parametrize("spec", ["old/factory_net.py:make", "old.factory_net:make"])
def test_a_factory_can_import_its_neighbours_and_prints_nothing_to_stdout(spec, capsys):
    model, example = load_model(spec)
    assert torch.equal(call_model(model, example), model(torch.ones(1, 3)))
    assert capsys.readouterr() == ("", "building\n")


def test_two_files_of_one_name_are_two_models():
    assert [load_model(f"{folder}/factory_net.py:make")[0].in_features for folder in ("old", "new")] == [3, 5]


def test_the_meta_device_takes_a_model_too_large_to_load():
    output = call_model(*load_model("old/factory_net.py:huge", dtype=torch.bfloat16, meta=True))
    assert (output.shape, output.dtype, output.is_meta) == ((1, 10**6), torch.bfloat16, True)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
def test_the_options_reach_the_factory(tmp_path, encoding):
    (tmp_path / "text.txt").write_bytes("één\r\n\r\nlonger\r\n".encode(encoding))
    found = []

    @click.command()
    @model_options()
    def command(model):
        found.append(model.load())

    result = CliRunner().invoke(command, "old/factory_net.py:with_text --text text.txt --dtype BF16")
    assert result.exit_code == 0, result.output
    (loaded,) = found
    assert [batch["input"].tolist() for batch in loaded.batches] == [[3], [6]]
    assert torch.equal(call_model(loaded.model, loaded.example), loaded.model.weight[3:4].bfloat16())
    assert CliRunner().invoke(command, "old/factory_net.py:make --dtype int8").exit_code == 2
    assert CliRunner().invoke(command, "old/factory_net.py:make --device nowhere").exit_code == 2


def test_a_loader_plugin_gets_all_after_the_first_colon(register, tmp_path):
    class Loader:
        def load(self, what, *, dtype, meta):
            return torch.nn.Identity(), (what,)

    register("model_loaders", zoo=Loader)
    assert call_model(*load_model("ZOO:a:b/c.py")) == "a:b/c.py"
    (tmp_path / "text.txt").write_text("text")
    with pytest.raises(optap.ConfigError, match="cannot make batches"):
        ModelSource("zoo:a", text=tmp_path / "text.txt").load()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("old/factory_net.py", "names no model"),
        ("old/factory_nett.py:make", "Did you mean 'factory_net.py'"),
        ("old/factory_net.py:maek", "Did you mean 'make'"),
        ("old/factory_net.py:WIDTH", "is no function"),
        ("old/factory_net.py:model_only", r"returned \(Tanh\)"),
        ("old/factory_net.py:broken", r"(?s)line \d+, in broken.*ZeroDivisionError"),
        ("no_such_thing:make", "no module or model loader 'no_such_thing'"),
    ],
)
def test_a_model_that_does_not_load_is_a_config_error(spec, message):
    with pytest.raises(optap.ConfigError, match=message):
        load_model(spec)


def test_an_example_is_a_tensor_arguments_or_keywords():
    def model(*args, **kwargs):
        return args, kwargs

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    assert call_model(model, (1, 2)) == ((1, 2), {})
    assert call_model(model, {"a": 1}) == ((), {"a": 1})
    assert call_model(model, packed)[0][0] is packed


def test_a_file_that_is_imported_already_is_not_run_again(tmp_path, monkeypatch):
    (tmp_path / "factory_once.py").write_text(
        FACTORIES + "class Net(torch.nn.Tanh): ...\nmake = lambda: (Net(), ())"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("factory_once")
    assert type(load_model("factory_once.py:make")[0]) is module.Net


def test_a_factory_file_may_be_a_link_to_a_file_without_a_suffix(tmp_path):
    (tmp_path / "factory_blob").write_text(FACTORIES)
    (tmp_path / "old" / "factory_link.py").symlink_to(tmp_path / "factory_blob")
    assert load_model("old/factory_link.py:make")[0].in_features == 3


def test_a_file_that_fails_shows_only_its_own_frames_and_loads_once_mended(tmp_path):
    (tmp_path / "factory_bad.py").write_text("1 / 0")
    with pytest.raises(optap.ConfigError, match="ZeroDivisionError") as caught:
        load_model("factory_bad.py:make")
    assert str(caught.value).count('File "') == 1
    (tmp_path / "factory_bad.py").write_text(FACTORIES)
    assert load_model("factory_bad.py:make")[0].in_features == 3


def texts_in(tmp_path, data):
    (tmp_path / "echo.py").write_text("import torch\ndef make(texts): return torch.nn.Tanh(), 0, texts")
    (tmp_path / "text.txt").write_bytes(data)
    return ModelSource("echo.py:make", text=tmp_path / "text.txt").load().batches


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("lines", [["Hi.", "Ho."], ["日本語", "文章"], ["Привет", "мир"]])
def test_text_in_any_script_needs_no_byte_order_mark(tmp_path, encoding, lines):
    assert texts_in(tmp_path, "".join(f"{line}\n" for line in lines).encode(encoding)) == lines


def test_text_in_a_code_page_is_read_with_a_warning_and_a_binary_file_is_refused(tmp_path):
    with pytest.warns(optap.OptapWarning, match="Windows-1252"):
        assert texts_in(tmp_path, "café".encode("cp1252")) == ["café"]
    for data in (b"PK\x03\x04\x14\x00\x00\x00\x08", b"\xe9\x01\x02", "a\nb".encode("utf-16")[:-1]):
        with pytest.raises(optap.ConfigError, match="cannot be read as text"):
            texts_in(tmp_path, data)
