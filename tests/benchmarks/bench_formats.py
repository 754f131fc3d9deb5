"""Round trips through MXFP8, MXFP4 and NVFP4 beside eager torchao, and their peak memory."""

import itertools

import torch
from timing import cpu_times, show
from torch.profiler import ProfilerActivity, profile
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import optap


def torchao_nvfp4(x):
    scale = per_tensor_amax_to_scale(x.abs().max())
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(x.dtype)


PEERS = {
    "mxfp8": (3, lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn, 32).dequantize(x.dtype)),
    "mxfp4": (10, lambda x: MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32).dequantize(x.dtype)),
    "nvfp4": (10, torchao_nvfp4),
}


def peak_bytes(function):
    """The most memory that torch's allocator holds at once for `function`, its result included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    events = sorted(
        (event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"),
        key=lambda event: event.start_ns(),
    )
    return max(itertools.accumulate(event.nbytes() for event in events))


def measure(name, x, rounds):
    target, peer = PEERS[name]
    label = f"{name} {x.shape[0]} x {x.shape[1]}"
    ours = lambda: optap.fake_quantize(x, name)  # noqa: E731
    # NVFP4 may differ at a near tie: torchao multiplies by a rounded reciprocal where optap divides.
    assert (ours() != peer(x)).float().mean() < 1e-5
    times = cpu_times({"optap": ours, "torchao": lambda: peer(x)}, rounds)
    show(f"{label}: optap", times["optap"] * 1e3, unit=" ms")
    show(f"{label}: torchao / optap", times["torchao"] / times["optap"], at_least=target)


if __name__ == "__main__":
    torch.manual_seed(0)
    small, large = torch.randn(128, 768), torch.randn(4096, 1024)
    for name in PEERS:
        measure(name, small, rounds=101)
        measure(name, large, rounds=15)
    for name, x in itertools.product(PEERS, [large, large.bfloat16()]):
        peak = peak_bytes(lambda x=x, name=name: optap.fake_quantize(x, name))
        show(f"{name} 4096 x 1024 {x.dtype}: peak memory / tensor", peak / x.nbytes, at_most=1.5)
