import gc
import weakref

import attrs
import numpy
import pytest
import torch

import optap
from optap.runtime import Descriptor, ElementType, Quantization

# The numbers of onnx.TensorProto.
CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "complex64": 14,
    "complex128": 15,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "float8_e8m0fnu": 24,
}
VIEWS = {
    "transposed": lambda x: x.transpose(0, 3),
    "sliced": lambda x: x[1:, :, ::2],
    "expanded": lambda x: x[:1].expand(7, -1, -1, -1),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "scalar": lambda x: x[1, 1, 1, 1],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize(("name", "code"), CODES.items())
def test_every_onnx_dtype_has_its_code_and_shares_memory(name, code):
    tensor = torch.ones(2, 3).to(getattr(torch, name))
    descriptor = optap.describe(tensor, "x")
    assert (descriptor.name, descriptor.dtype, descriptor.shape) == ("x", code, (2, 3))
    assert (descriptor.pointer, descriptor.nbytes) == (tensor.data_ptr(), tensor.nbytes)
    for back in (descriptor.to_tensor(), attrs.evolve(descriptor, owner=[tensor]).to_tensor()):
        assert (back.data_ptr(), back.dtype, back.shape) == (tensor.data_ptr(), tensor.dtype, tensor.shape)


def test_the_codes_are_those_of_onnx():
    onnx = pytest.importorskip("onnx")
    for element in (ElementType.UINT4, ElementType.INT4, ElementType.FLOAT4_E2M1, ElementType.FLOAT8_E5M2):
        assert element == getattr(onnx.TensorProto, element.name.replace("_", ""))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_comes_back_from_its_pointer_and_strides(view):
    tensor = view(torch.randn(2, 3, 4, 5))
    descriptor = optap.describe(tensor)
    assert (descriptor.strides, descriptor.is_contiguous) == (tensor.stride(), tensor.is_contiguous())
    assert torch.equal(attrs.evolve(descriptor, owner=[tensor]).to_tensor(), tensor)


def test_a_tensor_keeps_foreign_memory_alive_and_no_longer():
    array = numpy.arange(6.0)
    alive = weakref.ref(array)
    tensor = optap.describe(array).to_tensor()
    del array
    gc.collect()
    assert alive() is not None
    assert tensor.tolist() == [0, 1, 2, 3, 4, 5]
    del tensor
    assert alive() is None


def test_the_memory_outlives_a_swap_of_the_tensors_data():
    weight = torch.nn.Parameter(torch.ones(1000))
    descriptor = optap.describe(weight)
    weight.data = torch.zeros(1000)
    assert descriptor.to_tensor().sum() == 1000


def test_a_descriptor_is_frozen():
    with pytest.raises(AttributeError):
        optap.describe(torch.ones(1)).shape = (2,)


def test_an_offline_descriptor_has_a_shape_and_no_data():
    descriptor = optap.describe(torch.empty(3, 2, device="meta"), "w")
    assert (descriptor.offline, descriptor.pointer, descriptor.owner, descriptor.shape) == (
        True,
        0,
        None,
        (3, 2),
    )
    with pytest.raises(optap.OptapError, match="'w' is offline"):
        descriptor.to_tensor()


def test_packed_elements_count_half_a_byte_and_come_apart_with_their_scales():
    packed, scales = torch.tensor([0x21, 0x43, 0x05], dtype=torch.uint8), torch.ones(2)
    quantization = Quantization(scales, axis=0, block=4)
    descriptor = Descriptor.of_tensor(
        packed, "w", dtype=ElementType.INT4, shape=(5,), quantization=quantization
    )
    assert descriptor.nbytes == 3
    assert [(part.name, part.pointer, part.shape) for part in descriptor.parts()] == [
        ("w", packed.data_ptr(), (3,)),
        ("w.scales", scales.data_ptr(), (2,)),
    ]
    with pytest.raises(optap.OptapError, match="hold 4 bytes"):
        Descriptor.of_tensor(packed, dtype=ElementType.INT4, shape=(7,))


def test_an_unsupported_type_is_named_with_its_argument():
    with pytest.raises(optap.OptapError, match="'mask' is of type range"):
        optap.describe(range(3), "mask")


@attrs.frozen
class Celsius:
    degrees: torch.Tensor


class Thermometer:
    def describe_value(self, value, name):
        return (
            Descriptor.of_tensor(value.degrees, name, value_type=self) if isinstance(value, Celsius) else None
        )

    def restore_value(self, descriptor):
        return Celsius(descriptor.to_tensor())


class Greedy:
    def describe_value(self, value, name):
        raise RuntimeError("mine")


def test_a_plugin_adds_a_type_whatever_other_plugins_do(register):
    register("dtypes", broken="no_such_module:x", picky=lambda option: 0, greedy=Greedy, celsius=Thermometer)
    degrees = torch.randn(3, 2)
    assert optap.describe(Celsius(degrees)).to_value().degrees.data_ptr() == degrees.data_ptr()
    assert optap.describe(degrees).value_type is None

    class Warmer(torch.nn.Module):
        def forward(self, reading):
            return Celsius(reading.degrees + 1)

    fast = optap.offload(Warmer(), Celsius(degrees), backend="eager", max_batch=2)
    assert torch.equal(fast(Celsius(degrees)).degrees, degrees + 1)


@pytest.mark.cuda
def test_gpu_memory_comes_back_from_its_pointer():
    tensor = torch.randn(3, 4, device="cuda").T
    descriptor = attrs.evolve(optap.describe(tensor), owner=[tensor])
    assert descriptor.memory == "cuda"
    assert torch.equal(descriptor.to_tensor(), tensor)
