"""Stored tensors are checked as they are read."""

import json
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import optap
from forking import forked, needs_fork
from optap_plugins.capture import TensorStore, load_tensors, save_tensors

V1 = Path(__file__).parents[2] / "data" / "v1"


def test_a_change_to_any_byte_is_an_error_or_changes_nothing(tmp_path):
    tensors = {
        "a": torch.randn(2, 2),
        "b": torch.tensor(True),
        "c": torch.ones(0),
        "d": torch.ones(2).bfloat16(),
    }
    save_tensors(path := tmp_path / "file", tensors, {"note": "mine"})
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            found, metadata = load_tensors(path)
        except optap.OptapError as error:
            refused += "is missing or damaged" in str(error)
        else:  # the checksums' own key has changed
            torch.testing.assert_close(found, tensors, rtol=0, atol=0)
            assert metadata["note"] == "mine"
    assert refused >= len(whole) - len("optap.crc32")
    path.write_bytes(whole)
    assert load_tensors(path)[1] == {"note": "mine"}


def test_a_store_refuses_a_changed_tensor_and_gives_the_others(tmp_path):
    store = TensorStore(tmp_path)
    store.put("a", torch.zeros(4))
    store.put("b", torch.ones(4))
    store.flush()
    file = tmp_path / store.files[0]
    file.write_bytes(file.read_bytes()[:-2] + b"\0\0")
    store = TensorStore.open(tmp_path, store.files)
    assert store.get("a").tolist() == [0] * 4 and not store.is_doubtful("a")
    with pytest.raises(optap.OptapError, match="damaged: the tensor 'b' has changed"):
        store.get("b")


def without_checksums(folder, last, zeroed=0):
    """A store as the first release wrote it."""
    save_file(
        {"a": torch.randn(4, 16), "b": last}, folder / "old", {"layouts": json.dumps({"a": {}, "b": {}})}
    )
    data = (folder / "old").read_bytes()
    (folder / "old").write_bytes(data[: len(data) - zeroed].ljust(len(data), b"\0"))
    return TensorStore.open(folder, ["old"])


def test_without_checksums_a_tail_of_zeros_is_an_error_or_a_doubt(tmp_path):
    with pytest.raises(optap.OptapError, match="damaged: from the middle of the tensor 'a'"):
        without_checksums(tmp_path, torch.randn(4, 16), zeroed=300)
    store = without_checksums(tmp_path, torch.randn(4, 16), zeroed=64)
    assert (store.is_doubtful("a"), store.is_doubtful("b")) == (False, True)
    assert not without_checksums(tmp_path, torch.arange(5)).is_doubtful("b")


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x * 0,
        lambda x: x.relu() * (torch.arange(8) < 5)[:, None],
        lambda x: torch.nn.functional.pad(x, (0, 0, 0, 4)),
        lambda x: torch.nn.functional.pad(x, (0, 5, 0, 4)),
        lambda x: torch.nn.functional.pad(x[:1], (0, 50)),
        lambda x: torch.nn.functional.pad(x[0], (0, 50)),
        lambda x: x.tril().flip(0),
        lambda x: x > 9,
    ],
)
def test_without_checksums_a_tensors_own_zeros_are_read(tmp_path, make):
    last = (make(torch.randn(8, 16)) + 0).contiguous()  # the sum has no negative zero
    assert torch.equal(without_checksums(tmp_path, last).get("b"), last)


def test_every_stored_file_of_the_first_release_reads():
    files = list(V1.rglob("*.safetensors"))
    assert len(files) >= 8 and all(load_tensors(file)[0] for file in files)


@needs_fork
def test_a_temporary_store_goes_with_sigterm(tmp_path, monkeypatch):
    def job(tell):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        store = TensorStore(memory_mb=0)
        store.put(0, torch.ones(2))
        tell(len(list(tmp_path.rglob("*.safetensors"))))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert forked(job) == (-signal.SIGTERM, ["1"])
    assert list(tmp_path.iterdir()) == []
