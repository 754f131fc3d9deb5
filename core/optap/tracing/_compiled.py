"""What happens when a module with hooks calls a function that is under torch.compile.

The compiler would trace into the mode. It is given `stand_in` to trace instead, which breaks the graph at
each operator, so that the operator runs eagerly with its hooks. But ``fullgraph=True`` allows no break, and
torch itself compiles ``flex_attention`` and ``cond`` that way: those stay compiled.

A compiled module with hooks runs eagerly too. Either way, other random numbers are drawn than Inductor's.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from optap import _torch
from optap._devices import is_capturing_graph
from optap.tracing._state import TracerProtocol, state, untraced

_TORCH = os.path.join(torch.__path__[0], "")  # noqa: PTH118
_DRAWS = (
    "{} is compiled, and runs eagerly on the steps on which it is tapped. It then "
    "draws other random numbers than Inductor does, so this run departs from an untapped one. "
    "For the same draws in both, compile with options={{'fallback_random': True}}."
)
_has_broken_a_graph = False  # until then, no random operator needs a search of the stack


def stand_in(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """What torch.compile traces in place of the mode's ``__torch_function__``."""
    kwargs = kwargs or {}
    if not _must_stay_whole():
        _break_graph()
    return func(*args, **kwargs)


def notice_draw(name: str, tracer: TracerProtocol, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Warn if this call of a random operator runs eagerly in a function that Inductor would have compiled."""
    if not _has_broken_a_graph or ("dropout" in name and not _drops(*args, **kwargs)):
        return
    if _torch.draws_unlike_eager():
        tracer.notify(_DRAWS, _DRAWS.format(f"A function in {tracer.index.name}"))


def _drops(input: Any = None, p: float = 0.5, train: bool = True, *_: Any, **named: Any) -> bool:
    return bool(named.get("training", train)) and p != 0


@_torch.skip_frame_recursively
def _break_graph() -> None:
    """The compiler cannot trace this, so it leaves the whole operator to the real mode."""


@_torch.constant_when_compiled
def _must_stay_whole() -> bool:
    """Whether the function being compiled allows no graph break. If it is the user's, warn of that."""
    global _has_broken_a_graph
    if (code := _torch.unbreakable_code()) is None:
        _has_broken_a_graph = True
        return False
    if not code.co_filename.startswith(_TORCH):
        for scope in state.scope:
            if scope.table is not None:
                scope.forward.tracer.notify(
                    code,
                    f"{code.co_name} ({code.co_filename}:{code.co_firstlineno}) is compiled with "
                    "fullgraph=True, so optap sees only the operators that the compiler leaves of it. "
                    "To tap them all, drop fullgraph.",
                )
    return True


@_torch.skip_frame_recursively
def noticing_draws(
    module: nn.Module, enter: Callable[..., Any], tracers: tuple[TracerProtocol, ...], *args: Any
) -> Any:
    """Call `enter`, and warn if `module`, which Inductor would have compiled, draws random numbers."""
    before = _generator_states(module)
    result = enter(tracers, *args)
    if tracers and not all(map(torch.equal, before, _generator_states(module))):
        tracers[0].notify(_DRAWS, _DRAWS.format(type(_torch.uncompiled(module) or module).__name__))
    return result


def _generator_states(module: nn.Module) -> list[torch.Tensor]:
    """That of the host, and of the device that the module's first weight is on."""
    with untraced():
        device = next((it.device for it in module.parameters()), None)
        if device is None or device.type in ("cpu", "meta") or is_capturing_graph():
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]
