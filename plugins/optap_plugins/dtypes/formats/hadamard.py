"""The option ``hadamard`` of the block formats: its check, and the signs of its transform."""

import functools
import random
from typing import Any

import attrs
import torch

_LONGEST = 1024
# Transformer Engine's NVFP4 recipe uses these. Both inputs of a GEMM need the same, so they are never drawn.
_FIRST_SIGNS = "+++-+------+-+--"


def run_length(format: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None and (type(value) is not int or not 2 <= value <= _LONGEST or value & (value - 1)):
        raise ValueError(f"{field.name} is a power of two from 2 to {_LONGEST}, such as 16, not {value!r}.")


@functools.cache
def _signs(size: int) -> tuple[float, ...]:
    draws = random.Random(0)  # Python keeps the sequence of random() the same in every version.
    first = [1.0 if sign == "+" else -1.0 for sign in _FIRST_SIGNS[:size]]
    return (*first, *(1.0 if draws.random() < 0.5 else -1.0 for _ in range(size - len(first))))


def signs_for(size: int, device: torch.device) -> torch.Tensor:
    return torch.tensor(_signs(size), dtype=torch.float32, device="cpu").to(device, non_blocking=True)
