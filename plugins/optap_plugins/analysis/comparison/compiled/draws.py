"""Tell other random numbers from a fault, in a node that draws some, such as attention with dropout."""

from collections.abc import Callable, Sequence

import torch

from optap_plugins.analysis.comparison.distance import sample_of, widened

SEEDS = range(1, 17)
_MANY = 256  # eager draws, to confirm another distribution
_ELEMENTS = 4096
_LEAST = 64  # elements, under which one draw says nothing of a distribution


def elements_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Some of each, from places that depend only on its size."""
    return torch.cat([widened(sample_of(it, _ELEMENTS)).cpu().flatten() for it in tensors]).nan_to_num(
        0, 0, 0
    )


def draw_alike(compiled: Sequence[torch.Tensor], eager: Sequence[torch.Tensor]) -> bool:
    """Whether the two sides' elements move together from seed to seed, whatever fault sets them apart."""
    ours, theirs = (rows - rows.mean(0) for rows in map(torch.stack, (list(compiled), list(eager))))
    # Each element counts once, so that no outlier decides.
    ours, theirs = ((rows / rows.norm(dim=0)).nan_to_num(0, 0, 0) for rows in (ours, theirs))
    products = ours @ theirs.T
    same, chance = products.trace(), products[~torch.eye(len(ours), dtype=torch.bool, device="cpu")].std()
    return bool(same > ours.norm() * theirs.norm() / 2 and same > 6 * chance * len(ours) ** 0.5)


def could_be_drawn(
    got: list[torch.Tensor], run: Callable[[int], list[torch.Tensor]], rounding: float
) -> bool:
    """Whether `got` is like one more result of `run`, which takes a seed."""
    kept = [at for at, it in enumerate(got) if it.numel() >= _LEAST]
    draws: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in kept]
    # A rare event, such as dropping an outlier, shows only in many draws.
    for seed in range(1, _MANY + 1) if kept else ():
        tensors = run(seed)
        for at, known in zip(kept, draws, strict=True):
            known.append((_moments(tensors[at]), elements_of([tensors[at]])))
        if seed in (len(SEEDS), _MANY) and all(
            _is_like(got[at], known, rounding) for at, known in zip(kept, draws, strict=True)
        ):
            return True
    return not kept


def _is_like(tensor: torch.Tensor, draws: list[tuple[torch.Tensor, torch.Tensor]], rounding: float) -> bool:
    """In its moments, and in its mean squared distance from the mean of the draws."""
    moments, rows = map(torch.stack, zip(*draws, strict=True))
    mean, count = rows.mean(0), len(rows)
    # Each draw is a part of that mean, and so nearer to it than a further one.
    apart = (rows - mean).square().mean(1, keepdim=True) * (count + 1) / (count - 1)
    known = torch.cat([moments, apart], 1)
    ours = torch.cat([_moments(tensor), (elements_of([tensor]) - mean).square().mean()[None]])
    # With few elements, all of the draws may agree by chance.
    size = known.abs().mean(0)
    spread = torch.maximum(known.std(0), size / tensor.numel() ** 0.5 / 4) + 4 * rounding * size
    spread[0] += 4 * rounding * size[1].sqrt()  # a mean near zero, as after a norm, is all rounding
    spread[-1] += (4 * rounding) ** 2 * size[1]
    return not ((ours - known.mean(0)).abs() > 8 * spread).any()


def _moments(tensor: torch.Tensor) -> torch.Tensor:
    """The mean, the mean square and the share of zeros."""
    values = widened(tensor)
    return torch.stack([values.mean(), values.square().mean(), (values == 0).double().mean()]).cpu()
