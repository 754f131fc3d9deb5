"""How calls of one set of shapes run: in which pieces, padded to what, and trimmed and joined how."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
import torch

from optap import OptapError
from optap.runtime import Cancellation
from optap_plugins.offload.batching.adjust import OutputRows, cut, join, pad, trim
from optap_plugins.offload.batching.axes import Shapes, shapes_of, size_on, with_size
from optap_plugins.offload.batching.probes import first_difference, is_same
from optap_plugins.offload.bound_executable import BoundExecutable, RunOverride
from optap_plugins.offload.export.compilation import Compilation
from optap_plugins.offload.flattening.flat_module import Parts
from optap_plugins.offload.options import padded_length, split_batch

_PAD_ADVICE = "Use a strategy that runs the real size, or name the batch axes if they were guessed wrong."
_SPLIT_ADVICE = "Raise max_batch, or name the batch axes if they were guessed wrong."
_SEQ_ADVICE = "Pass a mask, leave max_seq out, or use a strategy that runs the real size."


def strategy_error(compilation: Compilation, action: str, reason: str, advice: str) -> OptapError:
    strategy = compilation.options.strategy_name
    return OptapError(f"The strategy {strategy!r} cannot {action} of {compilation.name}: {reason}. {advice}")


def require_padding(compilation: Compilation) -> None:
    """Raise unless padding the batch leaves the module's results as they are."""
    if reason := compilation.batch_safety.no_padding:
        raise strategy_error(compilation, "pad the batch", reason, _PAD_ADVICE)


def require_fills(compilation: Compilation) -> dict[int, float]:
    """The value with which to pad the sequence of each input. Raises if no values keep the results."""
    if isinstance(compilation.fills, str):
        raise strategy_error(compilation, "pad the sequence", compilation.fills, _SEQ_ADVICE)
    return compilation.fills


@attrs.frozen(eq=False)
class _Piece:
    """One run within a `BatchPlan`: `rows` rows from `start` on, padded to `size`.

    `trimmed` are the shapes of its outputs without the padding.
    """

    start: int
    rows: int
    size: int
    executable: BoundExecutable
    trimmed: Shapes

    def without_padded_rows(self, output: torch.Tensor, rows: OutputRows | None) -> torch.Tensor:
        shape = list(output.shape)
        if rows:
            shape[rows.axis] = shape[rows.axis] * self.rows // self.size
        return trim(output, shape, rows)


