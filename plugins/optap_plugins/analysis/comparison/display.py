"""A comparison for people: as text, and as HTML for notebooks."""

import html
import textwrap
from collections.abc import Sequence

from optap_plugins.analysis.comparison.distance import Distance
from optap_plugins.analysis.comparison.rows import ComparisonData, Repair, Row, Unpaired
from optap_plugins.terminal import printable

COLUMNS = ("operator", "dtype", "status", "own", "explained", "rel L2", "max abs", "cosine")
_LEFT = 3
_SHOWN = 8


def _label(call: Row | Unpaired) -> str:
    visit = f"@{call.visit}" if call.visit else ""
    when = [f"forward {call.forward}"] if isinstance(call, Row) and call.forward else []
    when += ["backward"] if isinstance(call, Row) and call.phase == "backward" else []
    return f"{call.address}{visit} ({', '.join(when)})" if when else f"{call.address}{visit}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def _is_float(row: Row) -> bool:
    return "float" in row.dtype or "complex" in row.dtype


def _size(row: Row, error: Distance | None) -> str:
    if error is not None and error.mismatches and not _is_float(row):
        return f"{error.mismatches:,} differ"
    return _number(error.rel_l2 if error else None)


def cells(row: Row) -> list[str]:
    error = row.error
    return [
        _label(row),
        row.dtype,
        row.reason or row.status,
        _size(row, row.own),
        _number(row.explained if _is_float(row) else None),
        _size(row, error),
        _number(error.max_abs if error else None),
        "-" if error is None else f"{error.cosine:.6f}",
    ]


def _figure(value: float) -> str:
    return f"{value:.2g}" if value == 0 or 1e-3 <= value < 100 else f"{value:.1e}"


def headline(result: ComparisonData) -> str:
    if suspects := result.suspects:
        return f"Culprit: {_label(suspects[0])}"
    if result.hidden and result.gradients and all(it and not it.max_abs for it in result.outputs.values()):
        return "The gradients differ by more than rounding, and no operator that was seen explains it."
    if result.hidden:
        return "No culprit, but the results differ by more than the operators that were seen explain."
    if result.unknown is not None:
        return f"No verdict. {result.unknown}"
    what = "the results and the gradients" if result.gradients else "the results"
    checked = sum(row.status == "ok" for row in result.rows)
    if result.outcome == "equal":
        if checked and all(row.error is not None and not row.error.max_abs for row in result.rows):
            return (
                f"No culprit: all {len(result.rows):,} rows are equal, and so are {what} of an ordinary run."
            )
        return f"No culprit: {what} of an ordinary run are equal."
    if result.passed_over:
        return f"No culprit in {checked:,} rows, apart from what select, exclude or tolerance lets pass."
    rows = (
        f"and each of the {checked:,} rows checked alone"
        if checked
        else "but no operator was checked by itself"
    )
    return f"No culprit: rounding explains the error of {what}, {rows}."


def repair_sentence(repair: Repair, confirmed: bool | None) -> str:
    others = f" and {repair.others:,} {'like it' if repair.alike else 'more'}" if repair.others else ""
    error = "the error" if not repair.of.startswith("the gradient") else f"the error of {repair.of}"
    start, before, after = (
        f"With this operator{others} repaired, {error}",
        _figure(repair.before),
        _figure(repair.after),
    )
    if confirmed:
        return f"{start} falls from {before} to {after}."
    return f"{start} goes from {before} to {after}, so this example does not confirm that it does harm."


def _finding(result: ComparisonData) -> list[str]:
    if not (suspects := result.suspects):
        return []
    row = suspects[0]
    lines = [f"at {row.source}"] if row.source else []
    lines.append(row.detail or "")
    evidence = []
    if row.own is not None and row.own.max_abs and row.explained and _is_float(row) and row.reason != "bits":
        own = f"Its own error is {row.own.rel_l2:.1e}"
        if row.own.rel_l2 > row.explained:
            evidence.append(f"{own}, where rounding explains {row.explained:.1e}.")
        else:
            evidence.append(f"{own} over the whole tensor, and up to {row.own.max_abs:.1e} in an element.")
    if result.repair is not None:
        evidence.append(repair_sentence(result.repair, result.confirmed))
    return [*lines, *([" ".join(evidence)] if evidence else []), f"Next: {row.advice}"]


