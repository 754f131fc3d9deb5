"""What ``nonfinite`` on every operator costs, beside a plain run and torch's anomaly detection."""

import copy

import torch
from timing import cpu_times, show
from transformers import AutoModelForCausalLM

import optap

CONFIG = {"features": [{"use": "nonfinite"}]}


def main():
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    # The same weights in memory, so that both runs meet the same caches.
    tapped = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    ids = torch.randint(model.config.vocab_size, (1, 128), generator=torch.Generator().manual_seed(0))

    def train(net):
        net(ids, labels=ids).loss.backward()
        net.zero_grad()

    def anomaly():
        with torch.autograd.set_detect_anomaly(True):
            train(model)

    with optap.attach(tapped, CONFIG) as tap:
        with torch.no_grad():
            times = cpu_times({"plain": lambda: model(ids), "optap": lambda: (tapped(ids), tap.step())}, 11)
        show(
            "nonfinite on every operator / SmolLM2 forward, 128 tokens",
            times["optap"] / times["plain"],
            at_most=1.3,
        )
        contestants = {
            "plain": lambda: train(model),
            "optap": lambda: (train(tapped), tap.step()),
            "anomaly": anomaly,
        }
        times = cpu_times(contestants, rounds=5)
        show("nonfinite / forward and backward", times["optap"] / times["plain"])
        show("torch's anomaly detection (NaN in backward only) / the same", times["anomaly"] / times["plain"])
    assert not tap.records


if __name__ == "__main__":
    main()
