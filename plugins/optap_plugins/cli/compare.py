"""``optap compare``: find the operator at which two models disagree."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import attrs
import click
import torch

import optap
from optap.features import RunFolder, to_json
from optap_plugins import analysis
from optap_plugins.analysis.comparison.display import as_text
from optap_plugins.analysis.comparison.onnx_file.candidate import is_onnx_path
from optap_plugins.cli.compiling import compile_options, compiled
from optap_plugins.cli.models import DTYPE, Loaded, ModelSource, as_usage_error, check_device, model_options
from optap_plugins.cli.offload import backend_options
from optap_plugins.cli.repro import repro_option, write_repro
from optap_plugins.examples import move_example

_FOLDER = click.Path(file_okay=False, path_type=Path)


def _load(source: ModelSource) -> Loaded:
    torch.manual_seed(0)  # so that random weights and examples are the same each time, in any process
    return source.load()


def _candidate(
    model: ModelSource,
    reference: Loaded,
    spec: str | None,
    dtype: torch.dtype | None,
    device: torch.device | None,
) -> torch.nn.Module | Path:
    if spec is not None and (Path(spec).exists() or is_onnx_path(spec) or ":" not in spec):
        if dtype or device:
            raise click.UsageError(
                f"{spec} is no MODEL, so it takes no --candidate-dtype or --candidate-device."
            )
        return Path(spec)
    if not (spec or dtype or device):
        return reference.model
    source = attrs.evolve(
        model, spec=spec or model.spec, dtype=dtype or model.dtype, device=device or model.device
    )
    # Loaded anew and not cast: a loader may keep some layers and buffers in float32.
    candidate = _load(source).model
    if spec is None and model.dtype is None:
        candidate.load_state_dict(reference.model.state_dict(), strict=False)
    return candidate


@click.command(short_help="Find the operator at which two models disagree.")
@model_options()
@click.argument("candidate", required=False)
@click.option("--candidate-dtype", type=DTYPE, help="Load the candidate in this dtype.")
@click.option("--candidate-device", callback=check_device, metavar="DEVICE", help="Move the candidate there.")
@click.option("-c", "--config", metavar="FILE", help="Run the candidate under this config.")
@click.option("--autocast", type=DTYPE, help="Run the candidate under autocast to bf16 or fp16.")
@compile_options
@click.option("--backend", metavar="NAME", help="Offload the candidate, or run the ONNX file, there.")
@backend_options
@click.option(
    "--against",
    type=click.Choice(["cache", "padding", "batch"]),
    help="Call the candidate with a KV cache, padded, or in a batch, and the reference without.",
)
@click.option("--strict", is_flag=True, help="Name the first operator that is not the same bit for bit.")
@click.option("--gradients", is_flag=True, help="Also compare the backward pass.")
@click.option("--select", multiple=True, metavar="SELECTOR", help="Check only these operators.")
@click.option("--exclude", multiple=True, metavar="SELECTOR", help="Do not check these.")
@click.option("--tolerance", type=click.FloatRange(min=0), default=0.0, help="Own errors up to this pass.")
@click.option(
    "--memory-mb",
    type=click.FloatRange(min=0),
    default=2000.0,
    show_default=True,
    help="Spill to disk past this.",
)
@click.option("--save", type=_FOLDER, metavar="DIR", help="Compare nothing: save this run, as a candidate.")
@click.option(
    "-o", "--out", type=_FOLDER, metavar="DIR", help="Write the rows and the verdict to a run folder."
)
@repro_option
@click.option("--all", "every_row", is_flag=True, help="Print every row.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every row.")
def compare(
    model: ModelSource,
    candidate: str | None,
    candidate_dtype: torch.dtype | None,
    candidate_device: torch.device | None,
    compiles: bool,
    mode: str | None,
    dynamic: bool,
    backend: str | None,
    options: dict[str, Any],
    against: str | None,
    strict: bool,
    select: tuple[str, ...],
    exclude: tuple[str, ...],
    tolerance: float,
    save: Path | None,
    out: Path | None,
    repro: Path | None,
    every_row: bool,
    as_json: bool,
    **shared: Any,
) -> None:
    """Compare a candidate with the reference MODEL, operator by operator.

    CANDIDATE is another MODEL, an .onnx file, a config, or a folder that --save wrote. Without it, the
    candidate is MODEL as --candidate-dtype, --candidate-device, --config, --autocast, --compile, --backend
    and --against change it. The exit status is 1 if more than rounding sets the two apart, and 2 if there is
    no verdict.
    """
    is_file = is_onnx_path(candidate)
    if options and backend is None and not (is_file or compiles):
        raise click.UsageError("--option needs --backend.")
    if (mode or dynamic) and not compiles:
        raise click.UsageError("--mode and --dynamic need --compile.")
    if compiles and shared["config"]:
        raise click.UsageError("A model runs eagerly under a config, so --compile cannot go with --config.")
    other = candidate or candidate_dtype or candidate_device or backend or against or compiles
    if save is not None and (other or out or repro or select or exclude or tolerance or strict):
        raise click.UsageError(
            "--save records MODEL alone, as --dtype, --device, --config, --autocast and --gradients have it."
        )
    if not (save or other or shared["config"] or shared["autocast"]):
        raise click.UsageError(
            "There is nothing to compare MODEL with. Give a CANDIDATE, or one of --candidate-dtype, "
            "--candidate-device, --config, --autocast, --compile, --backend and --against. "
            "--dtype and --device change both sides."
        )
    if against and backend and not compiles:
        raise click.UsageError("--against calls the candidate in PyTorch, so it cannot go with --backend.")
    two_ways = None if against is None else model.two_ways(against)
    if out is not None:
        RunFolder.check_free(out)
    reference = _load(model)
    # What the models print must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), as_usage_error("The comparison", "failed"):
        if save is not None:
            folder = analysis.save_run(reference.model, reference.example, save, **shared)
        else:
            theirs = _candidate(model, reference, candidate, candidate_dtype, candidate_device)
            if compiles:
                theirs = compiled(theirs, backend, options, mode, dynamic)
            elif backend is not None and not is_file:
                if isinstance(theirs, Path):
                    raise click.UsageError(f"{candidate} is no MODEL, so it cannot be offloaded.")
                example = move_example(reference.example, dtype=candidate_dtype, device=candidate_device)
                theirs = optap.offload(theirs, example, backend=backend, backend_options=options)
            limits: dict[str, Any] = {"select": select or "*", "exclude": exclude, "tolerance": tolerance}
            if is_file:
                limits |= {"backend": backend, "backend_options": options}
            if two_ways is not None:
                limits["run_reference"], limits["run_candidate"] = two_ways(reference)
            result = analysis.compare(
                reference.model, theirs, reference.example, strict=strict, **limits, **shared
            )
    if save is not None:
        said = f"Saved the run in {click.format_filename(folder)}. Give it to optap compare as CANDIDATE."
        click.echo(to_json({"saved": folder}) if as_json else said)
        return
    click.echo(to_json(result.to_dict()) if as_json else as_text(result, every_row=every_row))
    write_repro(result.save_repro, repro)
    if out is not None:  # last, so that a full disk costs no result
        is_config = isinstance(theirs, Path) and theirs.is_file() and not is_file
        result.save(out, config=theirs if is_config else shared["config"])
    sys.exit(2 if result.outcome == "unknown" else int(not result.ok))
