"""What all outputs do with findings: fold the repeated ones, order them, and print them."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs
import click

from optap import Finding
from optap.provisional import LEVELS
from optap_plugins.terminal import printable
from optap_plugins.wording import count, listed

_MOST_KINDS = 30  # of each level, so that no number of notes can push out a fault
_MOST_WORDINGS = 5  # of each kind
_MOST_PLACES = 1000  # of each group
_ANNOUNCED_PLACES = 3
_NAMED_PLACES = 3
_COLOURS = {"fault": "red", "warning": "yellow"}
_NUMBER = re.compile(r"(?<!\w)[-+]?\d+([.,]\d+)*(e[-+]?\d+)?")  # not the 16 of fp16

UNKNOWN_FORM = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
"""What reading a record raises if it has another form, as one of another plugin with the same name may."""

_Place: TypeAlias = tuple[str | None, str | None, str | None]
_Kind: TypeAlias = tuple[str | None, str, str]  # feature, kind and level


@attrs.define
class Repeats:
    """A finding as it first came, and the steps on which it came again. `FindingLog` makes these."""

    first: Finding
    steps: int = 1
    last_step: int | None = attrs.Factory(lambda self: self.first.step, takes_self=True)

    def add(self, step: int | None) -> bool:
        """Count `step`, and return whether it is a further one."""
        if step is None or (self.last_step is not None and step <= self.last_step):
            return False
        self.steps, self.last_step = self.steps + 1, step
        return True


@attrs.define
class FindingGroup:
    """The findings of one feature, kind, level and wording, shown as one. `FindingLog` makes these."""

    overall: Repeats
    places: dict[_Place, Repeats] = attrs.Factory(dict)
    """By model, address and parameter."""
    has_more_places: bool = False
    has_other_wordings: bool = False
    """Whether it also holds the findings whose wordings came after the limit was reached."""

    def summary(self) -> Finding:
        """The first finding, with a sentence each on the other steps and the other places."""
        first, steps = self.overall.first, self.overall.steps
        others = [one.first for one in self.places.values()][1:]
        sentences = [first.message]
        if self.has_other_wordings:
            sentences.append("Others of its kind, whose messages are in the records, are counted with it.")
        if steps > 1:
            sentences.append(f"It was found on {steps:,} steps, the last being {self.overall.last_step}.")
        if self.has_more_places:
            sentences.append(f"It was also found in at least {len(others) + 1:,} other places.")
        elif others:
            names = [_place_words(other, first.model) for other in others]
            sentences.append(f"It was also found at {listed(names, _NAMED_PLACES)}.")
        named = [] if self.has_more_places else others[:_NAMED_PLACES]
        linked = [
            one.address for one in named if one.address and _place_words(one, first.model) == one.address
        ]
        return attrs.evolve(first, message=" ".join(sentences), related=(*first.related, *linked))


@attrs.define
class FindingLog:
    """Folds the findings of a run, in bounded memory, so that one that repeats floods no output.

    A sink shows what `add` returns. The report and ``optap run`` show the `summary` at the end.
    """

    groups: list[FindingGroup] = attrs.Factory(list)
    _by_wording: dict[_Kind, dict[str, FindingGroup]] = attrs.Factory(dict)
    _left_out: collections.Counter[str] = attrs.Factory(collections.Counter)
    _kinds_of_level: collections.Counter[str] = attrs.Factory(collections.Counter)

    def add(self, finding: Finding) -> Finding | None:
        """Take a finding, and return what a live output should say of it, if anything.

        That is the finding itself at the first three places of its group, and a reminder when the
        group has come on 10, 100, 1,000 and so on steps.
        """
        key = finding.feature, finding.kind, finding.level
        if key not in self._by_wording:
            if self._kinds_of_level[finding.level] >= _MOST_KINDS:
                self._left_out[finding.level] += 1
                return self._overflow(finding.level) if self._left_out[finding.level] == 1 else None
            self._kinds_of_level[finding.level] += 1
            self._by_wording[key] = {}
        group = self._group_of(finding, self._by_wording[key])
        place = finding.model, finding.address, finding.parameter
        is_further_step = group.overall.add(finding.step)
        if place in group.places:
            group.places[place].add(finding.step)
        elif len(group.places) >= _MOST_PLACES:
            group.has_more_places = True
        else:
            group.places[place] = Repeats(finding)
            if len(group.places) <= _ANNOUNCED_PLACES:
                return finding
        steps = group.overall.steps
        is_power_of_ten = str(steps).rstrip("0") == "1"
        return group.summary() if is_further_step and is_power_of_ten else None

    def _group_of(self, finding: Finding, groups: dict[str, FindingGroup]) -> FindingGroup:
        """Its group among those of its kind. At the limit, the last one takes all further wordings."""
        wording = _wording(finding)
        if wording in groups:
            return groups[wording]
        if len(groups) < _MOST_WORDINGS:
            group = groups[wording] = FindingGroup(Repeats(finding))
            self.groups.append(group)
        else:
            group = next(reversed(groups.values()))
            group.has_other_wordings = True
        return group

    def news(self, records: Iterable[Mapping[str, Any]]) -> tuple[list[Finding], list[Mapping[str, Any]]]:
        """For a sink: the findings to show now, and the records that hold more than a finding."""
        shown, others = [], []
        for record in records:
            finding = Finding.from_record(record)
            if finding is not None and (new := self.add(finding)):
                shown.append(new)
            if finding is None or has_other_values(record):
                others.append(record)
        return in_order(shown), others

    def summary(self) -> list[Finding]:
        """One finding for each group, in order of level."""
        summaries = [group.summary() for group in self.groups]
        return in_order([*summaries, *map(self._overflow, self._left_out)])

    def _overflow(self, level: Any) -> Finding:
        return Finding(
            "too_many_kinds",
            f"There are more than {count(_MOST_KINDS, 'kind')} of finding at this level. "
            "The further ones are in the records only.",
            level=level,
        )


def has_other_values(record: Mapping[str, Any]) -> bool:
    """Whether a finding's record has values beside the finding, which show as those of any record do."""
    return not record["values"].keys() <= attrs.fields_dict(Finding).keys()


