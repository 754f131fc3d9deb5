"""The ``dump`` feature."""

import contextlib
import itertools
import json
import os
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs
import torch

import optap
from optap.provisional import warn
from optap_plugins.capture import save_tensors
from optap_plugins.capture.tensor_file import TensorFile
from optap_plugins.capture.tensor_store import file_label
from optap_plugins.capture.tensors import dtype_name
from optap_plugins.features.quantization.sharded_format import obstacle
from optap_plugins.features.quantization.site_format import axis_order, encoded_tensors, format_in_use
from optap_plugins.features.quantization.unrounded import Unrounded
from optap_plugins.wording import count, listed

if TYPE_CHECKING:
    from optap.features import RunFolder, Site

_FOLDER = "dumps"
_HEADER = 1000  # bytes allowed for a file's header, so that many tiny tensors also use the budget up


@attrs.define
class _Spent:
    """What one entry has written to one folder. Each model of a tap has a `Dump` of its own."""

    bytes: int
    _open: ClassVar["weakref.WeakValueDictionary[Path, _Spent]"] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, folder: Path, prefix: str) -> "_Spent":
        earlier = folder.glob(f"*/{prefix}*.safetensors")  # of a run that is resumed
        return cls._open.setdefault(folder / prefix, cls(sum(file.stat().st_size for file in earlier)))


class _Saved:
    """A partial that gives no record. It makes the same weight `repeated` for the rest of the step."""

    def merge(self, other: Self) -> Self:
        return self

    def result(self) -> dict[str, Any]:
        return {}


