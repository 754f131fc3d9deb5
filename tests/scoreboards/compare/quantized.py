"""The scoreboard's architectures with quantized linear layers: healthy, and with one scale a tenth too large.

The exit code is 1 if a healthy one is not ok, or a wrong one is not blamed on its layer.
"""

import argparse
import copy
import sys
import warnings
from functools import partial
from pathlib import Path
from random import Random

sys.dont_write_bytecode = True  # a run leaves nothing in the checkout
sys.path.append(str(Path(__file__).parents[2] / "support"))

import torch  # noqa: E402
from architectures import ARCHITECTURES, build, cast  # noqa: E402
from editing import is_plain_linear, paths  # noqa: E402
from measuring import in_dtype  # noqa: E402

import quantized_layers as layers  # noqa: E402
from optap_plugins.analysis import compare  # noqa: E402

torch.set_num_threads(1)


def by_hand(make, model, chosen):
    for path in chosen:
        old = model.get_submodule(path)
        model.set_submodule(path, new := make(old))
        new.weight = torch.empty(0, dtype=old.weight.dtype)  # some models look at its dtype
    return model


def by_torchao(name, model, chosen):
    from torchao import quantization as ao

    config = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16)),
    }[name]
    ao.quantize_(model, config, filter_fn=lambda _, path: path in chosen)
    return model


def by_torch_ao(model, chosen):
    for path in (it for it in chosen if it != "lm_head"):  # Mamba asks for the dtype of that weight
        dynamic = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(model.get_submodule(path)))
        model.set_submodule(path, dynamic[0])
    return model


METHODS = {
    "int8 by hand": (partial(by_hand, layers.ScaledAfter), torch.bfloat16),
    "int8 activations by hand": (partial(by_hand, layers.WithActivations), torch.float32),
    "float8 by hand": (partial(by_hand, layers.Float8), torch.float32),
    "packed int4 by hand": (partial(by_hand, layers.Packed), torch.float32),
    "torchao int8": (partial(by_torchao, "int8"), torch.bfloat16),
    "torchao int4": (partial(by_torchao, "int4"), torch.float32),
    "torch.ao": (by_torch_ao, torch.float32),
}


def score(architecture, method, seed):
    """For the healthy candidate and the wrong one, whether the verdict is right, and the result."""
    (reference, example), (quantize, dtype) = build(architecture), METHODS[method]
    # Mamba reads the weights of these projections itself.
    chosen = paths(reference, lambda it: is_plain_linear(it) and it.in_features % 32 == 0)
    chosen = [it for it in chosen if not it.endswith(("dt_proj", "x_proj"))]
    # In a few dozen weights of 4 bits, a tenth may be chance.
    large = [it for it in chosen if reference.get_submodule(it).weight.numel() >= 512]
    wrong = Random(f"{architecture}{method}{seed}").choice(large) if large else None
    for factor in (1, 1.1) if wrong else ():
        model = cast(copy.deepcopy(reference), architecture, dtype)
        layer = model.get_submodule(wrong)
        layer.weight = torch.nn.Parameter(layer.weight * factor)
        model = quantize(model, chosen)
        result = compare(reference, model, in_dtype(example, torch.float32), progress=False)
        blamed = (result.culprit or "").partition("/")[0]
        yield factor == 1, result.ok if factor == 1 else blamed == wrong, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample", type=int, help="this many pairs of an architecture and a method")
    parser.add_argument("--only", default="", help="those whose ARCHITECTURE/METHOD has this in it")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*deprecated")
    cases = [(a, m) for a in ARCHITECTURES for m in METHODS if options.only in f"{a}/{m}"]
    verdicts = {True: [], False: []}
    for architecture, method in Random(options.seed).sample(cases, options.sample or len(cases)):
        for is_healthy, is_right, result in score(architecture, method, options.seed):
            verdicts[is_healthy].append(is_right)
            if not is_right:
                print(
                    f"{architecture}/{method}, {'healthy' if is_healthy else 'wrong'}:\n{result}\n",
                    flush=True,
                )
    for label, found in (("healthy and ok", verdicts[True]), ("wrong and blamed", verdicts[False])):
        print(f"{label}: {sum(found)} of {len(found)}")
    return int(not all(verdicts[True] + verdicts[False]))


if __name__ == "__main__":
    sys.exit(main())
