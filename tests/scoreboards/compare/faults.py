"""The kinds of fault. Each plants itself in a model's weights or code, and knows the operator at fault."""

from collections.abc import Callable
from typing import NamedTuple

import functions
import torch
from editing import (
    activation_name,
    extend_class,
    is_called,
    is_layer,
    is_linear,
    is_norm,
    is_plain_linear,
    paths,
)
from torch import nn
from torch.nn import functional as F


class Planted(NamedTuple):
    """What planting a fault returns, for `cases` to find its addresses."""

    text: str
    locate: Callable = lambda log: log.marked  # CallLog -> the addresses that count as exact
    # For a dropped operator, the log is that of a copy of the reference. This is called on the copy first,
    # and returns the `locate` to use.
    in_reference: Callable | None = None


class Fault(NamedTuple):
    """A kind of fault."""

    sites: Callable  # model -> [site]; a site is a tuple that begins with a module's path
    plant: Callable  # (model, *site, random=) -> Planted
    gradients: bool = False
    dtypes: tuple = ("fp32", "bf16")
    variants: tuple | None = None  # None for all
    not_on: tuple = ()  # architectures that have a site, at which it cannot run


FAULTS = {}


def fault(accept, **options):
    """Register a function (module, random) -> Planted, to be planted in any module that `accept` takes."""

    def register(function, name=None):
        FAULTS[name or function.__name__] = Fault(
            lambda model: [(path,) for path in paths(model, accept)],
            lambda model, path, random: function(model.get_submodule(path), random),
            **options,
        )

    return register


def _weight_changed(text, *weights):
    return Planted(text, lambda log: set().union(*map(log.readers, weights)))


def _perturb(tensor, share):
    tensor += share * tensor.square().mean().sqrt().clamp(min=0.01) * torch.randn_like(tensor)


# Weights


@fault(is_layer)
def weight_perturbed(module, random):
    _perturb(module.weight, share := random.choice([0.01, 0.1, 0.5]))
    return _weight_changed(f"noise of {share:.0%}", module.weight)


@fault(is_layer)
def weight_scaled(module, random):
    module.weight *= (factor := random.choice([0.5, 1.05, 1.3]))
    return _weight_changed(f"times {factor}", module.weight)


@fault(is_layer)
def weight_element(module, random):
    module.weight.view(-1)[random.randrange(module.weight.numel())] = 20 * module.weight.std()
    return _weight_changed("one element is 20 deviations", module.weight)


@fault(is_layer)
def weight_row_zeroed(module, random):
    module.weight[(row := random.randrange(len(module.weight)))] = 0
    return _weight_changed(f"row {row} is zero", module.weight)


@fault(lambda module: is_layer(module) and module.weight.shape[-1] == module.weight.shape[-2] > 1)
def weight_transposed(module, random):
    module.weight.copy_(module.weight.mT.clone())
    return _weight_changed("transposed", module.weight)


@fault(is_layer)
def weight_stale(module, random):
    rank_one = torch.randn(len(module.weight), 1) * torch.randn(module.weight[0].numel())
    module.weight -= 0.3 * module.weight.std() * rank_one.view_as(module.weight)
    return _weight_changed("lacks an update of rank one", module.weight)


def _pairs_of_one_shape(model):
    layers = [(path, model.get_submodule(path).weight) for path in paths(model, is_linear)]
    return [
        (path, other)
        for index, (path, weight) in enumerate(layers)
        for other, other_weight in layers[index + 1 :]
        if weight.shape == other_weight.shape
    ]


def _swap_weights(model, path, other, random):
    first, second = model.get_submodule(path).weight, model.get_submodule(other).weight
    first.data, second.data = second.data, first.data
    return _weight_changed(f"swapped with {other}", first, second)


FAULTS["weights_swapped"] = Fault(_pairs_of_one_shape, _swap_weights)


@fault(lambda module: hasattr(module, "qkv_sizes"), variants=("fused",))
def fused_in_wrong_order(module, random):
    query, key, value = module.qkv_proj.weight.split(module.qkv_sizes)
    module.qkv_proj.weight.copy_(torch.cat([query, value, key]))
    # It is as true that the split takes the parts in the wrong order.
    return Planted("q, v, k", lambda log: log.inside(module.qkv_proj) | log.inside(module, "split"))


def _has_bias(module):
    layer = isinstance(module, nn.Linear | nn.Conv2d) and is_called(module)
    return layer and module.bias is not None and module.bias.any()


@fault(_has_bias)
def bias_dropped(module, random):
    module.bias = None
    return Planted("no bias", lambda log: log.inside(module))


@fault(lambda module: is_norm(module) and module.weight.std() > 0)
def norm_weight_not_loaded(module, random):
    module.weight.fill_(module.weight.mean().round())
    return _weight_changed("has its initial weight", module.weight)


