"""Tell the attempts of an elastic job apart. torchrun restarts the ranks, and keeps their store."""

import os
import socket
import uuid

from optap_plugins.distributed.channel import StoreChannel, wait_until

_TOKEN = uuid.uuid4().hex  # with the process id, it tells this process from an earlier one of the same rank


def join_attempt(channel: StoreChannel, index: int, patience: float) -> int:
    """The number of the attempt that this process belongs to, the same on all ranks that run together.

    torchrun's own count of restarts does not serve alone. With a dynamic rendezvous, a node that restarts
    because another one has failed does not count that, so the nodes of one attempt may disagree.
    """
    if not (text := os.environ.get("TORCHELASTIC_RESTART_COUNT", "")).isdigit():
        return 0
    restarts, me, host = int(text), f"{_TOKEN}/{os.getpid()}".encode(), socket.gethostname()
    is_static = os.environ.get("TORCHELASTIC_RUN_ID", "none") == "none"

    def is_before_me(key: str) -> bool:
        return (theirs := channel.get(key)) is not None and int(theirs) < restarts

    def is_over(attempt: int) -> bool:
        def has_successor() -> bool:
            return channel.has(f"{attempt + 1}/restarts")

        if (member := channel.get(f"{attempt}/rank/{index}")) is not None:
            return member != me
        if has_successor() or is_before_me(f"{attempt}/host/{host}"):
            return True
        # If it is over, a rank that took part in it is about to say so.
        return is_before_me(f"{attempt}/restarts") and (is_static or wait_until(has_successor, patience))

    attempt = 0
    while is_over(attempt):
        attempt += 1
    for key in ("restarts", f"host/{host}"):
        channel.put(f"{attempt}/{key}", text.encode())
    channel.put(f"{attempt}/rank/{index}", me)
    return attempt
