"""Which faults of Inductor `compare` names, and in how many compilations, beside torch's accuracy minifier.

    python tests/benchmarks/bench_compile.py [optap | minifier] [FAULT]... [--small]

Each case runs in a process of its own, since the minifier's scripts change torch's settings. With
--small, the model is just the block that the fault is in.
"""

import copy
import math
import os
import re
import resource
import runpy
import subprocess
import sys
import tempfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from miscompiling import CULPRITS, deep, inductor_with

MOST_SECONDS = 240  # of CPU, the C++ compiler's included, after which the minifier starts no compilation


class StoppedError(BaseException):
    """No Exception, which the minifier would take for a graph that does not fail."""


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(it.ru_utime + it.ru_stime for it in usages)


def counting(module, name, calls, most_seconds=math.inf):
    original = getattr(module, name)

    def counted(*args, **kwargs):
        if cpu_seconds() >= most_seconds:
            raise StoppedError
        calls.append(1)
        return original(*args, **kwargs)

    return mock.patch.object(module, name, counted)


def with_optap(model, x, fault, options):
    from optap_plugins.analysis import compare

    fast, calls = torch.compile(copy.deepcopy(model), options=options), []
    with counting(torch._TorchCompileInductorWrapper, "__call__", calls):
        result = compare(model, fast, x, gradients=fault == "backward", progress=False)
    operators = sum(row.phase == "forward" for row in result.rows)
    most = 1 if fault is None else int(2 * math.log2(operators) + 3) if fault == "fusion" else 3
    is_right = result.compiled.group == CULPRITS.get(fault, ()) and result.ok == (fault is None)
    return (
        f"{'right' if is_right else 'WRONG'}: {result.outcome} at {result.compiled.group} of {operators}, "
        f"stage {result.compiled.stage}, confirmed {result.confirmed}; "
        f"{len(calls)} compilations, at most {most}: {'met' if len(calls) <= most else 'MISSED'}"
    )


def with_minifier(model, x, fault, options):
    """After AOTAutograd, as torch's guide advises, and else after Dynamo. The fault stays planted."""
    from torch._dynamo.debug_utils import log, minifier_dir

    said = []
    for stage in ("aot", "dynamo"):
        torch.compiler.reset()
        launcher = Path(minifier_dir(), "minifier_launcher.py")
        with torch._inductor.config.patch(options), torch.set_grad_enabled(fault == "backward"):
            with (
                mock.patch.object(log, "exception") as skipped,
                torch._dynamo.config.patch(repro_after=stage, repro_level=4),
                suppress(Exception),
            ):
                result = torch.compile(copy.deepcopy(model))(x)
                if fault == "backward":
                    result.square().sum().backward()
            if not launcher.exists():
                how = "skips the graph after an error of its own" if skipped.called else "sees no fault"
                said.append(f"after {stage}: {how}")
                continue
            return "; ".join([*said, f"after {stage}: {minify(launcher, stage)}"])
    return "; ".join(said)


def minify(launcher, stage):
    from torch._inductor import compile_fx

    # By default each trial takes a new process, whose compilation could not be counted.
    words = ["", "minify", "--no-isolate"] if stage == "aot" else [""]
    graphs, ending = [], "ends"
    with counting(compile_fx, "fx_codegen_and_compile", graphs, MOST_SECONDS), mock.patch("sys.argv", words):
        try:
            runpy.run_path(str(launcher), run_name="__main__")
        except StoppedError:
            ending = "runs out of time"
        except Exception as error:
            ending = f"raises {type(error).__name__} ({str(error).partition(chr(10))[0][:80]})"
    repros = sorted(Path().rglob("repro.py"), key=lambda it: it.stat().st_mtime)
    left = re.findall(r"= torch\.ops\.\w+\.(\w+)", repros[-1].read_text()) if repros else []
    kept = f"{len(left)} operators {left[:6]}" if repros else "no script"
    return f"{ending} after {len(graphs)} compilations, with {kept}"


def run_case(tool, fault):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, x = deep()
    if "--small" in sys.argv:
        block = CULPRITS[fault][0].partition("/")[0] if fault else "0"
        model = torch.nn.Sequential(OrderedDict({block: model[int(block)]}))
    with inductor_with(fault) as options:
        said = (with_optap if tool == "optap" else with_minifier)(model, x, fault, options)
    print(f"\n{tool}, {fault or 'healthy'}: {said}; {cpu_seconds():.0f} s of CPU")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        run_case(sys.argv[2], None if sys.argv[3] == "healthy" else sys.argv[3])
        sys.exit()
    tools = [it for it in ("optap", "minifier") if it in sys.argv] or ["optap", "minifier"]
    faults = [it for it in sys.argv[1:] if it not in (*tools, "--small")] or ["healthy", *CULPRITS]
    for fault in faults:
        for tool in tools:
            with tempfile.TemporaryDirectory() as folder:
                done = subprocess.run(
                    [sys.executable, Path(__file__).absolute(), "--case", tool, fault, *sys.argv[1:]],
                    cwd=folder,
                    env=os.environ
                    | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"},
                    capture_output=True,
                    text=True,
                )
            print((done.stderr if done.returncode else done.stdout).strip().splitlines()[-1], flush=True)
