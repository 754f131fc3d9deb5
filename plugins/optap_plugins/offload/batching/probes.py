"""Find out, in PyTorch, whether padding and splitting leave a module's results as they are."""

import itertools
from collections.abc import Sequence

import attrs
import torch

from optap_plugins.offload.batching.adjust import OutputRows, cut, join, pad, trim
from optap_plugins.offload.batching.axes import InputAxes, resized, shapes_of, size_on
from optap_plugins.offload.flattening.flat_module import FlatModule, Parts

_MAX_GROUPS = 16
_MAX_FILLS = 16
_COUPLED = (
    "rows of the batch influence each other, as with a mean or softmax over the batch, BatchNorm in "
    "training or a scale taken from the whole tensor"
)


def is_same(got: torch.Tensor, expected: torch.Tensor, *, same_kernels: bool = False) -> bool:
    """Equal up to rounding. Runs of one shape add up in one order, and so are held to a tighter bound."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if not (got.is_floating_point() or got.is_complex()):
        return torch.equal(got, expected)
    eps = torch.finfo(got.dtype).eps
    tolerance = max(2 * eps, 2e-6) if same_kernels else max(8 * eps, 1e-4)
    if got.itemsize < 4:
        got, expected = got.float(), expected.float()
    # Masked scores are hugely negative, and must not set the scale for all others.
    magnitudes = expected.abs()
    largest = float(magnitudes.where(magnitudes < 1e30, 0).max()) if expected.numel() else 0.0
    return torch.allclose(got, expected, rtol=0, atol=tolerance * largest, equal_nan=True)


def first_difference(got: Parts, expected: Parts) -> int | None:
    return next((i for i, pair in enumerate(zip(got, expected, strict=True)) if not is_same(*pair)), None)


@attrs.frozen
class BatchSafety:
    """Whether a module's batch may be padded and split. `probe_batch` finds out, and `BatchPlan` obeys.

    `no_padding` and `no_splitting` give the reason why not, and are empty where it is safe. `rows` says
    where each output has the batch, with None for an output that has none.
    """

    no_padding: str
    no_splitting: str
    rows: Sequence[OutputRows | None] = ()


def _varied(part: torch.Tensor, generator: torch.Generator, scale: float) -> torch.Tensor:
    """Other values of the same kind: an example may be all zeros, or repeat one row."""
    noise = torch.rand(part.shape, generator=generator, device="cpu").to(part.device)
    if part.is_floating_point() or part.is_complex():
        wide = part.float() if part.itemsize < 4 else part
        new = wide * (0.5 + noise) if wide.any() else noise - 0.5
        limit = torch.finfo(part.dtype).max / (2 * scale)
        return torch.where(wide.abs() < limit, new * scale, wide).to(part.dtype)
    if not part.numel():
        return part
    low, high = int(part.long().min()), int(part.long().max())
    if low == high:
        low, high = min(low, 0), max(high, 1)
    return (noise.double() * (high - low + 1) + low).floor().clamp(low, high).to(part.dtype)


def _batches(parts: Parts, input_axes: InputAxes) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Two batches of five rows that share the first two, and differ as much as they may in the others."""
    generator = torch.Generator().manual_seed(0)
    first = resized(parts, input_axes.batch, 5)
    for index, _ in input_axes.batch:
        if index == input_axes.batch[0][0] or first[index].is_floating_point():
            first[index] = _varied(first[index], generator, 1.0)
    second = [part.clone() for part in first]
    for index, axis in input_axes.batch:
        rest = second[index].narrow(axis, 2, 3)
        rest.copy_(_varied(rest, generator, 3.7))
    return first, second


def _out_of_range_batches(
    parts: Parts, input_axes: InputAxes
) -> list[tuple[list[torch.Tensor], list[torch.Tensor]]]:
    """As `_batches`, with an integer above the example's in the last row; or no pair, if that is unsafe.

    This exposes a module that takes a maximum over the batch, as of sequence lengths.
    """
    first, second = _batches(parts, input_axes)
    # On a GPU, an index out of range is no exception but the end of the process.
    axes = [(i, axis) for i, axis in input_axes.batch if second[i].dtype in (torch.int32, torch.int64)]
    if not axes or not all(part.is_cpu and part.numel() for part in parts):
        return []
    for index, axis in axes:
        second[index].select(axis, 4).fill_(first[index].max() + 1)
    return [(first, second)]


def _example_batches(parts: Parts, input_axes: InputAxes) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """As `_batches`, from the example's own rows, for a module that rejects made-up values."""
    first = resized(parts, input_axes.batch, 5)
    return first, pad(cut(first, input_axes.batch, 0, 2), input_axes.batch, 5, {})


def _row_candidates(small: torch.Tensor, large: torch.Tensor) -> list[OutputRows | None]:
    """Where an output may have the batch, given its values for 2 rows and for 5."""
    axes = [
        axis for axis, sizes in enumerate(zip(small.shape, large.shape, strict=True)) if len(set(sizes)) > 1
    ]
    if len(axes) != 1:
        return [None]
    per_row = small.shape[axes[0]] // 2
    is_multiple = large.shape[axes[0]] == 5 * per_row
    counts = [n for n in range(2, min(per_row, _MAX_GROUPS) + 1) if is_multiple and per_row % n == 0]
    return [OutputRows(axes[0]), *(OutputRows(axes[0], count, per_row) for count in counts)]


