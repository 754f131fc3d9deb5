"""Run the reference's operators again, on the candidate's values, in a precision of choice."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import torch

from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.arguments import FLOAT_NAMED, HOLE, is_same_limit, rebuild
from optap_plugins.analysis.comparison.distance import is_real
from optap_plugins.analysis.comparison.tape import Step, unit
from optap_plugins.capture.generators import default_generators, seeded

Mode = Literal["exact", "rounded", "control"]
"""In float64; in float64 on inputs rounded as the candidate has them; in the candidate's own dtypes."""


@attrs.frozen
class Given:
    """An input of a trial."""

    tensor: torch.Tensor
    dtype: torch.dtype
    """The dtype in which the candidate has it."""
    narrowest: torch.dtype
    """The coarsest dtype that the candidate's has gone through."""
    device: torch.device
    is_fragile: bool = False
    """An operator may write to it without saying so, as batch_norm does to its running mean."""
    doubt: float = 0.0
    """How far, relatively, the candidate's may be from this by rounding alone."""

    @property
    def narrows(self) -> bool:
        return self.tensor.is_floating_point() and self.narrowest != self.tensor.dtype

    def to(self, mode: Mode, *, widen: bool) -> torch.Tensor:
        tensor = self.tensor.to("cpu" if self.device.type == "mps" and mode != "control" else self.device)
        if self.narrows and mode != "exact":
            tensor = tensor.to(self.narrowest)
        if mode == "control":
            tensor = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        elif widen:
            tensor = _wide(tensor)
        return tensor.clone() if self.is_fragile else tensor


