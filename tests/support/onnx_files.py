"""Models, the ONNX files that real tools make of them, and faults to plant in those files."""

import ast
import contextlib
import copy
import io
import random
import re
import warnings

import attrs
import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    """A layer of BERT, in the form that ONNX Runtime's optimizer knows."""

    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.width = width

    def heads(self, x):
        return x.view(x.shape[0], x.shape[1], 4, self.width // 4).permute(0, 2, 1, 3)

    def forward(self, x, mask):
        query, key, value = self.heads(self.query(x)), self.heads(self.key(x)), self.heads(self.value(x))
        scores = query @ key.transpose(-1, -2) / (self.width // 4) ** 0.5 + mask
        mixed = (scores.softmax(-1) @ value).permute(0, 2, 1, 3).contiguous()
        x = self.norm1(self.out(mixed.view(mixed.shape[0], mixed.shape[1], self.width)) + x)
        return self.norm2(self.down(functional.gelu(self.up(x))) + x)


class Encoder(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.words, self.norm = nn.Embedding(50, width), nn.LayerNorm(width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(2))

    def forward(self, input_ids, attention_mask):
        mask = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        x = self.norm(self.words(input_ids))
        for layer in self.layers:
            x = layer(x, mask)
        return x


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block = nn.Sequential(
            *(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU6()),
            *(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)),
        )
        self.wide, self.act, self.head = nn.Conv2d(8, 16, 3, stride=2), nn.LeakyReLU(0.1), nn.Linear(16, 10)

    def forward(self, image):
        x = self.stem(image)
        x = self.act(self.wide((x + self.block(x)).relu()))
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm = nn.Linear(8, 16), nn.LSTM(16, 16, batch_first=True)
        self.attention, self.head = nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        x = self.lstm(self.first(x).tanh())[0]
        return self.head(x + self.attention(x, x, x, need_weights=False)[0])


class FirstResult(nn.Module):
    """A model of transformers as people wrap it for an exporter."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def _tokens():
    mask = torch.ones(3, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return torch.randint(2, 50, (3, 12)), mask


def _from_config(kind, task="AutoModel", **options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **options)
    return FirstResult(getattr(transformers, task).from_config(config))


_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "encoder": lambda: (Encoder(), _tokens()),
    "convnet": lambda: (ConvNet(), (torch.randn(4, 3, 16, 16),)),
    "recurrent": lambda: (Recurrent(), (torch.randn(3, 7, 8),)),
    "bert": lambda: (_from_config("bert", vocab_size=50, max_position_embeddings=12, **_SIZES), _tokens()),
    "llama": lambda: (
        _from_config(
            "llama", "AutoModelForCausalLM", vocab_size=50, num_key_value_heads=2, use_cache=False, **_SIZES
        ),
        _tokens(),
    ),
    "gpt2": lambda: (
        _from_config(
            "gpt2", "AutoModelForCausalLM", vocab_size=50, n_embd=32, n_layer=2, n_head=4, use_cache=False
        ),
        _tokens()[:1],
    ),
    "vit": lambda: (_from_config("vit", image_size=16, patch_size=4, **_SIZES), (torch.randn(2, 3, 16, 16),)),
}


def build(name, *, fresh=False):
    """A model and its example. Unless it is `fresh`, no bias is zero and no two norms are alike."""
    torch.manual_seed(0)
    model, example = MODELS[name]()
    with torch.no_grad():
        for key, tensor in () if fresh else model.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() == 1:
                tensor.add_(torch.rand_like(tensor) * 0.3 - 0.15 * ("running_var" not in key))
            elif tensor.is_floating_point():
                tensor.normal_(std=tensor[0].numel() ** -0.5)
    return model.eval(), example


@contextlib.contextmanager
def _quietly():
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield


def export(model, example, path, *, dynamo=False, **options):
    names = [f"input_{at}" for at in range(len(example))]
    if not dynamo:
        axes = {
            name: {0: "batch", 1: "length"} for name, it in zip(names, example, strict=True) if it.dim() == 2
        }
        options = {"opset_version": 17, "dynamic_axes": axes, **options}
    with _quietly():
        torch.onnx.export(
            model, example, path, input_names=names, dynamo=dynamo, external_data=False, **options
        )
    return path


def _fused(source, target, example):
    from onnxruntime.transformers import optimizer

    fused = optimizer.optimize_model(str(source), "bert", num_heads=0, hidden_size=0, opt_level=0)
    fused.save_model_to_file(str(target))


def _optimized(source, target, example):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def _float16(source, target, example):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _without_shapes(source):
    """The quantizers reject the shapes that torch declares for weights that they transpose."""
    graph = onnx.load(source)
    del graph.graph.value_info[:]
    return graph


def _dynamic(**options):
    def quantize(source, target, example):
        from onnxruntime.quantization import QuantType, quantize_dynamic

        given = {**options, "weight_type": QuantType[options.get("weight_type", "QUInt8")]}
        given["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(_without_shapes(source), target, **given)

    return quantize


def _static(form, activations="QUInt8", **options):
    def quantize(source, target, example):
        from onnxruntime import quantization

        graph = _without_shapes(source)
        batches = iter([{it.name: x.numpy() for it, x in zip(graph.graph.input, example, strict=False)}])

        class Reader(quantization.CalibrationDataReader):
            def get_next(self):
                return next(batches, None)

        given = {"quant_format": quantization.QuantFormat[form], "reduce_range": True, **options}
        quantization.quantize_static(
            graph, target, Reader(), activation_type=quantization.QuantType[activations], **given
        )

    return quantize


def _int4(**options):
    def quantize(source, target, example):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return quantize


TOOLS = {
    "fused": _fused,
    "optimized": _optimized,
    "float16": _float16,
    "dynamic": _dynamic(),
    "dynamic-int8": _dynamic(weight_type="QInt8"),
    "dynamic-channels": _dynamic(weight_type="QInt8", per_channel=True, reduce_range=True),
    "qdq": _static("QDQ", "QInt8"),
    "qdq-channels": _static("QDQ", per_channel=True),
    "qdq-products": _static("QDQ", op_types_to_quantize=["MatMul", "Gemm", "Conv"]),
    "qoperator": _static("QOperator"),
    "qoperator-products": _static("QOperator", op_types_to_quantize=["MatMul", "Gemm", "Conv"]),
    "int4": _int4(is_symmetric=True),
    "int4-zeros": _int4(is_symmetric=False, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")),
}


def converted(source, tools, example):
    """The file that these tools make of `source`, one after the other."""
    for tool in tools:
        target = source.with_name(f"{source.stem}-{tool}.onnx")
        if not target.exists():
            with _quietly():
                TOOLS[tool](source, target, example)
        source = target
    return source


def anonymous(graph):
    """A copy in which no name says anything, and the new name of each node and value."""
    graph, names = copy.deepcopy(graph), {"": ""}
    body = graph.graph
    del body.value_info[:], graph.metadata_props[:]
    for item in (*body.input, *body.output, *body.initializer):
        item.name = names.setdefault(item.name, f"v{len(names)}")
    for at, node in enumerate(body.node):
        node.name, node.doc_string = names.setdefault(("node", at), f"n{at}"), ""
        del node.metadata_props[:]
        node.input[:] = [names.setdefault(it, f"v{len(names)}") for it in node.input]
        node.output[:] = [names.setdefault(it, f"v{len(names)}") for it in node.output]
    return graph, names


def change_initializer(graph, name, change):
    stored = next(it for it in graph.graph.initializer if it.name == name)
    array = numpy_helper.to_array(stored).copy()
    stored.CopyFrom(numpy_helper.from_array(np.asarray(change(array)).astype(array.dtype), name))


def set_attribute(node, name, value):
    others = [it for it in node.attribute if it.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


@attrs.frozen
class Fault:
    """One change to a file, and where the names in the file say that it is."""

    label: str
    graph: onnx.ModelProto
    nodes: list[int]
    """The places of the nodes that have the attribute, or that read the initializer."""
    modules: set[str]
    """Empty if the file does not say."""
    in_floats: onnx.ModelProto | None = None
    """The unquantized file with the same change, if it has that initializer too."""


_CHANGES = {
    "times 1.5": lambda array, _: array * 1.5,
    "times 1.01": lambda array, _: array * 1.01,
    "zeroed": lambda array, _: array * 0,
    "shuffled": lambda array, rng: rng.permutation(array.ravel()).reshape(array.shape),
    "one element": lambda array, _: array + (np.arange(array.size) == array.size // 2).reshape(array.shape),
}
_ATTRIBUTES = {
    "LayerNormalization": [("epsilon", 1e-2)],
    "SkipLayerNormalization": [("epsilon", 1e-2)],
    "SimplifiedLayerNormalization": [("epsilon", 1e-2)],
    "Softmax": [("axis", 1)],
    "Attention": [("num_heads", 2), ("scale", 0.05), ("unidirectional", 1)],
    "QAttention": [("num_heads", 2)],
    "Gemm": [("alpha", 0.5), ("beta", 2.0)],
    "LeakyRelu": [("alpha", 0.2)],
    "Conv": [("pads", [2, 2, 0, 0])],
    "QLinearConv": [("pads", [2, 2, 0, 0])],
    "ConvInteger": [("pads", [2, 2, 0, 0])],
    "MaxPool": [("kernel_shape", [1, 1])],
}


def _scope(node):
    """The module that either exporter has noted for a node."""
    if noted := {it.key: it.value for it in node.metadata_props}.get("pkg.torch.onnx.name_scopes"):
        *_, module, operator = ast.literal_eval(noted)
        # A convolution has the notes of the batch norm that is folded into it, and its own weight's name.
        is_folded = "Conv" in node.op_type and "batch_norm" in operator
        return {
            next(it for it in node.input if ".weight" in it).partition(".weight")[0] if is_folded else module
        }
    parts = []
    # ONNX Runtime names a fused node after one of its parts and the fusion.
    for part in re.sub(r"/\w+Fusion/?$", "", node.name).split("/")[1:-1]:
        parts = [*parts[:-1], part] if parts and part.startswith(f"{parts[-1]}.") else [*parts, part]
    return {".".join(parts)} if parts else set()


def _owners(model, array):
    """The modules whose parameters have numbers in this array."""
    found = (
        key
        for key, it in model.named_parameters(remove_duplicate=False)
        if np.isin(it.detach().flatten()[:8].numpy(), array).all()
    )
    return {key.rpartition(".")[0] for key in found}


def _makers(model, example, array):
    """The modules that return this array, which an exporter has computed in advance."""
    found = set()

    def look(name, result):
        for it in result if isinstance(result, tuple) else (result,):
            if (
                torch.is_tensor(it)
                and it.numel() == array.size
                and np.allclose(it.flatten(), array.ravel(), atol=1e-6)
            ):
                found.add(name)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(lambda _, __, it, name=name: look(name, it)))
        model(*example)
    return found


def faults(model, example, graph, floats, count, seed=0):
    """Up to `count` seeded faults. The values of `floats`, the unquantized file, tell the modules."""
    rng, nodes = np.random.default_rng(seed), list(graph.graph.node)
    originals = {it.name: numpy_helper.to_array(it) for it in floats.graph.initializer}
    planned = []
    for stored in graph.graph.initializer:
        array = numpy_helper.to_array(stored)
        base = re.sub(r"_(quantized_scale|quantized|scale|scales|Q4|Q4G16|zero_points?)$", "", stored.name)
        if base not in originals or originals[base].size < 2 or originals[base].dtype.kind != "f":
            continue
        changes = (
            ["times 1.5"] if "scale" in stored.name[len(base) :] else ["shuffled"] if array.size > 64 else []
        )
        if array.dtype.kind == "f" and stored.name == base:
            changes = list(_CHANGES) if graph is floats else ["times 1.5", "zeroed"]
        if changes and "zero_point" not in stored.name:
            # A weight with a batch norm folded in has other values, and may have kept its name.
            named = {base.rpartition(".")[0]} if base in model.state_dict() else set()
            planned.append((stored.name, str(rng.choice(changes)), _owners(model, originals[base]) or named))
    attributes = [(at, *it) for at, node in enumerate(nodes) for it in _ATTRIBUTES.get(node.op_type, ())]
    chooser = random.Random(seed)
    attributes = chooser.sample(attributes, min(len(attributes), count // 3))
    for name, change, modules in chooser.sample(planned, min(len(planned), count - len(attributes))):
        changed = copy.deepcopy(graph)
        change_initializer(changed, name, lambda array, change=change: _CHANGES[change](array, rng))
        twin = copy.deepcopy(floats) if graph is not floats and name in originals else None
        if twin is not None:
            change_initializer(twin, name, lambda array, change=change: _CHANGES[change](array, rng))
        readers = [at for at, node in enumerate(nodes) if name in node.input]
        if not modules and name in originals:
            modules = _makers(model, example, originals[name])
        yield Fault(
            f"{name} {change}",
            changed,
            readers,
            modules or set().union(*(_scope(nodes[it]) for it in readers)),
            twin,
        )
    for at, name, value in attributes:
        changed = copy.deepcopy(graph)
        set_attribute(changed.graph.node[at], name, value)
        yield Fault(f"{nodes[at].name} {nodes[at].op_type} {name}", changed, [at], _scope(nodes[at]))
