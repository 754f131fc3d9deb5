"""The run store that the core finds by its entry point."""

from optap_plugins.run_store.manifest import read_manifest
from optap_plugins.run_store.recorder import Recorder
from optap_plugins.run_store.records import read_records
from optap_plugins.run_store.stored_run import StoredRun, check_free


class JsonLinesStore:
    """Keeps a run as a manifest, a file of JSON lines and an index with their checksums."""

    read_manifest = staticmethod(read_manifest)
    check_free = staticmethod(check_free)
    create = staticmethod(StoredRun.create)
    open = staticmethod(StoredRun)
    recorder = staticmethod(Recorder)
    read_records = staticmethod(read_records)
