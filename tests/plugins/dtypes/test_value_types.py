import numpy
import pytest
import torch

import optap
from offloading import BACKENDS, Computing, Spy, mlp, needs_onnx, same
from optap.runtime import ElementType
from optap_plugins.dtypes.affine import AffineTensor
from optap_plugins.dtypes.external import Opaque

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
has_quantized = pytest.mark.skipif(not hasattr(torch, "qint8"), reason="this torch has no quantized tensors")


def test_a_lazy_conjugate_is_described_by_its_values():
    tensor = torch.tensor([1 + 2j]).conj()
    descriptor = optap.describe(tensor)
    assert not descriptor.to_tensor().is_conj()
    assert descriptor.to_tensor().item() == 1 - 2j


def test_torchs_packed_fp4_has_twice_the_elements():
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)
    descriptor = optap.describe(packed)
    assert (descriptor.dtype, descriptor.shape) == (23, (2, 6))
    back = descriptor.to_value()
    assert (back.dtype, back.shape, back.data_ptr()) == (packed.dtype, (2, 3), packed.data_ptr())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: numpy.array(["a"]), "no ONNX element type"),
        (lambda: numpy.ones(2, ">f4"), "byte-swapped"),
        (lambda: numpy.ma.ones(2), "masked"),
    ],
)
def test_what_has_no_plain_memory_is_refused_by_name(value, message):
    with pytest.raises(optap.OptapError, match=f"scores .*{message}"):
        optap.describe(value(), "scores")


def test_arrays_share_their_memory():
    array = numpy.zeros((4, 6), numpy.float32)
    optap.describe(array[1:, ::2]).to_tensor().fill_(1)
    assert array.sum() == array[1:, ::2].sum() == 9

    class Foreign:
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert optap.describe(Foreign()).pointer == array.ctypes.data


def test_a_bfloat16_array_becomes_a_bfloat16_tensor():
    array = numpy.array([1.5, -3], pytest.importorskip("ml_dtypes").bfloat16)
    assert torch.equal(optap.describe(array).to_tensor(), torch.tensor([1.5, -3], dtype=torch.bfloat16))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_offloaded_module_takes_arrays_even_reversed(backend):
    model, array = mlp(), numpy.random.default_rng(0).random((3, 4), numpy.float32)[::-1, ::-1]
    same(optap.offload(model, array, backend=backend)(array), model(torch.tensor(array.copy())))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_affine_values_are_those_worked_out_by_hand(dtype):
    real, scales, zeros = (
        torch.tensor([[1.0, 2.6], [-1.0, 4.0]]),
        torch.tensor([0.5, 2.0]),
        torch.tensor([2, 1]),
    )
    value = AffineTensor.quantize(real, scales, zeros, axis=-1, dtype=dtype)
    assert value.data.tolist() == [[4, 2], [0, 3]]
    descriptor = optap.describe(value)
    assert (descriptor.pointer, descriptor.quantization.axis) == (value.data.data_ptr(), 1)
    assert descriptor.to_value().dequantize().tolist() == [[1, 2], [-1, 4]]


def test_affine_parameters_must_fit_the_data():
    with pytest.raises(optap.OptapError, match="needs 3 scales"):
        AffineTensor(torch.zeros(3, 2, dtype=torch.int8), torch.ones(2), axis=0)


@has_quantized
@pytest.mark.parametrize("dtype", ["quint8", "qint8", "qint32"])
@pytest.mark.parametrize("per_axis", [False, True])
def test_torchs_quantized_tensors_go_there_and_back_without_a_copy(dtype, per_axis):
    real, dtype = torch.randn(4, 3), getattr(torch, dtype)
    if per_axis:
        value = torch.quantize_per_channel(
            real, torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1, 2, 3]), 1, dtype
        )
    else:
        value = torch.quantize_per_tensor(real, 0.1, 3, dtype)[1:]
    descriptor = optap.describe(value)
    assert torch.equal(descriptor.to_tensor(), value.int_repr())
    assert descriptor.to_value().data_ptr() == value.data_ptr()
    assert torch.equal(descriptor.to_value().dequantize(), value.dequantize())


def rows(count, scale):
    """Quantized by row, so that the scales must be padded and split with the data."""
    return AffineTensor.quantize(torch.randn(count, 4), scale * (1 + torch.rand(count)), 3, axis=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_quantized_values_keep_their_parameters_through_padding_and_splitting(backend):
    model = Computing(lambda self, x: AffineTensor.quantize(x.dequantize().relu(), 0.05, -7))
    options = {"backend": backend, "strategy": "pad", "max_batch": 4}
    signed = optap.offload(model, rows(2, 0.1), **options)
    unsigned = optap.offload(model, rows(2, 0.1), adjust_offset=True, **options)
    for count in (1, 3, 9):
        value = rows(count, 0.02 * count)
        got, shifted, expected = signed(value), unsigned(value), model(value)
        assert torch.equal(got.data, expected.data)
        assert (got.scales, got.zero_points) == (expected.scales, -7)
        assert (shifted.data.dtype, shifted.zero_points) == (torch.uint8, 121)
        assert torch.equal(shifted.data.int(), expected.data.int() + 128)


@has_quantized
@pytest.mark.parametrize("backend", BACKENDS)
def test_torchs_quantized_tensors_pass_through_a_backend(backend):
    model = Computing(lambda self, x: torch.quantize_per_tensor(x.dequantize() * 2, 0.07, -3, torch.qint8))
    example = torch.quantize_per_tensor(torch.randn(2, 4), 0.1, 100, torch.quint8)
    fast = optap.offload(model, example, backend=backend, max_batch=4, adjust_offset=True)
    value = torch.quantize_per_tensor(torch.randn(5, 4), 0.03, 120, torch.quint8)
    got = fast(value)
    assert (got.dtype, got.q_scale(), got.q_zero_point()) == (torch.quint8, 0.07, 125)
    assert torch.equal(got.dequantize(), model(value).dequantize())


def test_a_backend_sees_quantization_and_opaque_values_on_its_descriptors():
    model = Computing(lambda self, x, packed: x.dequantize() * packed.payload["gain"])
    spy, value, packed = Spy(), rows(2, 0.1), Opaque({"gain": 3}, "acme.packed")
    same(optap.offload(model, (value, packed), backend=spy)(value, packed), value.dequantize() * 3)
    quantized, opaque = spy.runs[0][0]
    assert quantized.quantization.scales.data_ptr() == value.scales.data_ptr()
    assert (opaque.dtype, opaque.owner) == (ElementType.OPAQUE, packed)


@needs_onnx
def test_an_opaque_value_cannot_be_exported():
    with pytest.raises(optap.OptapError, match="'packed' is opaque"):
        optap.offload(Computing(lambda self, x, packed: x), {"x": torch.ones(2), "packed": Opaque(0)})
