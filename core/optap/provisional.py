"""Helpers that optap's own plugins share with the core. Unlike the public names, they may change or go.

A third-party plugin that uses one should pin the version of optap.
"""

from optap._files import atomic_write
from optap._log import warn
from optap.features._ranks import has_process_group, launched_rank
from optap.features._reducer import Folder, RankTransport, Reducer
from optap.features._unused import UnusedEntryReport
from optap.features.config._formats import ConfigFormat
from optap.features.config._source_map import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, Keys, SourceMap
from optap.features.results._step_buffer import StepBuffer
from optap.features.results._step_results import StepResults
from optap.features.run_folder._recorder import RECENT, Recorder

__all__ = [
    "MAX_DEPTH",
    "MAX_VALUES",
    "RECENT",
    "TOO_DEEP",
    "TOO_MANY",
    "ConfigFormat",
    "Folder",
    "Keys",
    "RankTransport",
    "Recorder",
    "Reducer",
    "SourceMap",
    "StepBuffer",
    "StepResults",
    "UnusedEntryReport",
    "atomic_write",
    "has_process_group",
    "launched_rank",
    "warn",
]
