"""Tell which calls draw random numbers, and make two runs draw the same ones or none."""

import contextlib
import zlib
from typing import Any, Literal, TypeAlias

import torch

from optap.tracing import Call, Run
from optap_plugins.capture.generators import default_generators, seeded

Draws: TypeAlias = Literal["own", "same", "none"]

# For each operator with dropout: the name and the position of its probability.
_DROPOUT = {
    **dict.fromkeys(
        ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"), ("p", 1)
    ),
    "scaled_dot_product_attention": ("dropout_p", 4),
    "multi_head_attention_forward": ("dropout_p", 10),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), ("dropout", 5)),
}
_OTHERS = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal uniform
    poisson exponential random gumbel_softmax rrelu native_dropout fractional_max_pool2d""".split()  # noqa: SIM905
)


def may_draw(op: str) -> bool:
    name = op.removesuffix("_")
    return name in _DROPOUT or name in _OTHERS


def run_drawing(call: Call, run: Run, draws: Draws, seed: int) -> tuple[Any, int]:
    """The result of a call that `may_draw`, and a hash of what it drew: 0 if nothing."""
    if draws == "none":
        _turn_dropout_off(call)
    devices = {tensor.device for tensor in call.tensors}
    if call.kwargs.get("device") is not None:
        devices.add(torch.device(call.kwargs["device"]))
    own = call.kwargs.get("generator")
    generators = default_generators(devices) if own is None else [own]
    with seeded(generators, seed) if draws != "own" and own is None else contextlib.nullcontext():
        before = generator_states(generators)
        result = run(in_place=True)
        after = generator_states(generators)
    # The host's generator may have served the data loader, which says nothing of a device's draws.
    used = [state for state, later in zip(before, after, strict=True) if state != later]
    shape = tuple(result.shape) if isinstance(result, torch.Tensor) and not result.is_nested else ()
    return result, zlib.crc32(repr((used, shape)).encode()) | 1 if used else 0


def generator_states(generators: list[torch.Generator]) -> list[int]:
    return [zlib.crc32(generator.get_state().numpy().tobytes()) for generator in generators]


def _turn_dropout_off(call: Call) -> None:
    if (where := _DROPOUT.get(call.op.removesuffix("_"))) is None:
        return
    name, place = where
    if name == "dropout" and not isinstance(call.args[place], float):
        place += 1  # a packed sequence comes with its batch sizes
    if place < len(call.args):
        call.args = (*call.args[:place], 0.0, *call.args[place + 1 :])
    else:
        call.kwargs = {**call.kwargs, name: 0.0}
