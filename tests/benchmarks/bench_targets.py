"""tune's exported models, beside each runtime's default quantization and a one-at-a-time sweep.

Each plan is exported, and measured in a process that cannot import optap. The two others use no optap.
The default is ``quantize_dynamic`` with no options, or torchao's ``Int8DynamicActivationInt8WeightConfig``.
The sweep rounds one layer at a time as the default does, in plain PyTorch. It then leaves the worst layers
out of the default, as few as meet the budget. resnet-50 needs a folder with at least 8 photographs.
The published figures are for scikit-image's astronaut, camera, chelsea, clock_motion, coffee, coins,
motorcycle_left and rocket.
"""

import argparse
import bisect
import copy
import functools
import logging
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from timing import show
from torch import nn

import optap
from optap_plugins.analysis import tune

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from exported import errors_without_optap, measured, onnx_call
from prose import PARAGRAPHS

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, "relative_error", 0.05),
    "resnet": ("microsoft/resnet-50", transformers.AutoModelForImageClassification, "kl", 0.02),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, "kl", 0.05),
}


def batches_of(name, images):
    """One batch to tune on, and one to hold out."""
    if "resnet" in name:
        from PIL import Image
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        photographs = [Image.open(path).convert("RGB") for path in sorted(images.iterdir())]
        process = functools.partial(AutoImageProcessor.from_pretrained(name), return_tensors="pt")
        return [[dict(process(photographs[start::2]))] for start in (0, 1)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "return_tensors": "pt"}
    return [[dict(tokenizer(PARAGRAPHS[start::2], **options))] for start in (0, 1)]


def int8(tensor, *, rows):
    scale = tensor.abs().amax(-1, keepdim=True) if rows else tensor.abs().max()
    return (tensor / scale.clamp_min(1e-30) * 127).round() * scale / 127


def uint8(tensor):
    low, high = tensor.min().clamp_max(0), tensor.max().clamp_min(0)
    return (tensor / (high - low) * 255).round() * (high - low) / 255


def worst_first(model, error, target):
    """The layers that the default quantizes, by the error of rounding each alone."""
    rows, scores = target == "torchao", {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear if rows else nn.Linear | nn.Conv2d | nn.Embedding):
            weight = layer.weight
            layer.weight = nn.Parameter(int8(weight.detach(), rows=rows))
            rounding = functools.partial(int8, rows=True) if rows else uint8
            hook = layer.register_forward_pre_hook(
                lambda _, args, rounding=rounding: rounding(args[0]) if args[0].is_floating_point() else None
            )
            scores[path] = error(lambda batch: model(**batch)[0])
            layer.weight = weight
            hook.remove()
    return sorted(scores, key=scores.get, reverse=True)


class OnnxDefault:
    """``default(keep)`` gives a function that runs the quantized model, and its bytes."""

    def __init__(self, model, batch, folder):
        import onnx

        self.float, self.small = folder / "float.onnx", folder / "default.onnx"
        torch.onnx.export(model, (), self.float, kwargs=batch, verbose=False, external_data=False)
        exported = onnx.load(self.float)
        # The quantizer transposes weights, and then rejects their old shapes.
        del exported.graph.value_info[:]
        onnx.save(exported, self.float)
        # A node belongs to a layer by its scope or, if the exporter has fused it with a norm, by its weight.
        self.origins = {}
        for node in exported.graph.node:
            scopes = [it.value for it in node.metadata_props if it.key.endswith("name_scopes")]
            self.origins[node.name] = " ".join([*scopes, *map(repr, node.input)])

    def __call__(self, keep):
        from onnxruntime.quantization import quantize_dynamic

        marks = [mark for path in keep for mark in (f"'{path}'", f"'{path}.weight'")]
        names = [name for name, origin in self.origins.items() if any(mark in origin for mark in marks)]
        quantize_dynamic(self.float, self.small, nodes_to_exclude=names + [f"{it}_MatMul" for it in names])
        return onnx_call(self.small), self.small.stat().st_size


class TorchaoDefault:
    def __init__(self, model, batch, folder):
        self.model, self.small = model, folder / "default.pt"

    def __call__(self, keep):
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        small, config = (
            copy.deepcopy(self.model),
            Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
        )
        quantize_(small, config, lambda layer, path: isinstance(layer, nn.Linear) and path not in keep)
        torch.save(small.state_dict(), self.small)
        return (lambda batch: small(**batch)[0]), self.small.stat().st_size


def run(key, target, images, folder):
    name, kind, metric, budget = MODELS[key]
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    model.config.use_cache = False
    batches, held = batches_of(name, images)
    with torch.no_grad():
        references = [model(**batch)[0] for batch in batches]
    error = functools.partial(measured, batches=batches, references=references, metric=metric)

    @functools.cache
    def shipped(budget):
        start = time.process_time()
        plan = tune(
            model, batches, target=target, metric=metric, max_metric=budget, holdout=held, progress=False
        )
        seconds = time.process_time() - start
        path = plan.export(folder / ("model.onnx" if target == "onnxruntime" else "model.pt"))
        value, held_value = errors_without_optap(path, model, [batches, held], metric)
        print(f"{plan.verdict} ({plan.runs} runs, {seconds:.0f} s of CPU)")
        print(
            f"without optap: {metric} {value:.4g}, held out {held_value:.4g}, {path.stat().st_size:,} bytes"
        )
        show("error / budget", value / budget, at_most=1)
        return value, path.stat().st_size

    print(f"\n{key} on {target}, {metric} at most {budget}, optap {optap.__version__}", flush=True)
    value, size = shipped(budget)

    def show_beside(other, its_error, its_size):
        # A plan that is both closer and smaller needs no second one at the other's error.
        at_its_error = size if value <= its_error and size <= its_size else shipped(its_error)[1]
        show(f"bytes / the {other}'s, at its error", at_its_error / its_size, at_most=1)

    default = (OnnxDefault if target == "onnxruntime" else TorchaoDefault)(model, batches[0], folder)
    order = []

    @functools.cache
    def keeping(count):
        call, nbytes = default(order[:count])
        return error(call), nbytes

    default_error, default_size = keeping(0)
    print(f"default: {metric} {default_error:.4g}, {default_size:,} bytes", flush=True)
    show_beside("default", default_error, default_size)

    count = 0
    if default_error > budget:
        order += worst_first(model, error, target)
        count = bisect.bisect_left(range(len(order)), True, key=lambda n: keeping(n)[0] <= budget)
    sweep_error, sweep_size = keeping(count)
    assert sweep_error <= budget, "Even with all layers kept, the default misses the budget."
    print(f"sweep: {count} layers kept, {metric} {sweep_error:.4g}, {sweep_size:,} bytes")
    show_beside("sweep", sweep_error, sweep_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--targets", nargs="+", default=["onnxruntime", "torchao"])
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    given = parser.parse_args()
    if "resnet" in given.models and given.images is None:
        parser.error("resnet needs --images")
    logging.disable(logging.WARNING)
    for key in given.models:
        for target in given.targets:
            with tempfile.TemporaryDirectory() as folder:
                run(key, target, given.images, Path(folder))


if __name__ == "__main__":
    main()
