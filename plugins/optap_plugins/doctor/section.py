"""The report section that gives doctor's all-clear. Its findings are recorded ones, which head the page."""

from collections.abc import Mapping
from typing import Any

import attrs

from optap import Finding
from optap_plugins.doctor.verdict import SUMMARY, Verdict

_MOST_FINDINGS = 10_000


@attrs.define
class DoctorSection:
    """Says in the report that doctor found nothing, and what that covers."""

    _findings: list[Finding] = attrs.field(init=False, factory=list)

    def add(self, record: Mapping[str, Any]) -> None:
        finding = Finding.from_record(record)
        if finding is not None and (len(self._findings) < _MOST_FINDINGS or finding.kind == SUMMARY):
            self._findings.append(finding)

    def findings(self) -> list[Finding]:
        has_ended = any(one.kind == SUMMARY for one in self._findings)
        verdict = Verdict.of(self._findings)
        if verdict.outcome == "findings":
            return []
        if verdict.outcome == "ok":
            message = " ".join(["doctor found nothing wrong.", *verdict.coverage()])
            return [Finding("healthy", message, level="fine", title="No finding")]
        doubts = verdict.doubts if has_ended else ["The run has not ended, and some checks judge only then."]
        message = " ".join(["doctor has found nothing, and cannot say that all is well.", *doubts])
        return [Finding("no_verdict", message, level="note")]