def probe_batch(
    flat: FlatModule, parts: Parts, input_axes: InputAxes, names: Sequence[str], *, check: bool
) -> BatchSafety:
    """Run batches that share some rows, to see whether one row's results depend on the other rows."""
    if not input_axes.batch:
        return BatchSafety(input_axes.no_batch_reason, input_axes.no_batch_reason)
    failure = ""
    out_of_range = _out_of_range_batches(parts, input_axes) if check else []
    for first, second in (*out_of_range, _batches(parts, input_axes), _example_batches(parts, input_axes)):
        inputs = [first, second, cut(second, input_axes.batch, 0, 2), cut(second, input_axes.batch, 2, 3)]
        try:
            runs = [flat.probe(batch) for batch in (*inputs, cut(second, input_axes.batch, 0, 1))]
        except Exception as error:
            failure = f"the module fails on a batch of 1, 2, 3 or 5 rows ({error})"
            # BatchNorm in training rejects a single row, but the other runs still show the real cause.
            try:
                runs = [flat.probe(batch) for batch in inputs]
            except Exception:
                continue
        if any(spec != runs[0][0] for spec, _ in runs):
            failure = "the structure of the result depends on the batch"
            break
        return _compare_runs([outputs for _, outputs in runs], names, check)
    return BatchSafety(failure, failure)


def _compare_runs(runs: list[list[torch.Tensor]], names: Sequence[str], check: bool) -> BatchSafety:
    """`runs` are the outputs for two batches, and for rows 0-1, rows 2-4 and perhaps row 0 of the second."""
    no_padding = no_splitting = ""
    found: list[OutputRows | None] = []
    for name, (first, second, head, tail, *single) in zip(names, zip(*runs, strict=True), strict=True):
        if any(run.dim() != head.dim() for run in (second, tail)) or any(
            map(int.__gt__, head.shape, second.shape)
        ):
            reason = f"the shape of {name!r} does not grow with the batch"
            return BatchSafety(reason, reason)
        fitting = [
            rows for rows in _row_candidates(head, second) if is_same(trim(second, head.shape, rows), head)
        ]
        rows = (fitting or _row_candidates(head, second))[0]
        found.append(rows)
        pads = bool(fitting) and is_same(
            trim(first, head.shape, rows), trim(second, head.shape, rows), same_kernels=True
        )
        if single and single[0].dim() == head.dim():
            pads = pads and is_same(trim(head, single[0].shape, rows), single[0])
        if check and not pads:
            no_padding = no_padding or f"{name!r} changes with the other rows: {_COUPLED}"
        if rows is None and head.shape != second.shape:
            no_splitting = no_splitting or f"{name!r} has the batch on several axes"
        elif check and not (pads and is_same(join([head, tail] if rows else [tail], rows), second)):
            no_splitting = no_splitting or f"{name!r} changes with the other rows: {_COUPLED}"
    return BatchSafety(no_padding, no_splitting, found)


def _fill_choices(part: torch.Tensor) -> list[float]:
    """Masks hide a position with 0, with True, or with the most negative number."""
    if part.is_floating_point():
        return [0, torch.finfo(part.dtype).min]
    return [0, 1] if part.dtype is torch.bool else [0]


def probe_sequence(
    flat: FlatModule, parts: Parts, input_axes: InputAxes, names: Sequence[str], *, check: bool
) -> dict[int, float] | str:
    """The values with which to pad each input so that results stay the same, or why there are none."""
    main = input_axes.seq[0][0]
    others = sorted({index for index, _ in input_axes.seq} - {main})
    if not check:
        return dict.fromkeys([main, *others], 0)
    generator = torch.Generator().manual_seed(0)
    length = max(size_on(shapes_of(parts), input_axes.seq), 3)
    short = resized(resized(parts, input_axes.batch, 2), input_axes.seq, length - length // 3)
    short[main] = _varied(short[main], generator, 1.0)
    reason = ""
    choices = itertools.product(*(_fill_choices(parts[index]) for index in others))
    for chosen in itertools.islice(choices, _MAX_FILLS):
        fills = {main: 0.0, **dict(zip(others, chosen, strict=True))}
        # Zeros can pass by luck, as under a maximum of positive values, so floats are tried with others.
        nonzero_fills = (
            {**fills, main: 3 * float(short[main].float().abs().max())}
            if short[main].is_floating_point()
            else fills
        )
        try:
            expected = flat.probe(short)[1]
            for trial in (fills, nonzero_fills) if nonzero_fills != fills else (fills,):
                padded = flat.probe(pad(short, input_axes.seq, length, trial))[1]
                trimmed = [trim(got, it.shape, None) for got, it in zip(padded, expected, strict=True)]
                if (index := first_difference(trimmed, expected)) is not None:
                    reason = f"padded positions change {names[index]!r}, so no mask hides them"
                    break
            else:
                return fills
        except Exception as error:
            reason = reason or f"the module fails on a padded sequence ({error})"
    return reason
