"""The scales of smoothing: a factor for each channel of some parameters, in a file or inside a config."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import attrs
import torch

import optap
from optap_plugins.capture import load_tensors, save_tensors

_FORMAT, _VERSION = "optap.smoothing", "1"
_MOST_CHANNELS = 1 << 24


@attrs.frozen(eq=False)
class Scales:
    """Factors for parameters. ``tune`` finds them, ``smooth`` simulates them, `fold_scales` applies them.

    Each channel is divided in the parameters that make it, and multiplied in the weights that read it. So the
    model computes what it did before.
    """

    factors: dict[str, dict[int, torch.Tensor]]
    """By a parameter's name and an axis, one factor for each index along that axis."""

    @classmethod
    def read(cls, source: str | os.PathLike[str] | Mapping[str, str]) -> Self:
        """From a file that `save` wrote, or from what `to_dict` gave."""
        if isinstance(source, Mapping):
            return cls._checked({key: _from_text(key, text) for key, text in source.items()}, "scales")
        tensors, metadata = load_tensors(source)
        if _FORMAT not in metadata:
            raise optap.ConfigError(
                f"{source} holds no scales for smoothing. `optap tune --smooth` writes them."
            )
        if metadata[_FORMAT] != _VERSION:
            raise optap.ConfigError(
                f"{source} has version {metadata[_FORMAT]!r}, and this optap reads {_VERSION}. Upgrade optap."
            )
        return cls._checked(tensors, str(source))

    @classmethod
    def _checked(cls, tensors: Mapping[str, torch.Tensor], where: str) -> Self:
        if not tensors:
            raise optap.ConfigError(f"{where} names no parameter.")
        factors: dict[str, dict[int, torch.Tensor]] = {}
        for key, vector in tensors.items():
            name, _, axis = key.rpartition(":")
            if not (name and axis.isdecimal()):
                raise optap.ConfigError(f"{where}: {key!r} is not PARAMETER:AXIS, such as 'up.weight:0'.")
            if not (
                vector.dim() == 1 and vector.is_floating_point() and (vector.isfinite() & (vector > 0)).all()
            ):
                raise optap.ConfigError(f"{where}: {key!r} must be a list of positive, finite factors.")
            factors.setdefault(name, {})[int(axis)] = vector.float()
        return cls(factors)

    def _by_key(self) -> dict[str, torch.Tensor]:
        return {f"{name}:{axis}": v for name, axes in self.factors.items() for axis, v in axes.items()}

    def to_dict(self) -> dict[str, str]:
        """Plain data for a config, such as ``{"up.weight:0": "3x1 0.25"}`` for three ones and a quarter."""
        return {key: _to_text(vector) for key, vector in self._by_key().items()}

    def save(self, path: Path) -> None:
        save_tensors(path, self._by_key(), {_FORMAT: _VERSION})

    def check_fit(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Raise unless every factor finds its channel. A part of them would change the model's results."""
        for name, axes in self.factors.items():
            if name not in parameters:
                raise optap.ConfigError(
                    f"The scales are for another model: this one has no parameter {name!r}."
                    f"{optap.suggest(name, parameters)}"
                )
            shape = tuple(parameters[name].shape)
            if not parameters[name].is_floating_point():
                raise optap.ConfigError(f"{name} is {parameters[name].dtype}. Smooth first, then quantize.")
            for axis, vector in axes.items():
                if shape[axis : axis + 1] != (len(vector),):
                    raise optap.ConfigError(
                        f"The scales are for another model: they have {len(vector)} channels along axis "
                        f"{axis} of {name}, whose shape is {shape}."
                    )


def scaled(parameter: torch.Tensor, factors: Mapping[int, torch.Tensor]) -> torch.Tensor:
    """`parameter` times the factors of each axis, in its own dtype. They must be on its device."""
    result = parameter
    for axis, vector in factors.items():
        result = result * vector.view(-1, *[1] * (parameter.dim() - axis - 1))
    return result.to(parameter.dtype)


def _to_text(vector: torch.Tensor) -> str:
    runs = (
        (len(list(run)), repr(value).removesuffix(".0")) for value, run in itertools.groupby(vector.tolist())
    )
    return " ".join(value if length == 1 else f"{length}x{value}" for length, value in runs)


def _from_text(key: str, text: str) -> torch.Tensor:
    try:
        runs = [
            (int(length or 1), float(value)) for length, _, value in (w.rpartition("x") for w in text.split())
        ]
    except ValueError:
        runs = []
    if not runs or min(runs)[0] < 1 or sum(length for length, _ in runs) > _MOST_CHANNELS:
        raise optap.ConfigError(
            f"scales: {key!r} must be factors such as '3x1 0.25 60x1', not {text[:40]!r}."
        )
    return torch.cat([torch.tensor(value, device="cpu").expand(length) for length, value in runs])
