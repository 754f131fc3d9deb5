"""The records of ``tune``."""

from typing import Any, NamedTuple

import attrs

from optap_plugins.analysis.tuning.plan import CONFIG_FILE, metric_words
from optap_plugins.report.findings import Finding, Level, Mention, Names, optional_number
from optap_plugins.report.runs import Run
from optap_plugins.report.tables import Row

_MOST_NAMED = 8
_MOST_BARS = 14
_MOST_POINTS = 20_000


class _Ranked(NamedTuple):
    operator: int
    score: float | None
    format: str | None
    method: str
    why: str


class _Verdict(NamedTuple):
    text: str
    metric: str
    score_metric: str
    formats: list[str]
    budget: float | None
    holdout: float | None
    met: bool | None
    holdout_met: bool | None


@attrs.define
class Tune:
    run: Run
    names: Names
    _ranking: list[_Ranked] = attrs.Factory(list)
    _curve: list[dict[str, Any]] = attrs.Factory(list)
    _verdict: _Verdict | None = None

    def add(self, row: Row) -> None:
        values = row.values
        if values["kind"] == "verdict":
            self._verdict = _Verdict(
                text=str(values["verdict"]),
                metric=metric_words(str(values["metric"])),
                score_metric=metric_words(str(values["score_metric"])),
                formats=[str(values["formats"][0]), *map(str, values["formats"][1:])],
                budget=optional_number(values["budget"]),
                holdout=optional_number(values["holdout"]),
                met=values["met"],
                holdout_met=values["holdout_met"],
            )
        elif values["kind"] == "curve":
            point = {name: optional_number(values[name]) for name in ("kept", "bits", "estimate", "measured")}
            self._curve.append({**point, "chosen": bool(values["chosen"])})
        else:
            plan = None if values["format"] is None else str(values["format"])
            score, method, why = optional_number(values["score"]), str(values["method"]), str(values["why"])
            self._ranking.append(_Ranked(row.operator, score, plan, method, why))
            self.names.operators.note_source(self.run, row.operator, values.get("source"))

    def findings(self) -> list[Finding]:
        if (verdict := self._verdict) is None:
            return []
        kept = [self.names.mention(one.operator) for one in self._ranking if one.format is None]
        words: list[str | Mention] = []
        if verdict.met and kept:
            words.append("Keep ")
            more = [f"{len(kept) - _MOST_NAMED:,} more"] * (len(kept) > _MOST_NAMED)
            named: list[str | Mention] = [*kept[:_MOST_NAMED], *more]
            for place, name in enumerate(named):
                words += ["" if not place else " and " if place == len(named) - 1 else ", ", name]
            words.append(" in high precision. ")
        elif self._ranking:
            worst = self._ranking[0]
            mention = self.names.mention(worst.operator)
            words += [f"{verdict.formats[0]} does the most harm at ", mention, f" ({worst.why}). "]
        falls_short = verdict.met is False or verdict.holdout_met is False
        level: Level = "warning" if falls_short else "note" if verdict.met is None else "fine"
        title = "Most harmed" if not verdict.met else "Operators to keep" if kept else "Precision plan"
        advice = f"{self.run.name}/{CONFIG_FILE} is the config that does it." if verdict.met else ""
        return [Finding(level, title, self.run, (*words, verdict.text), advice)]

    def section(self) -> dict[str, Any] | None:
        if self._verdict is None:
            return None
        # Kept operators further down belong in view too: the estimate may have misjudged them.
        ranked = list(enumerate(self._ranking, start=1))
        shown = ranked[:_MOST_BARS] + [pair for pair in ranked[_MOST_BARS:] if pair[1].format is None]
        top = max((one.score for one in self._ranking if one.score and one.score < float("inf")), default=1)
        rows = [
            {**one._asdict(), "rank": rank, "operator": self.names.mention(one.operator)}
            | {"bar": round(100 * min(1, max(0, one.score or 0) / top), 1)}
            for rank, one in shown[: 5 * _MOST_BARS]
        ]
        chart = {
            **self._verdict._asdict(),
            "ranking": [one._asdict() for one in self._ranking[:_MOST_POINTS]],
            "curve": self._curve[:_MOST_POINTS],
        }
        return {"kind": "tune", "verdict": self._verdict, "rows": rows, "total": len(ranked), "chart": chart}
