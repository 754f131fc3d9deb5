"""How the ranks of a tap find each other, and agree on its selectors, its folder and its first step."""

import hashlib
import math
import os
from collections.abc import Collection
from pathlib import Path

from optap._errors import ConfigError, OptapError
from optap._log import warn
from optap.features._config import Config
from optap.features._mail import Mail, pack, unpack, wait_until
from optap.features._ranks import Team

TIMEOUT = "OPTAP_RANK_TIMEOUT"
ADVICE = (
    "Attach on every rank, with the same features and schedules; "
    "or, for a tap that keeps to its own rank, with group=False."
)


def _given_timeout() -> float | None:
    if not (text := os.environ.get(TIMEOUT)):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ConfigError(f"{TIMEOUT} must be a number of seconds above 0, not {text!r}.")
    return seconds


class Meeting:
    """The n-th tap that a rank makes with some features and schedules meets the n-th of each other rank."""

    def __init__(self, team: Team, config: Config) -> None:
        self.team = team
        self._given = _given_timeout()
        self.timeout = self._given or 60.0
        """For a wait after which something is lost."""
        self.patience = self.timeout / 6
        """For a wait after which something is only late."""
        plan = [(entry.use, entry.schedule) for entry in config.entries], config.per_rank
        kind = f"optap/{hashlib.blake2b(repr(plan).encode(), digest_size=8).hexdigest()}/"
        number = Mail(team.store, kind).count(f"taps/{team.index}", 1)
        self.mail = Mail(team.store, f"{kind}{number}/")

    def arrive(self, unmatched: Collection[object]) -> bool:
        """Say which selectors match nothing here, and tell whether each matches on some other rank."""
        keys = [f"unmatched/{selector!r}" for selector in unmatched]
        for key in keys:
            self.mail.count(key, 1)
        self.mail.put(f"here/{self.team.index}", b"")
        self.mail.count("arrived", 1)
        open_keys = set(keys)

        def is_decided() -> bool:
            # A rank complains before it arrives, so more arrivals than complaints prove a match.
            arrived = self.mail.count("arrived")
            open_keys.difference_update([key for key in keys if self.mail.count(key) < arrived])
            return not open_keys or arrived == len(self.team.ranks)

        if keys:
            wait_until(is_decided, self.timeout)
        return not open_keys

    def has_arrived(self, index: int) -> bool:
        return self.mail.has(f"here/{index}")

    def announce(self, start: tuple[Path | None, int] | BaseException) -> None:
        """On the first rank: tell the others the run folder and the first step, or why there is none."""
        if isinstance(start, BaseException):
            kind = ConfigError if isinstance(start, ConfigError) else OptapError
            start = kind(f"On rank {self.team.rank}: {start or type(start).__name__}")
        self.mail.put("start", pack(start))

    def listen(self) -> tuple[Path | None, int]:
        first = self.team.ranks[0]
        if not wait_until(lambda: self.mail.has("start"), self.patience):
            warn(f"Rank {self.team.rank} is waiting for rank {first} to attach. {ADVICE}")
            # The first rank may be loading a checkpoint: by default, wait as the job's collectives would.
            limit = self._given or self.team.store.timeout.total_seconds()
            if not wait_until(lambda: self.mail.has("start"), limit - self.patience):
                raise OptapError(f"Rank {first} has not attached within {limit:g} s. {ADVICE}")
        start: tuple[Path | None, int] | OptapError = unpack(self.mail.get("start") or b"")
        if isinstance(start, OptapError):
            raise start
        return start
