"""The kinds of harmless rewrite, and the variants that change a candidate's names. `cases` verifies them."""

import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

import functions
import torch
from editing import activation_name, edit, extend_class, is_plain_linear, matches
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D


class Rewrite(NamedTuple):
    """A kind of rewrite. One that changes a weight makes a new parameter, whose gradient is not verified."""

    accept: Callable  # module -> whether it can be rewritten
    apply: Callable  # module -> None
    everywhere: bool = False  # always rewrite all such modules, never only one
    needs_projections: bool = False  # it must come before q, k and v are fused
    gradients: bool = False  # always compare gradients; other kinds do so in some cases
    autocast: bool = False  # the candidate keeps float32 weights, and runs under bfloat16 autocast
    not_on: tuple = ()  # architectures in which it would change only code that never runs


REWRITES = {}


def rewrite(accept, **options):
    def register(function):
        REWRITES[function.__name__] = Rewrite(accept, function, **options)
        return function

    return register


def respelled(name, pattern, template, **options):
    REWRITES[name] = Rewrite(
        lambda it: matches(it, pattern), lambda it: edit(it, pattern, template), **options
    )


def _children(module, *choices):
    """The first of these tuples of names that are all linear layers of the module."""
    return next((it for it in choices if all(is_plain_linear(getattr(module, n, None)) for n in it)), None)


