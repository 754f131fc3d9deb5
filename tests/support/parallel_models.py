"""A small model, the ways to spread it over ranks, and what plain PyTorch says of its tensors."""

from collections import defaultdict

import torch
import torch._dynamo  # DTensor and the optimizers import it late, which each rank would pay for
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 64


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.act = nn.GELU()
        self.down = nn.Linear(hidden, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, hidden=128):
        super().__init__()
        self.blocks = nn.ModuleList([Block(hidden), Block(hidden)])
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x) * 2


def net(hidden=128):
    torch.manual_seed(0)
    return Net(hidden).double()


def batch(step=0):
    generator = torch.Generator().manual_seed(step)
    return (torch.randn(8, 32, WIDTH, generator=generator, dtype=torch.float64) + 0.5).requires_grad_()


def loss_of(output):
    """A sum, so that a row's gradient does not depend on the size of the batch."""
    return output.square().sum()


_meshes = {}


def mesh_of(**sizes):
    key = tuple(sizes.items())
    if key not in _meshes:
        _meshes[key] = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


def tensor_parallel(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def _shard(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)


def spread(model, how):
    """The module to call, this rank's share of a batch, and the number of shares."""
    rank, size = dist.get_rank(), dist.get_world_size()
    match how:
        case "ddp":
            return nn.parallel.DistributedDataParallel(model), rank, size
        case "fsdp":
            _shard(model, mesh_of(dp=size))
        case "fsdp+checkpoint":
            model.blocks[0] = checkpoint_wrapper(model.blocks[0])
            _shard(model, mesh_of(dp=size))
        case "hsdp":
            _shard(model, mesh_of(copies=2, dp=2))
        case "tp":
            tensor_parallel(model, mesh_of(tp=size))
            return model, 0, 1
        case "fsdp+tp":
            tensor_parallel(model, mesh_of(dp=2, tp=2)["tp"])
            _shard(model, mesh_of(dp=2, tp=2)["dp"])
            return model, rank // 2, 2
    return model, rank, size


def tensors_of(model, batches):
    """For each (address, tensor) of the leaf modules, all values that `batches` make, in one process."""
    ops = {nn.Linear: "linear", nn.LayerNorm: "layer_norm", nn.GELU: "gelu"}
    seen = defaultdict(list)

    def watch(address, module):
        def forward(_, args, output):
            seen[address, "activation"].append(args[0].detach())
            seen[address, "output"].append(output.detach())
            if hasattr(module, "weight"):
                seen[address, "weight"] = [module.weight.detach()]

        def backward(_, of_inputs, of_outputs):
            seen[address, "dgrad"].append(of_inputs[0])
            seen[address, "gradient"].append(of_outputs[0])

        module.register_forward_hook(forward)
        module.register_full_backward_hook(backward)
        if hasattr(module, "weight"):
            module.weight.register_hook(lambda gradient: seen[address, "wgrad"].append(gradient.clone()))

    for name, module in model.named_modules():
        if type(module) in ops:
            watch(f"{name}/{ops[type(module)]}/0", module)
    for one in batches:
        loss_of(model(one)).backward()
    return {site: torch.cat([part.flatten() for part in parts]) for site, parts in seen.items()}


STATS = ["min", "max", "mean", "std", "l1_norm", "l2_norm", "zero_fraction"]


def stats_of(values):
    values = values.detach().double()
    figures = [values.min(), values.max(), values.mean(), values.std(), values.abs().sum(), values.norm()]
    return dict(zip(STATS, map(float, [*figures, (values == 0).double().mean()]), strict=True))


def by_site(records, feature="stats", step=0):
    chosen = [record for record in records if (record["feature"], record["step"]) == (feature, step)]
    sites = {(record["address"], record["tensor"]): record for record in chosen}
    assert len(sites) == len(chosen), "a site has two records"
    return sites
