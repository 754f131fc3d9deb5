"""Findings on the page: their words with links to operators, and the card that lists the recorded ones."""

from collections.abc import Iterable
from typing import Any

import attrs

from optap import Finding
from optap.provisional import LEVELS, mentions
from optap_plugins.findings import FindingGroup, Repeats
from optap_plugins.report.blocks import Operator, OperatorNote, Section, Table
from optap_plugins.report.runs import Link, OperatorLabels, Run
from optap_plugins.report.tables import RecordTables
from optap_plugins.wording import count

_MOST_ROWS = 200


@attrs.frozen
class LinkedFinding:
    """A finding of one run as the head of the page shows it. `ReportData` makes these with `link_finding`."""

    finding: Finding
    run: Run
    words: list[str | Link]
    link: Link | None
    """To the operator that it is about."""
    view: tuple[int, str] | None
    """The table and the statistic that show it."""

    @property
    def title(self) -> str:
        return _title(self.finding)

    @property
    def text(self) -> str:
        return "".join(map(str, self.words))

    def naming_its_run(self) -> "LinkedFinding":
        """With a last sentence on the run, for outputs that have several runs and no tag to tell them by."""
        sentence = f" Run: {self.run.name}."
        finding = attrs.evolve(self.finding, message=self.finding.message + sentence)
        return attrs.evolve(self, finding=finding, words=[*self.words, sentence])


def link_finding(finding: Finding, run: Run, labels: OperatorLabels, tables: RecordTables) -> LinkedFinding:
    """Find its operators in its sentence, and the recorded numbers that it names."""
    links = {
        address: labels.link(
            run, finding.model, address, finding.source if address == finding.address else None
        )
        for address in filter(None, (finding.address, *finding.related))
    }
    # A link's label names the model, in a run that has several.
    is_model_known = links or labels.operators.is_only_model(run, finding.model)
    sentence = str(attrs.evolve(finding, model=None) if is_model_known else finding)
    parts = mentions(links).split(sentence) if links else [sentence]
    words = [links[part] if place % 2 else part for place, part in enumerate(parts)]
    link = next(iter(links.values()), None)
    if link is not None and finding.address and not finding.source:
        finding = attrs.evolve(finding, source=labels.operators.all[link.operator].sources.get(run))
    if labels.operators.is_only_model(run, finding.model):
        finding = attrs.evolve(finding, model=None)
    return LinkedFinding(finding, run, words, link, link and _view(finding, run, link.operator, tables))


def _view(finding: Finding, run: Run, operator: int, tables: RecordTables) -> tuple[int, str] | None:
    """Of the tables that have the finding's statistic for its operator, the one that fits it best."""
    fits = []
    for table, name, column in tables.columns():
        if table.run is run and name == finding.statistic and finding.tensor in (None, table.tensor):
            steps = column.points["step"][column.points["operator"] == operator]
            if len(steps):
                is_alike = table.feature == finding.feature, table.gemm == (finding.gemm or "")
                fits.append(((*is_alike, finding.step in steps), (table.number, name)))
    return max(fits, key=lambda fit: fit[0])[1] if fits else None


def recorded_section(groups: Iterable[FindingGroup]) -> Section | None:
    """Each place of each recorded finding, unless the head of the page names them all in full."""
    ordered = sorted(groups, key=lambda group: LEVELS.index(group.overall.first.level))
    if all(len(group.places) == 1 for group in ordered):
        return None
    places = [repeats for group in ordered for repeats in group.places.values()]
    shown = [
        one for group in ordered for one in list(group.places.values())[: _MOST_ROWS // len(ordered) + 1]
    ]
    is_cut = len(shown) < len(places) or any(group.has_more_places for group in ordered)
    table = Table(
        ["finding", "where", "first step", "steps", "first message"],
        [_row(repeats) for repeats in shown],
        levels=[repeats.first.level for repeats in shown],
        caption=f"The first {count(len(shown), 'place')}. The records have all." if is_cut else "",
    )
    notes = [
        OperatorNote(
            Operator(first.address, first.model), f"{_title(first)}, step {first.step}: {first.message}"
        )
        for first in (repeats.first for repeats in places)
        if first.address
    ]
    return Section("Recorded findings", [table], notes=notes)


def _row(repeats: Repeats) -> list[Any]:
    first = repeats.first
    where: list[str | Operator] = [Operator(first.address, first.model)] if first.address else []
    if first.parameter:
        where.append(f" {first.parameter}")
    return [_title(first), where, first.step, repeats.steps, first.message]


def _title(finding: Finding) -> str:
    words = finding.kind.replace("_", " ")
    return finding.title or words[0].upper() + words[1:]
