"""Run a model again and again from the same state, with or without a hook on its operators."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self, TypeAlias

import attrs
import torch
from torch import nn

import optap
from optap.features import Config
from optap.tracing import Call, Run
from optap_plugins.analysis.comparison.runs.inputs_outputs import copy_example, example_tensors, named_outputs
from optap_plugins.analysis.comparison.runs.model_tensors import ModelTensor, model_tensors
from optap_plugins.capture import ModelState, preserve_model
from optap_plugins.capture.generators import save_generator, seed_global_generators
from optap_plugins.capture.model_state import ANALYSIS_COPY_MB
from optap_plugins.capture.tensors import is_plain
from optap_plugins.examples import Example, call_model

Hook: TypeAlias = Callable[[Call, Run], Any]
RunFunction: TypeAlias = Callable[[Any, Any], Any]
GradientReceiver: TypeAlias = Callable[[str, torch.Tensor], None]

_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})


@attrs.frozen
class RunOptions:
    """How a model is run. `compare` makes one for each side."""

    config: Config
    autocast: torch.dtype | None = None
    gradients: bool = False
    loss: Callable[[Any], torch.Tensor] | None = None
    function: RunFunction | None = None
    """The user's own way to call the model on the example."""


def is_uninitialised(call: Call) -> bool:
    return call.op in _UNINITIALISED or call.category == "empty"


def zero_uninitialised(call: Call, run: Run) -> Any:
    """A hook that makes tapped runs repeatable. `reads_uninitialised` checks that it hides nothing."""
    result = run(in_place=True)
    if is_uninitialised(call) and is_plain(result):
        result.detach().zero_()
    return result


