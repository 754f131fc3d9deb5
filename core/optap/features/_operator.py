"""Run one operator with the features' work on each of its tensors, forward and backward."""

from functools import partial
from typing import Any

import torch

from optap import _torch
from optap.features import _gemm
from optap.features._layout import BACKWARD, GRADIENT_OF, Place
from optap.features._work import Work
from optap.tracing import Call, GradientWatch, Run
from optap.tracing._call import replace_inputs
from optap.tracing._tensor_tree import replace_at, tensors_in


def run_operator(call: Call, run: Run, work: Work, tensors: list[torch.Tensor], roles: dict[str, int]) -> Any:
    inspect, modify, recomputing = work.jobs.inspect, work.jobs.modify, call.recomputing
    if not recomputing:
        for name, place in roles.items():
            if name in inspect:
                work.inspect(name, tensors[place])
    watch = None
    if torch.is_grad_enabled() and not BACKWARD.isdisjoint(inspect):
        watch = GradientWatch(call)
    _gemm.check_nesting(call, work)

    if not modify:
        result = run(in_place=True)
    else:
        given = call.args, call.kwargs
        try:
            apply = _run_modified if work.jobs.layout.axes is None else _gemm.run_gemm
            result = apply(call, run, work, tensors, roles)
        finally:
            call.args, call.kwargs = given

    if watch is not None or "output" in inspect:
        outputs = _outputs(result)
        if not recomputing:
            for index, output in outputs.items():
                work.inspect("output", output, index)
        if watch is not None:
            _watch(watch, work, outputs, roles)
    return result


def _outputs(result: Any) -> dict[int, torch.Tensor]:
    """The results by their places. Beside floating-point ones, the others are indices and do not count."""
    found = dict(enumerate(tensors_in(result)))
    return {place: tensor for place, tensor in found.items() if tensor.is_floating_point()} or found


def _watch(watch: GradientWatch, work: Work, outputs: dict[int, torch.Tensor], roles: dict[str, int]) -> None:
    indices, tensors = list(outputs), list(outputs.values())
    if "gradient" in work.jobs.inspect:
        watch.on_outputs(tensors, lambda at, gradient: work.inspect("gradient", gradient, indices[at]))
    names = {
        place: GRADIENT_OF[name] for name, place in roles.items() if GRADIENT_OF[name] in work.jobs.inspect
    }
    if names:
        watch.on_inputs(tensors, lambda at, gradient: work.inspect(names[at], gradient), list(names))


def _run_modified(
    call: Call, run: Run, work: Work, tensors: list[torch.Tensor], roles: dict[str, int]
) -> Any:
    modify, recomputing = work.jobs.modify, call.recomputing
    inputs = {
        place: work.modify(
            (name, None),
            _with_modified_gradient(work, (GRADIENT_OF[name], None), tensors[place]),
            recomputing=recomputing,
        )
        for name, place in roles.items()
    }
    replace_inputs(call, inputs)
    if ("output", None) not in modify and ("gradient", None) not in modify:
        return run(in_place=True)
    result = run()
    outputs = {
        index: _with_modified_gradient(
            work,
            ("gradient", None),
            work.modify(("output", None), output, index, recomputing=recomputing),
            index,
        )
        for index, output in _outputs(result).items()
    }
    return replace_at(result, outputs)


def _with_modified_gradient(work: Work, place: Place, tensor: torch.Tensor, index: int = 0) -> torch.Tensor:
    if place not in work.jobs.modify or not torch.is_grad_enabled():
        return tensor
    if not tensor.requires_grad:
        hidden = _torch.is_transformed() and tensor.is_floating_point()
        modify = partial(work.modify, place, index=index)
        return _MappedGradient.apply(tensor, modify) if hidden else tensor  # type: ignore[no-untyped-call]
    # A clone and no view: a later in-place operator would cut a view's node, and this hook, out of the graph.
    copy = tensor.clone()
    if copy.grad_fn is not None:
        copy.grad_fn.register_hook(partial(_modify_gradient, work, place, index))
    return copy


def _modify_gradient(work: Work, place: Place, index: int, gradients: Any, _: Any) -> Any:
    return None if gradients[0] is None else (work.modify(place, gradients[0], index),)


class _MappedGradient(torch.autograd.Function):
    """Under vmap a tensor shows neither that it needs a gradient nor its node, so no hook can go there."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, modify: Any) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.modify = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.modify(gradient), None
