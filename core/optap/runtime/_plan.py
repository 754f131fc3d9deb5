"""How calls of one set of shapes run: in which pieces, padded to what, and trimmed and joined how."""

from collections.abc import Callable, Sequence

import attrs
import torch

from optap._errors import OptapError
from optap.runtime._adjust import Rows, cut, join, pad, trim
from optap.runtime._compilation import Compilation
from optap.runtime._function import Parts
from optap.runtime._layout import Shapes, shapes_of, size_on, with_size
from optap.runtime._probes import first_difference, is_same
from optap.runtime._protocols import Cancellation
from optap.runtime._step import Runner, Step

_PAD_ADVICE = "Use a strategy that runs the real size, or name the batch axes if they were guessed wrong."
_SPLIT_ADVICE = "Raise max_batch, or name the batch axes if they were guessed wrong."
_SEQ_ADVICE = "Pass a mask, leave max_seq out, or use a strategy that runs the real size."


def refuse(compilation: Compilation, action: str, reason: str, advice: str) -> OptapError:
    strategy = compilation.options.strategy_name
    return OptapError(f"The strategy {strategy!r} cannot {action} of {compilation.name}: {reason}. {advice}")


def require_padding(compilation: Compilation) -> None:
    if reason := compilation.verdict.no_padding:
        raise refuse(compilation, "pad the batch", reason, _PAD_ADVICE)


def require_fills(compilation: Compilation) -> dict[int, float]:
    if isinstance(compilation.fills, str):
        raise refuse(compilation, "pad the sequence", compilation.fills, _SEQ_ADVICE)
    return compilation.fills


@attrs.frozen(eq=False)
class _Piece:
    start: int
    rows: int
    size: int
    step: Step
    trimmed: Shapes


