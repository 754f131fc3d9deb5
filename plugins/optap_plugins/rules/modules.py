"""torch's wrappers, and the modules whose insides cannot be seen."""

from collections.abc import Iterator

import torch
from torch import nn

from optap.runtime import Offloaded
from optap.tracing import ModuleRule

_WRAPPERS: dict[str, bool | str] = {
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": True,
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": True,
    "torch._dynamo.eval_frame.OptimizedModule": True,
}


def rules() -> Iterator[ModuleRule]:
    """Wrappers add nothing to a path; TorchScript and offloaded modules are one operator each."""
    yield from (ModuleRule(name, transparent=child) for name, child in _WRAPPERS.items())
    yield ModuleRule(torch.jit.ScriptModule, opaque="scripted")
    yield ModuleRule(Offloaded, opaque="offloaded")
    yield ModuleRule(nn.TransformerEncoder, fused=True)
    yield ModuleRule(nn.TransformerEncoderLayer, fused=True)
    yield ModuleRule(nn.MultiheadAttention, fused=True)
