"""Score ``optap doctor`` on training scripts with a planted fault, and on healthy ones.

    python tests/scoreboards/doctor/score_doctor.py [PART OF A NAME]... [--seeds 0 1 2] [--device cuda]

A faulty script must give exactly one finding, of the right kind and at the right place. A healthy one must
get an all-clear. Each is also run without optap, and must have the same losses, bit for bit.
"""

import argparse
import gc
import importlib
import json
import linecache
import os
import runpy
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "support"))

import attrs
import torch
import torch._dynamo  # An optimizer imports it, which takes seconds: do that once, before the forks.
from edited_gradients import EDITED
from faulty_scripts import FAULTS
from healthy_scripts import HEALTHY
from whole_scripts import WHOLE

import optap_plugins.cli.doctor
import optap_plugins.doctor.feature  # noqa: F401
from devices import script_on
from optap._cli import main

CASES = FAULTS | HEALTHY | EDITED | {f"whole, {name}": case for name, case in WHOLE.items()}
TIME_LIMIT = 180  # seconds for one script
# Importing these takes seconds, so it is done before the forks, once a script has the word.
LIBRARIES = {"transformers": "transformers.trainer", "lightning": "lightning"}
# A script with one of these starts ranks, compiles or chooses its device, and `--device` leaves it out.
CPU_ONLY = ("\non_two_ranks(", "start_processes(main", "compile", "accelerate", *LIBRARIES)


def _in_a_fork(folder, function):
    """Run `function` in `folder`, as a process of its own that need not import torch again."""
    sys.stdout.flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other tests' threads
        child = os.fork()
    if not child:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))  # ranks that hang
            signal.alarm(TIME_LIMIT)
            gc.freeze()  # hides the parent's models and optimizers
            os.chdir(folder)
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            torch.set_num_threads(1)
            for descriptor, name in ((1, "stdout"), (2, "stderr")):
                os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
                setattr(sys, name, os.fdopen(descriptor, "w", buffering=1))
            function()
        except SystemExit:
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    return {file.name: file.read_text() for file in folder.glob("losses*.txt")}


def _plain(path, seed):
    sys.argv = [path, str(seed)]
    runpy.run_path(path, run_name="__main__")


def mistakes(case, seed=0, *, show=False):
    """What doctor has got wrong on `case`, in words."""
    for word, module in LIBRARIES.items():
        if word in case.source:
            importlib.import_module(module)
    with tempfile.TemporaryDirectory() as root:
        path, tapped, plain = (Path(root, name) for name in ("train.py", "tapped", "plain"))
        path.write_text(case.source)
        tapped.mkdir()
        plain.mkdir()
        losses = _in_a_fork(tapped, lambda: main(["doctor", "--json", str(path), str(seed)]))
        log = (tapped / "stderr").read_text()
        if not (text := (tapped / "stdout").read_text()):
            return [f"no verdict:\n{log}"]
        result = json.loads(text)
        if show:
            print(log, *(record["values"]["advice"] for record in result["findings"]), sep="\n")
        found = list(_judge(case, result))
        if result["script_status"] != case.status or "Warning: doctor" in log:
            found.append(log)
        if case.is_bitwise and (not losses or losses != _in_a_fork(plain, lambda: _plain(str(path), seed))):
            found.append("the losses are not those of the plain run")
        return found


def _judge(case, result):
    findings = [record for record in result["findings"] if record["values"]["kind"] != case.foretold_by]
    if [record["values"]["kind"] for record in findings] != [case.kind] * bool(case.kind):
        yield f"it found {[(one['values']['kind'], one['values']['message']) for one in findings]}"
    elif not case.kind:
        if result["outcome"] != "ok":
            yield f"no all-clear: {result['unchecked']}"
    else:
        record, values = findings[0], findings[0]["values"]
        file, _, number = values.get("source", "").rpartition(":")
        line = linecache.getline(file, int(number or 0))
        if case.place not in (None, record.get("address"), values.get("parameter")):
            yield f"it names {record.get('address')} and {values.get('parameter')}, and not {case.place}"
        if case.line is not None and case.line not in line:
            yield f"it names the line {line.strip()!r}"
        if case.step not in (None, record["step"]):
            yield f"it names step {record['step']}"
        if case.says not in values["message"] or any(
            values["details"].get(key) != value for key, value in case.details.items()
        ):
            yield f"it says {values['message']!r}, with {values.get('details')}"


def score():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="run only the cases whose name or kind has one of these")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--show", action="store_true", help="print what doctor says")
    parser.add_argument("--without", nargs="+", default=[], help="leave out the scripts with these words")
    parser.add_argument("--device", help="cuda, or sim for the simulated accelerator")
    options = parser.parse_args()
    if options.device == "sim":
        importlib.import_module("simulated")
    right = {True: [], False: []}
    for name, case in CASES.items():
        if any(word in case.source for word in (*options.without, *CPU_ONLY * bool(options.device))):
            continue
        if options.device:
            case = attrs.evolve(case, source=script_on(options.device, case.source))
        label = f"{case.kind or 'healthy'}: {name}"
        for seed in options.seeds if not options.parts or any(p in label for p in options.parts) else ():
            found = mistakes(case, seed, show=options.show)
            right[bool(case.kind)].append(not found)
            print(f"{'WRONG' if found else 'ok':<6}{label}, seed {seed}", *found, sep="\n      ", flush=True)
    print(f"Faults named: {sum(right[True])} of {len(right[True])}.")
    print(f"Healthy runs cleared: {sum(right[False])} of {len(right[False])}.")
    return not all(right[True] + right[False])


if __name__ == "__main__":
    sys.exit(score())