def _projections(module):
    names = _children(module, ("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("q", "k", "v"))
    return names and [getattr(module, name) for name in names]


def _mlp_layers(module):
    """The names of an MLP's layers, the last of which reads the hidden units."""
    return _children(
        module,
        ("gate_proj", "up_proj", "down_proj"),
        ("fc1", "fc2"),
        ("wi", "wo"),
        ("pwconv1", "pwconv2"),
        ("dense_h_to_4h", "dense_4h_to_h"),
    )


def _change_rows(layer, change):
    layer.weight = nn.Parameter(change(layer.weight))
    if layer.bias is not None:
        layer.bias = nn.Parameter(change(layer.bias))


def _fuse(module, names, fused_name):
    """Replace linear layers that read one input, the first named being called first, by one and a split."""
    layers = [module._modules.pop(name) for name in names]
    fused = nn.Linear(layers[0].in_features, sum(layer.out_features for layer in layers), bias=False).eval()
    fused.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
    if layers[0].bias is not None:
        fused.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    module.add_module(f"{fused_name}_proj", fused)
    setattr(module, f"{fused_name}_sizes", [layer.out_features for layer in layers])
    split = rf"(parts := self.{fused_name}_proj(\1).split(self.{fused_name}_sizes, -1))[0]"
    for index, name in enumerate(names):
        edit(module, rf"self\.{name}\((\w+)\)", f"parts[{index}]" if index else split)


def _self_attention(module):
    """The attention module in which q, k and v can be fused. In T5, only its parent shows which that is."""
    if hasattr(module, "SelfAttention"):
        return module.SelfAttention if _projections(module.SelfAttention) else None
    return module if _projections(module) and not hasattr(module, "q") else None


@rewrite(_self_attention, everywhere=True, needs_projections=True)
def fused_qkv(module):
    attention = _self_attention(module)
    names = {layer: name for name, layer in attention.named_children()}
    _fuse(attention, [names[layer] for layer in _projections(attention)], "qkv")


@rewrite(lambda module: _children(module, ("gate_proj", "up_proj")))
def fused_gate_and_up(module):
    _fuse(module, ["gate_proj", "up_proj"], "gate_up")


def _is_attention(module):
    return bool(matches(module, "attention_interface"))


# Implementations are options of the config, which all modules of a model share.
@rewrite(_is_attention, everywhere=True)
def attention_implementation(module):
    config = module.config
    if not hasattr(config, "swapped"):
        config._attn_implementation = "sdpa" if config._attn_implementation == "eager" else "eager"
        config.swapped = True


for _name in ("batched_mm", "grouped_mm"):
    REWRITES[f"experts_{_name}"] = Rewrite(
        lambda module: type(module).__name__.endswith("Experts"),
        lambda module, name=_name: setattr(module.config, "_experts_implementation", name),
        everywhere=True,
    )

REWRITES["plain_copy"] = Rewrite(lambda module: hasattr(module, "base_model"), lambda module: None)
REWRITES["autocast"] = REWRITES["plain_copy"]._replace(autocast=True)


@rewrite(lambda module: type(module) is Conv1D)
def conv1d_as_linear(module):
    module.__class__, module.weight = nn.Linear, nn.Parameter(module.weight.T.contiguous())
    module.out_features, module.in_features = module.weight.shape


@rewrite(
    lambda module: _children(module, ("q_proj", "o_proj"), ("q_proj", "out_proj")), needs_projections=True
)
def permuted_heads(module):
    query, key, value = _projections(module)
    groups = key.out_features // module.head_dim  # query heads move with the key head that they share

    def reorder(tensor):
        return tensor.unflatten(0, (groups, -1)).roll(1, 0).flatten(0, 1)

    for layer in (query, key, value):
        _change_rows(layer, reorder)
    output = module.o_proj if hasattr(module, "o_proj") else module.out_proj
    output.weight = nn.Parameter(reorder(output.weight.T).T.contiguous())


def _without_rope(module):
    return _projections(module) and not matches(module, "rotary")


@rewrite(_without_rope, needs_projections=True)
def permuted_q_and_k_rows(module):
    for layer in _projections(module)[:2]:
        _change_rows(layer, lambda tensor: tensor.unflatten(0, (-1, 4)).roll(1, 1).flatten(0, 1))


def _with_rope(module):
    return _projections(module) and matches(module, "rotary") and not hasattr(module, "q_norm")


@rewrite(_with_rope, needs_projections=True)
def interleaved_rope(module):
    """Rotate neighbouring lanes instead of halves, with the rows of q and k reordered to suit."""
    halves = (-1, 2, module.head_dim // 2)
    for layer in _projections(module)[:2]:
        _change_rows(layer, lambda tensor: tensor.unflatten(0, halves).transpose(1, 2).flatten(0, 2))
    edit(module, r"(cos|sin)\.unsqueeze", r"\1.chunk(2, -1)[0].repeat_interleave(2, -1).unsqueeze")
    edit(module, r"rotate_half\(([qk])\)", r"torch.stack((-\1[..., 1::2], \1[..., ::2]), -1).flatten(-2)")


@rewrite(_mlp_layers)
def permuted_hidden_units(module):
    *first, last = (getattr(module, name) for name in _mlp_layers(module))
    order = torch.randperm(last.in_features)
    for layer in first:
        _change_rows(layer, lambda tensor: tensor[order])
    last.weight = nn.Parameter(last.weight[:, order].contiguous())


@rewrite(lambda module: _projections(module) and not hasattr(module, "q_norm"), needs_projections=True)
def scale_folded_into_q(module):
    _change_rows(_projections(module)[0], lambda tensor: tensor * 0.3)
    module.scaling /= 0.3


@rewrite(lambda module: _children(module, ("up_proj", "down_proj")))
def scale_moved_between_layers(module):
    scales = torch.rand(module.up_proj.out_features) + 0.5
    module.up_proj.weight = nn.Parameter(module.up_proj.weight * scales[:, None])
    module.down_proj.weight = nn.Parameter(module.down_proj.weight / scales)


@rewrite(lambda module: isinstance(getattr(module, "normalization", None), nn.BatchNorm2d))
def batch_norm_folded(module):
    module.convolution = nn.utils.fuse_conv_bn_eval(module.convolution, module.normalization)
    module.normalization = nn.Identity().eval()


@rewrite(lambda module: type(module) is nn.LayerNorm)
def layer_norm_spelled_out(module):
    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        centred = wide - wide.mean(-1, keepdim=True)
        normed = centred / (centred.square().mean(-1, keepdim=True) + self.eps).sqrt()
        return (normed * self.weight + self.bias).to(x.dtype)

    extend_class(module, forward=forward)


@rewrite(lambda module: matches(module, r"variance = hidden_states\.pow"))
def rms_norm_as_one_operator(module):
    def forward(self, x):
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.variance_epsilon)

    extend_class(module, forward=forward)


@rewrite(activation_name)
def activation_spelled_otherwise(module):
    spellings = {
        "relu": lambda self, x: torch.where(x > 0, x, 0),
        "silu": lambda self, x: x * x.sigmoid(),
        "gelu": lambda self, x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5)),
        "gelu_tanh": lambda self, x: x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x * x * x)),
    }
    extend_class(module, forward=spellings[activation_name(module)])


