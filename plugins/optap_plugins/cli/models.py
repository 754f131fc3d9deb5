"""MODEL on the command line: ``file.py:factory``, ``package.module:factory`` or ``loader:WHAT``.

A factory returns ``(model, example)``, or ``(model, example, batches)``. One that has a parameter
``texts`` is given the lines of ``--text FILE``.
"""

import contextlib
import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import attrs
import click
import torch

import optap
from optap.provisional import import_file, warn
from optap_plugins.cli.factories import find_factory
from optap_plugins.examples import Example, call_model, move_example
from optap_plugins.text_files import FALLBACK, decode

__all__ = ["DTYPE", "Loaded", "ModelLoader", "ModelSource", "call_model", "load_model", "model_options"]

Way: TypeAlias = Callable[[Any, Any], Any]
"""One way to call a model, as ``way(model, example)``."""


class ModelLoader(Protocol):
    """What a ``model_loader`` plugin's factory gives. `batches` and `two_ways` are optional."""

    def load(self, what: str, *, dtype: torch.dtype | None, meta: bool) -> tuple[torch.nn.Module, Example]:
        """The model, in `dtype` if given, and an example. With `meta`, read and allocate no weights."""

    def batches(
        self, what: str, texts: Sequence[str], *, batch_size: int, max_length: int
    ) -> Iterable[Example]:
        """Batches of up to `batch_size` rows and `max_length` tokens, made from `texts`."""

    def two_ways(self, model: torch.nn.Module, example: Example, *, against: str) -> tuple[Way, Way]:
        """The plain way to call what `load` gave, and the way with a ``cache``, ``padding`` or a ``batch``.

        Both return the same tensors if the model is right. If it has no such way, raise a `ConfigError`.
        """


@attrs.frozen
class Loaded:
    """A model and its inputs, as `ModelSource.load` gives them to a command."""

    model: torch.nn.Module
    example: Example
    """With ``--text``, the first batch."""
    batches: list[Example]
    """The batches made from ``--text``, else those of the factory, else the example alone."""


@attrs.frozen
class ModelSource:
    """A MODEL argument with its options, not yet loaded. `model_options` makes it for a command.

    `attrs.evolve` gives the same options to another MODEL.
    """

    spec: str
    dtype: torch.dtype | None = attrs.field(default=None, kw_only=True)
    device: torch.device | str | None = attrs.field(default=None, kw_only=True)
    meta: bool = attrs.field(default=False, kw_only=True)
    text: Path | None = attrs.field(default=None, kw_only=True)
    batch_size: int = attrs.field(default=4, kw_only=True)
    max_length: int = attrs.field(default=128, kw_only=True)

    def load(self) -> Loaded:
        """Build a new model."""
        texts = None if self.text is None else _read_lines(Path(self.text))
        loader, _, what = self.spec.partition(":")
        where, _, name = self.spec.rpartition(":")
        if not (where and name):
            raise optap.ConfigError(
                f"{self.spec!r} names no model. Write file.py:factory or package.module:factory, "
                "where the factory returns (model, example), or loader:WHAT, such as hf:NAME."
            )
        # What the user's code prints must not end up in a command's JSON.
        with contextlib.redirect_stdout(sys.stderr), as_usage_error(self.spec):
            if _is_loader(loader):
                model, example, batches = self._from_loader(loader, what, texts)
            else:
                model, example, batches = self._from_factory(find_factory(where, name), texts)
            device = "meta" if self.meta else self.device
            if device is not None:
                model.to(device)
        if texts is not None:
            if not batches:
                raise optap.ConfigError(f"{self.spec} made no batch of the text in {self.text}.")
            example = batches[0]
        if self.dtype is not None or device is not None:
            example, batches = move_example((example, batches), dtype=self.dtype, device=device)
        return Loaded(model, example, batches or [example])

    def two_ways(self, against: str) -> Callable[[Loaded], tuple[Way, Way]]:
        """What gives the loader's two ways to call a loaded model. Ask first, as loading may take long."""
        name = self.spec.partition(":")[0]
        loader = optap.plugins.create("model_loader", name) if _is_loader(name) else None
        if loader is None or not hasattr(loader, "two_ways"):
            lack = "a factory has none" if loader is None else f"the loader {name!r} has none"
            raise optap.ConfigError(
                f"--against needs a model loader with a method two_ways, as hf: has, and {lack}. "
                "From Python, pass run_reference and run_candidate to compare."
            )
        return lambda loaded: loader.two_ways(loaded.model, loaded.example, against=against)

    def _from_loader(self, name: str, what: str, texts: list[str] | None) -> tuple[Any, Any, list[Any]]:
        loader: ModelLoader = optap.plugins.create("model_loader", name)
        batches: list[Example] = []
        if texts is not None:
            if not hasattr(loader, "batches"):
                raise optap.ConfigError(f"The model loader {name!r} cannot make batches from --text.")
            batches += loader.batches(what, texts, batch_size=self.batch_size, max_length=self.max_length)
        model, example, _ = self._checked(loader.load(what, dtype=self.dtype, meta=self.meta))
        return model, example, batches

    def _from_factory(
        self, factory: Callable[..., Any], texts: list[str] | None
    ) -> tuple[Any, Any, list[Any]]:
        if texts is not None and "texts" not in inspect.signature(factory).parameters:
            raise optap.ConfigError(
                f"{self.spec} cannot use --text: give it a parameter `texts`, "
                "and return (model, example, batches)."
            )
        with torch.device("meta") if self.meta else contextlib.nullcontext():
            model, example, batches = self._checked(factory() if texts is None else factory(texts=texts))
        if self.dtype is not None:
            model.to(self.dtype)
        return model, example, batches

    def _checked(self, result: Any) -> tuple[torch.nn.Module, Any, list[Any]]:
        is_sequence = isinstance(result, tuple | list)
        if not (is_sequence and len(result) in (2, 3) and isinstance(result[0], torch.nn.Module)):
            kinds = ", ".join(type(item).__name__ for item in (result if is_sequence else [result]))
            raise optap.ConfigError(
                f"{self.spec} returned ({kinds}). It must return (model, example): an nn.Module, and a "
                "tensor, a tuple of arguments or a mapping of keyword arguments."
            )
        return result[0], result[1], list(result[2]) if len(result) == 3 else []


