"""How the ranks of a tap find each other, and agree on its selectors, its folder and its first step."""

import hashlib
import math
import os
from collections.abc import Collection
from pathlib import Path

from optap import ConfigError, OptapError
from optap.features import Config
from optap.provisional import warn
from optap_plugins.distributed.attempts import join_attempt
from optap_plugins.distributed.channel import StoreChannel, pack, unpack, wait_until
from optap_plugins.distributed.rank_group import RankGroup

TIMEOUT = "OPTAP_RANK_TIMEOUT"
DEFAULT_TIMEOUT = 60.0
ADVICE = (
    "Attach on every rank, with the same features and schedules; "
    "or, for a tap that keeps to its own rank, with group=False."
)


def given_timeout() -> float | None:
    if not (text := os.environ.get(TIMEOUT)):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ConfigError(f"{TIMEOUT} must be a number of seconds above 0, not {text!r}.")
    return seconds


class Rendezvous:
    """Pairs a tap with its counterparts on the other ranks, as its `StoreReducer` opens.

    The n-th tap that a rank makes with some features and schedules joins the n-th such tap of every other.
    When torchrun restarts the job, that count starts anew.
    """

    def __init__(self, group: RankGroup, config: Config) -> None:
        self.group = group
        self._given = given_timeout()
        self.timeout = self._given or DEFAULT_TIMEOUT
        """How long to wait where giving up loses results."""
        self.grace = self.timeout / 6
        """How long to wait where giving up only delays them."""
        plan = [(entry.use, entry.schedule) for entry in config.entries], config.per_rank
        kind = f"optap/{hashlib.blake2b(repr(plan).encode(), digest_size=8).hexdigest()}/"
        kind += f"{join_attempt(StoreChannel(group.store, f'{kind}attempts/'), group.index, self.grace)}/"
        number = StoreChannel(group.store, kind).count(f"taps/{group.index}", 1)
        self.channel = StoreChannel(group.store, f"{kind}{number}/")

    def arrive(self, unmatched: Collection[object]) -> bool:
        """Say which selectors match nothing here, and tell whether each matches on some other rank."""
        keys = [f"unmatched/{selector!r}" for selector in unmatched]
        for key in keys:
            self.channel.count(key, 1)
        self.channel.put(f"here/{self.group.index}", b"")
        self.channel.count("arrived", 1)
        open_keys = set(keys)

        def is_decided() -> bool:
            # A rank complains before it arrives, so more arrivals than complaints prove a match.
            arrived = self.channel.count("arrived")
            open_keys.difference_update([key for key in keys if self.channel.count(key) < arrived])
            return not open_keys or arrived == len(self.group.ranks)

        if keys:
            wait_until(is_decided, self.timeout)
        return not open_keys

    def has_arrived(self, index: int) -> bool:
        return self.channel.has(f"here/{index}")

    def announce(self, start: tuple[Path | None, int] | BaseException) -> None:
        """On the first rank: tell the others the run folder and the first step, or why there is none."""
        if isinstance(start, BaseException):
            kind = ConfigError if isinstance(start, ConfigError) else OptapError
            start = kind(f"On rank {self.group.rank}: {start or type(start).__name__}")
        self.channel.put("start", pack(start))

    def listen(self) -> tuple[Path | None, int]:
        first = self.group.ranks[0]
        if not wait_until(lambda: self.channel.has("start"), self.grace):
            warn(f"Rank {self.group.rank} is waiting for rank {first} to attach. {ADVICE}")
            # The first rank may be loading a checkpoint: by default, wait as the job's collectives would.
            limit = self._given or self.group.store.timeout.total_seconds()
            if not wait_until(lambda: self.channel.has("start"), limit - self.grace):
                raise OptapError(f"Rank {first} has not attached within {limit:g} s. {ADVICE}")
        start: tuple[Path | None, int] | OptapError = unpack(self.channel.get("start") or b"")
        if isinstance(start, OptapError):
            raise start
        return start
