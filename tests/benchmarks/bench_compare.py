"""What `compare` costs, in plain forwards of all-MiniLM-L6-v2."""

import copy
from functools import partial

import torch
import transformers
from timing import best_times, show

from optap_plugins.analysis import compare


def main():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    same, half = copy.deepcopy(model), copy.deepcopy(model).bfloat16()
    for rows, tokens in ((1, 32), (4, 32), (4, 128)):
        ids = torch.randint(1000, 20000, (rows, tokens), generator=torch.Generator().manual_seed(0))
        example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        contestants = {
            "plain": partial(torch.no_grad()(model), **example),
            "float32": partial(compare, model, same, example, progress=False),
            "bfloat16": partial(compare, model, half, example, progress=False),
        }
        best = best_times(contestants, rounds=7, warmup=1)
        plain = best.pop("plain")
        for name, seconds in best.items():
            show(
                f"compare MiniLM with its {name} copy, {rows} x {tokens} tokens", seconds / plain, at_most=15
            )


if __name__ == "__main__":
    main()
