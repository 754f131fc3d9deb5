"""The ``structlog`` sink."""

import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
import structlog

from optap.features import to_json
from optap_plugins.findings import FindingLog

_LOG_LEVELS = {"fault": "error", "warning": "warning"}


@attrs.define(kw_only=True)
class Structlog:
    """Logs each record as one event, through the script's own structlog setup.

    Without such a setup the event goes, as JSON, to the stdlib logger; without a handler there, to stderr.
    A finding is an event ``finding`` when it is new: an error for a fault, and a warning for a warning.

    Options:
        logger: the name of the logger.
        level: the level of the other events.
    """

    logger: str = "optap.records"
    level: Literal["debug", "info", "warning", "error"] = "info"
    _findings: FindingLog = attrs.field(init=False, factory=FindingLog, repr=False)

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        # Looked up each time: under `optap run`, the script sets up its logging after the sink is made.
        logger = self._find_logger()
        findings, others = self._findings.news(records)
        log = getattr(logger, self.level)
        for record in others:
            log("record", **record)
        for finding in findings:
            getattr(logger, _LOG_LEVELS.get(finding.level, self.level))("finding", **finding.to_record())

    def _find_logger(self) -> Any:
        if structlog.is_configured():
            return structlog.get_logger(self.logger)
        logger = logging.getLogger(self.logger)
        return structlog.wrap_logger(
            logger if logger.hasHandlers() else structlog.PrintLogger(sys.stderr),
            processors=[lambda _logger, _level, event: to_json(event)],
        )
