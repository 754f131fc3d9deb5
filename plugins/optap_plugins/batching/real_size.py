"""Strategies that run a batch at its real size."""

import attrs

from optap import OptapError


@attrs.frozen
class Dynamic:
    """Run the real size. A batch above ``max_batch`` is split."""

    needs_dynamic_shapes = True

    def split(self, batch: int, max_batch: int | None) -> list[tuple[int, int]]:
        most = max_batch or batch
        return [(rows, rows) for rows in (min(most, batch - start) for start in range(0, batch, most))]


@attrs.frozen
class Strict:
    """Never pad and never split. A batch above ``max_batch`` is an error."""

    needs_dynamic_shapes = False

    def split(self, batch: int, max_batch: int | None) -> list[tuple[int, int]]:
        if max_batch and batch > max_batch:
            raise OptapError(
                f"A batch of {batch} is above max_batch={max_batch}, and the strategy 'strict' does not "
                "split. Raise max_batch, or use another strategy."
            )
        return [(batch, batch)]
