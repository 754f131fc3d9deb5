"""Tell the user of config entries and selectors that selected nothing."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from optap.features._session import ModelSession
from optap.features.config._config import Config

Outcome: TypeAlias = tuple[Any, ...]  # hashable, so that those of many ranks collapse


class UnusedEntryReport:
    """Tracks which entries and selectors were used, over all models and ranks of a tap.

    The `Tap` raises its `errors` and gives its `warnings`, so that a config that selects nothing is not
    silent.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        # By entry and pattern, the error message of each model so far. None until there is a model.
        self._unmatched: dict[tuple[int, str | None], list[str]] | None = None
        self._due: set[int] = set()  # this set and the next ones hold entries by their index
        self._declined: set[int] = set()
        self._skipped: set[int] = set()
        self._fired: set[int | tuple[int, str]] = set()  # entries, and single selectors of theirs
        self._has_run = False
        self._only_annotating: set[int] = set()
        self._gemms_only: set[int] = set()
        self._parameters_only: set[int] = set()

    def note_selectors(self, session: ModelSession) -> None:
        self._only_annotating = {
            feature.index for feature in session.features if feature.annotates and not feature.methods
        }
        self._gemms_only = {feature.index for feature in session.features if feature.gemms_only}
        self._parameters_only = {feature.index for feature in session.features if not feature.takes_calls}
        found = dict(session.unmatched_selectors())
        earlier = {key: [] for key in found} if self._unmatched is None else self._unmatched
        self._unmatched = {
            key: list(dict.fromkeys([*messages, found[key]]))
            for key, messages in earlier.items()
            if key in found
        }

    def note_outcome(self, session: ModelSession) -> None:
        self._has_run |= session.tracer.has_run
        self._due |= {feature.index for feature in session.features if feature.was_due}
        self._declined |= {feature.index for feature in session.features if feature.declined}
        self._skipped |= {feature.index for feature in session.features if feature.skipped}
        self._fired |= {feature.index for feature in session.features if feature.fired}
        self._fired |= {(feature.index, text) for feature in session.features for text in feature.matched}

    def unmatched(self) -> list[tuple[int, str | None]]:
        return list(self._unmatched or ())

    def never_fired(self) -> list[int]:
        """The entries that worked on no operator, by their index."""
        return [index for index in range(len(self._config.entries)) if index not in self._fired]

    def outcome(self) -> Outcome:
        """What this rank has used, for the `add` of the rank that reports."""
        unmatched = None if self._unmatched is None else frozenset(self._unmatched)
        sets: list[set[Any]] = [self._due, self._declined, self._skipped, self._fired]
        return unmatched, self._has_run, *(frozenset(one) for one in sets)

    def add(self, outcome: Outcome) -> None:
        """Count in what happened on another rank."""
        unmatched, has_run, due, declined, skipped, fired = outcome
        if unmatched is not None:
            self._unmatched = {key: said for key, said in (self._unmatched or {}).items() if key in unmatched}
        self._has_run |= has_run
        self._due |= due
        self._declined |= declined
        self._skipped |= skipped
        self._fired |= fired

    def clear_unmatched(self) -> None:
        """Forget the selectors that match nothing here, because they have matched on another rank."""
        self._unmatched = self._unmatched and {}

    def errors(self) -> str:
        """The selectors that matched a module in no model."""
        unmatched = self._unmatched or {}
        with_patterns = {entry for entry, pattern in unmatched if pattern is not None}
        return "\n".join(
            message
            for (entry, pattern), messages in unmatched.items()
            if pattern is not None or entry not in with_patterns
            for message in messages
        )

    def warnings(self) -> Iterator[str]:
        failed = {entry for entry, _ in self._unmatched or {}}
        for index, entry in enumerate(self._config.entries):
            if index in failed:
                continue
            if index in self._fired:
                yield from self._idle_selectors(index)
                continue
            if self._unmatched is None:
                reason = "no model was tapped"
            elif index not in self._due and not entry.schedule.due(0):
                reason = "its schedule named none of the steps that ran"
            elif index in self._only_annotating:
                reason = "it only bears on other entries, and none worked on an operator that it selects"
            elif index in self._parameters_only and index not in self._skipped | self._declined:
                reason = "no optimizer stepped a parameter that it selects, on a step on which it was due"
            elif not (self._has_run or index in self._parameters_only):
                reason = "the model did not run on a step on which it was due"
            elif index in self._skipped:
                reason = "it took none of the selected tensors (most skip sparse, complex and boolean ones)"
            elif index in self._declined:
                reason = f"it took none of the selected tensors{self._why_declined(entry.use)}"
            elif entry.tensors and any((index, text) in self._fired for text in entry.selector.select):
                reason = f"the operators that it selects had no {' and no '.join(entry.tensors)}"
                if any("grad" in name for name in entry.tensors):
                    reason += ". Gradients need a backward pass before the tap is detached"
            elif any((index, text) in self._fired for text in entry.selector.select):
                reason = "the operators that it selects had no tensor that it takes"
            else:
                tensors = f" with the tensors {', '.join(entry.tensors)}" if entry.tensors else ""
                kind = "GEMM or named operator" if index in self._gemms_only else "operator"
                reason = (
                    f"no {kind} that ran matched {', '.join(map(repr, entry.selector.select))}{tensors}. "
                    "`optap ops` lists the addresses"
                )
            yield f"{entry.where()}: {entry.use} never fired: {reason}."

    def _why_declined(self, feature: str) -> str:
        """A feature gives no reason for a no. The likely one is a note that another entry has left."""
        annotating = [self._config.entries[index] for index in sorted(self._only_annotating & self._fired)]
        if not annotating:
            return f". `optap plugins {feature}` says which it takes"
        return f", perhaps because of {', '.join(f'{one.use} ({one.where()})' for one in annotating)}"

    def _idle_selectors(self, index: int) -> Iterator[str]:
        """Warn of the selectors of an entry that name an operator which never ran, while its others
        matched.
        """
        entry = self._config.entries[index]
        patterns = entry.selector._patterns()[0]
        idle = [pattern for pattern in patterns if (index, pattern.text) not in self._fired]
        if len(idle) < len(patterns) and (texts := [pattern.text for pattern in idle if pattern.names_op]):
            listed = ", ".join(map(repr, texts[:6])) + f" and {len(texts) - 6} more" * (len(texts) > 6)
            yield (
                f"{entry.where(texts[0])}: no operator that ran matched {listed}. "
                "`optap ops` lists the addresses."
            )
