"""tune on SmolLM2 in int8, beside plain forwards and a sweep that rounds one linear at a time.

The sweep is plain PyTorch with no tap, and takes minutes. ``--sample N`` runs it on every N-th linear
only, and scales its time up.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers
from timing import cpu_times, show

from optap_plugins.analysis import tune

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from prose import PARAGRAPHS
from tune_oracle import path_of, rounded

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORWARDS = 4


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
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    every = given.sample
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batch, held = (dict(tokenizer(PARAGRAPHS[n], return_tensors="pt"), use_cache=False) for n in (2, 3))
    linears = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    plans, scores = [], {}
    forward = torch.no_grad()(lambda: model(**batch))
    forward()
    contestants = {
        "forwards": lambda: [forward() for _ in range(FORWARDS)],
        # Without a budget, this is the ranking with its reference run and one run that rounds everything.
        "rank": lambda: tune(model, batch, format="int8", progress=False),
        "tune": lambda: plans.append(
            tune(model, batch, format="int8", max_kl=0.1, holdout=held, progress=False)
        ),
        "sweep": lambda: scores.update(sweep(model, batch, linears[::every])),
    }
    times = cpu_times(contestants, rounds=given.rounds, warmup=0)
    plain, swept, plan = times["forwards"] / FORWARDS, times["sweep"] * len(linears) / len(scores), plans[-1]

    print(f"SmolLM2, int8, {batch['input_ids'].numel()} tokens. {plan.verdict}")
    show("ranking / plain forward", times["rank"] / plain, at_most=20)
    show("whole tune / plain forward", times["tune"] / plain)
    show("sweep / plain forward" + (f", from {len(scores)} linears" if every > 1 else ""), swept / plain)
    show("whole tune / sweep", times["tune"] / swept, at_most=0.333)
    show(f"linears kept, of {len(linears)}", len(plan.keep), at_most=10, unit="")
    if every == 1:
        worst = sorted(scores, key=scores.get, reverse=True)[:8]
        found = {path_of(address) for address, _ in plan.ranking[:8]}
        show("of the sweep's worst 8, in the estimate's worst 8", len(found & set(worst)), unit="")


if __name__ == "__main__":
    main()
