"""From a `Reading` to one HTML page."""

import base64
import functools
import hashlib
import importlib.util
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import attrs
import jinja2
import markupsafe
import yaml

import optap
from optap.features import to_json
from optap_plugins.report.findings import Finding, Mention, count, figure
from optap_plugins.report.formats import format_ranges
from optap_plugins.report.packing import compressed, pack
from optap_plugins.report.reading import Reading
from optap_plugins.report.runs import Run
from optap_plugins.report.tables import MOST_POINTS, Table, as_text
from optap_plugins.terminal import printable

SIGNATURE = '<meta name="generator" content="optap report">'
_MOST_BYTES = 9_500_000
_FEWEST_POINTS = 50_000
_SCRIPTS = ("data", "plots", "heatmap", "tree", "histogram", "operator", "analyses", "main")


def render(reading: Reading, findings: Sequence[Finding], title: str) -> str:
    """The page, thinned further until it fits its size."""
    sections = [
        {**section, "run": run}
        for run, _, analysis in reading.analyses
        if (section := analysis.section()) is not None
    ]
    facts = compressed(to_json(_facts(reading, findings, sections)).encode())
    plotly, plotly_hash = _plotly()
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    budget = MOST_POINTS
    while True:
        packed = bytearray()
        tables = [_table(table, reading, packed) for table in reading.tables.all]
        blobs = {"facts": facts, "tables": compressed(to_json(tables).encode()), "plotly": plotly}
        blobs["points"] = compressed(bytes(packed))
        size, points = sum(map(len, blobs.values())), sum(c.size for _, _, c in reading.tables.columns())
        if size <= _MOST_BYTES or min(budget, points) <= _FEWEST_POINTS:
            break
        fraction = 1 - (size - _MOST_BYTES) / len(blobs["points"])
        budget = max(_FEWEST_POINTS, int(0.95 * fraction * min(budget, points)))
        reading.tables.thin(budget)
    return _template().render(
        title=title,
        signature=markupsafe.Markup(SIGNATURE),
        reading=reading,
        runs=[_about(run) for run in reading.runs],
        findings=findings,
        sections=sections,
        notes=list(_notes(reading)),
        style=markupsafe.Markup(_asset("page.css")),
        script=markupsafe.Markup(script),
        hashes=[_hash(script.encode()), plotly_hash],
        blobs={name: markupsafe.Markup(blob) for name, blob in blobs.items()},
    )


def _facts(reading: Reading, findings: Sequence[Finding], sections: list[dict[str, Any]]) -> dict[str, Any]:
    sources: dict[tuple[str, str], int] = {}
    operators = []
    for operator in reading.names.operators.all:
        source = sources.setdefault(operator.source_and_code(), len(sources))
        operators.append([printable(operator.model), printable(operator.address), source])
    # The page opens on a fault, or else on plain statistics, which have the most steps and the histograms.
    shown = min(
        (finding for finding in findings if finding.view),
        key=lambda finding: (finding.level != "fault", finding.view and finding.view[1] != "amax"),
        default=None,
    )
    named = next((finding for finding in findings if finding.mentions), None)
    first = shown or named
    return {
        "operators": operators,
        "sources": list(sources),
        "variants": list(map(str, reading.names.variants)),
        "histograms": reading.tables.histograms.data(),
        "formats": format_ranges(reading.runs),
        "sections": [{"kind": one["kind"], "run": one["run"].name, **one["chart"]} for one in sections],
        "start": {"view": shown and shown.view, "operator": first and first.mentions[0].operator},
    }


def _table(table: Table, reading: Reading, packed: bytearray) -> dict[str, Any]:
    twins = [
        other for other in reading.tables.all if other.run is table.run and other.feature == table.feature
    ]
    group = [table.run.name] * (len({other.run for other in reading.tables.all}) > 1) + [table.feature]
    if len({other.entry for other in twins}) > 1:
        group[-1] += f" (entry {table.entry})"
    return {
        "run": table.run.name,
        "group": printable(": ".join(group)),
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


def _about(run: Run) -> dict[str, Any]:
    manifest = run.folder.manifest
    versions = manifest.get("versions")
    return {
        "name": run.name,
        "records": run.records,
        "steps": run.folder.steps,
        "started": str(manifest.get("started", "")).replace("T", " ").replace("+00:00", " UTC"),
        "versions": ", ".join(f"{k} {v}" for k, v in versions.items()) if isinstance(versions, dict) else "",
        "config": yaml.safe_dump(manifest["config"], sort_keys=False, default_flow_style=None)
        if run.entries
        else "",
    }


def _notes(reading: Reading) -> Iterator[str]:
    """All that the page leaves out."""
    tables, window = reading.tables, reading.window
    if reading.outside:
        limits = [f"for {', '.join(window.selector.select)}"] if window.selector else []
        limits += [f"from step {window.start}"] * (window.start is not None)
        limits += [f"up to step {window.stop}"] * (window.stop is not None)
        left_out = count(reading.outside, "record")
        yield f"Statistics are shown {' '.join(limits)} only, which leaves out {left_out}."
    if reading.malformed:
        yield f"Left out: {count(reading.malformed, 'line')} without the form of a record."
    for feature, number in (+reading.unknown).items():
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
    environment.filters |= {"figure": figure, "counted": count, "printable": printable, "short": _short}
    environment.tests["mention"] = lambda word: isinstance(word, Mention)
    return environment.from_string(_asset("page.html.jinja"))


def _short(source: str) -> str:
    return Path(source).name
