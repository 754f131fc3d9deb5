"""Tell whether this process is one rank of several, and which."""

import os
from typing import TYPE_CHECKING, Literal, TypeAlias

import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | Literal[False] | None"

_LAUNCHER = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def launched_rank() -> tuple[int, int] | None:
    """The rank and the number of ranks that torchrun, or a launcher like it, has set."""
    if not (dist.is_available() and all(os.environ.get(name) for name in _LAUNCHER)):
        return None
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except ValueError:
        return None
    return (rank, size) if size > 1 and 0 <= rank < size else None


def own_rank() -> int | None:
    """This process's global rank, in a job that has several."""
    if has_process_group():
        return dist.get_rank() if dist.get_world_size() > 1 else None
    launched = launched_rank()
    return None if launched is None else launched[0]
