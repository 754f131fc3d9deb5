"""A plan as a table, for a terminal or a notebook."""

import html
from collections.abc import Iterable
from pathlib import PurePath

from optap_plugins.analysis.tuning.plan_data import PlanData, metric_words, narrowest_words


def table(plan: PlanData, top: int) -> tuple[list[str], list[list[str]]]:
    """The columns and rows for the `top` operators, and for as many of those kept further down."""
    ranked = list(enumerate(plan.operators, start=1))
    shown = ranked[:top] + [pair for pair in ranked[top:] if pair[1].format is None][:top]
    harm = f"{metric_words(plan.score_metric)} in {narrowest_words(plan.formats, plan.target)}"
    rows = [
        [
            str(rank),
            operator.address,
            (operator.format or "keep") + ", smoothed" * operator.smoothed,
            f"{'~' if operator.method == 'estimated' else ''}{operator.score:.2g}",
            operator.why,
            PurePath(operator.source).name if operator.source else "",
        ]
        for rank, operator in shown
    ]
    return ["#", "operator", "plan", harm, "why", "source"], rows


def footnote(plan: PlanData, shown: int) -> str:
    return f"{shown} of {len(plan.operators)} operators. A score is for one alone; ~ marks an estimate."


def _row(cells: Iterable[str], tag: str) -> str:
    return (
        "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"
    )


def to_html(plan: PlanData) -> str:
    columns, rows = table(plan, 15)
    body = "".join(_row(row, "td") for row in rows)
    # The classes keep a notebook from reading dollar signs in a module's name as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(plan.verdict)}</p>'
        f"<table><thead>{_row(columns, 'th')}</thead><tbody>{body}</tbody></table>"
        f"<p><small>{html.escape(footnote(plan, len(rows)))}</small></p></div>"
    )
