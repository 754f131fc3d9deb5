"""`TensorStore` and `save_tensors`: what goes in comes out, from memory or from a file."""

import tempfile

import pytest
import torch
from safetensors.torch import load_file

import optap
from optap_plugins.capture import TensorStore, save_tensors

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.arange(24.0).view(2, 3, 4)
TENSORS = {
    "plain": X,
    "permuted": X.permute(2, 0, 1),
    "complex": torch.complex(X, -X).mT.conj(),
    "bfloat16": X.bfloat16(),
    "scalar": torch.tensor(True),
    "empty": X[:0],
}


@pytest.mark.parametrize("memory_mb", [0, 1])
@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.cpu_only("files are read on the CPU")
def test_a_tensor_comes_back_as_it_was_put(name, memory_mb):
    expected, tensor = TENSORS[name], TENSORS[name].clone()
    with TensorStore(memory_mb=memory_mb) as store:
        store.put(name, tensor)
        tensor.zero_()
        torch.testing.assert_close(store.get(name), expected, rtol=0, atol=0, check_stride=True)


def test_files_begin_past_the_budget_and_temporary_ones_go_at_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with TensorStore(memory_mb=200e-6) as store:  # X has 96 bytes
        for key in (0, 0, 1):
            store.put(key, X)
        assert not list(tmp_path.iterdir())
        store.put(2, X)
        [file] = tmp_path.rglob("*.safetensors")
        assert sorted(load_file(file)) == ["0", "1", "2"]
    assert not list(tmp_path.iterdir()) and 0 not in store


@pytest.mark.cpu_only("files are read on the CPU")
def test_a_folder_opens_again_with_the_last_tensor_of_each_key(tmp_path):
    (tmp_path / "00000.safetensors").write_text("someone else's")
    store = TensorStore(tmp_path, memory_mb=0)
    store.put(7, X)
    store.refer(7, X + 1)
    assert torch.equal(store.get(7), X + 1)
    store.put(7, X + 2)
    store.close()
    assert torch.equal(TensorStore.open(tmp_path, store.files).get("7"), X + 2)
    assert (tmp_path / "00000.safetensors").read_text() == "someone else's"
    for name in ("00000.safetensors", "missing"):
        with pytest.raises(optap.OptapError, match=f"{name} is missing or damaged"):
            TensorStore.open(tmp_path, [name])


@pytest.mark.cpu_only("sparse tensors")
def test_weights_and_unusual_tensors_are_not_copied():
    store = TensorStore(memory_mb=0)
    store.refer("weight", X)
    store.put("sparse", X.to_sparse())
    assert store.get("weight").data_ptr() == X.data_ptr() and store.get("sparse").is_sparse
    assert [store.has_plain(key) for key in ("weight", "sparse", "absent")] == [True, False, False]
    assert store.files == []


def test_a_failed_write_loses_nothing(tmp_path):
    (tmp_path / "file").touch()
    store = TensorStore(tmp_path / "file", memory_mb=0)
    with pytest.raises(optap.OptapError, match="cannot be written"):
        store.put(0, X)
    assert torch.equal(store.get(0), X)


@pytest.mark.cpu_only("files are read on the CPU")
def test_save_tensors_takes_views_of_one_storage(tmp_path):
    views = {"row": X[1], "all": X, "again": X, "transposed": X.mT, "expanded": X[:1].expand(2, 3, 4)}
    save_tensors(tmp_path / "new" / "file", views)
    torch.testing.assert_close(load_file(tmp_path / "new" / "file"), views, rtol=0, atol=0)
