"""An all-gather of Python objects through the store, for an analysis that the ranks run in step."""

import contextlib
import itertools
from typing import Any, Self

from optap import OptapError
from optap_plugins.distributed.attempts import join_attempt
from optap_plugins.distributed.channel import StoreChannel, StoreUnreachableError, pack, unpack, wait_until
from optap_plugins.distributed.rank_group import RankGroup
from optap_plugins.distributed.rendezvous import DEFAULT_TIMEOUT, given_timeout

_LEAST_PATIENCE = 1800.0  # seconds, as long as a collective waits by default


class Exchange:
    """Ranks that have met. In its ``with`` block, an error on one rank ends the others' waiting."""

    def __init__(self, group: RankGroup, channel: StoreChannel) -> None:
        self._group, self._channel = group, channel
        self._round = 0

    @classmethod
    def meet(cls, group: RankGroup, name: str, *, patient: bool) -> Self | None:
        """Wait for all ranks. If one gives up first, all that have come get None.

        A `patient` rank waits as long as a collective would, and another as long as a tap does.
        """
        timeout = given_timeout() or (_patience(group) if patient else DEFAULT_TIMEOUT)
        attempt = join_attempt(StoreChannel(group.store, f"optap/{name}/attempts/"), group.index, timeout / 6)
        # The first meeting that is still open. A count of its own would be off for a rank that missed one.
        meetings = (StoreChannel(group.store, f"optap/{name}/{attempt}/{n}/") for n in itertools.count())
        channel = next(one for one in meetings if not one.has("outcome"))
        is_last = channel.count("arrived", 1) == len(group.ranks)
        must_decide = is_last or not wait_until(lambda: channel.has("outcome"), timeout)
        if must_decide and channel.count("deciders", 1) == 1:
            channel.put("outcome", b"met" if is_last else b"missed")
        wait_until(lambda: channel.has("outcome"), _patience(group))
        return cls(group, channel) if channel.get("outcome") == b"met" else None

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in their order."""
        self._round += 1
        try:
            self._channel.put(f"{self._round}/{self._group.index}", pack(value))
            values = [self._value_of(index) for index in range(len(self._group.ranks))]
            # All have written this round, so all have read the one before.
            self._channel.get(f"{self._round - 1}/{self._group.index}", remove=True)
        except StoreUnreachableError as error:
            raise OptapError(f"Rank {self._group.rank} has lost the other ranks: {error}") from error
        return values

    def _value_of(self, index: int) -> Any:
        channel, key, patience = self._channel, f"{self._round}/{index}", _patience(self._group)
        wait_until(lambda: channel.has(key) or channel.has("failure"), patience)
        if (data := channel.get(key)) is not None:
            return unpack(data)
        if (failure := channel.get("failure")) is not None:
            raise OptapError(failure.decode())
        raise OptapError(f"Rank {self._group.ranks[index]} has not answered within {patience:g} s.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        channel, size = self._channel, len(self._group.ranks)
        with contextlib.suppress(StoreUnreachableError):  # its host has finished, and needs no more from here
            if error is not None and not channel.has("failure"):
                channel.put(
                    "failure", f"On rank {self._group.rank}: {error or type(error).__name__}".encode()
                )
            channel.count("left", 1)
            if error is None and self._group.index == 0:  # the store may end with this process
                wait_until(lambda: channel.count("left") == size, DEFAULT_TIMEOUT)


def _patience(group: RankGroup) -> float:
    return max(float(group.store.timeout.total_seconds()), _LEAST_PATIENCE)
