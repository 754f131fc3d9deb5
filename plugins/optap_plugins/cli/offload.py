"""``optap offload``: run a model on another runtime, and measure its error and speed by batch size."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click
import torch
import yaml

import optap
from optap.runtime import Offloaded
from optap.tracing import map_tensors, named_tensors, tensors_in
from optap_plugins.cli.models import ModelSource, model_options
from optap_plugins.examples import Example, call_model, split_example
from optap_plugins.terminal import print_table, printable

COLUMNS = ("batch", "error", "eager ms", "offloaded ms", "speed-up")
# Timing stops early once a size has taken this long.
_SECONDS_PER_SIZE = 2.0


@attrs.frozen
class Measurement:
    """The error and the best times at one batch size: one row of the command's table."""

    batch: int
    error: float
    eager_ms: float
    offloaded_ms: float

    def cells(self) -> list[str]:
        times = f"{self.eager_ms:.3f}", f"{self.offloaded_ms:.3f}"
        return [str(self.batch), f"{self.error:.1e}", *times, f"{self.eager_ms / self.offloaded_ms:.2f}x"]


def with_rows(example: Example, rows: int, axis: int) -> Any:
    """`example` with its rows cut or repeated. The first tensor that has `axis` tells the batch size."""
    sizes = [tensor.shape[axis] for tensor in tensors_in(example) if tensor.dim() > axis]
    if not sizes or not sizes[0]:
        raise optap.ConfigError(f"The example has no rows along axis {axis}.")

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() <= axis or tensor.shape[axis] != sizes[0]:
            return tensor
        return tensor.index_select(axis, torch.arange(rows, device=tensor.device) % sizes[0])

    return map_tensors(example, resize)


def _results(value: Any) -> list[torch.Tensor]:
    """The tensors in a result, also those in dataclasses and in objects such as a key-value cache."""
    return [it.dequantize() if it.is_quantized else it for _, it in named_tensors(value, objects=True)]


def relative_error(got: Any, expected: Any) -> float:
    """The worst difference in any output, relative to that output's largest finite value."""
    pairs = list(zip(_results(got), _results(expected), strict=True))
    if not pairs:
        raise optap.OptapError("The model returns no tensor to check.")
    worst = 0.0
    for ours, theirs in pairs:
        if ours.shape != theirs.shape:
            return math.inf
        wide = torch.complex128 if theirs.is_complex() else torch.float64
        ours, theirs = ours.cpu().to(wide), theirs.cpu().to(wide)
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        if differs.any():
            largest = theirs.abs().nan_to_num(0, 0, 0).max()
            error = float((ours - theirs)[differs].abs().max() / largest)
            worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def measure(rows: int, eager: Callable[[], Any], offloaded: Callable[[], Any], repeats: int) -> Measurement:
    """The error, and the best time of each, taken in turns."""
    best, deadline = [math.inf, math.inf], time.perf_counter() + _SECONDS_PER_SIZE
    with torch.no_grad():
        expected = eager()
        error = relative_error(offloaded(), expected)
        for _ in range(repeats):
            for index, run in enumerate((eager, offloaded)):
                start = time.perf_counter()
                if any(not tensor.is_cpu for tensor in tensors_in(run())):
                    torch.accelerator.synchronize()
                best[index] = min(best[index], time.perf_counter() - start)
            if time.perf_counter() > deadline:
                break
    return Measurement(rows, error, best[0] * 1e3, best[1] * 1e3)


def _parse_sizes(ctx: click.Context, param: click.Parameter, value: str | None) -> list[int] | None:
    words = (value or "").replace(",", " ").split()
    if value is not None and not (words and all(word.isdecimal() and int(word) for word in words)):
        raise click.BadParameter(f"{value!r} is no list of positive numbers, such as 1,4,16.")
    return [int(word) for word in words] or None


