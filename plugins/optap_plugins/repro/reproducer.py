"""`Reproducer`: what the result of an analysis keeps of its fault, and how that is saved as a script."""

import codecs
import contextlib
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired
from subprocess import run as run_process
from typing import Any, Self

import attrs
import safetensors
import safetensors.torch
import torch

import optap
from optap_plugins.capture import TensorStore
from optap_plugins.capture.generators import save_torch_generators
from optap_plugins.files import atomic_write, temporary_folder
from optap_plugins.repro import script
from optap_plugins.repro.program import NotReproducibleError, Repro, Tensors
from optap_plugins.repro.shrinking import shrink
from optap_plugins.repro.trials import Trial

_IN_MEMORY = 1 << 16  # bytes of tensors, up to which they stay in the result and are pickled with it
_SECONDS = 900
_MARK = {"content": "the inputs of the script with the same name"}


class Reproducer:
    """The few operators at fault and their tensors, or else the reason why there are none.

    Large tensors wait in a temporary file, which goes with this object. Nothing runs until `save`.
    """

    def __init__(self, reason: str | None = None) -> None:
        self._reason = reason
        self._repros: Sequence[Repro] = ()
        self._bytes = b""
        self._strides: dict[str, tuple[int, ...]] = {}
        self._complex: set[str] = set()
        self._store: TensorStore | None = None

    @classmethod
    def of(cls, build: Callable[[Tensors], Sequence[Repro]]) -> Self:
        """`build` returns ways to show the fault, the best first, or raises `NotReproducibleError`.

        This never raises, since the analysis has a result in any case. `save` gives the reason.
        """
        self, tensors = cls(), Tensors()
        try:
            self._repros = tuple(build(tensors))
            with optap.untraced():
                keys = {key for it in self._repros for key in (*it.keys, *it.recorded)}
                self._keep({key: it for key, it in tensors.by_key.items() if key in keys})
        except NotReproducibleError as error:
            return cls(str(error))
        except Exception as error:
            return cls(f"its operators and tensors could not be kept ({_describe(error)})")
        return self

    def _keep(self, tensors: Mapping[str, torch.Tensor]) -> None:
        if sum(it.nbytes for it in tensors.values()) <= _IN_MEMORY:
            self._strides = {key: torch.empty_like(it, device="meta").stride() for key, it in tensors.items()}
            self._bytes = safetensors.torch.save({key: _flat(it) for key, it in tensors.items()})
            self._complex = {key for key, it in tensors.items() if it.is_complex()}
            return
        self._store = TensorStore(memory_mb=0)
        for key, tensor in tensors.items():
            self._store.put(key, tensor.cpu())

    def _tensor(self, key: str) -> torch.Tensor:
        if self._store is not None:
            return self._store.get(key)
        tensor = safetensors.torch.load(self._bytes)[key]
        tensor = torch.view_as_complex(tensor) if key in self._complex else tensor
        return torch.empty_strided(tensor.shape, self._strides[key], dtype=tensor.dtype, device="cpu").copy_(
            tensor
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._store is None:
            return vars(self)
        reason = "this result was pickled, which leaves large tensors behind. Call save_repro on the original"
        return vars(Reproducer(reason))

    def save(self, path: str | os.PathLike[str], culprit: str) -> Path:
        """Write the script and its tensors, after a new process has shown the fault with them."""
        target = Path(path).expanduser()
        check_target(target)
        reasons = [self._reason] if self._reason else []
        for repro in self._repros:
            if not any(f" {culprit}" in it for it in repro.notes):  # it was found in a part of the model
                repro = attrs.evolve(repro, notes=(*repro.notes, f"In the whole model, it is {culprit}."))
            try:
                for trial in self._trials(repro):
                    if (reason := _publish(trial, target)) is None:
                        return target
                    reasons.append(reason)
            except NotReproducibleError as error:
                reasons.append(str(error))
        raise optap.OptapError(f"No script was written for {culprit}: {reasons[-1]}.")

    def _trials(self, repro: Repro) -> list[Trial]:
        tensors = {key: self._tensor(key) for key in repro.keys}
        devices = {torch.device(it.device) for program in repro.programs for it in program.inputs}
        with _as_in_a_script(devices):
            try:
                first = Trial.of(repro, tensors)
            except Exception as error:
                raise NotReproducibleError(
                    f"the operators fail when they are run alone ({_describe(error)})"
                ) from error
            first.check([self._tensor(key) for key in repro.recorded])
            return shrink(first)


def save_repro(
    reproducer: Reproducer | None, path: str | os.PathLike[str], culprit: str | None, verdict: str
) -> Path:
    """The method of that name, for any result. `verdict` says what was found if there is no culprit."""
    if culprit is None:
        raise optap.OptapError(f"No script was written, as there is no culprit: {verdict}.")
    return (reproducer or Reproducer("this result does not hold the operator's inputs")).save(path, culprit)


def check_target(path: Path) -> None:
    """Raise unless the script and its tensors can go there. Only an earlier reproducer is replaced."""
    data = path.with_suffix(".safetensors") if path.name else path
    if path.is_dir() or data == path:
        raise optap.ConfigError(f"{path} cannot be the script. Name a file such as repro.py.")
    for file in (path, data):
        try:
            is_free = not os.path.lexists(file) or not file.stat().st_size or _is_ours(file, file is path)
        except (OSError, safetensors.SafetensorError):
            is_free = False
        if not is_free:
            raise optap.ConfigError(f"{file} exists, and is no earlier reproducer's. Choose another name.")


def _is_ours(file: Path, is_script: bool) -> bool:
    if is_script:
        with file.open("rb") as text:
            return text.read(200).removeprefix(codecs.BOM_UTF8).startswith(script.FIRST_LINE.encode())
    with safetensors.safe_open(file, "pt") as data:  # type: ignore[no-untyped-call,unused-ignore]
        return bool(data.metadata() == _MARK)


def _publish(trial: Trial, target: Path) -> str | None:
    """Write the files if their script shows the fault. If it does not, this returns why."""
    used = {it.key for side in (trial.repro.got, trial.repro.expected) if side for it in side.inputs}
    tensors = {key: script.stored_form(trial.tensors[key])[0].contiguous() for key in sorted(used)}
    try:
        with temporary_folder("optap-repro-") as folder:
            draft = folder / target.name
            safetensors.torch.save_file(tensors, data := draft.with_suffix(".safetensors"), _MARK)
            text = script.script_of(
                trial.repro, trial.tensors, trial.tolerance, zlib.crc32(data.read_bytes())
            )
            draft.write_text(text, encoding="utf-8")
            if (reason := _run(draft)) is not None:
                return reason
            target.parent.mkdir(parents=True, exist_ok=True)
            for file in (data, draft):
                with atomic_write(target.with_name(file.name)) as copy:
                    shutil.copyfile(file, copy)
    except (OSError, safetensors.SafetensorError) as error:
        raise optap.OptapError(f"{target} cannot be written: {error}.") from error
    return None


def _run(draft: Path) -> str | None:
    try:
        done = run_process(
            [sys.executable, os.fspath(draft)],
            cwd=draft.parent,
            stdin=DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
    except TimeoutExpired:
        return f"the script did not end within {_SECONDS} seconds"
    if done.returncode == 1 and script.FAULTY in done.stdout.splitlines():
        return None
    if done.returncode == 0:
        return (
            "the operators are wrong in this process, and right in a new one. "
            "Something here has changed torch, such as a patched function or a setting"
        )
    last = done.stderr.strip().rpartition("\n")[2]
    return f"the script fails in a new process, with status {done.returncode} ({last})"


@contextlib.contextmanager
def _as_in_a_script(devices: set[torch.device]) -> Iterator[None]:
    """Without the caller's modes, and without an effect on the caller's random numbers."""
    with contextlib.ExitStack() as stack:
        stack.callback(save_torch_generators(devices))
        for context in (optap.untraced(), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        for kind in filter(torch.amp.is_autocast_available, {"cpu", *(it.type for it in devices)}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).clone(
        memory_format=torch.contiguous_format
    )


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
