"""The steps on which an entry is due."""

import attrs

from optap.plugins._coerce import OptionError


@attrs.frozen(kw_only=True)
class Schedule:
    """The steps on which an entry is due: those that meet all the conditions.

    Options:
        every: due when the step is a multiple of this
        start: the first step that can be due
        stop: the last step that can be due
        windows: pairs of a first and a last step; due only within one of them
    """

    every: int = 1
    start: int = 0
    stop: int | None = None
    windows: tuple[tuple[int, int | None], ...] | None = None

    def __attrs_post_init__(self) -> None:
        if self.every < 1:
            raise OptionError(f"'every' must be 1 or more, not {self.every}.", ("every",))
        for key, step in (("start", self.start), ("stop", self.stop)):
            if step is not None and step < 0:
                raise OptionError(
                    f"{key!r} must be 0 or more, not {step}. For no limit, leave it out.", (key,)
                )
        for index, (first, last) in enumerate(self.windows or ()):
            if first < 0 or (last is not None and last < first):
                raise OptionError(
                    f"a window is [first step, last step], from 0, not [{first}, {last}].", ("windows", index)
                )
        windows = ((0, None),) if self.windows is None else self.windows
        earliest = (max(first, self.start) for first, _ in windows)
        if not any(self.due(step + -step % self.every) for step in earliest):
            raise OptionError(
                "this schedule has no step. A step is due if it is a multiple of 'every', "
                "from 'start' to 'stop', and in one of the 'windows'."
            )

    def due(self, step: int) -> bool:
        if step % self.every or step < self.start or (self.stop is not None and step > self.stop):
            return False
        return self.windows is None or any(
            first <= step and (last is None or step <= last) for first, last in self.windows
        )
