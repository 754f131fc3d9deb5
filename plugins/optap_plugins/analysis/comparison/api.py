"""`compare` and `save_run`."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import torch
from torch import nn

import optap
from optap.features import Config, RunFolder, load_config
from optap.runtime import Offloaded
from optap.tracing import Selector
from optap_plugins.analysis.comparison import offloaded, saved
from optap_plugins.analysis.comparison.alignment import align
from optap_plugins.analysis.comparison.arguments import named_tensors
from optap_plugins.analysis.comparison.distance import distance
from optap_plugins.analysis.comparison.forward import Walk
from optap_plugins.analysis.comparison.isolation import borrowed, example_for
from optap_plugins.analysis.comparison.recording import Setting, record, run_untapped
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.store import Store
from optap_plugins.analysis.comparison.tape import Step, Tape, dtype_name, unit
from optap_plugins.analysis.comparison.verdict import conclude
from optap_plugins.examples import Example, call_model
from optap_plugins.progress import progress_bars

PathLike: TypeAlias = str | os.PathLike[str]
ConfigLike: TypeAlias = PathLike | Mapping[str, Any] | Config
Loss: TypeAlias = Callable[[Any], torch.Tensor]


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
) -> Comparison:
    """Find the first operator at which `candidate` departs from `reference` by more than rounding.

    Neither the models nor the example are changed.

    Args:
        candidate: Another model, an offloaded module, a config under which to run `reference`, or a
            folder that `save_run` wrote.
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
    """
    _check_model(reference, "reference")
    if not tolerance >= 0:
        raise optap.ConfigError(f"tolerance is a relative error of 0 or more, not {tolerance!r}.")
    selector, budget = Selector(select, exclude), _budget(memory_mb)
    other, config = _resolve(reference, candidate, config)
    theirs = _setting(config, autocast, gradients, loss)
    if not isinstance(other, nn.Module) or isinstance(other, Offloaded):
        _check_options(other, theirs)
    if out is not None:
        _check_free(out)
    rules = theirs.config
    if isinstance(other, RunFolder):
        rules = load_config({"rules": list(other.manifest.get("rules", ()))})
    # The same rules on both sides, or their addresses would differ.
    ours = attrs.evolve(theirs, config=attrs.evolve(rules, entries=()), autocast=None)

    with (
        tempfile.TemporaryDirectory(prefix="optap-compare-") as spill,
        _plain_torch(),
        progress_bars(progress) as bars,
    ):
        if isinstance(other, RunFolder):
            tape, untapped = saved.load(other)
            if theirs.gradients and not tape.has_gradients:
                raise optap.ConfigError(f"{other.path} was saved without gradients. Save it again with them.")
        bars.stage("Running the reference", None)
        store = Store(Path(spill, "reference"), budget / 2)
        base, _ = record(reference, example_for(reference, example), ours, store, bars.advance)

        bars.stage("Running the candidate", None)
        store, precision, pairs = Store(Path(spill, "candidate"), budget / 2), None, None
        configured = bool(theirs.config.entries)
        if isinstance(other, RunFolder):
            _check_example(base, tape, other.path)
            details = other.manifest.get("details", {})
            label, configured = (
                f"{details.get('model')}, saved in {other.path}",
                bool(details.get("configured")),
            )
        elif isinstance(other, Offloaded):
            label, given = _label(other, theirs), example_for(other, example, reference)
            untapped = dict(named_tensors(call_model(other, given)))
            tape, pairs = offloaded.inspect(other, given, base, store)
            precision = offloaded.lower_precision(other)
        else:
            label = _label(other, theirs)
            tape, untapped = _run(other, example, reference, theirs, store, bars.advance)
        _check_selection(selector, [*base.steps, *tape.steps])

        pairs = align(base, tape) if pairs is None else pairs
        bars.stage("Checking operators", len(pairs) * (1 + theirs.gradients))
        walk = Walk(base, tape, selector, tolerance, configured, precision)
        with borrowed(reference):  # running a scripted module again would update its buffers
            result = conclude(walk, pairs, untapped, (_label(reference, ours), label), bars.advance)
    if out is not None:
        details = {"command": "compare", "reference": result.reference, "candidate": result.candidate}
        with RunFolder.create(out, config=theirs.config, details=details) as run:
            run.add_operators({"address": row.address, "source": row.source} for row in result.rows)
            run.write(0, list(result.to_records()))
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

    The options are those of `compare`. Returns the folder.
    """
    _check_model(model, "model to save")
    setting, budget = _setting(config, autocast, gradients, loss), _budget(memory_mb)
    details = {
        "command": "save_run",
        "model": _label(model, setting),
        "configured": bool(setting.config.entries),
    }
    _check_free(out)
    with _plain_torch(), progress_bars(progress) as bars:
        bars.stage("Saving the run", None)
        folder = Path(out).expanduser().absolute()
        tape, untapped = _run(
            model, example, None, setting, Store(folder / saved.TENSORS, budget), bars.advance
        )
        with RunFolder.create(folder, config=setting.config, details=details):
            saved.save(tape, untapped, folder)
    return folder


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """The caller's autocast would lower the reference too, and every trial."""
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))):
        raise optap.ConfigError(
            "Under torch.autocast, the reference would run in low precision too. "
            "Call this outside, and pass autocast=dtype for the candidate."
        )
    with torch.inference_mode(False), torch.no_grad():
        yield


