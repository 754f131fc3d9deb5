"""The ``tensorboard`` sink."""

import re
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

import optap
from optap.features import RunFolder, to_json
from optap_plugins.provisional import FindingLog, finding_lines

Value = summary_pb2.Summary.Value

_EXPONENT = re.compile(r"-?\d{1,4}")


def _tag(record: Mapping[str, Any]) -> str:
    """TensorBoard groups by the part before the first slash, which is the module."""
    address = record.get("address") or "(run)"
    address = f"(root){address}" if address.startswith("/") else address

    def part(form: str, key: str) -> str:
        return "" if record.get(key) is None else form.format(record[key])

    return (
        f"{part('{}:', 'model')}{address}{part('@{}', 'visit')}"
        f"{part('/{}', 'tensor')}{part('[{}]', 'output')}{part('.{}', 'gemm')}{part('.partial', 'partial')}"
        f"{part('/{}', 'feature')}{part('.{}', 'entry')}{part('/rank{}', 'rank')}"
    )


def _histogram(tag: str, counts: Mapping[int, float]) -> Any:
    """The axis is log2 of the magnitude, where the bins are equally wide."""
    low, high = min(counts), max(counts) + 1
    histogram = summary_pb2.HistogramProto(
        min=low,
        max=high,
        num=sum(counts.values()),
        sum=sum((exponent + 0.5) * count for exponent, count in counts.items()),
        sum_squares=sum((exponent + 0.5) ** 2 * count for exponent, count in counts.items()),
        bucket_limit=range(low + 1, high + 1),
        bucket=[counts.get(exponent, 0) for exponent in range(low, high)],
    )
    return Value(tag=tag, histo=histogram)


def _text(tag: str, text: str) -> Any:
    # TensorBoard renders Markdown, and leaves an indented block as it is.
    block = textwrap.indent(text, "    ").encode(errors="backslashreplace")
    metadata = summary_pb2.SummaryMetadata(plugin_data={"plugin_name": "text"})
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[block])
    return Value(tag=tag, metadata=metadata, tensor=tensor)


def _values(prefix: str, values: Mapping[str, Any]) -> Iterator[Any]:
    for name, value in values.items():
        tag = f"{prefix}/{name}"
        if isinstance(value, int | float):
            yield Value(tag=tag, simple_value=float(value))
        elif not isinstance(value, Mapping):
            if value is not None:
                yield _text(tag, value if isinstance(value, str) else to_json(value))
        elif name == "histogram" and value and all(_EXPONENT.fullmatch(str(key)) for key in value):
            yield _histogram(tag, {int(key): count for key, count in value.items()})
        else:
            yield from _values(tag, value)


def _finding_texts(findings: Sequence[optap.Finding]) -> list[Any]:
    """One text for each level and kind, since TensorBoard keeps one value of a tag for a step."""
    lines: dict[str, list[str]] = {}
    for finding in findings:
        lines.setdefault(f"findings/{finding.level}/{finding.kind}", []).extend(finding_lines(finding))
    return [_text(tag, "\n".join(text)) for tag, text in lines.items()]


def _steps_in(path: Path) -> Iterator[int]:
    """The steps of an event file's whole summaries. TensorBoard's own reader checks each in pure Python."""
    with path.open("rb") as file:
        size = path.stat().st_size
        # An event has its length, a checksum of that, its data, and a checksum of that.
        while (
            len(head := file.read(12)) == 12
            and (length := int.from_bytes(head[:8], "little")) + 4 <= size - file.tell()
        ):
            try:
                event = event_pb2.Event.FromString(file.read(length + 4)[:length])
            except DecodeError:
                return  # TensorBoard reads no further either
            if event.HasField("summary"):
                yield event.step


@attrs.define(kw_only=True)
class TensorBoard:
    """Writes event files: numbers as scalars, ``histogram`` as a histogram, and the rest as text.

    A finding is a text under ``findings/`` when it is new.

    Options:
        path: the log folder; a relative path starts at the run folder, if there is one.
    """

    path: Path = Path("tensorboard")
    _writer: Any = attrs.field(init=False, default=None, repr=False)
    _findings: FindingLog = attrs.field(init=False, factory=FindingLog, repr=False)

    def open(self, *, folder: Path | None, resume: bool) -> None:
        self.path = (folder or Path.cwd()) / self.path.expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise optap.ConfigError(f"{self.path} is a file. Give the path of a folder.")

    def reconcile(self, run: RunFolder) -> None:
        """Write the steps that the run folder has and the event files lack."""
        held = {step for file in self.path.glob("events.out.tfevents.*.optap") for step in _steps_in(file)}
        recorded = run.by_step()
        for step in recorded:
            if step not in held:
                self.write(step, recorded[step])

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        if self._writer is None:
            self._writer = EventFileWriter(str(self.path), filename_suffix=".optap")
        findings, others = self._findings.news(records)
        values = [value for record in others for value in _values(_tag(record), record.get("values", {}))]
        values += _finding_texts(findings)
        summary = summary_pb2.Summary(value=values)
        self._writer.add_event(event_pb2.Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
