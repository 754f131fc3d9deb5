"""Runs as one self-contained HTML page, and what a plugin needs to add a section to it."""

from optap_plugins.report.blocks import Bar, Chart, Mark, Operator, OperatorNote, Section, Series, Table, Text
from optap_plugins.report.main import Report, report
from optap_plugins.report.protocol import Column, ReportSection, RunData

__all__ = [
    "Bar",
    "Chart",
    "Column",
    "Mark",
    "Operator",
    "OperatorNote",
    "Report",
    "ReportSection",
    "RunData",
    "Section",
    "Series",
    "Table",
    "Text",
    "report",
]
