"""`compare`, `assert_same` and `save_run`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import torch
from torch import nn

import optap
from optap.features import Config, RunFolder, load_config
from optap.provisional import warn
from optap.runtime import Backend, Offloaded
from optap.tracing import Selector
from optap_plugins.analysis.comparison.case import Settings
from optap_plugins.analysis.comparison.driver import ComparisonDriver, label_of
from optap_plugins.analysis.comparison.onnx_file.candidate import OnnxFile, is_onnx_path
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.runs import saved
from optap_plugins.analysis.comparison.runs.recording import record, run_untapped
from optap_plugins.analysis.comparison.runs.runner import ModelRunner, RunFunction, RunOptions
from optap_plugins.analysis.comparison.runs.tape import Tape
from optap_plugins.capture import TensorStore
from optap_plugins.examples import Example
from optap_plugins.progress import progress_bars
from optap_plugins.run_store.whole_run import whole_run

PathLike: TypeAlias = str | os.PathLike[str]
ConfigLike: TypeAlias = PathLike | Mapping[str, Any] | Config
Loss: TypeAlias = Callable[[Any], torch.Tensor]

_NO_CONFIGS = frozenset(".ort .pb .data .onnx_data .gz .zip .pt .pth .pt2 .bin .safetensors".split())  # noqa: SIM905


def compare(
    reference: nn.Module,
    candidate: nn.Module | ConfigLike | RunFolder,
    example: Example,
    *,
    config: ConfigLike | None = None,
    autocast: torch.dtype | None = None,
    gradients: bool = False,
    loss: Loss | None = None,
    select: str | Iterable[str] = "*",
    exclude: str | Iterable[str] = (),
    tolerance: float = 0.0,
    memory_mb: float = 2000.0,
    out: PathLike | None = None,
    progress: bool = True,
    run_reference: RunFunction | None = None,
    run_candidate: RunFunction | None = None,
    strict: bool = False,
    backend: str | Backend | None = None,
    backend_options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Judge whether more than rounding sets `candidate` apart from `reference`, and find the culprit.

    Neither the models nor the example are changed.

    Args:
        candidate: Another model, an offloaded module, an ``.onnx`` file, a config under which to run
            `reference`, or a folder that `save_run` wrote.
        example: The reference's input. The candidate gets it in its own dtype and on its own device.
        config: Run the candidate model under this config.
        autocast: Run the candidate model under ``torch.autocast`` with this dtype.
        gradients: Also compare the backward pass.
        loss: Makes what is differentiated from the model's result. It implies `gradients`.
        select: The operators that get a row and can be blamed; `exclude` takes some away.
        tolerance: An own error (relative L2) up to this is never blamed.
        memory_mb: Recorded tensors beyond this many million bytes go to temporary files.
        out: A run folder to write the rows and the verdict to.
        progress: Show progress bars on stderr, if that is a terminal.
        run_reference: Calls the reference as ``run_reference(model, example)``, and returns its result.
        run_candidate: The same for the candidate, as to decode with a cache or to pad.
        strict: Allow no rounding: name the first operator whose results are not the same bit for bit.
        backend: The runtime for an ONNX file, with its `backend_options`. Default: onnxruntime.
    """
    _check_model(reference, "reference")
    if not tolerance >= 0:
        raise optap.ConfigError(f"tolerance is a relative error of 0 or more, not {tolerance!r}.")
    selector = Selector(select, exclude)
    _check_memory(memory_mb)
    other: nn.Module | RunFolder | OnnxFile
    if is_onnx_path(candidate):
        other = OnnxFile.open(candidate, backend, backend_options)
    elif backend is not None or backend_options:
        raise optap.ConfigError(
            "backend= is for an ONNX file. To run a module there, pass optap.offload(...)."
        )
    else:
        other, config = _resolve(reference, candidate, config)
    for name, function in (("run_reference", run_reference), ("run_candidate", run_candidate)):
        if not (function is None or callable(function)):
            raise optap.ConfigError(
                f"{name} is a function of the model and the example, not a {type(function).__name__}."
            )
    theirs = attrs.evolve(_run_options(config, autocast, gradients, loss), function=run_candidate)
    if not isinstance(other, nn.Module) or isinstance(other, Offloaded):
        _check_options(other, theirs)
    if out is not None:
        RunFolder.check_free(out)
    with _plain_torch(), progress_bars(progress) as bars:
        # The two tapes have a store each, and the stage that is under way has a third.
        settings = Settings(selector, tolerance, strict, memory_mb / 3, bars)
        result = ComparisonDriver(theirs, settings, run_reference).run(reference, other, example)
    if out is not None:
        try:
            result.save(out, config=theirs.config)
        except optap.OptapError as error:
            warn(f"{error} The comparison is returned all the same: call its save() to try again.")
    return result


