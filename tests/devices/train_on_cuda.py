"""Train a small transformer on a GPU: ``train_on_cuda.py WORD...``. It knows nothing of optap."""

import hashlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

WORDS = sys.argv[1:]
DEVICE = "cpu" if "cpu" in WORDS else "cuda"
PARTS = 2 if "accumulate" in WORDS else 1
NARROW = torch.float16 if "fp16" in WORDS else torch.bfloat16 if "bf16" in WORDS else None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(128), nn.Linear(128, 384), nn.Linear(128, 128)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        dropout = 0.1 if "dropout" in WORDS else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, None, dropout, "not_causal" not in WORDS)
        return x + self.out(F.gelu(mixed.transpose(1, 2).flatten(2)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 128), nn.Linear(128, 256)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in WORDS else block(x)
        logits = self.head(x)
        return logits.float().sqrt() if "nan" in WORDS else logits


torch.manual_seed(0)
torch.backends.cuda.matmul.fp32_precision = "tf32" if "tf32" in WORDS else "ieee"
model = Model().to(DEVICE)
if "ddp" in WORDS or "fsdp" in WORDS:
    torch.cuda.set_device(0)
    dist.init_process_group("gloo" if "gloo" in WORDS else "nccl")
    for part in (*model.blocks, model) if "fsdp" in WORDS else ():
        fully_shard(part)
rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
trained = [one for name, one in model.named_parameters() if not ("left_out" in WORDS and name == "head.bias")]
optimizer = torch.optim.AdamW(trained, 3e-3, fused="fused" in WORDS or None)
scaler = torch.amp.GradScaler(DEVICE, enabled="fp16" in WORDS)
model = nn.parallel.DistributedDataParallel(model) if "ddp" in WORDS else model
if "compiled" in WORDS:
    model = torch.compile(model, mode="reduce-overhead" if "graphs" in WORDS else None)
data, losses = torch.Generator().manual_seed(1), []
for step in range(60 if "long" in WORDS else 6):
    rows = (torch.randint(256, (8, 1), generator=data) + torch.arange(65)) % 256
    if "bad_batch" in WORDS and step == 50:
        rows = torch.randint(256, (8, 65), generator=data)
    for part in rows.to(DEVICE).chunk(ranks)[rank].chunk(PARTS):
        with torch.autocast(DEVICE, NARROW, enabled=NARROW is not None):
            loss = F.cross_entropy(model(part[:, :-1]).flatten(0, 1), part[:, 1:].flatten())
        scaler.scale(loss if "undivided" in WORDS else loss / PARTS).backward()
        losses.append(loss.detach().clone())
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
print("losses", hashlib.sha1(str(torch.stack(losses).tolist()).encode()).hexdigest(), file=sys.stderr)
if dist.is_initialized():
    dist.destroy_process_group()
