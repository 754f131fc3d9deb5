"""Which axes of the inputs are the batch and the sequence."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from optap import ConfigError, suggest
from optap.provisional import OffloadOptions
from optap_plugins.offload.flattening.flat_module import FlatModule, Parts
from optap_plugins.offload.flattening.values import part_names

Axis = tuple[int, int]  # the index of a part, and one of its axes
Shapes = tuple[tuple[int, ...], ...]

_MAX_GUESSES = 32


@attrs.frozen
class InputAxes:
    """The axes of a call's inputs that are the batch, and those that are the sequence.

    `find_axes` makes it for a `Compilation`. The first of `batch`, and the first of `seq`, give the size.
    `no_batch_reason` says why `batch` is empty, for an error message.
    """

    batch: tuple[Axis, ...] = ()
    seq: tuple[Axis, ...] = ()
    no_batch_reason: str = ""


def shapes_of(parts: Parts) -> Shapes:
    return tuple(tuple(part.shape) for part in parts)


def size_on(shapes: Shapes, axes: Sequence[Axis]) -> int:
    return shapes[axes[0][0]][axes[0][1]]


def agree(shapes: Shapes, axes: Sequence[Axis]) -> bool:
    """Whether all `axes` have the same size."""
    return len({shapes[index][axis] for index, axis in axes}) <= 1


def with_size(shapes: Shapes, axes: Sequence[Axis], size: int) -> Shapes:
    return tuple(
        tuple(size if (index, axis) in axes else old for axis, old in enumerate(shape))
        for index, shape in enumerate(shapes)
    )


def reshaped(parts: Parts, shapes: Shapes) -> list[torch.Tensor]:
    """Contiguous inputs of other sizes, made by cutting and repeating, so that their values stay valid."""
    found = []
    for part, shape in zip(parts, shapes, strict=True):
        part = part.detach()
        for axis, size in enumerate(shape):
            if part.numel() and size > part.shape[axis]:
                part = torch.cat([part] * -(-size // part.shape[axis]), axis)
            part = part.narrow(axis, 0, min(size, part.shape[axis]))
        found.append(
            part.clone(memory_format=torch.contiguous_format) if part.numel() else part.new_zeros(shape)
        )
    return found


def resized(parts: Parts, axes: Sequence[Axis], size: int) -> list[torch.Tensor]:
    return reshaped(parts, with_size(shapes_of(parts), axes, size))


def _covers(key: str, name: str) -> bool:
    return name == key or name.startswith(f"{key}.")


def check_names(options: OffloadOptions, names: Sequence[str], parameters: Sequence[str]) -> None:
    """An option may name an argument that the example leaves out, but not one that cannot exist."""
    for option in ("batch_axes", "seq_axes"):
        value = getattr(options, option)
        for key in value if isinstance(value, Mapping) else ():
            if (
                not any(_covers(str(key), name) for name in names)
                and str(key).split(".")[0] not in parameters
            ):
                raise ConfigError(f"{option} names {key!r}, which is no input.{suggest(str(key), names)}")


class _AxisFinder:
    """For `find_axes`: takes the axes that options name, guesses the rest by size, and tries the guess."""

    def __init__(self, flat: FlatModule, parts: Parts, options: OffloadOptions) -> None:
        self.flat, self.parts, self.options = flat, parts, options
        self.names = part_names(flat.leaves)
        self.values: list[int] = []  # the parts that hold a value's elements
        self.scale_axes: dict[Axis, list[Axis]] = {}  # the axes of scales that go with an axis of elements
        self.no_batch_reason = ""
        start = 0
        for name, leaf in flat.leaves:
            count = len(leaf.names(name))
            if count and leaf.packed_shape is None:
                self.values.append(start)
                for index in range(start + 1, start + count):
                    self._pair_scale_axes(start, index, leaf.axis if leaf.block is None else None)
            start += count

    def _pair_scale_axes(self, data: int, index: int, along: int | None) -> None:
        shape, other = self.parts[data].shape, self.parts[index].shape
        if along is not None and len(other) == 1:
            self.scale_axes.setdefault((data, along % len(shape)), []).append((index, 0))
        elif len(other) == len(shape):
            for axis in range(len(shape)):
                if other[axis] == shape[axis]:
                    self.scale_axes.setdefault((data, axis), []).append((index, axis))

    def named(self, option: Any) -> dict[int, list[Axis]]:
        found: dict[int, list[Axis]] = {}
        for key, axes in option.items() if isinstance(option, Mapping) else ():
            for index in self.values:
                if _covers(str(key), self.names[index]):
                    axes = () if axes is None else (axes,) if isinstance(axes, int) else axes
                    found[index] = [self.axis(index, axis) for axis in axes]
        return found

    def axis(self, index: int, axis: int) -> Axis:
        rank = self.parts[index].dim()
        if not -rank <= axis < rank:
            shape = tuple(self.parts[index].shape)
            raise ConfigError(f"The input {self.names[index]!r} has the shape {shape}, and no axis {axis}.")
        return index, axis % rank

    def size(self, axis: Axis) -> int:
        return self.parts[axis[0]].shape[axis[1]]

    def batch(self) -> tuple[Axis, ...]:
        option, source = self.options.batch_axes, self.options.batch_from
        if option is None:
            self.no_batch_reason = "batch_axes is None"
            return ()
        named, default = self.named(option), option if isinstance(option, int) else 0
        stated = [axis for axes in named.values() for axis in axes]
        open_ = [
            i for i in self.values if i not in named and -self.parts[i].dim() <= default < self.parts[i].dim()
        ]
        guessed = [self.axis(index, default) for index in open_]
        if source is not None:
            names = [self.names[index] for index in self.values]
            name = names[source] if isinstance(source, int) and -len(names) <= source < len(names) else source
            first = [axis for axis in (*stated, *guessed) if _covers(str(name), self.names[axis[0]])]
            if not first:
                raise ConfigError(
                    f"batch_from={source!r} is no input with a batch axis.{suggest(str(source), names)}"
                )
            stated = list(dict.fromkeys([first[0], *stated]))
        if len({self.size(axis) for axis in stated}) > 1:
            sizes = ", ".join(f"{self.names[axis[0]]} has {self.size(axis)}" for axis in stated)
            raise ConfigError(f"The inputs disagree on the batch size: {sizes}.")
        if not (stated or guessed):
            self.no_batch_reason = "no input has a batch axis"
            return ()
        stated = stated or guessed[:1]
        size = self.size(stated[0])
        guessed = [axis for axis in guessed if axis not in stated and self.size(axis) == size]
        return self._first_that_runs(self.parts, stated, guessed, 3 if size == 2 else 2)

    def seq(self, batch: Sequence[Axis]) -> tuple[Axis, ...]:
        option = self.options.seq_axes
        named = self.named(option)
        stated = [axis for axes in named.values() for axis in axes]
        if option is None or not self.values:
            return ()
        if not stated:
            index = batch[0][0] if batch else self.values[0]
            main = self.parts[index]
            is_like_text = main.dim() == (3 if main.is_floating_point() else 2)
            if isinstance(option, int):
                stated = [self.axis(index, option)]
            elif index not in named and main.dim() > 1 and (is_like_text or self.options.max_seq):
                stated = [(index, 0 if (index, 1) in batch else 1)]
            else:
                return ()
        if clash := set(stated) & set(batch):
            raise ConfigError(
                f"An axis of {self.names[clash.pop()[0]]!r} is both the batch and the sequence."
            )
        length, decided = self.size(stated[0]), {*named, stated[0][0]}
        guessed = [(i, axis) for i in self.values if i not in decided for axis in range(self.parts[i].dim())]
        guessed = [axis for axis in guessed if axis not in batch and self.size(axis) == length]
        small = resized(self.parts, batch, 2)
        return self._first_that_runs(small, stated, guessed, length - 1 if length > 2 else length + 1)

    def _first_that_runs(
        self, parts: Parts, stated: list[Axis], guessed: list[Axis], size: int
    ) -> tuple[Axis, ...]:
        """The `stated` axes, and the largest subset of `guessed`, that the module accepts at `size`."""
        for chosen in itertools.islice(_subsets(guessed), _MAX_GUESSES):
            axes = [*stated, *chosen]
            axes += [scale_axis for axis in axes for scale_axis in self.scale_axes.get(axis, ())]
            try:
                self.flat.probe(resized(parts, axes, size))
            except Exception as error:
                name, axis = self.names[stated[0][0]], stated[0][1]
                self.no_batch_reason = (
                    f"the module fails when axis {axis} of {name!r} has the size {size} ({error})"
                )
            else:
                return tuple(axes)
        return ()


def _subsets(axes: list[Axis]) -> Iterator[tuple[Axis, ...]]:
    for count in range(len(axes), -1, -1):
        yield from itertools.combinations(axes, count)


def find_axes(flat: FlatModule, parts: Parts, options: OffloadOptions) -> InputAxes:
    finder = _AxisFinder(flat, parts, options)
    batch = finder.batch()
    no_batch_reason = "" if batch else finder.no_batch_reason
    return InputAxes(batch, finder.seq(batch), no_batch_reason)
