"""The feature protocol, configs and records."""

from optap.features._config import Config
from optap.features._config_dialects import ConfigDialect
from optap.features._config_reader import load_config
from optap.features._config_schema import config_schema
from optap.features._json import to_json
from optap.features._recorder import Sink
from optap.features._run_folder import RunFolder

__all__ = [
    "Config",
    "ConfigDialect",
    "RunFolder",
    "Sink",
    "config_schema",
    "load_config",
    "to_json",
]