def _parse_options(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> dict[str, Any]:
    options = {}
    for value in values:
        key, equals, text = value.partition("=")
        if not equals:
            raise click.BadParameter(f"{value!r} is not KEY=VALUE.")
        try:
            options[key] = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise click.BadParameter(f"the value of {key} is not valid YAML: {error}") from error
    return options


def _runners(
    model: torch.nn.Module, fast: Offloaded, submodule: str | None, batch: Example
) -> tuple[Callable[[], Any], Callable[[], Any]]:
    def run(part: torch.nn.Module) -> Any:
        # A copy for each call, in case the model writes to its inputs.
        inputs = map_tensors(batch, torch.Tensor.clone)
        if submodule is None:
            return call_model(part, inputs)
        model.set_submodule(submodule, part)
        return call_model(model, inputs)

    return lambda: run(fast.original), lambda: run(fast)


backend_options = click.option(
    "--option",
    "options",
    multiple=True,
    callback=_parse_options,
    metavar="KEY=VALUE",
    help="An option of the backend, such as threads=4.",
)


@click.command(short_help="Run a model on another runtime: error and speed by batch size.")
@model_options()
@click.option("--backend", metavar="NAME", help="The runtime. Default: the first that is installed.")
@click.option("--strategy", metavar="NAME", help="The batch strategy. Default: the first that suits.")
@click.option(
    "--max-batch", type=click.IntRange(min=1), default=8, show_default=True, help="Most rows in one run."
)
@click.option("--max-seq", type=click.IntRange(min=1), help="The longest sequence.")
@click.option("--batch-axis", type=click.IntRange(min=0), default=0, show_default=True, help="Of the inputs.")
@click.option(
    "--sizes", callback=_parse_sizes, metavar="N,N", help="Batch sizes to try. Default: 1, 3 and --max-batch."
)
@click.option("--submodule", metavar="PATH", help="Offload only this part, and measure the whole model.")
@backend_options
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The largest error that passes. Default: 1e-4; more for a 16-bit model.",
)
@click.option(
    "--repeats", type=click.IntRange(min=1), default=10, show_default=True, help="Timed calls of each size."
)
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write a Chrome trace of the last size.",
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the graph with its weights, as an .onnx file.",
)
@click.option("--cache/--no-cache", default=True, help="Whether to use the cache of exported graphs.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def offload(
    model: ModelSource,
    sizes: list[int] | None,
    batch_axis: int,
    submodule: str | None,
    options: dict[str, Any],
    tolerance: float | None,
    repeats: int,
    trace: Path | None,
    save: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Offload MODEL, check it against PyTorch, and time both.

    The error is the worst difference in any output, relative to that output's largest value.
    The exit status is 1 if it is above the tolerance at any size.
    """
    if trace is not None and not trace.absolute().parent.is_dir():
        raise click.BadParameter(f"there is no folder {trace.parent}.", param_hint="--trace")
    loaded = model.load()
    module, most = loaded.model.eval(), settings["max_batch"]
    if tolerance is None:
        epsilons = [torch.finfo(it.dtype).eps for it in module.parameters() if it.is_floating_point()]
        tolerance = max(1e-4, 8 * max(epsilons, default=0))
    click.echo("Compiling...", err=True)
    # What the model prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), _explaining_failure(model.spec):
        start = time.perf_counter()
        fast = optap.offload(
            module,
            loaded.example,
            backend_options=options,
            batch_axes=batch_axis,
            submodule=submodule,
            **settings,
        )
        seconds, results = time.perf_counter() - start, []
        for rows in sizes or sorted({1, min(3, most), most}):
            batch = with_rows(loaded.example, rows, batch_axis)
            results.append(measure(rows, *_runners(module, fast, submodule, batch), repeats))
        if trace is not None:
            trace.write_text(json.dumps(_profile(module, fast, submodule, batch)), encoding="utf-8")
    failed = [result.batch for result in results if result.error > tolerance]
    if as_json:
        rows_ = [
            attrs.asdict(it) | {"error": it.error if math.isfinite(it.error) else "inf"} for it in results
        ]
        about = {"backend": fast.backend, "strategy": fast.strategy, "precision": fast.precision}
        click.echo(
            json.dumps(
                about | {"compile_s": seconds, "tolerance": tolerance, "ok": not failed, "sizes": rows_}
            )
        )
    else:
        click.echo(
            f"{fast.backend} in {fast.precision}, strategy {fast.strategy}, ready in {seconds:.1f} s\n"
        )
        print_table(COLUMNS, [result.cells() for result in results], left=0)
        outcome = (
            f"above {tolerance:g} at batch {', '.join(map(str, failed))}"
            if failed
            else f"within {tolerance:g}"
        )
        click.echo(f"\nThe error is {outcome}.{' optap compare finds the operator.' if failed else ''}")
    if save is not None:  # last, so that a full disk costs no result
        click.echo(f"Saved {printable(str(fast.save(save)))}.", err=True)
    sys.exit(bool(failed))


def _profile(
    model: torch.nn.Module, fast: Offloaded, submodule: str | None, batch: Example
) -> dict[str, Any]:
    args, kwargs = split_example(batch)
    if submodule is not None:
        calls = []
        with fast.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
            with torch.no_grad():
                model(*args, **kwargs)
        args, kwargs = calls[0]
    return fast.profile(*args, **kwargs)


@contextlib.contextmanager
def _explaining_failure(spec: str) -> Iterator[None]:
    """Turn the model's exception into an `OptapError`. A crash would exit with 1, which means a finding."""
    try:
        yield
    except optap.OptapError:
        raise
    except Exception as error:
        raise optap.OptapError(
            f"{spec} fails in PyTorch: {type(error).__name__}: {error}\n"
            "If it takes only some batch sizes, see --sizes and --batch-axis."
        ) from error
