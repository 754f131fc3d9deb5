"""A copied or unpickled descriptor never points into the memory of the original."""

import copy
import pickle

import numpy
import pytest
import torch

import optap
from optap.runtime import Descriptor, ElementType

deep_copies = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)


@deep_copies
@pytest.mark.parametrize("arange", [torch.arange, numpy.arange])
def test_a_copy_keeps_its_values_when_the_original_changes(duplicate, arange):
    base = arange(12.0).reshape(3, 4)
    copied = duplicate(optap.describe(base.T[1:, ::2]))
    base[:] = -1
    assert copied.to_tensor().tolist() == copied.to_value().tolist() == [[1, 9], [2, 10], [3, 11]]


@deep_copies
def test_a_copy_of_packed_elements_keeps_its_bytes(duplicate):
    data = torch.tensor([0x21, 0x43], dtype=torch.uint8)
    copied = duplicate(Descriptor.of_tensor(data, dtype=ElementType.UINT4, shape=(4,)))
    data.zero_()
    assert copied.to_tensor().tolist() == [0x21, 0x43]


@deep_copies
def test_a_copy_whose_memory_cannot_be_found_refuses_to_be_read(duplicate):
    data = torch.arange(4.0)
    for owner in (data, None):
        tail = Descriptor("tail", ElementType.FLOAT32, (2,), (1,), data[2:].data_ptr(), owner)
        assert copy.copy(tail).to_tensor().tolist() == [2, 3]
        with pytest.raises(optap.OptapError, match="null pointer"):
            duplicate(tail).to_tensor()