def _is_mlp(module):
    return re.search("MLP|DenseActDense|BertIntermediate|RobertaIntermediate", type(module).__name__)


@rewrite(_is_mlp)
def chunked_mlp(module):
    whole = type(module).forward
    extend_class(
        module, forward=lambda self, x: torch.cat([whole(self, it.contiguous()) for it in x.chunk(2, -2)], -2)
    )


@rewrite(lambda module: re.search("Layer$|Block$", type(module).__name__), gradients=True)
def checkpointing(module):
    plain = type(module).forward

    def forward(self, *args, **kwargs):
        return checkpoint(plain, self, *args, use_reentrant=False, **kwargs)

    extend_class(module, forward=forward)


def _linear_as(name, forward, accept=is_plain_linear):
    REWRITES[name] = Rewrite(accept, lambda module: extend_class(module, forward=forward))


def _in_two_halves(self, x):
    first, second = map(F.linear, x.tensor_split(2, -1), self.weight.tensor_split(2, 1))
    return first + second if self.bias is None else first + second + self.bias


def _upcast(self, x):
    bias = None if self.bias is None else self.bias.float()
    return F.linear(x.float(), self.weight.float(), bias).to(x.dtype)


def _sequence_first(self, x):
    return F.linear(x.movedim(0, -2).contiguous(), self.weight, self.bias).movedim(-2, 0).contiguous()


_linear_as("linear_in_two_halves", _in_two_halves)
_linear_as("linear_upcast", _upcast)
_linear_as("linear_sequence_first", _sequence_first)
_linear_as(
    "bias_added_separately",
    lambda self, x: x @ self.weight.T + self.bias,
    accept=lambda module: is_plain_linear(module) and module.bias is not None,
)

for _name, _function, _accept in [
    ("function_activation", functions.FusedActivation, activation_name),
    ("function_opaque_activation", functions.OpaqueActivation, activation_name),
    ("function_linear", functions.FusedLinear, is_plain_linear),
    ("function_opaque_linear", functions.OpaqueLinear, is_plain_linear),
]:
    REWRITES[_name] = Rewrite(
        _accept, lambda it, use=_function: functions.use_function(it, use), gradients=True
    )

respelled(
    "scale_moved_to_q", r"torch\.matmul\(query, (.*)\) \* scaling", r"torch.matmul(query * scaling, \1)"
)
respelled(
    "einsum_attention",
    r"torch\.matmul\(attn_weights, (\w+)\)",
    r"torch.einsum('bhqk,bhkd->bhqd', attn_weights, \1)",
)
respelled(
    "mask_as_positive_constant",
    r"attn_weights \+ attention_mask",
    "attn_weights - 30000.0 * (attention_mask < -1).to(attn_weights.dtype)",
    not_on=("vit",),
)
respelled("rms_norm_by_division", r" \* torch\.rsqrt\(", " / torch.sqrt(")
respelled("other_slicing", r"x\[\.\.\., :x\.shape\[-1\] // 2\]", "x.unflatten(-1, (2, -1)).select(-2, 0)")
respelled("repeat_interleave", r"repeat_kv\((key|value), ([\w.]+)\)", r"\1.repeat_interleave(\2, 1)")
respelled("operands_swapped", r"\b(residual|hidden) \+ (\w+)\b(?![.(])", r"\2 + \1")


class Prefixed(nn.Module):
    """A wrapper that puts a prefix on the name of every module, for the variant ``prefixed``."""

    def __init__(self, model):
        super().__init__()
        self.wrapped = model
        self.training = False

    def forward(self, **inputs):
        return self.wrapped(**inputs)


def rename(model):
    """Give every module a name that says nothing of the old one. Its parent's code finds it by a property."""
    for module in list(model.modules()):
        if module._modules and not isinstance(module, nn.ModuleList | nn.Sequential):
            names = {old: f"m{zlib.crc32(old.encode()) % 0xFFFFF:05x}" for old in module._modules}
            module._modules = {names[old]: child for old, child in module._modules.items()}
            aliases = {old: property(lambda self, new=new: self._modules[new]) for old, new in names.items()}
            extend_class(module, **aliases)
    return model
