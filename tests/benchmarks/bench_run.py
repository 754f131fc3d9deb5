"""What the global hooks of ``optap run`` cost a model on which nothing is due."""

import numpy as np
import torch
from timing import cpu_times, show
from torch import nn

import optap
from optap_plugins.autotap import ScriptObserver

MODULES = 1000


def main():
    # Modules that do nothing, so that all the time is that of calling them.
    model = nn.Sequential(*(nn.Sequential(*(nn.Identity() for _ in range(9))) for _ in range(MODULES // 10)))
    x = torch.ones(1)

    def timed():
        return cpu_times({"forward": lambda: model(x)}, rounds=1, calls=10)["forward"][0]

    plain, empty, followed = [], [], []
    for _ in range(21):
        plain.append(timed())
        with nn.modules.module.register_module_forward_pre_hook(lambda module, args: None):
            empty.append(timed())
        with optap.Tap() as tap, ScriptObserver(tap):
            followed.append(timed())
    for label, times in (("an empty global pre-hook", empty), ("optap run", followed)):
        show(f"added to a module's call by {label}", np.subtract(times, plain) / MODULES * 1e6, unit="us")


if __name__ == "__main__":
    main()
