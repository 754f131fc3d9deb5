"""A SmolLM2 forward of 128 tokens with all linears in MXFP4, beside the plain one."""

import copy

import torch
from timing import cpu_times, show
from transformers import AutoModelForCausalLM

import optap

CONFIG = {"version": 1, "features": [{"use": "fake_quant", "format": "mxfp4"}]}

if __name__ == "__main__":
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    plain, tapped, stepped = (copy.deepcopy(plain) for _ in range(3))
    tokens = torch.randint(plain.config.vocab_size, (1, 128))
    with optap.attach(tapped, CONFIG), optap.attach(stepped, CONFIG) as tap, torch.no_grad():
        contestants = {
            "plain": lambda: plain(tokens),
            "reused": lambda: tapped(tokens),
            "anew": lambda: (stepped(tokens), tap.step()),
        }
        times = cpu_times(contestants, rounds=11)
    show("SmolLM2, 128 tokens: plain", times["plain"] * 1e3, unit=" ms")
    show("MXFP4 / plain", times["reused"] / times["plain"], at_most=1.3)
    show("MXFP4 / plain, first forward of a step (rounds the weights)", times["anew"] / times["plain"])
