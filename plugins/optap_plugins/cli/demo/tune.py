"""A stage of the demo: find the operators that int8 must leave alone."""

import copy

import torch

import optap
from optap_plugins.analysis import tune
from optap_plugins.analysis.tuning.display import table
from optap_plugins.cli.demo.model import complete
from optap_plugins.cli.demo.stage import Demo

_PROMPT = "the keeper "


def run(demo: Demo) -> None:
    """What must stay in high precision?"""
    model = copy.deepcopy(demo.model)
    mlp = model.get_submodule("blocks.0.mlp")
    with torch.no_grad():
        mlp.get_parameter("up.weight")[0] *= 512
        mlp.get_parameter("up.bias")[0] *= 512
        mlp.get_parameter("down.weight")[:, 0] /= 512
    demo.say("Planted: one channel is 512 times too large, which does no harm in float32.")
    held_out = demo.batches(2, seed=2)
    plan = tune(
        model, demo.batches(2), format="int8", max_kl=0.01, holdout=held_out, out=demo.folder / "tune"
    )
    columns, rows = table(plan, 2)
    demo.table(columns, rows, left=len(columns))
    demo.say(
        f"Keeping {len(plan.keep)} of {len(plan.operators)} operators out of int8 takes the KL divergence "
        f"from {plan.untuned:.3g} to {plan.value:.3g}."
    )
    configs = {"All in int8": {"features": [{"use": "fake_quant", "format": "int8"}]}, "Tuned": plan.config}
    for label, config in configs.items():
        with optap.attach(model, config):
            demo.say(f"{label}, it writes: {complete(model, _PROMPT, 45)!r}")
    demo.hint("optap tune hf:NAME --text sample.txt --format int8 --max-kl 0.1")
