"""Check offloading on pretrained models: every real backend, strategy and kind of batch size, against eager.

python tests/benchmarks/check_offload.py [minilm] [resnet] [gpt2] [layer] [threads] [large]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import timing  # noqa: F401  (one thread, and no usage data)
import torch
import transformers

import optap

MAX_BATCH = 4
SIZES = (1, 3, MAX_BATCH, 2 * MAX_BATCH + 1)
STRATEGIES = ("dynamic", "bucket", "pad")
BACKENDS = [name for name in ("onnxruntime", "openvino") if name in optap.plugins.names("backend")]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def tokens(rows, *, padded=True, length=24):
    mask = torch.ones(rows, length, dtype=torch.int64)
    if padded:
        mask = (torch.arange(length) < torch.randint(4, length, (rows, 1))).long()
    return {"input_ids": torch.randint(1000, 20000, (rows, length)) * mask, "attention_mask": mask}


def error(got, expected):
    return float((got - expected).abs().max() / expected.abs().max())


def report(label, worst, start):
    verdict = "ok" if worst <= 1e-4 else "WRONG"
    print(f"{label:<36} error {worst:.1e}  {verdict}  {time.perf_counter() - start:5.1f} s", flush=True)
    return worst <= 1e-4


def matrix(name, model, batches, field, submodule=None):
    cases = [(batch, getattr(model(**batch), field)) for batch in batches]
    results = []
    for backend in BACKENDS:
        for strategy in STRATEGIES:
            start = time.perf_counter()
            options = {"backend": backend, "strategy": strategy, "max_batch": MAX_BATCH}
            fast = optap.offload(model, batches[0], submodule=submodule, **options)
            run = model if submodule else fast
            worst = max(error(getattr(run(**batch), field), expected) for batch, expected in cases)
            fast.restore()
            results.append(report(f"{name} {backend} {strategy}", worst, start))
    return all(results)


def minilm():
    model = transformers.AutoModel.from_pretrained(MINILM)
    return matrix("MiniLM", model, [tokens(rows) for rows in SIZES], "last_hidden_state")


def layer():
    model = transformers.AutoModel.from_pretrained(MINILM)
    batches = [tokens(rows, padded=padded) for padded in (True, False) for rows in SIZES]
    return matrix("MiniLM layer", model, batches, "last_hidden_state", "encoder.layer.2")


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return matrix(
        "resnet-50", model, [{"pixel_values": torch.randn(n, 3, 224, 224)} for n in SIZES], "logits"
    )


def gpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return matrix("distilgpt2", model, [tokens(rows) for rows in SIZES], "logits")


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def threads():
    """10,000 calls of mixed sizes from 4 threads."""
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)).eval()
    cases = [(x, model(x)) for x in (torch.randn(rows, 256) for rows in range(1, 41))]
    results = []
    for backend in BACKENDS:
        fast = optap.offload(model, cases[1][0], backend=backend, strategy="bucket", max_batch=16)

        @torch.no_grad()
        def work(seed, calls, fast=fast):
            chosen = torch.randint(len(cases), (calls,), generator=torch.Generator().manual_seed(seed))
            return max(error(fast(cases[index][0]), cases[index][1]) for index in chosen.tolist())

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4), [500] * 4))
            start, before = time.perf_counter(), resident_megabytes()
            worst = max(pool.map(work, range(4, 8), [2500] * 4))
        growth = resident_megabytes() - before
        results.append(report(f"4 threads {backend} {growth:+.1f} MB", worst, start) and growth < 10)
    return all(results)


def large():
    """2.4 GB of weights, more than a protobuf holds; the embedding alone is above 2 GB."""
    model = torch.nn.Sequential(torch.nn.Embedding(560_000, 1024), torch.nn.Linear(1024, 32768)).eval()
    ids, results = torch.tensor([[0, 559_999], [7, 300_000]]), []
    for backend in BACKENDS:
        start = time.perf_counter()
        worst = error(optap.offload(model, ids, backend=backend)(ids), model(ids))
        results.append(report(f"2.4 GB {backend}", worst, start))
    return all(results)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (minilm, layer, resnet, gpt2, threads, large)}
    torch.manual_seed(0)
    with torch.no_grad():
        passed = [checks[name]() for name in sys.argv[1:] or checks]
    sys.exit(not all(passed))
