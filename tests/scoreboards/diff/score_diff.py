"""Score ``optap diff`` on pairs of runs with a planted fault, and on harmless pairs.

    python tests/scoreboards/diff/score_diff.py [PART OF A NAME]... [--seeds 0 1 2] [--keep DIR]

For a fault it must name the step, the phase and the place. A harmless pair must be ok, with its first
steps judged. Each pair runs in float32 and under bfloat16 autocast, or else under float16 autocast with a
GradScaler. Ranks are real gloo processes.
"""

import argparse
import fnmatch
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "support"))

import torch.distributed.fsdp  # Imported once, before the forks.
import torch.distributed.tensor.parallel  # noqa: F401
from diff_cases import FAULTS, HARMLESS, QUICK, UNKNOWN

from optap_plugins.analysis import diff
from recorded_runs import record

CASES = FAULTS | HARMLESS | UNKNOWN


def recorded(root, words, *options):
    """The folder of a run with these words. Pairs share their runs."""
    folder = root / "-".join(["run", *words.split(), *options])
    if not folder.exists():
        precision = "".join(word for word in ("bf16", "fp16") if word in words)
        given = words.format(state=root / f"state-{precision}-{words.partition('seed=')[2]}.pt").split()
        ranks = next((int(word[6:]) for word in given if word.startswith("ranks=")), 1)
        script = Path(__file__).with_name("train_others.py" if "model=" in words else "train_gpt.py")
        record(folder, script, *given, options=options, ranks=ranks)
    return folder


def judged(root, case, precision="", seed=0):
    return diff(
        *(recorded(root, f"{words} {precision} seed={seed}") for words in (case.reference, case.candidate))
    )


def mistakes(case, found):
    """What `found` has got wrong, in words."""
    if case.phase is None:
        is_right = found.ok and (found.unjudged_from or case.judged) >= case.judged
        return [] if is_right else [str(found)]
    checks = {
        "outcome": found.outcome == case.outcome,
        "step": found.step == case.step,
        "phase": found.phase in case.phase.split("|"),
        "place": fnmatch.fnmatchcase(found.culprit or "", case.place),
        "cause": case.says in found.cause,
    }
    wrong = [name for name, is_right in checks.items() if not is_right]
    return [f"wrong {', '.join(wrong)}:", str(found)] if wrong else []


def score(root, options):
    right = {"Faults named": [], "Harmless pairs cleared": [], "Other masks and skips named as that": []}
    for title, cases in zip(right, (FAULTS, HARMLESS, UNKNOWN), strict=True):
        for name, case in cases.items():
            is_chosen = not options.parts or any(part in name for part in options.parts)
            for seed, precision in ((s, p) for s in options.seeds for p in case.precisions if is_chosen):
                if options.quick and QUICK.get(name) != precision:
                    continue
                found = judged(root, case, precision, seed)
                wrong = mistakes(case, found)
                right[title].append(not wrong)
                label = f"{'WRONG' if wrong else 'ok':<6}{name}, {precision or 'float32'}, seed {seed}"
                print(label, *(wrong or [found] * options.show), sep="\n", flush=True)
    for title, results in right.items():
        print(f"{title}: {sum(results)} of {len(results)}.")
    return not all(map(all, right.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="run only the cases whose name has one of these")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--quick", action="store_true", help="run only a few, as the tests do")
    parser.add_argument("--show", action="store_true", help="print what diff says")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the runs there, and use those that are"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        sys.exit(score((options.keep or Path(temporary)).absolute(), options))
