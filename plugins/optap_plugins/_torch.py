"""The private torch names that the plugins use, and what they assume of torch's internals.

Classes and packages are named by strings, so that importing this file imports neither the compiler nor
``torch.distributed``.
"""

from torch import nn

# The packages whose frames are on the stack while torch.compile runs a graph that it made.
COMPILER_PACKAGES = ("torch._dynamo.", "torch._functorch.", "torch._inductor.")

# The packages that define the module classes in WRAPPER_CLASSES.
WRAPPER_PACKAGES = ("torch.nn.parallel.", "torch.distributed.", "torch._dynamo.")

# The modules that only wrap another, each with the name of the wrapped child, or True if it has just one.
WRAPPER_CLASSES: dict[str, bool | str] = {
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": True,
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": True,
    "torch._dynamo.eval_frame.OptimizedModule": True,
}


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether this is the module that ``torch.compile(model)`` returns. Its ``__init__`` need not be done."""
    return type(module).__name__ == "OptimizedModule"
