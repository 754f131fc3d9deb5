"""Helpers that optap's own plugins share with the core. Unlike the public names, they may change or go.

A third-party plugin that uses one should pin the version of optap.
"""

import pkgutil
from typing import TYPE_CHECKING

from optap._devices import captures_noticed, is_capturing_graph, supports_dtype
from optap._finding import LEVELS, Level, mentions
from optap._gc import gc_paused
from optap._log import get_logger, warn
from optap._pickles import loads_old_fields, moved_classes
from optap._signals import is_failure
from optap._torch import is_transformed, own_tensors
from optap.features._active_feature import check_features
from optap.features._feature_tap import watch_unaddressed
from optap.features._json import from_json
from optap.features._ranks import has_process_group, launched_rank
from optap.features._reducer import RECENT, Folder, RankTransport, Reducer, ends_cleanly, warn_of_fork
from optap.features._tap import cut_short
from optap.features._unused import UnusedEntryReport
from optap.features.config._config import PluginSpec
from optap.features.config._formats import ConfigFormat
from optap.features.config._reader import ConfigSource
from optap.features.config._schedule import Schedule
from optap.features.config._source_map import (
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    TOO_MANY,
    Keys,
    SourceMap,
    located,
)
from optap.features.results._step_buffer import StepBuffer
from optap.features.results._step_results import StepResults, is_finding
from optap.features.run_folder._coverage import Cause, Gap
from optap.features.run_folder._range_set import RangeSet
from optap.features.run_folder._store import RunStore
from optap.plugins._catalog import distributions
from optap.plugins._loading import import_file
from optap.tracing._call import gemm_axes, mark_as_weight
from optap.tracing._index import module_paths
from optap.tracing._names import name_of
from optap.tracing._selectors import as_selector
from optap.tracing._state import is_untraced
from optap.tracing._tracer import newer_taps_only

if TYPE_CHECKING:
    from optap.runtime._convert import UnsupportedTypeError, find_value_type
    from optap.runtime._descriptor import QUANTIZATION_TENSORS, dense_strides, is_symbolic
    from optap.runtime._engine import OffloadEngine, OffloadRunner
    from optap.runtime._hadamard import hadamard_transform
    from optap.runtime._offloaded import compiled_call
    from optap.runtime._options import Options as OffloadOptions
else:
    _IN_RUNTIME = {
        "compiled_call": "_offloaded:compiled_call",
        "OffloadEngine": "_engine:OffloadEngine",
        "OffloadOptions": "_options:Options",
        "hadamard_transform": "_hadamard:hadamard_transform",
        "OffloadRunner": "_engine:OffloadRunner",
        "QUANTIZATION_TENSORS": "_descriptor:QUANTIZATION_TENSORS",
        "UnsupportedTypeError": "_convert:UnsupportedTypeError",
        "dense_strides": "_descriptor:dense_strides",
        "find_value_type": "_convert:find_value_type",
        "is_symbolic": "_descriptor:is_symbolic",
    }

    def __getattr__(name: str) -> object:
        """Most plugins need none of the runtime, which is therefore imported at its first use."""
        if name not in _IN_RUNTIME:
            raise AttributeError(f"module 'optap.provisional' has no attribute {name!r}")
        return pkgutil.resolve_name(f"optap.runtime.{_IN_RUNTIME[name]}")


__all__ = [
    "LEVELS",
    "MAX_DEPTH",
    "MAX_VALUES",
    "QUANTIZATION_TENSORS",
    "RECENT",
    "TOO_DEEP",
    "TOO_MANY",
    "Cause",
    "ConfigFormat",
    "ConfigSource",
    "Folder",
    "Gap",
    "Keys",
    "Level",
    "OffloadEngine",
    "OffloadOptions",
    "OffloadRunner",
    "PluginSpec",
    "RangeSet",
    "RankTransport",
    "Reducer",
    "RunStore",
    "Schedule",
    "SourceMap",
    "StepBuffer",
    "StepResults",
    "UnsupportedTypeError",
    "UnusedEntryReport",
    "as_selector",
    "captures_noticed",
    "check_features",
    "compiled_call",
    "cut_short",
    "dense_strides",
    "distributions",
    "ends_cleanly",
    "find_value_type",
    "from_json",
    "gc_paused",
    "gemm_axes",
    "get_logger",
    "hadamard_transform",
    "has_process_group",
    "import_file",
    "is_capturing_graph",
    "is_failure",
    "is_finding",
    "is_symbolic",
    "is_transformed",
    "is_untraced",
    "launched_rank",
    "loads_old_fields",
    "located",
    "mark_as_weight",
    "mentions",
    "module_paths",
    "moved_classes",
    "name_of",
    "newer_taps_only",
    "own_tensors",
    "supports_dtype",
    "warn",
    "warn_of_fork",
    "watch_unaddressed",
]
