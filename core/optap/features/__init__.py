"""The feature protocol, configs and records."""

from optap._pickles import moved_classes
from optap._torch import version_of
from optap.features._feature_tap import FeatureTap
from optap.features._json import to_json
from optap.features._protocol import Answer, Feature
from optap.features._site import GEMMS, PARAMETER_TENSORS, TENSORS, Site
from optap.features.config._config import Config
from optap.features.config._dialects import ConfigDialect
from optap.features.config._reader import load_config
from optap.features.config._schema import config_schema
from optap.features.results._shards import Shard, local_part
from optap.features.results._step_results import Partial
from optap.features.run_folder._coverage import Coverage
from optap.features.run_folder._run_folder import RunFolder
from optap.features.run_folder._sink import Sink

__all__ = [
    "GEMMS",
    "PARAMETER_TENSORS",
    "TENSORS",
    "Answer",
    "Config",
    "ConfigDialect",
    "Coverage",
    "Feature",
    "FeatureTap",
    "Partial",
    "RunFolder",
    "Shard",
    "Sink",
    "Site",
    "config_schema",
    "load_config",
    "local_part",
    "to_json",
    "version_of",
]

moved_classes(
    "optap.features._config",
    Config="optap.features:Config",
    Entry="optap.features.config._config:Entry",
    Use="optap.features.config._config:PluginSpec",
)
moved_classes(
    "optap.features._config_places",
    Places="optap.features.config._source_map:SourceMap",
    _UnusableName="optap.features.config._source_map:_UnusableName",
)
moved_classes("optap.features._recorder", Sink="optap.features:Sink")
moved_classes("optap.features._records", read_records="optap:read_records")
moved_classes("optap.features._run_folder", RunFolder="optap.features:RunFolder")
moved_classes("optap.features._schedule", Schedule="optap.features.config._schedule:Schedule")
moved_classes("optap.features._shards", Shard="optap.features:Shard")
