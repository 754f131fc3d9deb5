"""Whole training scripts in many styles, from ``whole_faulty.txt`` and ``whole_healthy.txt``.

There, ``#### NAME`` begins a script. ``# expect:`` gives the fields of its `Case`, and ``# here`` marks the
line that the finding must name.
"""

import ast
from pathlib import Path

from training_scripts import Case

PRELUDE = """
import copy, math, os, sys
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(int(sys.argv[1]))


def log(*numbers):
    with open(f"losses{dist.get_rank() if dist.is_initialized() else ''}.txt", "a") as file:
        print(*numbers, file=file)


def on_two_ranks(main):
    def run(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        globals()["group"] = dist.group.WORLD  # gloo can deadlock if it is freed while a thread of it is busy
        main(rank)
        dist.barrier()

    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")

"""


def _cases(file):
    for part in Path(__file__).with_name(file).read_text().split("#### ")[1:]:
        name, body = part.split("\n", 1)
        fields = {"line": "# here"} if "# here" in body else {}
        if body.startswith("# expect:"):
            call = ast.parse(f"Case({body.splitlines()[0].removeprefix('# expect:')})", mode="eval").body
            fields |= {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        yield name, Case(PRELUDE + body, **fields)


WHOLE = dict([*_cases("whole_faulty.txt"), *_cases("whole_healthy.txt")])