def _wording(finding: Finding) -> str:
    """Its message without the numbers and the names of its place, which differ between repeats."""
    message = finding.message
    for name in filter(None, (finding.address, *finding.related, finding.parameter, finding.model)):
        message = message.replace(name, "")
    return _NUMBER.sub("", message)


def _place_words(finding: Finding, usual_model: str | None) -> str:
    place = finding.parameter or finding.address or "no operator"
    return place if finding.model in (None, usual_model) else f"{place} in {finding.model}"


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Faults first. Those of one level keep their order."""
    return sorted(findings, key=lambda finding: LEVELS.index(finding.level))


def finding_lines(finding: Finding) -> list[str]:
    """Plain text: the place and the message, and then the source line and the advice where there are any."""
    level = f"{finding.level}: " if finding.level in _COLOURS else ""
    source = finding.source and f"at {finding.source}"
    advice = finding.advice and f"Next: {finding.advice}"
    return [printable(line) for line in (f"{level}{finding}", source, advice) if line]


def print_findings(findings: Iterable[Finding], *, stderr: bool = False, width: int | None = None) -> None:
    """Print findings as a list. Without a `width`, no line is wrapped, so that grep finds whole sentences."""
    for finding in findings:
        for number, line in enumerate(finding_lines(finding)):
            indent = "  " if number else "- "
            if width is None:
                text = indent + line
            else:
                text = click.wrap_text(line, width, initial_indent=indent, subsequent_indent="  ")
            click.secho(text, err=stderr, fg=None if number else _COLOURS.get(finding.level))
