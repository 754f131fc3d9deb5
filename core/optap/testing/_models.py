"""The small models on which plugins are tried."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from optap.tracing import tensors_in

WIDTH = 8


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Block(nn.Module):
    """The residual branch of `Sample`, with an in-place operator and dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 5 * WIDTH)
        self.act = nn.ReLU(inplace=True)
        self.down = nn.Linear(5 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.25)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch: torch.Tensor = self.drop(self.down(self.act(self.up(self.norm(x)))))
        return x + branch


class Sample(nn.Module):
    """The model on which `FeatureSuite` and the fixtures try a plugin.

    It has a residual branch, an in-place operator, dropout, a shared module and a product of activations.
    """

    def __init__(self, reentrant: bool | None = None) -> None:
        super().__init__()
        self.reentrant = reentrant  # None: no checkpoint
        with seeded():
            self.stem = nn.Linear(WIDTH, WIDTH)
            self.block = Block()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        for _ in range(2):
            x = (
                self.block(x)
                if self.reentrant is None
                else checkpoint(self.block, x, use_reentrant=self.reentrant)
            )
        return torch.matmul((x @ x.mT).softmax(-1), x)


def example(batch: int = 2, seed: int = 0) -> torch.Tensor:
    return torch.randn(batch, 3, WIDTH, generator=torch.Generator().manual_seed(seed))


def train(model: nn.Module, *args: Any) -> list[torch.Tensor]:
    """One seeded forward and backward: the outputs, and the parameters' gradients."""
    model.zero_grad()
    with seeded():
        outputs = tensors_in(model(*args))
        if losses := [out.float().square().mean() for out in outputs if out.requires_grad]:
            torch.stack(losses).sum().backward()
    return [*(out.detach() for out in outputs), *(p.grad for p in model.parameters() if p.grad is not None)]


def awkward_tensors() -> Iterator[torch.Tensor]:
    """Floating-point tensors of the shapes, layouts and dtypes that real models have."""
    values = torch.randn(3, 5, 37, generator=torch.Generator().manual_seed(0))
    yield from (values, values[0], values[0, 0], values[0, 0, 0], values[:1, :1, :1])
    yield from (values.mT, values[:, ::2, 1:], values[0, 0].expand(4, -1))
    yield from (values.bfloat16(), values.half(), values * 1e-20, values * 1e15)
