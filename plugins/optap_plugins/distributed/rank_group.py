"""Find the ranks that share a tap, and the key-value store through which they can reach each other."""

import datetime
import os
from typing import Any

import attrs
import torch.distributed as dist

from optap import ConfigError, OptapError
from optap.provisional import has_process_group, launched_rank


@attrs.frozen
class RankGroup:
    """The ranks that merge the results of one tap, and the store through which they send them."""

    store: Any
    ranks: tuple[int, ...]
    """Global ranks, in order. The first one writes."""
    index: int
    """This process's place among them."""

    @property
    def rank(self) -> int:
        return self.ranks[self.index]


def find_rank_group(group: Any) -> RankGroup | None:
    """The ranks of `group` or, for None, of the whole job. None if this rank is the only one."""
    if group is None and not has_process_group():
        launched = launched_rank()
        return (
            None
            if launched is None
            else RankGroup(_launchers_store(*launched), (*range(launched[1]),), launched[0])
        )
    group = _process_group(group)
    ranks = tuple(sorted(dist.get_process_group_ranks(group)))
    backend = dist.get_backend(group)
    if len(ranks) == 1 or backend == "fake":
        return None
    if backend == "mpi":
        raise OptapError("The MPI backend has no store for optap to merge through. Attach with group=False.")
    return RankGroup(group.get_group_store(), ranks, ranks.index(dist.get_rank()))


def _process_group(group: Any) -> Any:
    if group is None:
        return dist.group.WORLD
    if not has_process_group():
        raise ConfigError(f"group= is {group!r}, and torch.distributed is not initialized.")
    if isinstance(group, dist.device_mesh.DeviceMesh):
        if group.ndim == 1:
            return group.get_group()
        if group.size() == dist.get_world_size():
            return dist.group.WORLD
        raise ConfigError("group= takes a mesh of one dimension, as in mesh['dp'], or of the whole job.")
    if isinstance(group, dist.ProcessGroup):
        return group
    if group is dist.GroupMember.NON_GROUP_MEMBER or group == -100:
        raise ConfigError(f"Rank {dist.get_rank()} is not in this group. Attach on its members only.")
    raise ConfigError(f"group= takes a process group, a device mesh, None or False, not {group!r}.")


def _launchers_store(rank: int, size: int) -> Any:
    """The store that ``init_process_group`` is going to use. Without torchrun, rank 0 hosts it."""
    host, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    try:
        return dist.TCPStore(  # type: ignore[attr-defined]
            host,
            int(port),
            size,
            is_master=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            timeout=datetime.timedelta(minutes=10),
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1" and os.name != "nt",
        )
    except (RuntimeError, ValueError) as error:
        raise OptapError(
            f"Rank {rank} cannot reach the job's store at {host}:{port} (MASTER_ADDR, MASTER_PORT): {error}. "
            "Attach after init_process_group, or with group=False."
        ) from error


def named(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + f" and {len(ranks) - 8:,} more" * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"