class BatchPlan:
    """Splits, pads, runs, trims and joins the calls that have one set of input shapes.

    `Planner` makes and keeps it. `direct` is the one executable of a call that needs neither splitting nor
    padding. With `adjust` off, every call is such a call, whatever the strategy.
    """

    def __init__(self, compilation: Compilation, parts: Parts, *, adjust: bool = True) -> None:
        self.compilation = compilation
        options, input_axes, shapes = compilation.options, compilation.input_axes, shapes_of(parts)
        self._pieces: list[_Piece] = []
        self._rows: Sequence[OutputRows | None] = [None] * len(compilation.output_names)
        self._fills: dict[int, float] = {}
        self._length = 0
        self.direct: BoundExecutable | None = None
        self._check_length(shapes)
        batch = size_on(shapes, input_axes.batch) if input_axes.batch else 1
        if not batch:
            return
        runs = split_batch(options, batch) if input_axes.batch and adjust else [(batch, batch)]
        length = size_on(shapes, input_axes.seq) if input_axes.seq and adjust else 0
        if length and padded_length(options, length) != length:
            self._fills, self._length = require_fills(compilation), padded_length(options, length)
        if runs == [(batch, batch)] and not self._length:
            self.direct = BoundExecutable(compilation, parts, shapes, trimmed=False)
        else:
            self._plan_pieces(parts, runs)

    @property
    def precision(self) -> str | None:
        executables = [self.direct] if self.direct else [piece.executable for piece in self._pieces]
        return getattr(executables[0].executable, "precision", None) if executables else None

    def _check_length(self, shapes: Shapes) -> None:
        bound = self.compilation.options.max_seq
        for index, axis in self.compilation.input_axes.seq:
            if bound and shapes[index][axis] > bound:
                name, length = self.compilation.input_names[index], shapes[index][axis]
                raise OptapError(f"The input {name!r} has a length of {length}, above max_seq={bound}.")

    def _plan_pieces(self, parts: Parts, runs: list[tuple[int, int]]) -> None:
        compilation = self.compilation
        input_axes, shapes = compilation.input_axes, shapes_of(parts)
        action, advice = (
            ("split the batch", _SPLIT_ADVICE) if len(runs) > 1 else ("pad the input", _PAD_ADVICE)
        )
        if len(runs) > 1 and compilation.batch_safety.no_splitting:
            raise strategy_error(compilation, action, compilation.batch_safety.no_splitting, advice)
        if any(rows != size for rows, size in runs):
            require_padding(compilation)
        if len(runs) > 1 or runs[0][0] != runs[0][1]:
            self._rows = compilation.batch_safety.rows
        executables: dict[int, BoundExecutable] = {}
        start, is_proven = 0, True
        for rows, size in runs:
            real, padded = (with_size(shapes, input_axes.batch, it) for it in (rows, size))
            padded = with_size(padded, input_axes.seq, self._length) if self._length else padded
            if size not in executables:
                executables[size] = BoundExecutable(compilation, parts, padded, trimmed=True)
            executable, trimmed = executables[size], compilation.output_shapes(parts, real)
            if executable.shapes is None or trimmed is None:
                raise strategy_error(
                    compilation, action, "the shape of an output depends on the data", advice
                )
            if name := self._output_that_does_not_grow(trimmed, executable.shapes, rows):
                raise strategy_error(
                    compilation, action, f"the shape of {name!r} does not grow with the input", advice
                )
            # Where the export's assumptions fail, the module takes another path than the probes saw.
            is_proven = is_proven and (executable.formulas is None or executable.formulas.admits(shapes))
            self._pieces.append(_Piece(start, rows, size, executable, trimmed))
            start += rows
        if len(runs) > 1:
            whole = compilation.output_shapes(parts, shapes)
            is_proven = is_proven and whole == self._joined_shapes()
        if not is_proven and compilation.options.probe and (name := self._differs_in_torch(parts)):
            raise strategy_error(compilation, action, f"{name!r} depends on the size of the input", advice)

    def _output_that_does_not_grow(self, real: Shapes, padded: Shapes, rows: int) -> str | None:
        for name, small, large, at in zip(
            self.compilation.output_names, real, padded, self._rows, strict=True
        ):
            if len(small) != len(large) or any(map(int.__gt__, small, large)):
                return name
            if at and (at.axis >= len(small) or (at.per_row and small[at.axis] != at.per_row * rows)):
                return name
        return None

    def _joined_shapes(self) -> Shapes:
        found = []
        for index, rows in enumerate(self._rows):
            shape = list(self._pieces[0].trimmed[index])
            if rows:
                shape[rows.axis] = sum(piece.trimmed[index][rows.axis] for piece in self._pieces)
            found.append(tuple(shape))
        return tuple(found)

    def _differs_in_torch(self, parts: Parts) -> str | None:
        """The name of an output that differs when PyTorch runs the pieces in place of the whole call."""
        scratch = self.compilation.flat.isolated()
        padded = self._run_pieces(parts, lambda executable, inputs, *_: scratch.probe(inputs)[1], None, None)
        index = first_difference(self._join(self._trim(padded)), scratch.probe(parts)[1])
        return None if index is None else self.compilation.output_names[index]

    def run(self, parts: Parts, cancel: Cancellation | None, override: RunOverride | None = None) -> Parts:
        if self.direct is not None:
            return self.direct.run(parts, cancel, override)
        if not self._pieces:
            return self._run_empty(parts)
        padded = self._run_pieces(parts, BoundExecutable.run, cancel, override)
        return self._join(self._trim(padded)) if self.compilation.options.trim else self._join_padded(padded)

    def _check_unsplit(self, results: Sequence[Parts]) -> None:
        """Raise if the pieces disagree on an output without a batch axis, which is taken from the first.

        The probe misses such an output when only rare inputs change it, as with a flag for NaN.
        """
        for name, rows, (first, *rest) in zip(
            self.compilation.output_names, self._rows, zip(*results, strict=True), strict=True
        ):
            if rows is None and not all(is_same(it, first) for it in rest):
                reason = f"{name!r} has no batch axis, and differs between the pieces"
                raise strategy_error(self.compilation, "split the batch", reason, _SPLIT_ADVICE)

    def _run_pieces(
        self,
        parts: Parts,
        run: Callable[[BoundExecutable, Parts, Cancellation | None, RunOverride | None], Parts],
        cancel: Cancellation | None,
        override: RunOverride | None,
    ) -> Iterator[Parts]:
        """Cut and pad the inputs, give each piece to `run`, and yield its padded outputs."""
        input_axes = self.compilation.input_axes
        if self._length:
            parts = pad(parts, input_axes.seq, self._length, self._fills)
        for piece in self._pieces:
            if cancel and cancel.cancelled:
                raise OptapError("The run was cancelled.")
            inputs = pad(
                cut(parts, input_axes.batch, piece.start, piece.rows), input_axes.batch, piece.size, {}
            )
            yield run(piece.executable, inputs, cancel, override)

    def _trim(self, padded: Iterable[Parts]) -> list[Parts]:
        return [
            list(map(trim, outputs, piece.trimmed, self._rows))
            for outputs, piece in zip(padded, self._pieces, strict=True)
        ]

    def _join_padded(self, padded: Iterable[Parts]) -> Parts:
        """Join outputs with their padding. Only the last piece keeps padded rows, so real ones stay first."""
        results = list(padded)
        if len(results) == 1:
            return results[0]
        if self.compilation.options.probe:
            self._check_unsplit(self._trim(results))
        for place, piece in enumerate(self._pieces[:-1]):
            results[place] = list(map(piece.without_padded_rows, results[place], self._rows))
        return list(map(join, zip(*results, strict=True), self._rows))

    def _join(self, results: Sequence[Parts]) -> Parts:
        if len(results) == 1:
            return results[0]
        if self.compilation.options.probe:
            self._check_unsplit(results)
        return list(map(join, zip(*results, strict=True), self._rows))

    def _run_empty(self, parts: Parts) -> Parts:
        """The outputs for a batch of no rows. No backend is asked, because several crash on one."""
        compilation = self.compilation
        input_axes, shapes = compilation.input_axes, shapes_of(parts)
        two, four = (compilation.output_shapes(parts, with_size(shapes, input_axes.batch, n)) for n in (2, 4))
        if two is not None and four is not None:
            empty = [
                [0 if b == 2 * a else a for a, b in zip(*it, strict=True)]
                for it in zip(two, four, strict=True)
            ]
            if all(0 in shape for shape in empty):
                kinds = zip(empty, compilation.output_kinds, strict=True)
                return [torch.empty(shape, dtype=dtype, device=device) for shape, (dtype, device) in kinds]
        # Some output is not empty, such as a sum over the batch, so PyTorch has to compute it.
        return [output.clone() for output in compilation.flat.isolated().probe(parts)[1]]