def _facts(result: ComparisonData) -> list[str]:
    lines = [f"Reference: {result.reference}. Candidate: {result.candidate}."]
    ranked = sorted(result.outputs.items(), key=lambda item: -item[1].rel_l2 if item[1] else -float("inf"))
    for name, error in ranked[:3]:
        figures = "the shapes differ"
        if error is not None:
            figures = (
                f"rel L2 {_number(error.rel_l2)}, max abs {_number(error.max_abs)}, cosine {error.cosine:.6f}"
            )
        lines.append(f"Result {name}: {figures}.")
    if any(result.gradients.values()):
        name, furthest = max(result.gradients.items(), key=lambda item: item[1])
        lines.append(
            f"Gradients: {len(result.gradients):,} compared, {name} furthest at rel L2 {_number(furthest)}."
        )
    if result.shares:
        shown = [f"{address} {share:.0%}" for address, share in result.shares[:3] if share >= 0.005]
        lines.append(f"Largest shares of the error: {', '.join(shown) or 'all under 1%'}.")
    for side, calls in (("reference", result.only_reference), ("candidate", result.only_candidate)):
        if calls:
            more = f" and {len(calls) - 3:,} more" if len(calls) > 3 else ""
            lines.append(f"Only in the {side}: {', '.join(map(_label, calls[:3]))}{more}.")
    return lines + [f"Note: {note}" for note in result.notes]


def highlights(result: ComparisonData) -> tuple[str, list[Row]]:
    """The suspects, or else the rows in which rounding costs most."""
    if suspects := result.suspects:
        more = f", the first {_SHOWN} of {len(suspects):,}" if len(suspects) > _SHOWN else ""
        return f"Suspects{more}", suspects[:_SHOWN]
    rounded = [row for row in result.rows if row.own is not None and row.own.rel_l2 and _is_float(row)]
    if not any(row.error and row.error.max_abs for row in result.rows):
        rounded = []
    return "Largest own errors", sorted(rounded, key=lambda row: -row.own.rel_l2 if row.own else 0)[:5]


def as_text(result: ComparisonData, *, every_row: bool = False) -> str:
    title, rows = ("All rows", result.rows) if every_row else highlights(result)
    lines = [headline(result), *(f"  {line}" for line in _finding(result)), ""]
    for fact in _facts(result):
        lines += textwrap.wrap(
            fact, 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    if rows:
        table = [list(COLUMNS), *([printable(cell) for cell in cells(row)] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", f"{title}:"]
        for line in table:
            pairs = enumerate(zip(line, widths, strict=True))
            lines.append(
                "  ".join(it.ljust(width) if at < _LEFT else it.rjust(width) for at, (it, width) in pairs)
            )
    return "\n".join(map(printable, lines))


def _html_table(rows: Sequence[Row]) -> str:
    def line(tag: str, texts: Sequence[str], row: Row | None = None) -> str:
        mark = ' style="background:rgba(220,50,47,.18)"' if row and row.status == "suspect" else ""
        hint = html.escape(" ".join(filter(None, (row.source, row.detail)))) if row else ""
        inner = "".join(
            f'<{tag} style="text-align:{"left" if at < _LEFT else "right"}">{html.escape(text)}</{tag}>'
            for at, text in enumerate(texts)
        )
        return f'<tr title="{hint}"{mark}>{inner}</tr>'

    body = "".join(line("td", cells(row), row) for row in rows)
    return f"<table><thead>{line('th', COLUMNS)}</thead><tbody>{body}</tbody></table>"


def as_html(result: ComparisonData) -> str:
    title, rows = highlights(result)
    parts = [f"<p><strong>{html.escape(headline(result))}</strong></p>"]
    parts += [
        f"<p>{'<br>'.join(map(html.escape, it))}</p>" for it in (_finding(result), _facts(result)) if it
    ]
    if rows:
        parts += [f"<p>{title}:</p>", _html_table(rows)]
    shown = result.rows[:2000]  # a notebook stores what it shows
    count = f"All {len(shown):,}" if len(shown) == len(result.rows) else f"The first {len(shown):,}"
    parts.append(f"<details><summary>{count} rows</summary>{_html_table(shown)}</details>")
    return f"<div>{''.join(parts)}</div>"
