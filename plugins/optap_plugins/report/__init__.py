"""Runs as one self-contained HTML page."""

from optap_plugins.report.main import Report, report

__all__ = [
    "Report",
    "report",
]