@attrs.define(eq=False)
class ModelRun:
    """One run that is under way. `ModelRunner.run` yields it."""

    model: nn.Module
    example: Example
    options: RunOptions
    devices: set[torch.device]
    leaves: dict[str, torch.Tensor]
    """The parameters and the inputs that require gradients, by name."""
    roots: Collection[str] | None
    differentiated: list[str] = attrs.Factory(list)
    """The names of the results that `backward` began from."""

    def forward(self) -> Any:
        with contextlib.ExitStack() as stack:
            if self.options.autocast is not None:
                for kind in {device.type for device in self.devices}:
                    stack.enter_context(torch.autocast(kind, self.options.autocast))
            return (self.options.function or call_model)(self.model, self.example)

    def backward(
        self, result: Any, receive: GradientReceiver, more: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """Give `receive` the gradient of each leaf, and of each of `more`, one at a time."""
        # The forward may have frozen some.
        leaves = {name: it for name, it in {**self.leaves, **(more or {})}.items() if it.requires_grad}
        if done := {name: it.grad for name, it in leaves.items() if it.grad is not None}:
            for name, gradient in done.items():  # the user's function has run its own backward
                receive(name, gradient)
            return
        outputs = named_outputs(result if self.options.loss is None else self.options.loss(result))
        # A result that the reference differentiates counts even if this side has detached it.
        given = [name for name in self.roots or () if name in outputs]
        names = ["loss"] if "loss" in outputs else outputs
        self.differentiated = given or [name for name in names if outputs[name].requires_grad]
        tensors = [outputs[name] for name in self.differentiated]
        pairs = [it for it in zip(tensors, _projection(tensors), strict=True) if it[0].requires_grad]
        if not pairs or not leaves:
            if self.roots:
                return
            raise optap.OptapError(
                "There are no gradients to compare: the result depends on no parameter that requires one, "
                "and on no floating-point input."
            )
        roots, weights = zip(*pairs, strict=True)
        with contextlib.ExitStack() as stack:
            for name, leaf in leaves.items():
                stack.callback(leaf.register_hook(_handing_over(name, receive)).remove)
            try:
                torch.autograd.grad(roots, list(leaves.values()), weights, allow_unused=True)
            except RuntimeError as error:
                if "use_reentrant" not in str(error):
                    raise
                raise optap.OptapError(
                    "Gradients cannot be compared under reentrant checkpointing, which writes to the "
                    "parameters' .grad. Pass use_reentrant=False to checkpoint, or turn checkpointing off."
                ) from error


def _projection(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    """Not all ones: behind a softmax or a normalisation, the gradient of a plain sum is zero."""
    generator = torch.Generator().manual_seed(0)

    def weight(root: torch.Tensor) -> torch.Tensor:
        parts = [
            torch.randn(root.shape, generator=generator, device="cpu").bfloat16()
            for _ in range(1 + root.is_complex())
        ]
        return (torch.complex(parts[0].float(), parts[1].float()) if root.is_complex() else parts[0]).to(root)

    return [weight(it) if it.dim() or it.is_complex() else torch.ones_like(it) for it in roots]


def _handing_over(name: str, receive: GradientReceiver) -> Callable[[Any], torch.Tensor | None]:
    def hook(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        with optap.untraced():
            receive(name, gradient.to_dense() if gradient.is_sparse else gradient)
            # Autograd would otherwise hold all the gradients at once, as much memory as the model takes.
            return gradient.new_zeros(()).expand_as(gradient) if is_plain(gradient) else None

    return hook


@attrs.define(eq=False)
class ModelRunner:
    """One side of a comparison that runs in PyTorch. After each run, the model is as it was."""

    model: nn.Module
    example: Example
    options: RunOptions
    state: ModelState
    own_tensors: dict[int, ModelTensor] = attrs.Factory(dict)
    roots: Collection[str] | None = None
    """The names of the results to differentiate, where the other side has chosen them."""
    _generators: dict[int, Callable[[], object]] = attrs.Factory(dict)
    _has_run: bool = False
    _has_inference_tensors: bool = False

    @classmethod
    @contextlib.contextmanager
    def open(cls, model: nn.Module, example: Example, options: RunOptions) -> Iterator[Self]:
        with preserve_model(model, copy_mb=ANALYSIS_COPY_MB) as state:
            yield cls(model, example, options, state)

    def keep_generator(self, generator: torch.Generator) -> None:
        """After each run, put back the state that a generator of the user's has now."""
        if id(generator) not in self._generators:
            self._generators[id(generator)] = save_generator(generator)

    @contextlib.contextmanager
    def run(self, *hooks: Hook, gradients: bool = False, inventory: bool = False) -> Iterator[ModelRun]:
        """Without `hooks` or a config, nothing is attached. The first hook is the outermost.

        With `inventory`, `own_tensors` is brought up to date.
        """
        model, options = self.model, self.options
        with contextlib.ExitStack() as stack:
            stack.callback(self._restore)
            if self._has_run:  # the first run has given the notices
                stack.enter_context(warnings.catch_warnings(action="ignore", category=optap.OptapWarning))
            if inventory or self._has_inference_tensors or not self._has_run:
                self.own_tensors = model_tensors(model)
                self._has_inference_tensors = any(
                    it.tensor.is_inference() for it in self.own_tensors.values()
                )
            self._has_run = True
            # The user's function may call backward itself.
            stack.enter_context(torch.set_grad_enabled(gradients or options.function is not None))
            leaves: dict[str, torch.Tensor] = {}
            example = self._example(leaves) if gradients else copy_example(self.example)
            own = self.own_tensors.values()
            if gradients:
                leaves |= {it.name: it.tensor for it in own if it.is_parameter and it.tensor.requires_grad}
            devices = {it.device for it in (*example_tensors(example), *(it.tensor for it in own))}
            if hooks or options.config.entries:
                tap = stack.enter_context(optap.attach(model, options.config, group=False))
                for hook in hooks:
                    tap.around("*", hook)
            seed_global_generators(devices, 0)
            yield ModelRun(model, example, options, devices, leaves, self.roots)

    def _example(self, leaves: dict[str, torch.Tensor]) -> Example:
        made: dict[int, torch.Tensor] = {}

        def differentiable(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor.clone()
            leaf = tensor.clone().requires_grad_()
            result = leaf.clone()  # a model may write to its input, and not to a leaf
            made[id(result)] = leaf
            return result

        example = copy_example(self.example, differentiable)
        for place, tensor in enumerate(example_tensors(example)):
            if id(tensor) in made:
                leaves[input_name(place)] = made[id(tensor)]
        return example  # type: ignore[no-any-return]

    def _restore(self) -> None:
        self.state.restore()
        for restore in self._generators.values():
            restore()


def describe(error: Exception) -> str:
    """What a further run of a model has raised, in one line for a note."""
    first, second, *_ = f"{error}\n".split("\n")
    return f"{type(error).__name__}: {first}{f' {second}' * (first.endswith(':') and bool(second))}"


def input_name(place: int) -> str:
    """The name under which the gradient of one of the example's tensors is reported."""
    return f"input {place}"
