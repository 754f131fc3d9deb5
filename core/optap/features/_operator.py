"""Run one operator, and hand each of its tensors to the features, forward and backward."""

from functools import partial
from typing import Any

import torch

from optap import _torch
from optap._errors import ConfigError
from optap.features import _gemm
from optap.features._call_sites import BACKWARD, GRADIENT_OF, SiteKey
from optap.features._site_runner import SiteRunner
from optap.tracing import Call, GradientWatch, Run
from optap.tracing._call import replace_inputs
from optap.tracing._tensor_tree import replace_at, tensors_in


def run_operator(
    call: Call, run: Run, runner: SiteRunner, tensors: list[torch.Tensor], roles: dict[str, int]
) -> Any:
    inspect, modify, recomputing = runner.plan.inspect, runner.plan.modify, call.recomputing
    is_module_gemm = call._op.is_module and call._op.gemm is not None
    if is_module_gemm and modify:
        use = next(iter(modify.values()))[0].feature.config.use
        raise ConfigError(
            f"{use} cannot modify the tensors of {call.address}: {type(call.owner).__name__} multiplies "
            "where optap cannot reach, so they can only be inspected. Leave the module out of that entry's "
            "selection, or put an nn.Linear in its place."
        )
    if not recomputing:
        for name, place in roles.items():
            if name in inspect:
                runner.inspect(name, tensors[place])
    watch = None
    if torch.is_grad_enabled() and not BACKWARD.isdisjoint(inspect):
        watch = GradientWatch(call)
    _gemm.check_nesting(call, runner)

    if not modify:
        result = run(in_place=True)
    else:
        given = call.args, call.kwargs
        try:
            apply = _run_modified if runner.plan.sites.axes is None else _gemm.run_gemm
            result = apply(call, run, runner, tensors, roles)
        finally:
            call.args, call.kwargs = given

    if watch is not None or "output" in inspect:
        outputs = _outputs(result)
        if is_module_gemm:
            # The product comes first. A bias that is returned beside it is no output of the GEMM.
            outputs = dict(list(outputs.items())[:1])
            if watch is not None and "wgrad" in inspect:
                roles = _with_true_gradients(call, tensors, roles)
        if not recomputing:
            for index, output in outputs.items():
                runner.inspect("output", output, index)
        if watch is not None:
            _watch(watch, runner, outputs, roles)
    return result


def _outputs(result: Any) -> dict[int, torch.Tensor]:
    """The results by their places. Beside floating-point ones, the others are indices and do not count."""
    found = dict(enumerate(tensors_in(result)))
    return {place: tensor for place, tensor in found.items() if tensor.is_floating_point()} or found


def _with_true_gradients(call: Call, tensors: list[torch.Tensor], roles: dict[str, int]) -> dict[str, int]:
    """`roles` without the weight, if the module's backward may hand autograd a dummy as its gradient."""
    if "weight" not in roles or not hasattr(tensors[roles["weight"]], "main_grad"):
        return roles
    call._scope.forward.tracer.notify(
        "main_grad",
        f"The weight of {call.address} has a main_grad, into which a fused backward adds its gradient "
        "without showing it to autograd. The wgrad of such modules is not recorded.",
    )
    return {name: place for name, place in roles.items() if name != "weight"}


def _watch(
    watch: GradientWatch, runner: SiteRunner, outputs: dict[int, torch.Tensor], roles: dict[str, int]
) -> None:
    indices, tensors = list(outputs), list(outputs.values())
    if "gradient" in runner.plan.inspect:
        watch.on_outputs(tensors, lambda at, gradient: runner.inspect("gradient", gradient, indices[at]))
    names = {
        place: GRADIENT_OF[name] for name, place in roles.items() if GRADIENT_OF[name] in runner.plan.inspect
    }
    if names:
        watch.on_inputs(tensors, lambda at, gradient: runner.inspect(names[at], gradient), list(names))


def _run_modified(
    call: Call, run: Run, runner: SiteRunner, tensors: list[torch.Tensor], roles: dict[str, int]
) -> Any:
    modify, recomputing = runner.plan.modify, call.recomputing
    inputs = {
        place: runner.modify(
            (name, None),
            _with_modified_gradient(runner, (GRADIENT_OF[name], None), tensors[place]),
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
            runner,
            ("gradient", None),
            runner.modify(("output", None), output, index, recomputing=recomputing),
            index,
        )
        for index, output in _outputs(result).items()
    }
    return replace_at(result, outputs)


def _with_modified_gradient(
    runner: SiteRunner, key: SiteKey, tensor: torch.Tensor, index: int = 0
) -> torch.Tensor:
    if key not in runner.plan.modify or not torch.is_grad_enabled():
        return tensor
    if not tensor.requires_grad:
        hidden = _torch.is_transformed() and tensor.is_floating_point()
        modify = partial(runner.modify, key, index=index)
        return _MappedGradient.apply(tensor, modify) if hidden else tensor  # type: ignore[no-untyped-call]
    # A clone and no view: a later in-place operator would cut a view's node, and this hook, out of the graph.
    copy = tensor.clone()
    if copy.grad_fn is not None:
        copy.grad_fn.register_hook(partial(_modify_gradient, runner, key, index))
    return copy


def _modify_gradient(runner: SiteRunner, key: SiteKey, index: int, gradients: Any, _: Any) -> Any:
    return None if gradients[0] is None else (runner.modify(key, gradients[0], index),)


class _MappedGradient(torch.autograd.Function):
    """An autograd node through which `run_operator` lets features modify a tensor's gradient under vmap.

    There a tensor shows neither that it needs a gradient nor its node, so no hook can be put on it.
    """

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