def assert_same(
    reference: nn.Module, candidate: nn.Module | ConfigLike | RunFolder, example: Example, **options: Any
) -> Comparison:
    """`compare` for a test: raise an `AssertionError` that holds the verdict, unless that is `ok`."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    result = compare(reference, candidate, example, **{"progress": False, **options})
    if not result.ok:
        raise AssertionError(str(result))
    return result


def save_run(
    model: nn.Module,
    example: Example,
    out: PathLike,
    *,
    config: ConfigLike | None = None,
    autocast: torch.dtype | None = None,
    gradients: bool = False,
    loss: Loss | None = None,
    memory_mb: float = 2000.0,
    progress: bool = True,
) -> Path:
    """Run `model` once and save every operator's result in `out`, as a candidate for `compare` elsewhere.

    The options are those of `compare`. Returns the folder. A save that fails leaves nothing behind.
    """
    _check_model(model, "model to save")
    options = _run_options(config, autocast, gradients, loss)
    _check_memory(memory_mb)
    details = {
        "command": "save_run",
        "model": label_of(model, options),
        "configured": bool(options.config.entries),
        "has_loss": loss is not None,
    }
    folder = Path(out).expanduser().absolute()
    RunFolder.check_free(folder)
    if any(folder.glob(f"{saved.TENSORS}/[0-9]*.safetensors")):
        raise optap.OptapError(f"{folder / saved.TENSORS} holds tensors already. Choose another folder.")
    with (
        _plain_torch(),
        progress_bars(progress) as bars,
        whole_run(folder, config=options.config, details=details) as run,
    ):
        bars.stage("Saving the run", None)
        tape = Tape(TensorStore(run.path / saved.TENSORS, memory_mb=memory_mb))
        with ModelRunner.open(model, example, options) as runner:
            record(runner, tape, bars.advance)
            run_untapped(runner, tape)
        saved.save(tape, run.path)
    return folder


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """The caller's autocast would lower the reference too, and every replay."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = {"cpu", "cuda", "mps", "xpu", "cpu" if accelerator is None else accelerator.type}
    if any(map(torch.is_autocast_enabled, filter(torch.amp.is_autocast_available, kinds))):
        raise optap.ConfigError(
            "Under torch.autocast, the reference would run in low precision too. "
            "Call this outside, and pass autocast=dtype for the candidate."
        )
    with torch.inference_mode(False), torch.no_grad():
        yield


def _run_options(config: ConfigLike | None, autocast: Any, gradients: bool, loss: Loss | None) -> RunOptions:
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise optap.ConfigError(f"autocast takes torch.bfloat16 or torch.float16, not {autocast!r}.")
    return RunOptions(
        attrs.evolve(load_config(config), sinks=()), autocast, gradients or loss is not None, loss
    )


def _check_memory(memory_mb: float) -> None:
    if not memory_mb >= 0:
        raise optap.ConfigError(f"memory_mb is 0 or more, not {memory_mb!r}.")


def _check_model(model: object, role: str) -> None:
    if isinstance(model, Offloaded):
        raise optap.ConfigError(
            f"The {role} must run in PyTorch. An offloaded module can only be a candidate."
        )
    if not isinstance(model, nn.Module):
        raise optap.ConfigError(f"The {role} is a torch.nn.Module, not a {type(model).__name__}.")


def _resolve(
    reference: nn.Module, candidate: Any, config: ConfigLike | None
) -> tuple[nn.Module | RunFolder, ConfigLike | None]:
    if isinstance(candidate, nn.Module | RunFolder):
        return candidate, config
    if isinstance(candidate, str | os.PathLike):
        path = Path(candidate).expanduser()
        if path.is_dir():
            return RunFolder(path), config
        if not path.exists():
            raise optap.ConfigError(f"There is no config file and no saved run at {path}.")
        if path.suffix.lower() in _NO_CONFIGS:
            raise optap.ConfigError(
                f"{path} is no config. As a model, give a module or an unpacked file that ends in .onnx."
            )
    elif not isinstance(candidate, Mapping | Config):
        raise optap.ConfigError(
            "The candidate is a torch.nn.Module, an ONNX file, a config or the folder of a saved run, "
            f"not a {type(candidate).__name__}."
            + " For a function, as a compiled one, give the model again and run_candidate=."
            * callable(candidate)
        )
    if config is not None:
        raise optap.ConfigError("The candidate is a config already, so config= cannot be given too.")
    return reference, candidate


def _check_options(candidate: RunFolder | Offloaded | OnnxFile, options: RunOptions) -> None:
    what = "A saved run" if isinstance(candidate, RunFolder) else "An offloaded module"
    what = "An ONNX file" if isinstance(candidate, OnnxFile) else what
    if options.config.entries or options.autocast:
        raise optap.ConfigError(
            f"{what} does not run in this PyTorch, so it takes no config and no autocast."
        )
    if options.function is not None:
        raise optap.ConfigError(f"{what} does not run in this PyTorch, so it takes no run_candidate.")
    if options.gradients and not isinstance(candidate, RunFolder):
        raise optap.ConfigError(f"{what} has no gradients to compare.")
