"""The ``smooth`` feature, and `fold_scales`, which makes what it simulates permanent."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import torch
from torch import nn

import optap
from optap.features import Config, load_config
from optap.provisional import mark_as_weight
from optap.tracing import Call, map_tensors
from optap_plugins.features.quantization.parameter_names import ParameterNames
from optap_plugins.features.quantization.scales import Scales, scaled

if TYPE_CHECKING:
    from optap.features import FeatureTap


class ScaledParameters:
    """A ``before`` hook that gives an operator each parameter times its factors, as a folded model would."""

    def __init__(self, model: nn.Module, scales: Scales) -> None:
        self._names = ParameterNames(model)
        scales.check_fit(self._names.parameters())
        self._scales = scales
        self._on_device: dict[tuple[str, torch.device], dict[int, torch.Tensor]] = {}

    def __call__(self, call: Call) -> None:
        replacements = {}
        for tensor in call.tensors:
            name = self._names.of(tensor) if isinstance(tensor, nn.Parameter) else None
            if name is not None and name in self._scales.factors:
                _check_plain(name, tensor)
                replacements[id(tensor)] = scaled(tensor, self._factors(name, tensor.device))
                mark_as_weight(call, replacements[id(tensor)], tensor)
        if replacements:
            arguments = call.args, call.kwargs
            call.args, call.kwargs = map_tensors(arguments, lambda one: replacements.get(id(one), one))

    def _factors(self, name: str, device: torch.device) -> dict[int, torch.Tensor]:
        if (name, device) not in self._on_device:
            with torch.inference_mode(False):  # a later call may need gradients
                factors = self._scales.factors[name]
                self._on_device[name, device] = {axis: v.to(device, copy=True) for axis, v in factors.items()}
        return self._on_device[name, device]


@attrs.define(kw_only=True)
class Smooth:
    """Moves the scale of outlier channels from activations into weights, as SmoothQuant does.

    The model's results stay the same, and ``fake_quant`` sees the smoothed tensors, in any order of the
    entries. Parameters stay as they are.

    Options:
        scales: the file that ``tune`` wrote, from the config's folder; or the factors themselves.
    """

    file_options: ClassVar[tuple[str, ...]] = ("scales",)

    scales: str | dict[str, str]
    _scales: Scales = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self._scales = Scales.read(self.scales)

    def attach(self, tap: "FeatureTap") -> None:
        if tap.selector.select != ("*",) or tap.selector.exclude:
            raise optap.ConfigError(
                "smooth takes no 'select' and no 'exclude': a part of the scales would change the results."
            )
        # A script has other models too, such as its loss. An entry that fits none is reported as unused.
        is_other = self._scales.factors.keys().isdisjoint(ParameterNames(tap.model).parameters())
        if not (is_other and tap.name is not None):
            tap.before("*", ScaledParameters(tap.model, self._scales))


def fold_scales(model: nn.Module, config: str | os.PathLike[str] | Mapping[str, Any] | Config) -> list[str]:
    """Multiply the scales of the config's ``smooth`` entries into the parameters of `model`, in place.

    The model then gives the same results as before, at the same cost, and has the smoothed activations
    without any tap. A second call would smooth twice as much. If the scales do not fit, nothing is changed.

    Args:
        model: The model for which the scales were found.
        config: Such as ``plan.config``, or the path of a plan's ``optap.yaml``.

    Returns:
        The names of the parameters that have changed. There are none if the config does not smooth.
    """
    entries = [entry for entry in load_config(config).entries if entry.use == "smooth"]
    every = [Scales.read(entry.options["scales"]) for entry in entries]
    parameters = ParameterNames(model).parameters()
    for scales in every:
        scales.check_fit(parameters)
        for name in scales.factors:
            _check_plain(name, parameters[name])
    with torch.inference_mode(), optap.untraced():  # this mode may also write to weights that were made in it
        for scales in every:
            for name, factors in scales.factors.items():
                parameter = parameters[name]
                parameter.copy_(scaled(parameter, {a: v.to(parameter.device) for a, v in factors.items()}))
    return list(dict.fromkeys(name for scales in every for name in scales.factors))


def _check_plain(name: str, parameter: torch.Tensor) -> None:
    if type(parameter) is not nn.Parameter:
        raise optap.OptapError(
            f"{name} is a {type(parameter).__name__}, and only plain parameters can be scaled. "
            "Call fold_scales before the model is split among ranks or quantized."
        )
