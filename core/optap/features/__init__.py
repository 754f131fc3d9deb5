"""The feature protocol, configs and records."""