def _is_loader(name: str) -> bool:
    return name.casefold() in {it.rpartition(":")[2].casefold() for it in optap.plugins.names("model_loader")}


def load_model(
    spec: str, *, dtype: torch.dtype | None = None, meta: bool = False
) -> tuple[torch.nn.Module, Example]:
    """The model that `spec` names, and an example. For batches too, use `ModelSource`."""
    loaded = ModelSource(spec, dtype=dtype, meta=meta).load()
    return loaded.model, loaded.example


@contextlib.contextmanager
def as_usage_error(spec: str, outcome: str = "did not load") -> Iterator[None]:
    """Turn an exception in the user's model code into a `ConfigError` that shows the user's frames.

    The command then exits with status 2. A crash would exit with 1, which means that it found something.
    """
    try:
        yield
    except (optap.OptapError, click.ClickException):
        raise
    except (Exception, SystemExit) as error:
        ours = (
            str(Path(__file__).parent),
            inspect.getfile(import_file),
            contextlib.__file__,
            "<frozen importlib",
        )
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        raise optap.ConfigError(f"{spec} {outcome}:\n{''.join(lines).rstrip()}") from error


def _read_lines(path: Path) -> list[str]:
    try:
        text, encoding = decode(path.read_bytes())
    except (OSError, UnicodeDecodeError) as error:
        raise optap.ConfigError(f"{path} cannot be read as text: {error}. Save it as UTF-8.") from error
    text = text.rstrip("\x1a")  # the end of a file under DOS
    if "\0" in text or (encoding == FALLBACK and re.search(r"[\x01-\x08\x0e-\x1f]", text)):
        raise optap.ConfigError(
            f"{path} cannot be read as text: it holds control characters. Save it as UTF-8."
        )
    if encoding == FALLBACK:
        warn(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.")
    if lines := [line.strip() for line in text.splitlines() if line.strip()]:
        return lines
    raise optap.ConfigError(f"{path} holds no text.")


class _Dtype(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic only in newer clicks
    """Converts the text of a command's option to a floating-point dtype. `DTYPE` is its one instance."""

    name = "dtype"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> torch.dtype:
        if isinstance(value, torch.dtype):
            return value
        short = {"fp64": torch.float64, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
        known = {str(dtype).removeprefix("torch."): dtype for dtype in short.values()} | short
        if (word := str(value).casefold().removeprefix("torch.")) not in known:
            self.fail(f"{value!r} is no dtype for a model. Choose from: {', '.join(known)}.", param, ctx)
        return known[word]


DTYPE = _Dtype()
"""A click type for ``float16``, ``bf16`` and the like."""


def check_device(ctx: click.Context, param: click.Parameter, value: str | None) -> torch.device | None:
    """The click callback of ``--device``: the device, if a tensor can be made on it."""
    try:
        return None if value is None else torch.empty(0, device=value).device
    except Exception as error:  # torch raises a different type for each kind of missing device
        raise click.BadParameter(f"{value!r} cannot be used: {error}") from error


def model_options(
    *, text: bool = True, meta: bool = False, required: bool = True
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command the argument MODEL and its options, as one parameter ``model: ModelSource``.

    ``--dtype`` and ``--device`` always come; `text` adds ``--text``, ``--batch-size`` and
    ``--max-length``; `meta` adds ``--meta``. Where MODEL is not `required` and missing, ``model`` is None.
    """
    count = click.IntRange(min=1)
    options: dict[str, dict[str, Any]] = {
        "dtype": {"type": DTYPE, "help": "Load the model in float32, bfloat16, float16 or float64."},
        "device": {"callback": check_device, "metavar": "DEVICE", "help": "Move the model there."},
    }
    if meta:
        options["meta"] = {"is_flag": True, "help": "Load no weights: for a model too large to load."}
    if text:
        file = click.Path(exists=True, dir_okay=False, path_type=Path)
        options["text"] = {"type": file, "help": "Make the inputs from this text file."}
        options["batch_size"] = {"type": count, "default": 4, "help": "Rows in a batch of --text."}
        options["max_length"] = {"type": count, "default": 128, "help": "Most tokens in a row of --text."}

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_source(*args: Any, model: str | None, **kwargs: Any) -> Any:
            chosen = {name: kwargs.pop(name) for name in options}
            return command(*args, model=None if model is None else ModelSource(model, **chosen), **kwargs)

        for name, settings in reversed(options.items()):
            click.option(f"--{name.replace('_', '-')}", show_default=True, **settings)(with_source)
        return click.argument("model", required=required)(with_source)

    return decorate