@attrs.frozen
class Trial:
    """Calls of the reference, of which the last gives the results to judge."""

    steps: list[Step]
    given: dict[int, Given]
    twin: Step
    """The candidate's counterpart of the last call."""
    dtypes: list[torch.dtype]
    """Those of the candidate's results."""
    device: torch.device
    working: torch.dtype | None = None
    """For a stretch of calls that the candidate does in its own way: the coarsest dtype that it uses."""
    follow_sizes: bool = False
    """The integers among the options depend on the data, so they are the candidate's."""
    cotangents: dict[int, torch.Tensor] | None = None
    """The gradients of the last call's results. With them, the trial gives those of the `wanted` inputs."""
    wanted: list[int] = attrs.Factory(list)

    @property
    def is_random(self) -> bool:
        return any(step.seed is not None for step in self.steps)

    @property
    def narrows(self) -> bool:
        return self.working is None and any(given.narrows for given in self.given.values())

    @property
    def is_exact(self) -> bool:
        """Whether it only picks elements, and so gives the same in any precision."""
        step = self.steps[0]
        return not (self.working or self.cotangents or step.computes or step.is_cast or self.narrows)

    def run(self, mode: Mode, shake: int = 0) -> list[torch.Tensor]:
        """With `shake`, each value moves by up to a rounding error; ``-shake`` moves it the other way."""
        generator = torch.Generator().manual_seed(abs(shake)) if shake else None
        blur = (
            unit(self.working) if self.working else min(unit(torch.float32), *map(_unit_or_one, self.dtypes))
        )

        def shaken(tensor: torch.Tensor, size: float) -> torch.Tensor:
            if generator is None or not is_real(tensor):
                return tensor
            noise = (
                torch.rand(tensor.shape, generator=generator).mul_(2).sub_(1).to(tensor.device, torch.float64)
            )
            return tensor * noise.mul_(size if shake > 0 else -size).add_(1)

        # Picking rows of a large table is exact in any dtype.
        widen = bool(shake or self.working or self.cotangents) or self.steps[0].computes
        values = {}
        for number, given in self.given.items():
            tensor = given.to(mode, widen=widen)
            if self.working and mode == "control":
                tensor = _rounded(tensor, self.working)
            values[number] = shaken(tensor, max(blur, given.doubt))
        if self.cotangents is not None:
            cotangents = {at: shaken(_wide(it), blur) for at, it in self.cotangents.items()}
            results = self._backward(values, cotangents, mode)
        else:
            last_use = {number: step for step in self.steps for number in step.inputs}
            for step in self.steps[:-1]:
                results = self._call(step, [values[number] for number in step.inputs], mode)
                for number, result in zip(step.outputs, results, strict=True):
                    if self.working and step.computes:
                        result = _rounded(result, self.working) if mode == "control" else shaken(result, blur)
                    values.setdefault(number, result)
                for number in step.inputs:
                    if last_use[number] is step:
                        values.pop(number, None)
            results = self._call(self.steps[-1], [values[number] for number in self.steps[-1].inputs], mode)
        if mode == "control" and len(results) == len(self.dtypes):
            pairs = zip(results, self.dtypes, strict=True)
            results = [
                it.to(to) if it.is_floating_point() and to.is_floating_point else it for it, to in pairs
            ]
        return results

    def _backward(
        self, values: dict[int, torch.Tensor], cotangents: dict[int, torch.Tensor], mode: Mode
    ) -> list[torch.Tensor]:
        step = self.steps[-1]
        inputs = [values[number].detach() for number in step.inputs]
        leaves = [inputs[place].requires_grad_() for place in self.wanted]
        with torch.enable_grad():
            outputs = self._call(step, inputs, mode)
            roots = [outputs[at] for at in cotangents]
            weights = [it.to(root) for it, root in zip(cotangents.values(), roots, strict=True)]
            return list(torch.autograd.grad(roots, leaves, weights, materialize_grads=True))

    def _call(self, step: Step, inputs: list[torch.Tensor], mode: Mode) -> list[torch.Tensor]:
        assert step.func is not None
        if step.in_place:
            inputs = [inputs[0].clone(), *inputs[1:]]
        elif step.options.get("max_norm") is not None:
            inputs = [it.clone() for it in inputs]
        if step.op in ("view", "view_as"):  # the candidate's strides may not allow it
            inputs = [it.contiguous() for it in inputs]
        twin = self.twin if step is self.steps[-1] else None
        device = torch.device("cpu") if self.device.type == "mps" and mode != "control" else self.device
        seed = step.seed if twin is None or twin.seed is None else twin.seed
        holes = iter(inputs)

        def fill(path: str, leaf: Any) -> Any:
            theirs = None if twin is None else twin.options.get(path)
            if leaf is HOLE:
                return next(holes)
            if isinstance(leaf, torch.device) or (path == "device" and leaf is not None):
                return device
            if isinstance(leaf, torch.Generator):
                return torch.Generator(device).manual_seed(seed or 0)
            if isinstance(leaf, torch.dtype) and leaf.is_floating_point and step.op != "view":
                if mode != "control":
                    return torch.float64
                if self.working:
                    return torch.promote_types(self.working, torch.float32)
                return FLOAT_NAMED.get(str(theirs), leaf)
            if is_same_limit(leaf, theirs) or (self.follow_sizes and type(leaf) is type(theirs) is int):
                return theirs
            return leaf

        args, kwargs = rebuild(step.arguments, fill)
        with self._context(seed, mode):
            result = step.func(*args, **kwargs)
        results = inputs[:1] if result is None else tensors_in(result)
        if self.working is None:
            return results
        if step.is_cast and mode != "control":
            return [inputs[0]]  # x.half() does not say its dtype in an argument
        return results if mode == "control" else [_wide(it) for it in results]

    @contextlib.contextmanager
    def _context(self, seed: int | None, mode: Mode) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if seed is not None:
                stack.enter_context(seeded(default_generators({self.device}), seed))
            if mode == "control" and self.twin.autocast and not self.working:
                stack.enter_context(torch.autocast(self.device.type, self.twin.autocast))
            yield


def _unit_or_one(dtype: torch.dtype) -> float:
    return unit(dtype) or 1.0


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounded to `dtype`, and held in at least float32, so that all of a stretch has one dtype."""
    if not tensor.is_floating_point():
        return tensor
    wide, limit = torch.promote_types(dtype, torch.float32), torch.finfo(dtype).max
    tensor = tensor.to(wide)
    return tensor.clamp(-limit, limit).to(dtype).to(wide).where(tensor.isfinite(), tensor)
