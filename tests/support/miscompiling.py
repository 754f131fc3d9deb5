"""A model of over 200 operators, and compilers that are wrong on purpose."""

import contextlib
import operator
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, activation, width=16):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)
        self.activation = activation

    def forward(self, x):
        hidden = self.activation(self.up(self.norm(x)))
        gate = torch.sigmoid(hidden - 0.5)
        return x + self.down(hidden * gate) / 2


def relu(x):
    return torch.relu(x)


def sin(x):
    return torch.sin(x)


def mish(x):
    return functional.mish(x)


def tanh_of_product(x):
    return torch.tanh(x * 1.5)


def deep(blocks=24):
    """Nine operators to a block. Each of the faults below hits one block only, the one in `CULPRITS`."""
    activations = [torch.tanh] * blocks
    activations[5], activations[9], activations[14], activations[19] = relu, sin, mish, tanh_of_product
    return nn.Sequential(*map(Block, activations)), torch.randn(4, 16)


CULPRITS = {
    "relu": ("5/relu/0",),
    "backward": ("9/sin/0",),
    "decomposition": ("14/mish/0",),
    "fusion": ("19/mul/0", "19/tanh/0"),
}


def wrong_mish(x):
    return x * torch.tanh(torch.log(2 + torch.exp(x)))


def wrong_derivative_of_sin(graph):
    """A pass over an FX graph of ATen operators. Only the backward of sin has a cos."""
    for node in graph.find_nodes(op="call_function", target=aten.cos.default):
        node.target = aten.sin.default


def wrong_fusion(graph):
    """A pass that takes tanh(a * b) for tanh(a), before or after AOTAutograd."""
    for node in graph.nodes:
        if node.target in (torch.tanh, aten.tanh.default):
            product = node.args[0]
            if product.target in (operator.mul, aten.mul.Tensor) and len(product.users) == 1:
                node.args = (product.args[0],)


@contextlib.contextmanager
def inductor_with(fault):
    """Yields the options of ``torch.compile`` with which Inductor has one of the `CULPRITS`."""
    from torch._inductor import decomposition

    if fault != "decomposition":
        yield {
            None: {},
            "relu": {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"},
            "backward": {"post_grad_custom_pre_pass": wrong_derivative_of_sin},
            "fusion": {"post_grad_custom_pre_pass": wrong_fusion},
        }[fault]
        return
    decomposition.fast_random_decomps.cache_clear()
    with mock.patch.dict(decomposition.decompositions, {aten.mish.default: wrong_mish}):
        yield {"fx_graph_cache": False}  # its keys know no decomposition
    decomposition.fast_random_decomps.cache_clear()


class Backend:
    """Runs Dynamo's graphs eagerly after `edit`, and counts them."""

    def __init__(self, edit=lambda graph: None):
        self.edit, self.graphs = edit, 0

    def __call__(self, module, inputs):
        self.graphs += 1
        for inner in module.modules():
            if isinstance(inner, torch.fx.GraphModule):
                self.edit(inner.graph)
                inner.recompile()
        return module.forward


def replacing(target, function, only=lambda node: True):
    """A backend that calls `function` in the place of `target`."""

    def edit(graph):
        for node in graph.nodes:
            if node.target == target and only(node):
                node.op, node.target = "call_function", function

    return Backend(edit)


def after_aot_autograd(edit=lambda graph: None, decompositions=None):
    """A backend that runs AOTAutograd's graphs eagerly after `edit`. It counts its own calls in `graphs`."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def compiler(module, inputs):
        edit(module.graph)
        module.recompile()
        return make_boxed_func(module.forward)

    def backend(module, inputs):
        backend.graphs += 1
        return aot_autograd(fw_compiler=compiler, decompositions=decompositions)(module, inputs)

    backend.graphs = 0
    return backend
