"""Split a GEMM into fprop, dgrad and wgrad, so that the inputs and result of each can be modified alone.

The backward products are torch's own: each is the derivative of the same operator on other inputs.
So they are right for every signature, and bitwise the native ones where nothing is modified.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from optap import _torch
from optap._errors import OptapError
from optap.features._call_sites import BACKWARD, GEMM_OF, GRADIENT_OF
from optap.features._site_runner import SiteRunner
from optap.tracing import Call, Run
from optap.tracing._call import replace_inputs
from optap.tracing._tensor_tree import map_leaves, map_tensors


class _Inside(threading.local):
    """Per thread: whether the forward product of a split GEMM is running. `check_nesting` reads it."""

    split = False


_inside = _Inside()


def check_nesting(call: Call, runner: SiteRunner) -> None:
    """Autograd does not see a product that another tap has split, so backward work on it would be lost."""
    if _inside.split and (
        any(gemm != "fprop" for _, gemm in runner.plan.modify) or not BACKWARD.isdisjoint(runner.plan.inspect)
    ):
        call._scope.forward.tracer.notify(
            "nested",
            f"Two taps modify tensors of {call.address}, and the older one cannot reach its backward pass. "
            "Put both sets of entries into one config.",
        )


def run_gemm(
    call: Call, run: Run, runner: SiteRunner, tensors: list[torch.Tensor], roles: dict[str, int]
) -> Any:
    casts = _torch.any_autocast() and "out" not in call.kwargs and not _torch.escapes_autocast(call.func)
    if casts and _autocasts(device := tensors[0].device.type):
        # Inside a Function the casts would be hidden from autograd, and from the modifiers.
        low = torch.get_autocast_dtype(device)
        tensors = [t.to(low) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]
        with torch.autocast(device, enabled=False):
            return run_gemm(call, run, runner, tensors, roles)
    product = _Product(runner, call.func, None, roles, (call, run))
    # Under vmap a tensor does not show that it needs a gradient, and `forward` would cut that off.
    records = torch.is_grad_enabled() and (_torch.is_transformed() or any(t.requires_grad for t in tensors))
    if not (records or _torch.may_have_tangents()):
        return product.forward(tensors)
    places = iter(range(len(tensors)))
    product.template = map_tensors((call.args, call.kwargs), lambda _: _Placeholder(next(places)))
    outer = _inside.split
    try:
        _inside.split = True
        return _Split.apply(product, *tensors)  # type: ignore[no-untyped-call]
    finally:
        _inside.split = outer
        product.running = None


def _autocasts(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


@attrs.frozen
class _Placeholder:
    """Stands for the tensor at `place` in a call's arguments, so that keeping them keeps no tensor."""

    place: int


