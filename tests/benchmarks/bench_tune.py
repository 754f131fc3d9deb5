"""tune on SmolLM2 in int8, beside plain forwards and a sweep that rounds one linear at a time.

The sweep is plain PyTorch with no tap, and takes minutes. ``--sample N`` runs it on every N-th linear
only, and scales its time up.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
import transformers
from timing import best_times, show

from optap_plugins.analysis import tune

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from prose import PARAGRAPHS
from tune_oracle import path_of, rounded

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def sweep(model, batch, paths):
    reference = model(**batch).logits[0].log_softmax(-1)
    scores = {}
    for path in paths:
        with rounded(model, {path: 8}):
            output = model(**batch).logits[0].log_softmax(-1)
        scores[path] = float(
            torch.nn.functional.kl_div(output, reference, log_target=True, reduction="batchmean")
        )
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=1, metavar="N")
    every = parser.parse_args().sample
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batch, held = (dict(tokenizer(PARAGRAPHS[n], return_tensors="pt"), use_cache=False) for n in (2, 3))
    plans = []
    contestants = {
        "forward": torch.no_grad()(lambda: model(**batch)),
        "forward again": torch.no_grad()(lambda: model(**batch)),
        # Without a budget, this is the ranking with its reference run and one run that rounds everything.
        "rank": lambda: tune(model, batch, format="int8", progress=False),
        "tune": lambda: plans.append(
            tune(model, batch, format="int8", max_kl=0.1, holdout=held, progress=False)
        ),
    }
    best = best_times(contestants, rounds=3, warmup=0)
    forward, plan = min(best["forward"], best["forward again"]), plans[-1]

    linears = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    start = time.perf_counter()
    scores = sweep(model, batch, linears[::every])
    swept = (time.perf_counter() - start) * len(linears) / len(scores)

    print(f"SmolLM2, int8, {batch['input_ids'].numel()} tokens. {plan.verdict}")
    show("ranking / plain forward", best["rank"] / forward, at_most=20)
    show("whole tune / plain forward", best["tune"] / forward)
    show("sweep / plain forward" + (f", from {len(scores)} linears" if every > 1 else ""), swept / forward)
    show("whole tune / sweep", best["tune"] / swept, at_most=0.333)
    show(f"linears kept, of {len(linears)}", len(plan.keep), at_most=10, unit="")
    if every == 1:
        worst = sorted(scores, key=scores.get, reverse=True)[:8]
        found = {path_of(address) for address, _ in plan.ranking[:8]}
        show("of the sweep's worst 8, in the estimate's worst 8", len(found & set(worst)), unit="")


if __name__ == "__main__":
    main()
