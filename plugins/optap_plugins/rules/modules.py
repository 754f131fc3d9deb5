"""Rules for module classes: torch's wrappers, and the modules whose operators optap cannot see."""

from collections.abc import Iterator

import torch
from torch import nn

from optap.runtime import Offloaded
from optap.tracing import ModuleRule
from optap_plugins import _torch


def rules() -> Iterator[ModuleRule]:
    """Wrappers add nothing to a path; a module whose inside optap cannot see is one operator."""
    yield from (ModuleRule(name, transparent=child) for name, child in _torch.WRAPPER_CLASSES.items())
    yield ModuleRule(torch.jit.ScriptModule, opaque="scripted")
    yield ModuleRule(Offloaded, opaque="offloaded")
    yield ModuleRule("transformer_engine.pytorch.module.linear.Linear", gemm=True)
    yield ModuleRule(nn.TransformerEncoder, fused=True)
    yield ModuleRule(nn.TransformerEncoderLayer, fused=True)
    yield ModuleRule(nn.MultiheadAttention, fused=True)