@attrs.define(eq=False)
class _Product:
    """One GEMM call, which `_Split` runs forward and backward with the modifiers applied to each product."""

    runner: SiteRunner
    func: Callable[..., torch.Tensor]
    template: Any  # the arguments, without their tensors
    roles: dict[str, int]
    running: tuple[Call, Run] | None

    def forward(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        assert self.running is not None
        call, run = self.running
        inputs = dict(enumerate(tensors))
        for name, place in self.roles.items():
            inputs[place] = self.runner.modify(
                (name, "fprop"), inputs[place], recomputing=call.recomputing, detach=True
            )
        replace_inputs(call, inputs)
        return self.runner.modify(("output", "fprop"), run(), recomputing=call.recomputing, detach=True)

    def backward(
        self, tensors: Sequence[torch.Tensor], gradient: torch.Tensor, needs: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        found: dict[int, torch.Tensor] = {}
        for name, place in self.roles.items():
            if needs[place]:
                gemm = GEMM_OF[name]
                partner, at = next((n, p) for n, p in self.roles.items() if n != name)
                upstream = self._modify("gradient", gemm, gradient)
                factor = self._modify(partner, gemm, tensors[at])
                if upstream is not gradient or factor is not tensors[at]:
                    inputs = [factor if p == at else tensor for p, tensor in enumerate(tensors)]
                    found |= self._derive(inputs, upstream, needs, [place])
        if rest := [place for place, need in enumerate(needs) if need and place not in found]:
            found |= self._derive(tensors, gradient, needs, rest)
        for name, place in self.roles.items():
            if place in found:
                found[place] = self._modify(GRADIENT_OF[name], GEMM_OF[name], found[place])
        return [found.get(place) for place in range(len(tensors))]

    def _modify(self, name: str, gemm: str, tensor: torch.Tensor) -> torch.Tensor:
        if _torch.is_batch_of_gradients(tensor) and (name, gemm) in self.runner.plan.modify:
            raise OptapError(
                f"The {name} of {self.runner.address} cannot be modified under is_grads_batched, as in a "
                "vectorized jacobian. Use torch.func.jacrev, or vectorize=False."
            )
        value = self.runner.modify((name, gemm), tensor, detach=True)
        if value is not tensor and tensor.requires_grad and torch.is_grad_enabled():
            return _StraightThrough.apply(tensor, value)  # type: ignore[no-any-return, no-untyped-call]
        return value

    def _call(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        args, kwargs = map_leaves(self.template, _Placeholder, lambda placeholder: tensors[placeholder.place])
        return self.func(*args, **kwargs)

    def _derive(
        self,
        tensors: Sequence[torch.Tensor],
        gradient: torch.Tensor,
        needs: Sequence[bool],
        places: list[int],
    ) -> dict[int, torch.Tensor]:
        """The gradients of the inputs at `places`."""
        if _torch.is_transformed():

            def of_these(*these: torch.Tensor) -> torch.Tensor:
                given = dict(zip(places, these, strict=True))
                return self._call([given.get(place, tensor) for place, tensor in enumerate(tensors)])

            pull_back = torch.func.vjp(of_these, *(tensors[place] for place in places))[1]
            return dict(zip(places, pull_back(gradient), strict=True))
        twice = torch.is_grad_enabled()
        with torch.enable_grad():
            # matmul chooses its kernels by which inputs need gradients, so that stays as it was.
            inputs = [
                t.view_as(t) if twice and t.requires_grad else t.detach().requires_grad_(need)
                for t, need in zip(tensors, needs, strict=True)
            ]
            plain = all(type(t) is torch.Tensor and t.layout is torch.strided for t in (*inputs, gradient))
            with _GraphOnly(gradient.shape) if plain else contextlib.nullcontext():
                output = self._call(inputs)
        gradients = torch.autograd.grad(output, [inputs[p] for p in places], gradient, create_graph=twice)
        return dict(zip(places, gradients, strict=True))


class _GraphOnly(_torch.PlainDispatchMode):
    """A mode in which `_Product` has autograd record a product without computing its unused result."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self._shape = shape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func in (aten.mm.default, aten.bmm.default, aten.addmm.default):
            left, right = args[-2:]
            return left.new_empty((*left.shape[:-1], right.shape[-1]))
        if func is aten.convolution.default and args[0].ndim == len(self._shape):
            return args[0].new_empty(self._shape)
        return func(*args, **(kwargs or {}))


class _Split(torch.autograd.Function):
    """The autograd node of a GEMM whose tensors are modified. It hands both directions to a `_Product`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(product: _Product, *tensors: torch.Tensor) -> torch.Tensor:
        # A view made in here could not be changed in place afterwards.
        return product.forward(tensors).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.product = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        device = gradient.device.type
        with torch.autocast(device, enabled=False) if _autocasts(device) else contextlib.nullcontext():
            return None, *ctx.product.backward(ctx.saved_tensors, gradient, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise OptapError(
            f"Forward-mode AD cannot pass through {ctx.product.runner.address}, whose tensors are modified. "
            "Use backward, or exclude this operator."
        )


class _StraightThrough(torch.autograd.Function):
    """Gives a modified value in place of a tensor, and passes the gradient on unchanged."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None