class Plan:
    """With `adjust` off, the call runs as it is, whatever the strategy."""

    def __init__(self, compilation: Compilation, parts: Parts, *, adjust: bool = True) -> None:
        self.compilation = compilation
        options, layout, shapes = compilation.options, compilation.layout, shapes_of(parts)
        self._pieces: list[_Piece] = []
        self._rows: Sequence[Rows | None] = [None] * len(compilation.output_names)
        self._fills: dict[int, float] = {}
        self._length = 0
        self.direct: Step | None = None
        self._check_length(shapes)
        batch = size_on(shapes, layout.batch) if layout.batch else 1
        if not batch:
            return
        runs = options.runs(batch) if layout.batch and adjust else [(batch, batch)]
        length = size_on(shapes, layout.seq) if layout.seq and adjust else 0
        if length and options.run_length(length) != length:
            self._fills, self._length = require_fills(compilation), options.run_length(length)
        if runs == [(batch, batch)] and not self._length:
            self.direct = Step(compilation, parts, shapes, trimmed=False)
        else:
            self._plan_pieces(parts, runs)

    @property
    def precision(self) -> str | None:
        steps = [self.direct] if self.direct else [piece.step for piece in self._pieces]
        return getattr(steps[0].executable, "precision", None) if steps else None

    def _check_length(self, shapes: Shapes) -> None:
        bound = self.compilation.options.max_seq
        for index, axis in self.compilation.layout.seq:
            if bound and shapes[index][axis] > bound:
                name, length = self.compilation.input_names[index], shapes[index][axis]
                raise OptapError(f"The input {name!r} has a length of {length}, above max_seq={bound}.")

    def _plan_pieces(self, parts: Parts, runs: list[tuple[int, int]]) -> None:
        compilation = self.compilation
        layout, shapes = compilation.layout, shapes_of(parts)
        action, advice = (
            ("split the batch", _SPLIT_ADVICE) if len(runs) > 1 else ("pad the input", _PAD_ADVICE)
        )
        if len(runs) > 1 and compilation.verdict.no_splitting:
            raise refuse(compilation, action, compilation.verdict.no_splitting, advice)
        if any(rows != size for rows, size in runs):
            require_padding(compilation)
        if len(runs) > 1 or runs[0][0] != runs[0][1]:
            self._rows = compilation.verdict.rows
        steps: dict[int, Step] = {}
        start, is_proven = 0, True
        for rows, size in runs:
            real, padded = (with_size(shapes, layout.batch, it) for it in (rows, size))
            padded = with_size(padded, layout.seq, self._length) if self._length else padded
            if size not in steps:
                steps[size] = Step(compilation, parts, padded, trimmed=True)
            step, trimmed = steps[size], compilation.output_shapes(parts, real)
            if step.shapes is None or trimmed is None:
                raise refuse(compilation, action, "the shape of an output depends on the data", advice)
            if name := self._misfit(trimmed, step.shapes, rows):
                raise refuse(
                    compilation, action, f"the shape of {name!r} does not grow with the input", advice
                )
            # Where the export's assumptions fail, the module takes another path than the probes saw.
            is_proven = is_proven and (step.formulas is None or step.formulas.admits(shapes))
            self._pieces.append(_Piece(start, rows, size, step, trimmed))
            start += rows
        if len(runs) > 1:
            whole = compilation.output_shapes(parts, shapes)
            is_proven = is_proven and whole == self._joined_shapes()
        if not is_proven and compilation.options.probe and (name := self._differs_in_torch(parts)):
            raise refuse(compilation, action, f"{name!r} depends on the size of the input", advice)

    def _misfit(self, real: Shapes, padded: Shapes, rows: int) -> str | None:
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
        twin = self.compilation.function.isolated()
        got = self._run_pieces(parts, lambda step, inputs: twin.probe(inputs)[1], None)
        index = first_difference(got, twin.probe(parts)[1])
        return None if index is None else self.compilation.output_names[index]

    def run(self, parts: Parts, cancel: Cancellation | None, runner: Runner | None = None) -> Parts:
        if self.direct is not None:
            return self.direct.run(parts, cancel, runner)
        if not self._pieces:
            return self._run_empty(parts)
        return self._run_pieces(parts, lambda step, inputs: step.run(inputs, cancel, runner), cancel)

    def _check_unsplit(self, results: Sequence[Parts]) -> None:
        """The first piece stands for an output without rows. A flag for rare values fools the probe."""
        for name, rows, (first, *rest) in zip(
            self.compilation.output_names, self._rows, zip(*results, strict=True), strict=True
        ):
            if rows is None and not all(is_same(it, first) for it in rest):
                reason = f"{name!r} has no batch axis, and differs between the pieces"
                raise refuse(self.compilation, "split the batch", reason, _SPLIT_ADVICE)

    def _run_pieces(
        self, parts: Parts, run: Callable[[Step, Parts], Parts], cancel: Cancellation | None
    ) -> list[torch.Tensor]:
        layout, results = self.compilation.layout, []
        if self._length:
            parts = pad(parts, layout.seq, self._length, self._fills)
        for piece in self._pieces:
            if cancel and cancel.cancelled:
                raise OptapError("The run was cancelled.")
            inputs = pad(cut(parts, layout.batch, piece.start, piece.rows), layout.batch, piece.size, {})
            results.append(list(map(trim, run(piece.step, inputs), piece.trimmed, self._rows)))
        if len(results) == 1:
            return results[0]
        if self.compilation.options.probe:
            self._check_unsplit(results)
        return list(map(join, zip(*results, strict=True), self._rows))

    def _run_empty(self, parts: Parts) -> Parts:
        """No backend is asked about an empty batch: several crash on one."""
        compilation = self.compilation
        layout, shapes = compilation.layout, shapes_of(parts)
        two, four = (compilation.output_shapes(parts, with_size(shapes, layout.batch, n)) for n in (2, 4))
        if two is not None and four is not None:
            empty = [
                [0 if b == 2 * a else a for a, b in zip(*it, strict=True)]
                for it in zip(two, four, strict=True)
            ]
            if all(0 in shape for shape in empty):
                kinds = zip(empty, compilation.output_kinds, strict=True)
                return [torch.empty(shape, dtype=dtype, device=device) for shape, (dtype, device) in kinds]
        # Some output has values even so, as a sum over the batch has.
        return [output.clone() for output in compilation.function.isolated().probe(parts)[1]]
