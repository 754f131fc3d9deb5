"""Translations and executables, shared within the process for as long as somebody uses them."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from optap._errors import OptapError
from optap._log import get_logger
from optap._version import __version__
from optap.runtime import _cache
from optap.runtime._descriptor import Descriptor
from optap.runtime._fingerprint import class_digest, digest, settings
from optap.runtime._formulas import Formulas
from optap.runtime._options import Options
from optap.runtime._protocols import BackendError, Computation, Executable


@attrs.frozen(eq=False)
class Translation:
    key: str
    formulas: Formulas
    content: bytes


@attrs.frozen(eq=False)
class Compiled:
    executable: Executable


@attrs.frozen
class _Key:
    digest: str
    backend: Any = attrs.field(hash=False)


# torch's exporters keep their state in globals, so one export runs at a time.
_lock = threading.RLock()
_translations: weakref.WeakValueDictionary[str, Translation] = weakref.WeakValueDictionary()
_compiled: weakref.WeakValueDictionary[_Key, Compiled] = weakref.WeakValueDictionary()


def backend_error(options: Options, action: str, error: Exception) -> BackendError:
    return BackendError(f"{options.backend_name} failed to {action}: {str(error).strip() or repr(error)}")


@contextlib.contextmanager
def blaming(options: Options, action: str) -> Iterator[None]:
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
    options: Options, source: str, export: Callable[[], tuple[torch.export.ExportedProgram, Formulas]]
) -> Translation:
    """The backend's translation of what `source` identifies: from this process, the disk or `export`."""
    backend: Any = options.backend
    translator = getattr(backend, "translation_key", None)
    if translator is None:
        translator = class_digest([type(backend)]), _options_of(backend)
    key = digest(source, translator, __version__, str(torch.__version__))
    with _lock:
        found = _translations.get(key)
        stored = _cache.load(options.cache, key) if options.cache else None
        if found is None and stored:
            found = Translation(key, *stored)
        if found is None:
            get_logger("optap.runtime").info("exporting", backend=options.backend_name)
            program, formulas = export()
            with blaming(options, "translate the module"):
                found = Translation(key, formulas, backend.translate(program))
        if options.cache and not stored:
            _cache.store(options.cache, key, found.formulas, found.content)
        _translations[key] = found
        return found


def compiled(
    options: Options, source: str, computation: Computation, weights: Sequence[Descriptor]
) -> Compiled:
    key = _Key(digest(source, _options_of(options.backend)), options.backend)
    with _lock:
        found = _compiled.get(key)
        if found is None:
            with blaming(options, "compile the module"):
                found = Compiled(options.backend.compile(computation, weights))
            if close := getattr(found.executable, "close", None):
                weakref.finalize(found, close)
            # What stands in for an offline weight is the backend's secret, and so cannot be compared.
            if not any(weight.offline for weight in weights):
                _compiled[key] = found
        return found
