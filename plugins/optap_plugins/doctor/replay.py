"""Run a `Tape` again under a tap of its own, and leave the training run as it was."""

import contextlib
import itertools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap.provisional import newer_taps_only
from optap.tracing import map_tensors
from optap_plugins import _torch
from optap_plugins.autotap import calls
from optap_plugins.autotap.process import OUTSIDE
from optap_plugins.autotap.registry import unwrapped
from optap_plugins.capture import preserve_model
from optap_plugins.capture.model_state import ANALYSIS_COPY_MB
from optap_plugins.doctor.tape import Entry, LightningStep, Tape, results_in

_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


class ReplayError(Exception):
    """The step cannot be run again. The message says why, as the end of a sentence."""

    def __init__(self, reason: str, records: Sequence[dict[str, Any]] = ()) -> None:
        """`records` are those of the part that did run."""
        super().__init__(reason)
        self.records = list(records)


class _NoCollectives(_torch.TorchDispatchMode):
    """One rank replays alone, so a collective would hang the job."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise ReplayError("the model communicates with other ranks")
        return func(*args, **(kwargs or {}))


@attrs.frozen
class Replayed:
    """What `replay` returns."""

    loss: float | None
    """The sum of what was differentiated, still with any loss scale. None if the tape has no backward."""
    records: list[dict[str, Any]]


def _call_from(source: str | None, function: Any, args: Any, kwargs: Any) -> Any:
    """Call `function` from a frame at the script's line, which optap then gives as the operator's source."""
    file, _, line = (source or "").rpartition(":")
    code = _CALL.replace(co_filename=file, co_firstlineno=int(line)) if line.isdecimal() else _CALL
    return types.FunctionType(code, {"__name__": "__main__"})(function, args, kwargs)


def _can_advance(value: object, depth: int = 2) -> bool:
    """Whether it is or holds what a second run could move on for good: an iterator, a gym, a scheduler."""
    if isinstance(value, Iterator) or (hasattr(type(value), "step") and not isinstance(value, nn.Module)):
        return True
    held = (
        one for name, one in getattr(value, "__dict__", {}).items() if name not in ("_trainer", "_fabric")
    )
    return depth > 0 and not isinstance(value, type) and any(_can_advance(one, depth - 1) for one in held)


def _check_replayable(tape: Tape, models: dict[str | None, nn.Module]) -> None:
    if not tape.is_whole:
        raise ReplayError("the step is too large to keep")
    if not tape.entries:
        raise ReplayError(
            "optap saw no call of the model in it, as inside a compiled function, or at a second optimizer"
        )
    for entry in tape.entries:
        if isinstance(step := entry.function, LightningStep):
            if not step.module.automatic_optimization:
                raise ReplayError(f"under Lightning's DDP that takes {step.name}, which steps the optimizer")
            if _can_advance(step.module) or any(map(_can_advance, entry.arguments[0])):
                raise ReplayError(
                    f"under Lightning's DDP that takes {step.name}, which may advance an iterator or the like"
                )
    for module in itertools.chain.from_iterable(model.modules() for model in models.values()):
        has_shards = any(hasattr(one, "placements") for one in module.parameters(recurse=False))
        if has_shards or _torch.is_fsdp_module(module):
            raise ReplayError("the model is sharded over ranks")


def replay(
    tape: Tape,
    models: dict[str | None, nn.Module],
    features: list[dict[str, Any]],
    prepare: Callable[[optap.Tap], object] | None = None,
    *,
    backward: bool = True,
) -> Replayed:
    """Run `tape` on the present weights, with `features` on `models` and on the code outside them.

    Gradients, buffers, attributes and random generators are as before afterwards, and no other tap
    sees any of it. `prepare` may add hooks to the tap.
    """
    _check_replayable(tape, models)
    called = [entry.function for entry in tape.entries if isinstance(entry.function, nn.Module)]
    everything = nn.ModuleList(dict.fromkeys(map(unwrapped, (*models.values(), *called))))
    tap = None
    try:
        with _isolated(), preserve_model(everything, copy_mb=ANALYSIS_COPY_MB) as state:
            with optap.Tap({"features": features}, group=False) as tap:
                for name, model in models.items():
                    tap.add(unwrapped(model), name or "")
                with tap.outside(OUTSIDE):
                    tap.before("*", state.back_up)
                    if prepare is not None:
                        prepare(tap)
                    loss = _run(tape, [p for p in everything.parameters() if p.requires_grad and backward])
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        reason = (
            first_line
            if isinstance(error, ReplayError)
            else f"that raised {type(error).__name__}: {first_line}"
        )
        raise ReplayError(reason, [] if tap is None else tap.records) from error
    return Replayed(loss, tap.records)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    with calls.muted(), newer_taps_only(), warnings.catch_warnings(action="ignore"):
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        with torch.compiler.set_stance("force_eager"):
            with _NoCollectives() if has_ranks else contextlib.nullcontext():  # type: ignore[no-untyped-call]
                yield


def _run(tape: Tape, parameters: list[nn.Parameter]) -> float | None:
    values: dict[int, torch.Tensor] = {}
    last_use = {number: entry for entry in tape.entries for number in entry.links.values()}
    backwards = [entry for entry in tape.entries if entry.function is None]
    losses = []
    for entry in tape.entries:
        args, kwargs = _arguments(entry, values)
        for number in set(entry.links.values()):
            if last_use[number] is entry:
                del values[number]
        if entry.function is None:
            with optap.untraced():
                losses.append(args[0].detach().sum().item())
            if parameters:
                _differentiate(args[0], parameters, keep=entry is not backwards[-1] and bool(values))
            continue
        for generator, state in entry.random_states:
            generator.set_state(state)
        function = unwrapped(entry.function) if isinstance(entry.function, nn.Module) else entry.function
        device, dtype = entry.autocast or ("cpu", None)
        with torch.set_grad_enabled(entry.has_gradients), torch.autocast(device, dtype, dtype is not None):
            results = results_in(_call_from(entry.source, function, args, kwargs))
        if len(results) != len(entry.results):
            raise ReplayError("a call gave other results the second time")
        values |= {n: tensor for n, tensor in zip(entry.results, results, strict=True) if n in last_use}
    return sum(losses) if losses else None


def _arguments(entry: Entry, values: dict[int, torch.Tensor]) -> tuple[Any, Any]:
    places = itertools.count()

    def fill(tensor: torch.Tensor) -> torch.Tensor:
        if (number := entry.links.get(next(places))) is not None:
            return values[number]
        if isinstance(tensor, nn.Parameter):
            return tensor
        # A copy, since a call may write to its input.
        with optap.untraced(), torch.enable_grad():
            return tensor.detach().requires_grad_(tensor.requires_grad).clone()

    args, kwargs = map_tensors(entry.arguments, fill)
    return args, kwargs


def _differentiate(loss: torch.Tensor, parameters: list[nn.Parameter], *, keep: bool) -> None:
    """Without accumulating, since hooks on the parameters would reduce over ranks or step an optimizer."""
    with optap.untraced():
        ones = torch.ones_like(loss)
    torch.autograd.grad(loss, parameters, ones, retain_graph=keep, allow_unused=True)
