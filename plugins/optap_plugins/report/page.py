"""From a `ReportData` to one HTML page."""

import base64
import functools
import hashlib
import importlib.util
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import attrs
import jinja2
import markupsafe
import yaml

import optap
from optap.features import to_json
from optap.provisional import RangeSet
from optap_plugins.report.data import ReportData
from optap_plugins.report.formats import format_ranges
from optap_plugins.report.packing import compressed, pack
from optap_plugins.report.runs import Link, Run
from optap_plugins.report.tables import MOST_POINTS, RecordTable, as_text
from optap_plugins.terminal import printable
from optap_plugins.wording import count

SIGNATURE = '<meta name="generator" content="optap report">'
_MOST_BYTES = 9_500_000
_FEWEST_POINTS = 50_000
_SCRIPTS = (
    "data",
    "view",
    "plots",
    "keyboard",
    "heatmap",
    "tree",
    "histogram",
    "operator",
    "sections",
    "main",
)


def render(data: ReportData, title: str) -> str:
    """The page, thinned further until it fits its size."""
    facts = compressed(to_json(_facts(data)).encode())
    plotly, plotly_hash = _plotly()
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    budget = MOST_POINTS
    while True:
        packed = bytearray()
        tables = [_table(table, data, packed) for table in data.tables.all]
        blobs = {"facts": facts, "tables": compressed(to_json(tables).encode()), "plotly": plotly}
        blobs["points"] = compressed(bytes(packed))
        size, points = sum(map(len, blobs.values())), sum(c.size for _, _, c in data.tables.columns())
        if size <= _MOST_BYTES or min(budget, points) <= _FEWEST_POINTS:
            break
        fraction = 1 - (size - _MOST_BYTES) / len(blobs["points"])
        budget = max(_FEWEST_POINTS, int(0.95 * fraction * min(budget, points)))
        data.tables.thin(budget)
    return _template().render(
        title=title,
        signature=markupsafe.Markup(SIGNATURE),
        data=data,
        runs=[_about(run) for run in data.runs],
        notes=list(_notes(data)),
        style=markupsafe.Markup(_asset("page.css")),
        script=markupsafe.Markup(script),
        hashes=[_hash(script.encode()), plotly_hash],
        blobs={name: markupsafe.Markup(blob) for name, blob in blobs.items()},
    )


def _facts(data: ReportData) -> dict[str, Any]:
    """All that the script needs beside the tables."""
    sources: dict[tuple[str, str], int] = {}
    operators = []
    for operator in data.labels.operators.all:
        source = sources.setdefault(operator.source_and_code(), len(sources))
        operators.append([printable(operator.model), printable(operator.address), source])
    # The page opens on a fault, or else on plain statistics, which have the most steps and the histograms.
    shown = min(
        (one for one in data.findings if one.view),
        key=lambda one: (one.finding.level != "fault", not str(one.finding.statistic).startswith("amax")),
        default=None,
    )
    first = shown or next((one for one in data.findings if one.link), None)
    start = {}
    if first is not None and first.link is not None:
        start = {
            "operator": first.link.operator,
            "run": printable(first.run.name),
            "step": first.finding.step,
        }
    return {
        "runs": [printable(run.name) for run in data.runs],
        "runs_with_findings": list(dict.fromkeys(printable(one.run.name) for one in data.findings)),
        "gaps": [_gaps(run) for run in data.runs],
        "operators": operators,
        "sources": list(sources),
        "variants": list(map(str, data.labels.variants)),
        "histograms": data.tables.histograms.data(),
        "lacks_histograms": bool(data.tables.histograms.left_out),
        "formats": format_ranges(data.runs),
        "sections": [card.script_data for card in data.cards],
        "start": {"view": shown and shown.view, **start},
    }


def _table(table: RecordTable, data: ReportData, packed: bytearray) -> dict[str, Any]:
    of_feature = [
        other for other in data.tables.all if other.run is table.run and other.feature == table.feature
    ]
    has_entries = len({other.entry for other in of_feature}) > 1
    return {
        "run": printable(table.run.name),
        "feature": printable(table.feature + f" (entry {table.entry})" * has_entries),
        "dtypes": table.dtypes,
        "tensor": printable(" in ".join(filter(None, (table.tensor, table.gemm)))),
        "columns": [
            {"name": name, "grid": attrs.asdict(column.grid), **pack(column.points, packed)}
            for name, column in table.columns.items()
        ],
        "texts": {
            operator: [
                [name, step, variant, as_text(value)] for name, (step, variant, value) in texts.items()
            ]
            for operator, texts in table.texts.items()
        },
    }


def _gaps(run: Run) -> str:
    """The steps that a run has lost records of, which its charts would else pass over in silence."""
    steps = RangeSet(part for gap in run.coverage.losses for part in gap.steps.ranges)
    return steps.named("step") if steps else ""


def _about(run: Run) -> dict[str, Any]:
    manifest = run.folder.manifest
    versions = manifest.get("versions")
    return {
        "name": run.name,
        "records": run.records,
        "steps": run.steps,
        "started": str(manifest.get("started", "")).replace("T", " ").replace("+00:00", " UTC"),
        "versions": ", ".join(f"{k} {v}" for k, v in versions.items()) if isinstance(versions, dict) else "",
        "config": yaml.safe_dump(manifest["config"], sort_keys=False, default_flow_style=None)
        if run.entries
        else "",
    }


def _notes(data: ReportData) -> Iterator[str]:
    """All that the page leaves out."""
    tables, chosen = data.tables, data.filter
    if data.filtered_out:
        limits = [f"for {', '.join(chosen.selector.select)}"] if chosen.selector else []
        limits += [f"from step {chosen.start}"] * (chosen.start is not None)
        limits += [f"up to step {chosen.stop}"] * (chosen.stop is not None)
        left_out = count(data.filtered_out, "record")
        yield f"Statistics are shown {' '.join(limits)} only, which leaves out {left_out}."
    if data.malformed:
        yield f"Left out: {count(data.malformed, 'line')} without the form of a record."
    for feature, number in (+data.unknown).items():
        yield f"Not judged: {count(number, 'record')} of {feature} in an unknown form, shown as plain values."
    for feature in dict.fromkeys(table.feature for table in tables.all if table.too_many_names):
        yield f"{feature} has more names of values than a page can hold. The first are shown."
    if tables.histograms.left_out:
        yield "Some operators' histograms did not fit the page. --select makes room for them."
    if tables.too_many_texts:
        yield "Some operators' values that are no numbers did not fit the page. --select makes room for them."


def _asset(name: str) -> str:
    return resources.files("optap_plugins.report").joinpath("assets", name).read_text(encoding="utf-8")


def _hash(script: bytes) -> str:
    return base64.b64encode(hashlib.sha256(script).digest()).decode("ascii")


@functools.cache
def _plotly() -> tuple[str, str]:
    """plotly.js from the installed package, compressed, and its hash."""
    if importlib.util.find_spec("plotly") is None:
        raise optap.OptapError("A report needs plotly, which is not installed: pip install plotly")
    from plotly.offline import get_plotlyjs

    script = get_plotlyjs().encode()
    return compressed(script), _hash(script)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"counted": count, "printable": printable, "short": _short}
    environment.tests["link"] = lambda word: isinstance(word, Link)
    return environment.from_string(_asset("page.html.jinja"))


def _short(source: str) -> str:
    return Path(source).name
