"""What `optap.offload` costs beside the raw runtime, and what the cache saves on a start."""

import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import transformers
from timing import cpu_times, show

import optap

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def tokens(rows):
    return {
        "input_ids": torch.randint(1000, 20000, (rows, 32)),
        "attention_mask": torch.ones(rows, 32).long(),
    }


def exported(model, example):
    """The model as its user would export it by hand."""
    shapes = {name: dict.fromkeys(range(2), torch.export.Dim.AUTO) for name in example}
    program = torch.onnx.export(model, kwargs=example, dynamic_shapes=shapes, dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


def raw_onnxruntime(content):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def raw_openvino(content):
    import openvino

    core = openvino.Core()
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(core.read_model(content), "CPU", config).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)


RAW = {"onnxruntime": raw_onnxruntime, "openvino": raw_openvino}


def contest(backend, content, model, example, *, calls, rounds):
    """The seconds for one call in each round, offloaded and raw."""
    fast = optap.offload(model, example, backend=backend, max_batch=16)
    raw, feed = RAW[backend](content), {name: tensor.numpy() for name, tensor in example.items()}
    contestants = {"optap": lambda: fast(**example), "raw": lambda: raw(feed)}
    return cpu_times(contestants, rounds, calls).values()


def start(folder):
    model = transformers.AutoModel.from_pretrained(MINILM)
    began = time.process_time()
    optap.offload(model, tokens(2), backend="onnxruntime", max_batch=16, cache=folder)(**tokens(1))
    print(time.process_time() - began)


def two_starts():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, folder]
        return [float(subprocess.check_output(command, stderr=subprocess.DEVNULL)) for _ in range(2)]


def main():
    minilm, linear = transformers.AutoModel.from_pretrained(MINILM), torch.nn.Linear(64, 64).eval()
    row = {"input": torch.randn(1, 64)}
    large, tiny = exported(minilm, tokens(2)), exported(linear, {"input": torch.randn(2, 64)})
    for backend in (name for name in RAW if name in optap.plugins.names("backend")):
        for rows, rounds, target in ((16, 20, 1.03), (1, 150, 1.05)):
            ours, raw = contest(backend, large, minilm, tokens(rows), calls=1, rounds=rounds)
            show(
                f"{backend}: MiniLM at batch {rows}, over raw ({np.median(raw) * 1e3:.1f} ms)",
                ours / raw,
                at_most=target,
            )
        ours, raw = contest(backend, tiny, linear, row, calls=50, rounds=300)
        show(
            f"{backend}: added to a tiny linear (raw: {np.median(raw) * 1e6:.1f} us)",
            (ours - raw) * 1e6,
            at_most=25,
            unit=" us",
        )

    first, cached = np.array([two_starts() for _ in range(3)]).T
    show(f"first start ({np.median(first):.1f} s) over a start from the cache", first / cached, at_least=5)


if __name__ == "__main__":
    with torch.no_grad():
        start(sys.argv[1]) if sys.argv[1:] else main()