@fault(lambda module: isinstance(module, nn.Embedding))
def embedding_rows_shifted(module, random):
    module.weight.copy_(module.weight.roll(1, 0))
    return _weight_changed("rows are off by one", module.weight)


def _has_bare_parameter(module):
    return bool(list(module.children()) and list(module.parameters(recurse=False))) and not _is_experts(
        module
    )


def _is_experts(module):
    return type(module).__name__.endswith("Experts")


@fault(_has_bare_parameter)
def bare_parameter_perturbed(module, random):
    name, parameter = random.choice(list(module.named_parameters(recurse=False)))
    _perturb(parameter, 0.5)
    return _weight_changed(f"noise in {name}", parameter)


@fault(_is_experts)
def expert_stale(module, random):
    weight, expert = random.choice([module.gate_up_proj, module.down_proj]), random.randrange(1, 4)
    weight[expert] = weight[0]
    return Planted(f"expert {expert} has a weight of expert 0", lambda log: log.readers(weight[expert]))


@fault(lambda module: hasattr(module, "inv_freq"))
def rope_base(module, random):
    module.inv_freq **= random.choice([0.75, 1.42])
    return Planted("another base", lambda log: log.readers(module.inv_freq))


# Options and whole modules


@fault(lambda module: isinstance(module, nn.LayerNorm | nn.BatchNorm2d))
def norm_eps(module, random):
    module.eps = random.choice([1e-3, 1e-2, 1e-1])
    return Planted(f"eps is {module.eps}", lambda log: log.inside(module, "layer_norm", "batch_norm"))


@fault(lambda module: type(module) is nn.LayerNorm)
def norm_without_mean(module, random):
    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps) + self.bias

    extend_class(module, forward=forward)
    return Planted("an RMS norm", lambda log: log.inside(module, "rms_norm"))


@fault(lambda module: isinstance(module, nn.BatchNorm2d))
def batch_statistics(module, random):
    extend_class(module, forward=lambda self, x: F.batch_norm(x, None, None, self.weight, self.bias, True))
    return Planted("uses the batch's statistics", lambda log: log.inside(module))


@fault(lambda module: isinstance(module, nn.Conv2d) and any(module.padding))
def padding_mode(module, random):
    module.padding_mode = "replicate"
    return Planted("pads with the edge", lambda log: log.inside(module))


@fault(activation_name)
def other_activation(module, random):
    other = random.choice([name for name in ("relu", "silu", "gelu") if name not in activation_name(module)])
    extend_class(module, forward=lambda self, x: getattr(F, other)(x))
    return Planted(other, lambda log: log.inside(module))


@fault(lambda module: activation_name(module) in ("gelu", "gelu_tanh"))
def gelu_approximation(module, random):
    approximate = "tanh" if activation_name(module) == "gelu" else "none"
    extend_class(module, forward=lambda self, x: F.gelu(x, approximate=approximate))
    return Planted(f"approximate={approximate}", lambda log: log.inside(module))


@fault(lambda module: hasattr(module, "scaling") and module.config._attn_implementation == "sdpa")
def sdpa_scale(module, random):
    module.scaling *= (factor := random.choice([0.5, 1.41, 3.0]))
    return Planted(f"times {factor}", lambda log: log.inside(module, "scaled_dot_product_attention"))


@fault(lambda module: getattr(module, "norm_topk_prob", True) is False)
def router_normalised(module, random):
    module.norm_topk_prob = True
    return Planted("normalises its top weights", lambda log: log.inside(module, "sum", "div_"))


def _function_fault(name, function, flaws, gradients):
    def plant(module, random):
        functions.use_function(module, function, flaw := random.choice(flaws))
        return Planted(f"{function.__name__}, {flaw}", lambda log: log.function(module, function))

    accept = activation_name if "Activation" in function.__name__ else is_plain_linear
    fault(accept, gradients=gradients)(plant, name)


_ACTIVATION_FLAWS, _LINEAR_FLAWS = ["scaled", "term missing", "straight through"], ["scaled", "rows missing"]
_function_fault("kernel_activation", functions.OpaqueActivation, ["coarse gate"], False)
_function_fault("kernel_linear", functions.OpaqueLinear, ["last column missing"], False)
_function_fault("backward_activation", functions.FusedActivation, _ACTIVATION_FLAWS, True)
_function_fault("backward_opaque_activation", functions.OpaqueActivation, _ACTIVATION_FLAWS, True)
_function_fault("backward_linear", functions.FusedLinear, _LINEAR_FLAWS, True)
_function_fault("backward_opaque_linear", functions.OpaqueLinear, _LINEAR_FLAWS, True)
