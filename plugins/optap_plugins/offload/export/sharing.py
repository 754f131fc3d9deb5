"""Translations and executables, shared within the process for as long as somebody uses them."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from optap import OptapError, __version__
from optap.provisional import OffloadOptions, get_logger
from optap.runtime import BackendError, Computation, Descriptor, Executable
from optap_plugins.offload.export import cache
from optap_plugins.offload.export.fingerprint import class_digest, digest, settings
from optap_plugins.offload.export.formulas import Formulas


@attrs.frozen(eq=False)
class Translation:
    """What a backend's ``translate`` made of an exported program, and the shapes for which it is right.

    `translation` makes it, and each `Compilation` that uses it keeps it alive.
    """

    key: str
    formulas: Formulas
    content: bytes


@attrs.frozen(eq=False)
class SharedExecutable:
    """Holds a backend's executable, which is closed when the last compilation lets go of this holder."""

    executable: Executable


@attrs.frozen
class _Key:
    """What two compilations must agree on to share an executable. A backend need not be hashable."""

    digest: str
    backend: Any = attrs.field(hash=False)


# torch's exporters keep their state in globals, so one export runs at a time.
_lock = threading.RLock()
_translations: weakref.WeakValueDictionary[str, Translation] = weakref.WeakValueDictionary()
_compiled: weakref.WeakValueDictionary[_Key, SharedExecutable] = weakref.WeakValueDictionary()


def backend_error(options: OffloadOptions, action: str, error: Exception) -> BackendError:
    return BackendError(f"{options.backend_name} failed to {action}: {str(error).strip() or repr(error)}")


@contextlib.contextmanager
def as_backend_errors(options: OffloadOptions, action: str) -> Iterator[None]:
    """Raise a backend's own exceptions as `BackendError`."""
    try:
        yield
    except OptapError:
        raise
    except Exception as error:
        raise backend_error(options, action, error) from error


def _options_of(backend: Any) -> object:
    fields = attrs.asdict(backend, recurse=False) if attrs.has(type(backend)) else {}
    return settings(fields | getattr(backend, "__dict__", {}))


def translation(
    options: OffloadOptions, source: str, export: Callable[[], tuple[torch.export.ExportedProgram, Formulas]]
) -> Translation:
    """The backend's translation of what `source` identifies: from this process, the disk or `export`."""
    backend: Any = options.backend
    translator = getattr(backend, "translation_key", None)
    if translator is None:
        translator = class_digest([type(backend)]), _options_of(backend)
    key = digest(source, translator, __version__, str(torch.__version__))
    with _lock:
        found = _translations.get(key)
        stored = cache.load(options.cache, key) if options.cache else None
        if found is None and stored:
            found = Translation(key, *stored)
        if found is None:
            get_logger("optap.runtime").info("exporting", backend=options.backend_name)
            program, formulas = export()
            with as_backend_errors(options, "translate the module"):
                found = Translation(key, formulas, backend.translate(program))
        if options.cache and not stored:
            cache.store(options.cache, key, found.formulas, found.content)
        _translations[key] = found
        return found


def compiled(
    options: OffloadOptions, source: str, computation: Computation, weights: Sequence[Descriptor]
) -> SharedExecutable:
    """The executable for what `source` identifies: one that is in use already, or else a new one."""
    key = _Key(digest(source, _options_of(options.backend)), options.backend)
    with _lock:
        found = _compiled.get(key)
        if found is None:
            with as_backend_errors(options, "compile the module"):
                found = SharedExecutable(options.backend.compile(computation, weights))
            if close := getattr(found.executable, "close", None):
                weakref.finalize(found, close)
            # Only the backend has the data of an offline weight, so no key can tell two such apart.
            if not any(weight.offline for weight in weights):
                _compiled[key] = found
        return found
