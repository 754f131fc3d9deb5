"""Training on 2 gloo ranks with `stats` on every linear every 10th step, and what the ranks send."""

import copy
import os
import sys
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
from timing import cpu_times, show
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import optap
from optap_plugins.distributed import channel, tree

CONFIG = {"features": [{"use": "stats", "select": "*/linear", "every": 10}]}


def llama(width, layers):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def with_fsdp(model):
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def trainer(model, tokens):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step():
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training(label, wrap, folder, say):
    """A round is a period of ten steps, of which the first is due. The two models take turns."""
    model = wrap(llama(256, 2))
    tokens = torch.randint(2048, (4, 128), generator=torch.Generator().manual_seed(dist.get_rank()))
    plain, tapped = trainer(wrap(llama(256, 2)), tokens), trainer(model, tokens)
    with optap.attach(model, CONFIG, out=f"{folder}/{label}") as tap:
        times = torch.empty(10, 10, 2, 2, dtype=torch.float64)  # period, step, model, clock
        for slot in times.view(-1, 2, 2):
            for at, step in enumerate([plain, lambda: (tapped(), tap.step())]):
                dist.barrier()
                wall, processor = time.perf_counter(), time.process_time()
                step()
                slot[at] = torch.tensor([time.perf_counter() - wall, time.process_time() - processor])
    dist.all_reduce(times, dist.ReduceOp.MAX)  # a step takes as long as its slowest rank
    for clock, name in enumerate(["wall-clock time", "CPU time"]):
        without, with_tap = times[1:, :, :, clock].permute(2, 0, 1).numpy()
        say(f"{label}: plain step, in {name}", without.mean(1) * 1e3, unit="ms")
        say(f"{label}: due step / plain, in {name}", with_tap[:, 0] / without.mean(1))
        say(f"{label}: ten steps / plain, in {name}", with_tap.sum(1) / without.sum(1), at_most=1.05)


def traffic(say):
    model, tokens = llama(32, 32), torch.randint(2048, (2, 16))
    entries = {
        "stats": {"use": "stats"},
        "stats with histogram": {"use": "stats", "stats": ["min", "max", "mean", "std", "histogram"]},
        "quant_stats of mxfp4": {"use": "quant_stats", "formats": ["mxfp4"]},
    }
    for label, entry in entries.items():
        with optap.attach(model, {"features": [{**entry, "select": "*/linear"}]}) as tap:
            for _ in range(2):  # the first step also lists the operators
                model(tokens)
                with mock.patch.object(tree, "pack", side_effect=channel.pack) as pack:
                    tap.step()
            count = len(tap.records) // 2
        messages = [pack.call_args and pack.call_args.args[0]]
        dist.broadcast_object_list(messages, src=1)
        data, total = channel.pack(messages[0]), copy.deepcopy(messages[0])
        merging = cpu_times({"merge": lambda: total.add(channel.unpack(data))}, rounds=10)["merge"]  # noqa: B023
        say(f"{label}: message of one rank, {count} records", len(data) / 1e3, unit="kB")
        say(f"{label}: for each record", len(data) / count, unit="B")
        say(f"{label}: to unpack and merge one message", merging * 1e3, unit="ms")


def main(rank, folder):
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    say = show if rank == 0 else lambda *_, **__: None
    training("DDP", torch.nn.parallel.DistributedDataParallel, folder, say)
    training("FSDP2", with_fsdp, folder, say)
    traffic(say)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (folder,), nprocs=2)
