"""SmolLM2 in per-tensor int8 at a KL of 0.1: the bytes that are kept with smoothing, and without.

Without smoothing there are two plans: that of one format, which keeps the fewest operators, and that of int8
and bf16, which widens the fewest bytes. Plans of int8 alone are measured again in plain PyTorch, on the
folded model.
"""

import copy
import sys
import time
from pathlib import Path

import torch
import transformers
from timing import show

from optap_plugins.analysis import fold_scales, tune

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from prose import PARAGRAPHS
from tune_oracle import figure, path_of

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANS = {
    "fewest operators": {"format": "int8"},
    "fewest bytes": {"format": ["int8", "bf16"]},
    "smoothed": {"format": "int8", "smooth": True},
}


def logits(model, batch):
    return model(**batch).logits[0]


def main():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batches = [dict(tokenizer(text, return_tensors="pt"), use_cache=False) for text in PARAGRAPHS]
    megabytes = {}
    for name, options in PLANS.items():
        start = time.process_time()
        plan = tune(model, batches[:2], max_kl=0.1, holdout=batches[2:], progress=False, **options)
        print(f"{name}, in {time.process_time() - start:.0f} s of CPU: {plan.verdict}")
        kept = [one for one in plan.operators if one.format != "int8"]
        megabytes[name] = 4 * sum(one.elements for one in kept) / 1e6
        show(f"  float32 weights of the {len(kept)} that are not in int8", megabytes[name], unit="MB")
        if len(plan.formats) > 1:
            continue

        fold_scales(folded := copy.deepcopy(model), plan.config)
        with torch.no_grad():
            assert torch.equal(logits(folded, batches[3]), logits(model, batches[3]))
        bits = {path_of(one.address): 8 for one in plan.operators if one.format == "int8"}
        show("  KL in plain PyTorch", figure(folded, batches[:2], bits, run=logits), at_most=0.1, unit="")
        show("  the same, held out", figure(folded, batches[2:], bits, run=logits), unit="")
    show(
        "bytes kept, smoothed / fewest operators",
        megabytes["smoothed"] / megabytes["fewest operators"],
        at_most=0.5,
    )
    show("bytes kept, smoothed / fewest bytes", megabytes["smoothed"] / megabytes["fewest bytes"])


if __name__ == "__main__":
    main()
