"""The demo's model, its data and its training loop. Nothing here knows of optap."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional

TEXT = (
    "the keeper climbs the tower at dusk and lights the lamp. the lamp turns all night, and the ships "
    "pass the rocks. at dawn the keeper puts out the lamp, cleans the glass and writes in the log. "
    "in winter the wind is high and the boats stay in the harbour. in summer the sea is calm and the "
    "children row out to the rocks to count the seals. the keeper counts the ships, and the log grows. "
)
ALPHABET = sorted(set(TEXT))
CONTEXT = 32


class Attention(nn.Module):
    """Causal self-attention, the first half of a `Block`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        result: torch.Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class Mlp(nn.Module):
    """A gated feed-forward layer, the second half of a `Block`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 2 * width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.down(functional.silu(self.gate(x)) * self.up(x))
        return result


class Block(nn.Module):
    """One layer of `TinyTransformer`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = Mlp(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(self.attn_norm(x))
        result: torch.Tensor = x + self.mlp(self.mlp_norm(x))
        return result


class TinyTransformer(nn.Module):
    """The demo's model. It predicts the next letter: from ids of shape (batch, length) to logits."""

    def __init__(self, width: int = 64, heads: int = 4, layers: int = 2) -> None:
        super().__init__()
        self.letters = nn.Embedding(len(ALPHABET), width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.letters(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        logits: torch.Tensor = self.head(self.norm(x))
        return logits


def encode(text: str) -> torch.Tensor:
    return torch.tensor([ALPHABET.index(letter) for letter in text])


def batches(count: int, *, seed: int, rows: int = 16) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Random windows of the text: the ids, and the ids that follow them."""
    windows = encode(TEXT).unfold(0, CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        chosen = windows[torch.randint(len(windows), (rows,), generator=generator)]
        yield chosen[:, :-1].contiguous(), chosen[:, 1:].contiguous()


def train(model: nn.Module, steps: int) -> Iterator[float]:
    """Yield the loss after each optimizer step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for ids, targets in batches(steps, seed=0):
        loss = functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@torch.no_grad()
def complete(model: nn.Module, prompt: str, letters: int) -> str:
    """`prompt`, and the likeliest letters after it."""
    for _ in range(letters):
        prompt += ALPHABET[int(model(encode(prompt[-CONTEXT:])[None])[0, -1].argmax())]
    return prompt


def factory() -> tuple[nn.Module, torch.Tensor]:
    """An untrained model and an example: a MODEL to try other commands on."""
    return TinyTransformer().eval(), next(batches(1, seed=1, rows=4))[0]
