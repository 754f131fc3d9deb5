"""Have a target plugin build a really quantized model, with its answers checked."""

import contextlib
import copy
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

import optap
from optap_plugins.features.quantization.smooth import fold_scales
from optap_plugins.plugin_specs import label_of, split_spec
from optap_plugins.targets import Offer, QuantizedModel, Target, Weight


class NamedTarget:
    """A target plugin with its label, such as ``onnxruntime(block_size=32)``, by which a plan names it."""

    def __init__(self, spec: Any) -> None:
        name, options = split_spec(spec, "target")
        self.label = label_of(name, options)
        self.plugin: Target = optap.plugins.create("target", name, **options)
        if not (hasattr(self.plugin, "prepare") and getattr(self.plugin, "formats", None)):
            raise optap.PluginError(f"The target {name!r} needs `formats`, and a method prepare().")

    def format_names(self, format: Any) -> list[str]:
        """The formats that the user has asked for, checked; empty if the choice is the target's."""
        names = [] if format is None else list(format) if isinstance(format, list | tuple) else [format]
        for name in names:
            if name not in self.plugin.formats:
                raise optap.ConfigError(
                    f"The target {self.label} has no format {name!r}. It has: "
                    f"{', '.join(self.plugin.formats)}. Without a format, tune chooses."
                )
        return names

    @contextlib.contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        """Give any other error than optap's the target's name, and what it was doing."""
        try:
            yield
        except (optap.OptapError, optap.OptapWarning):
            raise
        except Exception as error:
            raise optap.OptapError(
                f"The target {self.label} cannot {action}: {type(error).__name__}: {error}"
            ) from error


def op_of(address: str) -> str:
    return address.split("/")[-2]


def smoothed(model: nn.Module, config: Mapping[str, Any]) -> nn.Module:
    """A copy of `model` with the config's smoothing folded into it; `model` itself if there is none."""
    if not any(entry["use"] == "smooth" for entry in config["features"]):
        return model
    fold_scales(folded := copy.deepcopy(model), config)
    return folded


def _weights(model: nn.Module, ops: Mapping[str, Collection[str]]) -> list[Weight]:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [
        Weight(tuple(names[id(parameter)]), parameter, frozenset(ops[name]))
        for name, parameter in model.named_parameters()
        if name in ops
    ]


class Builder:
    """A target's quantizer for one model, as `tune`, a plan and `TargetSuite` call it."""

    def __init__(
        self,
        target: NamedTarget,
        model: nn.Module,
        ops: Mapping[str, Collection[str]],
        batches: Sequence[Any],
    ) -> None:
        """`ops` has the weights to quantize by name, each with the operators that read it."""
        self.target, self.weights = target, (weights := _weights(model, ops))
        self.offers: dict[str, dict[str, Offer]] = {}
        """For each weight, the formats that make it smaller, the narrowest first."""
        with target.blamed(f"prepare this {type(model).__name__}"):
            self._quantizer = target.plugin.prepare(model, weights, batches)
            for weight in weights:
                offers = sorted(self._quantizer.offers(weight), key=lambda offer: offer.nbytes)
                self.offers[weight.name] = {
                    it.format: it for it in offers if it.nbytes < weight.tensor.nbytes
                }
        offered = {format for offers in self.offers.values() for format in offers}
        if unlisted := offered - set(target.plugin.formats):
            raise optap.PluginError(
                f"The target {target.label} offers {min(unlisted)!r}, not in its `formats`."
            )

    def build(self, formats: Mapping[str, str]) -> QuantizedModel:
        for name, format in formats.items():
            if format not in self.offers.get(name, ()):
                raise optap.ConfigError(
                    f"The plan gives {name} the format {format}, and {self.target.label} has none such for "
                    "it here. Use the dtype and the device that the plan was made for, or tune again."
                )
        with self.target.blamed("quantize the model"):
            built = self._quantizer.build(formats)
        if not isinstance(built, QuantizedModel):
            raise optap.PluginError(f"The target {self.target.label}: build() must return a QuantizedModel.")
        return built


def check_export_path(path: str | os.PathLike[str]) -> Path:
    """Fail before the work if the model could not be written there."""
    full = Path(path).expanduser().absolute()
    if full.is_dir():
        raise optap.ConfigError(f"{path} is a folder. Name the file to export to.")
    parent = next(folder for folder in full.parents if os.path.lexists(folder))
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise optap.ConfigError(f"{path} cannot be written: {parent} is no folder that can be written to.")
    return full