@attrs.define(kw_only=True)
class Dump:
    """Saves tensors as safetensors files in the run folder, with a record that names each file.

    Options:
        max_mb: the most that this entry writes on each rank, in millions of bytes.
        high_precision: save the tensor as it is.
        encoded: also save its codes and scales, where fake_quant applies a format.
    """

    max_mb: float = attrs.field(default=1000.0, validator=attrs.validators.gt(0))
    high_precision: bool = True
    encoded: bool = False
    _spent: _Spent | None = attrs.field(init=False, default=None, repr=False)
    _stopped: bool = attrs.field(init=False, default=False, repr=False)
    _serials: "itertools.count[int]" = attrs.field(init=False, factory=itertools.count, repr=False)
    _found_format: bool | None = attrs.field(init=False, default=None, repr=False)
    _before: Unrounded = attrs.field(init=False, factory=Unrounded, repr=False)
    _process: int = attrs.field(init=False, factory=os.getpid, repr=False)
    _lock: Any = attrs.field(init=False, factory=threading.Lock, repr=False)

    def __attrs_post_init__(self) -> None:
        if not (self.high_precision or self.encoded):
            raise optap.ConfigError("with high_precision and encoded both false, there is nothing to save.")

    def attach(self, tap: Any) -> None:
        if tap.folder is None:
            raise optap.ConfigError("dump writes into the run folder, and there is none. Give out= (-o).")

    def reconcile(self, run: "RunFolder") -> None:
        """Remove the files of the step that a kill cut short, and tell of recorded files that are damaged."""
        named = {
            file
            for record in run.records()
            if isinstance(values := record.get("values"), dict)
            and isinstance(file := values.get("file"), str)
            if file.startswith(f"{_FOLDER}/")
        }
        next_step, losses = run.steps, run.coverage().losses
        for folder in (run.path / _FOLDER).glob("step*"):
            for file in folder.glob(".*.part"):
                file.unlink()
            if not (number := folder.name.removeprefix("step")).isdecimal() or int(number) < next_step:
                continue
            # The file of a step that may have finished stays, since it is all that is left of a lost record.
            if not any(gap.cause == "unknown_end" or int(number) in gap.steps for gap in losses):
                for file in folder.glob("e*-r*-*.safetensors"):
                    if file.relative_to(run.path).as_posix() not in named:
                        file.unlink()
                with contextlib.suppress(OSError):  # it is not empty
                    folder.rmdir()
        if damaged := sorted(file for file in named if not _opens(run.path / file)):
            files = count(len(damaged), "file")
            warn(f"{run.path} lacks {files} of dump, or has them cut short: {listed(damaged, 3)}.")

    def annotate(self, site: "Site") -> None:
        # Encoding a rounded result again could give it other scales.
        if self.encoded and not self._stopped:
            self._before.ask(site)

    def inspect_tensor_enabled(self, site: "Site", step: int) -> bool | tuple[bool, None]:
        return (False, None) if self._stopped else True

    def inspect_tensor(self, site: "Site", tensor: torch.Tensor) -> None:
        with self._lock:
            # A forked child records nothing, so nothing would name its files.
            if self._stopped or site.repeated or os.getpid() != self._process:
                return
            if site.tensor == "weight":
                site.accumulate(_Saved())
            tensors, facts = self._contents(site, tensor)
            if (shard := site.shard) is not None:
                facts |= {"whole_shape": list(shard.shape), "offset": shard.offset and list(shard.offset)}
            if tensors:
                self._save(
                    site, tensors, {"shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype), **facts}
                )

    def end_step(self, step: int) -> None:
        self._serials = itertools.count()
        self._before.clear()

    def detach(self) -> None:
        self._spent = None
        if self._found_format is False:
            warn("dump saved no encoded form: fake_quant applies no format that has one to its tensors.")

    def _contents(self, site: "Site", tensor: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        tensors = {"tensor": tensor} if self.high_precision else {}
        if not self.encoded:
            return tensors, {}
        format = format_in_use(site) if tensor.is_floating_point() else None
        unrounded = self._before.take(site, tensor)
        if format and (site.mapped_axes or unrounded.shape != tensor.shape):
            self._found_format = True
            warn("dump saves no encoded form under vmap, where each sample has scales of its own.")
            return tensors, {}
        if format and (reason := obstacle(format, site)):
            self._found_format = True
            warn(f"dump saves no encoded form of some shards: {reason}.")
            return tensors, {}
        encoded = format.encode(site, unrounded) if format else None
        self._found_format = self._found_format or encoded is not None
        if format is None or encoded is None:
            return tensors, {}
        layout = {"block": encoded.block and list(encoded.block), "axes": axis_order(site, tensor)}
        facts = {"format": format.label, **{key: value for key, value in layout.items() if value}}
        return tensors | encoded_tensors(encoded), facts

    def _save(self, site: "Site", tensors: dict[str, torch.Tensor], facts: dict[str, Any]) -> None:
        assert site.folder is not None
        prefix = f"e{site.entry}-r{site.rank or 0}-"
        spent = self._spent = self._spent or _Spent.of(site.folder / _FOLDER, prefix)
        size = _HEADER + sum(tensor.numel() * tensor.itemsize for tensor in tensors.values())
        if spent.bytes + size > self.max_mb * 1e6:
            return self._stop(site, f"it would pass max_mb ({self.max_mb:g}). Raise that, or select less")
        path = self._free_path(site.folder / _FOLDER / f"step{site.step}", prefix, site)
        place = {"address": site.address, "tensor": site.tensor, "step": site.step, "visit": site.visit}
        metadata = {key: v if isinstance(v, str) else json.dumps(v) for key, v in (place | facts).items()}
        try:
            save_tensors(path, tensors, metadata)
            spent.bytes += path.stat().st_size
        except OSError as error:
            return self._stop(site, f"{path} cannot be written ({error}). The run goes on")
        site.record(file=path.relative_to(site.folder).as_posix(), **facts)

    def _free_path(self, folder: Path, prefix: str, site: "Site") -> Path:
        # The serial number tells files apart and keeps them in call order. The rest is for people.
        label = file_label("-".join(filter(None, (site.address, site.gemm, site.tensor))))
        paths = (folder / f"{prefix}{serial:05}-{label}.safetensors" for serial in self._serials)
        return next(path for path in paths if not path.exists())

    def _stop(self, site: "Site", reason: str) -> None:
        self._stopped = True
        warn(f"dump saves nothing more from step {site.step}, {site.address} on: {reason}.")


def _opens(path: Path) -> bool:
    try:
        TensorFile(path)
    except optap.OptapError:
        return False
    return True
