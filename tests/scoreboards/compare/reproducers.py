"""How many culprits of the scoreboard's planted faults get a reproducer, and how small those are.

Each script is verified in this process, since a new one takes seconds to import torch.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from subprocess import CompletedProcess

sys.dont_write_bytecode = True  # a run leaves nothing in the checkout
sys.path.append(str(Path(__file__).parents[2] / "support"))

import torch  # noqa: E402
from cases import draw, prepare  # noqa: E402

import optap  # noqa: E402
import repro_scripts  # noqa: E402
from optap_plugins.analysis import compare  # noqa: E402
from optap_plugins.repro import reproducer  # noqa: E402


def in_this_process(command, **options):
    status, output = repro_scripts.run(Path(command[-1]))
    return CompletedProcess(command, status, output, output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for ids")
    parser.add_argument("--each", type=int, default=2, metavar="N", help="cases of each kind of fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the scripts in this folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    reproducer.run_process = in_this_process
    cases = [it for it in draw(options.seed) if it.group != "harmless" and re.search(options.only, it.id)]
    Random(options.seed).shuffle(cases)
    kinds = {case.kind: [it for it in cases if it.kind == case.kind][: options.each] for case in cases}
    culprits, written = 0, []
    with tempfile.TemporaryDirectory() as folder:
        for case in (it for found in kinds.values() for it in found):
            built = prepare(case)
            result = compare(built.reference, built.candidate, built.example, progress=False, **built.options)
            if result.culprit is None:
                continue
            culprits, start = culprits + 1, time.process_time()
            try:
                path = result.save_repro(Path(options.out or folder, f"{case.id.replace('/', '-')}.py"))
            except optap.OptapError as error:
                print(f"NONE  {case.id} ({result.suspects[0].reason}): {error}", flush=True)
                continue
            sizes = len(path.read_text().splitlines()), repro_scripts.elements(path)
            written.append((*sizes, time.process_time() - start))
            print(
                f"ok    {case.id}: {sizes[0]} lines, {sizes[1]} elements, {written[-1][2]:.1f} s", flush=True
            )
    print(f"\n{len(written)} of {culprits} culprits have a script")
    for name, column in zip(
        ("lines", "elements", "seconds of CPU"), zip(*written, strict=True), strict=False
    ):
        print(f"{name}: median {statistics.median(column):.4g}, most {max(column):.4g}")


if __name__ == "__main__":
    main()
