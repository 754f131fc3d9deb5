"""Score `compare` on ONNX files without names: each healthy, and with seeded faults planted in it.

python tests/scoreboards/files/onnx_scores.py [PATTERN ...] [--faults N] [--backend NAME] [--keep DIR]
"""

import argparse
import fnmatch
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

sys.path.insert(0, str(Path(__file__).parents[2] / "support"))
import onnx_files
from optap import OptapError
from optap.runtime import BackendError
from optap_plugins.analysis import compare

_FLOAT_TOOLS = ("fused", "optimized")
_ALL_STATIC = ("qdq", "qdq-channels", "qoperator")  # they also round a mask, which ruins an attention
_FOR_TRANSFORMERS = ["", "optimized", "fused", "float16", "dynamic", "qdq-products", "int4"]
FILES = [
    *(
        f"{model}/{exporter}/{tools}"
        for model in ("bert", "llama", "gpt2", "vit")
        for exporter in ("script", "dynamo")
        for tools in _FOR_TRANSFORMERS
        if (model, exporter) != ("gpt2", "script")  # torch cannot export it
    ),
    *(
        f"encoder/script/{tools}"
        for tools in (
            "",
            *(it for it in onnx_files.TOOLS if it not in _ALL_STATIC),
            "fused+dynamic",
            "fused+float16",
            "dynamic+optimized",
        )
    ),
    *(
        f"convnet/{exporter}/{tools}"
        for exporter in ("script", "dynamo")
        for tools in ("", "optimized", "float16", "dynamic", "qdq", "qdq-channels", "qoperator")
    ),
    *(f"vit/script/{tools}" for tools in _ALL_STATIC),
    "encoder/dynamo/",
    "recurrent/script/",
    "recurrent/dynamo/",
]


def score(case, folder, count, backend=None, seed=0, fresh=False):
    """For the healthy file and then for each fault: its label, how it came out, and the result."""
    name, exporter, tools = case.split("/")
    model, example = onnx_files.build(name, fresh=fresh)
    source, tools = folder / f"{name}-{exporter}{'-fresh' * fresh}.onnx", list(filter(None, tools.split("+")))
    if not source.exists():
        onnx_files.export(model, example, source, dynamo=exporter == "dynamo")
    graph = onnx.load(onnx_files.converted(source, tools, example))
    wide = tools[: next((at for at, it in enumerate(tools) if it not in _FLOAT_TOOLS), len(tools))]
    floats = graph if wide == tools else onnx.load(onnx_files.converted(source, wide, example))

    def judged(graph):
        onnx.save(onnx_files.anonymous(graph)[0], path := folder / "judged.onnx")
        return compare(model, path, example, backend=backend, progress=False)

    healthy = judged(graph)
    yield "healthy", "ok" if healthy.ok else "accused", healthy
    for fault in onnx_files.faults(model, example, graph, floats, count if healthy.ok else 0, seed):
        try:
            result = judged(fault.graph)
        except BackendError:
            continue  # the change has made a file that does not run
        outcome = _outcome(fault, result, healthy)
        # A key's bias cancels in the softmax, and yet changes how the keys are rounded.
        if outcome == "missed" and result.ok and fault.in_floats is not None:
            before, after = (_results(it, example) for it in (floats, fault.in_floats))
            outcome = "harmless" if np.allclose(before, after, rtol=0, atol=1e-5) else outcome
        yield fault.label, outcome, result


def _results(graph, example):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return session.run(None, {it.name: x.numpy() for it, x in zip(graph.graph.input, example, strict=False)})[
        0
    ]


def _outcome(fault, result, healthy):
    if result.culprit is None:
        before, after = (max(it.rel_l2 for it in each.outputs.values()) for each in (healthy, result))
        return "harmless" if result.ok and abs(after - before) <= 0.01 * before + 2e-6 else "missed"
    row = result.suspects[0]
    if fault.modules and row.address.partition("/")[0] not in fault.modules:
        return "wrong address"
    named = set(re.findall(r"\bn(\d+) \(", row.detail))
    return "named" if not named.isdisjoint(map(str, fault.nodes)) else "wrong node"


def _reproduced(result, folder):
    try:
        result.save_repro(folder / "repro.py")
    except OptapError as error:
        print(error, file=sys.stderr)
        return "no script"
    return "script"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--faults", type=int, default=6, help="for each file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fresh", action="store_true", help="models with zero biases and equal norms")
    parser.add_argument("--backend")
    parser.add_argument("--repro", action="store_true", help="also write and run each culprit's script")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files between runs")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "MultiheadAttention")
    totals = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in (it for it in FILES if any(fnmatch.fnmatch(it, pattern) for pattern in options.patterns)):
            counts = Counter()
            scores = score(
                case,
                options.keep or Path(folder),
                options.faults,
                options.backend,
                options.seed,
                options.fresh,
            )
            for label, outcome, result in scores:
                counts.update([outcome, *["confirmed"] * bool(outcome == "named" and result.confirmed)])
                if options.repro and result.culprit:
                    counts.update([_reproduced(result, Path(tempfile.mkdtemp(dir=folder)))])
                if outcome not in ("ok", "named", "harmless"):
                    print(
                        f"{case}: {label}: {outcome}\n{str(result).partition('Reference:')[0]}{result.notes}",
                        file=sys.stderr,
                    )
            print(f"{case:40} {dict(counts)}", flush=True)
            totals += counts
    print(f"{'all':40} {dict(totals)}")
    return int(not totals.keys() <= {"ok", "named", "confirmed", "harmless", "script"})


if __name__ == "__main__":
    sys.exit(main())
