"""Writing and reading run folders, beside a plain loop over `json`."""

import json
import random
import tempfile
from collections import deque
from pathlib import Path

from timing import cpu_times, show

import optap
from optap.features import RunFolder

STEPS, OPERATORS = 1000, 1000
random.seed(0)
RECORDS = [
    {
        "step": 0,
        "feature": "stats",
        "entry": 0,
        "address": f"model.layers.{n}.mlp.down_proj/linear/0",
        "tensor": "activation",
        "values": {name: random.random() for name in ("min", "max", "mean", "std")},
    }
    for n in range(OPERATORS)
]

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    with RunFolder.create(folder / "large") as run:
        for step in range(STEPS):
            run.write(step, RECORDS)

    def read_plainly():
        with (run.path / "records.jsonl").open() as file:
            deque(map(json.loads, file), 0)

    readers = {
        "plain": read_plainly,
        "optap": lambda: deque(optap.read_records(run.path), 0),
        "selected": lambda: deque(optap.read_records(run.path, select="*.7.mlp"), 0),
    }
    times = cpu_times(readers, rounds=3, warmup=0)
    show("read 1,000,000 records", times["optap"], unit=" s")
    show("  against json.loads on each line", times["optap"] / times["plain"], at_most=1)
    show("  with a selector", times["selected"], unit=" s")

    with RunFolder.create(folder / "small") as small, (folder / "plain").open("w") as plain:
        writers = {
            "plain": lambda: print("\n".join(map(json.dumps, RECORDS)), file=plain, flush=True),
            "optap": lambda: small.write(0, RECORDS),
            "idle": lambda: [small.write(step, []) for step in range(1000)],
        }
        times = cpu_times(writers)
    show("write 1,000 records, against json.dumps on each", times["optap"] / times["plain"])
    show("end a step without records", times["idle"] * 1e3, unit=" us")
