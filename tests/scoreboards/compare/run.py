"""The scoreboard of `compare`: planted faults and harmless rewrites in tiny transformers models.

A case's id is GROUP/KIND/ARCHITECTURE/VARIANT/NUMBER/DTYPE. The exit code is 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from random import Random

sys.dont_write_bytecode = True  # a run leaves nothing in the checkout

import torch  # noqa: E402
from cases import Case, draw  # noqa: E402
from scoring import breakdown, score, summary  # noqa: E402

torch.set_num_threads(1)


def select(options):
    parts = options.only.split("/")
    if len(parts) == len(Case._fields) and re.fullmatch(r"[\w+/]+/\d+/(fp32|bf16)", options.only):
        return [Case(*parts[:4], int(parts[4]), parts[5])]
    pattern = options.only.replace("fault+", r"fault\+")
    cases = [case for case in draw(options.seed) if re.search(pattern, case.id)]
    if options.sample is not None and options.sample < len(cases):
        cases = Random(options.seed).sample(cases, options.sample)
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        default="",
        metavar="PATTERN",
        help="a regular expression for ids, or a whole id of any seed",
    )
    add("--sample", type=int, metavar="N", help="run N of the cases, chosen by the seed")
    add("--seed", type=int, default=0, help="another seed gives other cases")
    add("--jobs", type=int, default=1, metavar="N", help="the number of processes")
    add("--devices", nargs=2, default=["cpu", "cpu"], help="those of the reference and of the candidate")
    add("--verbose", action="store_true", help="print every case, and for a failure what compare prints")
    add("--build-only", action="store_true", help="build, verify and measure the cases, without compare")
    options = parser.parse_args()
    if not (cases := select(options)):
        parser.error("no case is selected")

    scores, work = [], functools.partial(score, build_only=options.build_only, devices=options.devices)
    with contextlib.ExitStack() as stack:
        each = map
        if options.jobs > 1:
            each = stack.enter_context(
                ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
            ).map
        for result in each(work, cases):
            scores.append(result)
            if result.failure or options.verbose:
                print(result.describe(), flush=True)
            if result.failure and options.verbose:
                print(result.printed, flush=True)

    if any(result.failure for result in scores):
        print(
            "",
            *(breakdown(scores, field) for field in ("variant", "dtype", "architecture", "kind")),
            sep="\n",
        )
    lines, met = summary(scores, options.build_only)
    print("", *lines, sep="\n")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
