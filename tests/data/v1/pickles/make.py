"""How the first release wrote the files beside this one, run in the folder above. Never run it again."""

import pickle
from pathlib import Path

import torch

import optap
from optap.features import load_config
from optap_plugins.analysis import compare, find_nan, tune
from optap_plugins.report import Report


class Scale(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([[factor, 0.3], [0.1, 1.0]]))

    def forward(self, x):
        return torch.log(torch.nn.functional.linear(x, self.weight))


x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
objects = {
    "config": load_config("optap.yaml"),
    "config_of_dict": load_config({"features": ["probe", "nonfinite"], "sinks": ["console", "structlog"]}),
    "descriptor": optap.describe(x.T),
    "comparison": compare(Scale(1.0), Scale(2.0), x),
    "nan_report": find_nan(Scale(-1.0), x),
    "plan": tune(Scale(1.0), [x], format="int4", max_error=1e-6),
    "report": Report(["A finding."], "<p>A page.</p>"),
}
for name, value in objects.items():
    Path("pickles", f"{name}.pkl").write_bytes(pickle.dumps(value))