def _run(
    model: nn.Module,
    example: Example,
    made_for: nn.Module | None,
    setting: Setting,
    store: Store,
    tick: Callable[[], None],
) -> tuple[Tape, dict[str, torch.Tensor] | None]:
    tape, repeats = record(model, example_for(model, example, made_for), setting, store, tick)
    return tape, run_untapped(model, example_for(model, example, made_for), setting) if repeats else None


def _setting(config: ConfigLike | None, autocast: Any, gradients: bool, loss: Loss | None) -> Setting:
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise optap.ConfigError(f"autocast takes torch.bfloat16 or torch.float16, not {autocast!r}.")
    return Setting(attrs.evolve(load_config(config), sinks=()), autocast, gradients or loss is not None, loss)


def _budget(memory_mb: float) -> float:
    if not memory_mb >= 0:
        raise optap.ConfigError(f"memory_mb is 0 or more, not {memory_mb!r}.")
    return memory_mb * 1e6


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
    elif not isinstance(candidate, Mapping | Config):
        raise optap.ConfigError(
            "The candidate is a torch.nn.Module, a config or the folder of a saved run, "
            f"not a {type(candidate).__name__}."
        )
    if config is not None:
        raise optap.ConfigError("The candidate is a config already, so config= cannot be given too.")
    return reference, candidate


def _check_options(candidate: RunFolder | Offloaded, setting: Setting) -> None:
    what = "A saved run" if isinstance(candidate, RunFolder) else "An offloaded module"
    if setting.config.entries or setting.autocast:
        raise optap.ConfigError(
            f"{what} does not run in this PyTorch, so it takes no config and no autocast."
        )
    if setting.gradients and isinstance(candidate, Offloaded):
        raise optap.ConfigError(f"{what} has no gradients to compare.")


def _check_free(out: PathLike) -> None:
    """Before the work, and not after it."""
    folder = Path(out).expanduser()
    if folder.is_file():
        raise optap.OptapError(f"{out} is a file, and a run needs a folder.")
    if (folder / "manifest.json").exists():
        raise optap.OptapError(f"{out} holds a run already. Choose another folder.")


def _check_selection(selector: Selector, steps: list[Step]) -> None:
    if not any(selector.matches(step.address, step.visit) for step in steps):
        hint = f" One address is {steps[0].address!r}." if steps else ""
        raise optap.ConfigError(f"{selector} selects no operator that ran.{hint}")
    for pattern in (*selector.select, *selector.exclude):
        alone = Selector(pattern)
        if not any(alone.matches(step.address, step.visit) for step in steps):
            hint = optap.suggest(pattern, {it for step in steps for it in (step.address, step.module)})
            raise optap.ConfigError(f"{pattern!r} matches no operator that ran.{hint}")


def _check_example(reference: Tape, candidate: Tape, folder: Path) -> None:
    same = len(reference.example) == len(candidate.example)
    for a, b in zip(reference.example, candidate.example, strict=False):
        if reference.store.is_comparable(a) and candidate.store.is_comparable(b):
            error = distance(candidate.store.get(b), reference.store.get(a))
            rounding = unit(reference.values[a].dtype) + unit(candidate.values[b].dtype)
            same &= error is not None and error.rel_l2 <= 2 * rounding
    if not same:
        raise optap.ConfigError(
            f"The run in {folder} was saved with another example. Use the same one, with its keywords in the "
            "same order; if it is random, seed it."
        )


def _label(model: nn.Module, setting: Setting) -> str:
    if isinstance(model, Offloaded):
        return f"{type(model.original).__name__} on {model.backend}"
    floats = [it for it in model.parameters() if it.is_floating_point()]
    label = type(model).__name__
    if floats:
        label += (
            f" in {' and '.join(dict.fromkeys(dtype_name(it.dtype) for it in floats))} on {floats[0].device}"
        )
    if setting.autocast:
        label += f", under autocast to {dtype_name(setting.autocast)}"
    if setting.config.entries:
        label += f", under {', '.join(dict.fromkeys(entry.use for entry in setting.config.entries))}"
    return label
