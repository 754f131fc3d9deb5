"""What an analysis hands to the script writer: a `Repro`, made of programs and the tensors that they read."""

from collections.abc import Mapping
from typing import Literal, Protocol, Self

import attrs
import torch

import optap
from optap_plugins.capture.tensors import is_plain


class NotReproducibleError(optap.OptapError):
    """No script can show the fault. The message is a clause that says why, as after "because"."""


@attrs.frozen
class Input:
    """A variable of a program that is read from the safetensors file. `Tensors.add` makes it."""

    name: str
    key: str
    """The tensor's name in the file. Programs share a tensor by its key."""
    dtype: torch.dtype
    """The dtype in which the program takes it, which need not be the stored one."""
    device: str = "cpu"
    comment: str = ""
    """What it is in the user's model, such as the name of a parameter."""


@attrs.frozen
class Resize:
    """Tells a program that an axis of `old` elements has been cut down to `new`, from `start` on."""

    old: int
    new: int
    start: int
    multiples: bool = False
    """A size that is a multiple of the axis shrinks with it, as where batch and length are merged."""

    def size(self, size: int) -> int:
        follows = size == self.old or (self.multiples and size > 0 and size % self.old == 0)
        return size // self.old * self.new if follows else size

    def index(self, index: int) -> int:
        return index - self.start if self.start <= index < self.start + self.new else index


@attrs.frozen
class Source:
    """A program as Python. Nothing in it may come from the user's model, but as a literal or a comment."""

    body: list[str]
    """The lines of a function that has its `Program.inputs` as variables, and returns a list of tensors."""
    imports: tuple[str, ...] = ()
    """Import statements beyond that of torch."""
    definitions: tuple[str, ...] = ()
    """Functions and classes that the body uses."""
    keeps_sizes: bool = False
    """It calls native code that may trust its sizes, and crash on others. Its inputs are not shrunk."""


class Program(Protocol):
    """How a script computes one side. Each kind of candidate has its own: eager, compiled, in a runtime.

    It holds plain data only, since it is pickled with the result of an analysis.
    """

    @property
    def inputs(self) -> tuple[Input, ...]: ...

    @property
    def is_slow(self) -> bool:
        """Whether each run takes seconds, as with a compiler. Then only a few smaller sizes are tried."""

    def source(self) -> Source: ...

    def resized(self, resize: Resize) -> Self:
        """The same program for smaller inputs. It may guess: a result that changes is noticed."""


@attrs.frozen(kw_only=True)
class Repro:
    """One way to show a fault. Its tensors are in a `Tensors`, which it may share with other ways."""

    notes: tuple[str, ...]
    """What the fault is, for the script's first comment."""
    got: Program
    expected: Program | None = None
    """None if any finite result is right."""
    control: Program | None = None
    """A healthy twin of `got`. Its distance from `expected` is the rounding noise."""
    dtype: torch.dtype | None = None
    """The dtype whose rounding is no fault. None allows no difference at all."""
    noise: float = 0.0
    """The relative error that the inputs bring with them, where each side has its own."""
    recorded: tuple[str, ...] = ()
    """The keys of the results that the model's own run had. `got` must give them again."""
    nonfinite: Literal["nan", "inf", "posinf"] = "nan"
    """Without `expected`, what `got` must not hold."""
    any_size: bool = False
    """Both sides are the same operators, so they must agree at any size, and any axis may shrink."""
    batch_only: bool = False
    """Only first axes may shrink. Where each side has its own inputs, `got` may wrongly ignore some of its
    own, as a cache's keys, and a fix would need them."""

    @property
    def programs(self) -> list[Program]:
        return [it for it in (self.got, self.expected, self.control) if it is not None]

    @property
    def keys(self) -> list[str]:
        """Those of the tensors that its programs read."""
        return list(dict.fromkeys(it.key for program in self.programs for it in program.inputs))

    def resized(self, resize: Resize) -> "Repro":
        return attrs.evolve(
            self,
            got=self.got.resized(resize),
            expected=self.expected and self.expected.resized(resize),
            control=self.control and self.control.resized(resize),
        )


def notes_on(address: str, phase: str, source: str | None, *sentences: str) -> tuple[str, ...]:
    """The usual `Repro.notes`. They go into a bug report, so they name a file without its folders."""
    place = "" if source is None else " at " + source.replace("\\", "/").rpartition("/")[2]
    return f"Culprit: {address}{' (backward)' * (phase == 'backward')}{place}", *sentences


class Tensors:
    """Collects the tensors of a fault while its programs are built. Equal ones are stored once."""

    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}

    @property
    def by_key(self) -> Mapping[str, torch.Tensor]:
        return self._tensors

    def add(self, tensor: torch.Tensor, prefix: str = "x", comment: str = "") -> Input:
        """An input that holds `tensor`, whose key and name are `prefix` and a number. Nothing is copied."""
        if not is_plain(tensor):
            what = comment or "an input"
            raise NotReproducibleError(f"{what} is no plain dense tensor, and safetensors holds no other")
        tensor = tensor.detach()
        key = next((key for key, it in self._tensors.items() if _is_same(key, it, prefix, tensor)), None)
        if key is None:
            key = f"{prefix}{sum(it.rstrip('0123456789') == prefix for it in self._tensors)}"
            self._tensors[key] = tensor
        return Input(key, key, tensor.dtype, str(tensor.device), comment)


def _is_same(key: str, known: torch.Tensor, prefix: str, tensor: torch.Tensor) -> bool:
    if key.rstrip("0123456789") != prefix:
        return False
    if any(getattr(known, it) != getattr(tensor, it) for it in ("shape", "dtype", "device")):
        return False
    if tensor.is_floating_point() and tensor.itemsize == 1:  # torch cannot compare float8
        known, tensor = known.view(torch.uint8), tensor.view(torch.uint8)
    return known.stride() == tensor.stride() and torch.equal(known, tensor)
