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
    demo.say(
        "Large models grow a few huge channels. In a copy of this one, one hidden channel is made 512 "
        "times as large, and the weights that read it as much smaller. In float32 that changes nothing."
    )
    held_out = demo.batches(2, seed=2)
    plan = tune(
        model, demo.batches(2), format="int8", max_kl=0.01, holdout=held_out, out=demo.folder / "tune"
    )
    columns, rows = table(plan, 4)
    demo.table(columns, rows, left=len(columns))
    demo.say(plan.verdict)
    configs = {"All in int8": {"features": [{"use": "fake_quant", "format": "int8"}]}, "Tuned": plan.config}
    for label, config in configs.items():
        with optap.attach(model, config):
            demo.say(f"{label}, it writes: {complete(model, _PROMPT, 45)!r}")
    demo.hint("optap tune hf:NAME --text sample.txt --format int8 --max-kl 0.1")
