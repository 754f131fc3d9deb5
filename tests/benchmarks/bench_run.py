"""What the global hooks of ``optap run`` cost a model on which nothing is due."""

import torch
from timing import best_times, show
from torch import nn

import optap
from optap_plugins.autotap import ScriptObserver

MODULES = 1000


def main():
    # Modules that do nothing, so that all the time is that of calling them.
    model = nn.Sequential(*(nn.Sequential(*(nn.Identity() for _ in range(9))) for _ in range(MODULES // 10)))
    x = torch.ones(1)

    def timed():
        return best_times({"forward": lambda: model(x)}, rounds=20)["forward"]

    plain, empty, followed = [], [], []
    for _ in range(10):
        plain.append(timed())
        with nn.modules.module.register_module_forward_pre_hook(lambda module, args: None):
            empty.append(timed())
        with optap.Tap() as tap, ScriptObserver(tap):
            followed.append(timed())
    for label, times in (("an empty global pre-hook", empty), ("optap run", followed)):
        show(f"added to a module's call by {label}", (min(times) - min(plain)) / MODULES * 1e6, unit="us")


if __name__ == "__main__":
    main()
