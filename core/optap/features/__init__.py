"""The feature protocol, configs and records."""

from optap._torch import version_of
from optap.features._config import Config
from optap.features._config_dialects import ConfigDialect
from optap.features._config_reader import load_config
from optap.features._config_schema import config_schema
from optap.features._feature_tap import FeatureTap
from optap.features._json import to_json
from optap.features._recorder import Sink
from optap.features._run_folder import RunFolder
from optap.features._shards import Shard, local_part
from optap.features._site import GEMMS, TENSORS, Answer, Feature, Partial, Site

__all__ = [
    "GEMMS",
    "TENSORS",
    "Answer",
    "Config",
    "ConfigDialect",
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
