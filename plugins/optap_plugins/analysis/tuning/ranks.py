"""Share `tune`'s batches among the ranks of a job.

Each rank is given all batches and runs its part of them. After every run the ranks exchange their sums, so
all make the same choices. They do that through the job's store, which needs no order with FSDP's collectives.
"""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

import optap
from optap.provisional import warn
from optap.tracing import tensors_in
from optap_plugins._torch import is_fsdp_module
from optap_plugins.capture.tensors import is_plain

_Value = TypeVar("_Value")
_ALONE = "so each rank tunes on all of its batches by itself. To ask for that, give tune group=False."

_SAMPLES = 64


class Ranks:
    """The ranks that tune together. Before `joined`, or in a job of one process, there is only this one.

    Args:
        group: As `tune` takes it.
        request: The arguments that must be equal on all ranks, as text.
    """

    def __init__(self, group: Any = False, request: str = "") -> None:
        self.index, self.size = 0, 1
        self._group, self._request = group, request
        self._exchange: Any = None

    @contextlib.contextmanager
    def joined(self, model: nn.Module, batches: Sequence[Sequence[Any]]) -> Iterator[None]:
        """Inside, the work is shared if all ranks have come with the same model, batches and request."""
        if self._group is False or not torch.distributed.is_available():
            yield
            return
        # Imported here, since a job of one process needs none of it.
        from optap_plugins.distributed.exchange import Exchange
        from optap_plugins.distributed.rank_group import find_rank_group

        must_share = self._group is not None or is_sharded(model)
        try:
            group = find_rank_group(None if self._group is True else self._group)
        except optap.OptapError as error:  # the job has no store, as under MPI
            if self._group is not None:
                raise
            group = None
            warn(f"tune cannot reach the other ranks ({error}), {_ALONE}")
        if group is None or _splits_each_batch(model):
            yield
            return
        exchange = Exchange.meet(group, "tune", patient=must_share)
        with exchange or contextlib.nullcontext():
            problem = "Not all ranks have called tune" if exchange is None else None
            if exchange is not None:
                mine = {
                    "arguments": self._request,
                    "model": _model_key(model),
                    "batches": list(map(_checksum, batches)),
                }
                every = exchange.gather(mine)
                if differing := [key for key in mine if any(one[key] != mine[key] for one in every)]:
                    problem = f"The ranks have called tune with different {' and '.join(differing)}"
            if problem is None:
                self._exchange, self.index, self.size = exchange, group.index, len(group.ranks)
            elif must_share:
                raise optap.ConfigError(
                    f"{problem}. Call it on every rank with the same model, arguments and batches: "
                    "it shares out the batches by itself."
                )
            else:
                warn(f"{problem}, {_ALONE}")
            yield

    def share(self, count: int) -> list[tuple[int, bool]]:
        """The places of the batches that this rank runs, each with whether it counts.

        All ranks run equally many, since FSDP gathers weights in each pass. The first batch fills the gap.
        """
        places = range(self.index, count + -count % self.size, self.size)
        return [(place, True) if place < count else (0, False) for place in places]

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's `value`, in their order. Its tensors must be on the host."""
        return [value] if self.size == 1 else self._exchange.gather(value)

    def in_order(self, values: Sequence[_Value]) -> list[_Value]:
        """From a value for each batch that counts here, those of all batches."""
        every = self.gather(values)
        return [every[place % self.size][place // self.size] for place in range(sum(map(len, every)))]


def request_text(arguments: Sequence[object]) -> str:
    """The arguments as text that is equal on all ranks, so without the addresses of functions."""
    return repr([getattr(it, "__qualname__", type(it).__name__) if callable(it) else it for it in arguments])


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP gathers some of its weights as it runs."""
    return any(map(is_fsdp_module, model.modules()))


def _splits_each_batch(model: nn.Module) -> bool:
    """Whether the ranks must run the same batch, as under tensor parallelism, or may have to, as in FSDP1."""
    fsdp = [module for module in model.modules() if is_fsdp_module(module)]
    gathered = {id(parameter) for module in fsdp for parameter in module.parameters()}
    for parameter in model.parameters():
        if (placements := getattr(parameter, "placements", None)) is not None:
            # FSDP2 shards over its last axis of the mesh, and replicates over one before that.
            *replicated, last = placements
            if not (
                id(parameter) in gathered and last.is_shard() and all(p.is_replicate() for p in replicated)
            ):
                return True
    return not all(hasattr(module, "reshard") for module in fsdp)


def _model_key(model: nn.Module) -> tuple[object, ...]:
    """Names and shapes, and a sample of the values that every rank holds. Batch norm's buffers count too."""
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    whole = [one for one in tensors.values() if is_plain(one) and one.is_contiguous()]
    samples = [one.detach().view(-1)[:: max(1, one.numel() // _SAMPLES)] for one in whole]
    return [(name, tuple(one.shape)) for name, one in tensors.items()], _checksum(samples)


def _checksum(values: Sequence[Any]) -> tuple[int, int]:
    crc = 0
    for tensor in filter(is_plain, tensors_in(values)):
        crc = zlib.crc32(repr((tensor.dtype, tuple(tensor.shape))).encode(), crc)
        flat = tensor.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc) if len(flat) else crc
    return len(values), crc
