"""Which parameters make and read each group of channels, as `ChannelTracer` finds it for smoothing."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import attrs
import torch

Axis: TypeAlias = tuple[str, int]
"""A parameter's name, and one of its axes."""


@attrs.define
class Reader:
    """A GEMM that sums over the channels of a source. The tensors have one value for each of its inputs."""

    address: str
    weight: Axis
    channels: torch.Tensor
    activation_amax: torch.Tensor
    weight_amax: torch.Tensor


@attrs.define
class Source:
    """The parameters whose channels can be scaled together, and the GEMMs that read those channels."""

    address: str
    parameters: set[Axis]
    pinned: torch.Tensor
    """One flag for each channel, and a last one for the label -1."""
    readers: dict[str, Reader] = attrs.Factory(dict)
    calls: dict[str, int] = attrs.Factory(dict)
    """By parameter, how many of its uses are accounted for."""


@attrs.define
class ChannelMap:
    """What `ChannelTracer` has found. Its tensors are on the host, and those of several ranks are merged."""

    sources: dict[Axis, Source] = attrs.Factory(dict)
    calls: dict[str, int] = attrs.Factory(dict)
    """By parameter, how many calls have used it."""

    def merge(self, other: "ChannelMap") -> None:
        add_counts(self.calls, other.calls)
        for key, theirs in other.sources.items():
            if (ours := self.sources.setdefault(key, theirs)) is not theirs:
                ours.pinned |= theirs.pinned
                ours.parameters |= theirs.parameters
                add_counts(ours.calls, theirs.calls)
                for reader in theirs.readers.values():
                    add_reader(ours, reader)

    def foldable(self, names: Iterable[str]) -> Iterator[Source]:
        """The sources whose scales can move into their readers without changing any result."""
        unused = [name for name in names if name not in self.calls]
        taken: set[Axis] = set()
        for key, source in self.sources.items():
            weights = {reader.weight for reader in source.readers.values()}
            made_here = self.calls[key[0]]
            # A tied weight, a bias on some calls only, or a reader that also reads something else.
            is_whole = all(self.calls[name] == count for name, count in source.calls.items()) and all(
                source.calls[name] == made_here for name, _ in source.parameters
            )
            # A layer that no batch ran, such as an expert, may read the channels too.
            block = _common_module([name for name, _ in source.parameters | weights])
            is_seen = not any(name.startswith(block) for name in unused)
            if weights and is_whole and is_seen and not weights & taken and not source.pinned[:-1].all():
                taken |= weights
                yield source


def add_reader(source: Source, reader: Reader) -> None:
    known = source.readers.setdefault(reader.address, reader)
    if known.weight == reader.weight and torch.equal(known.channels, reader.channels):
        known.activation_amax = torch.maximum(known.activation_amax, reader.activation_amax)
    else:
        source.pinned[:] = True


def add_counts(counts: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        counts[name] = counts.get(name, 0) + count


def _common_module(names: list[str]) -> str:
    """``a.b.`` for ``a.b.c.weight`` and ``a.b.d.weight``."""
    parts = zip(*(name.split(".")[:-1] for name in names), strict=False)
    prefix = ""
    for words in parts:
        if len(set(words)) > 1:
            break
        prefix += f"{words[0]}."
    return prefix
