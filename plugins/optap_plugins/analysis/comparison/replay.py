"""Run the reference's operators again, on the candidate's values, in a precision of choice."""

from typing import Any, Literal

import attrs
import torch

from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.arguments import FLOAT_NAMED, is_same_limit
from optap_plugins.analysis.comparison.distance import is_real
from optap_plugins.analysis.comparison.tape import TapeCall, unit
from optap_plugins.capture.captured_call import is_device_option

Mode = Literal["exact", "rounded", "control"]
"""In float64; in float64 on inputs rounded as the candidate has them; in the candidate's own dtypes."""


@attrs.frozen
class ReplayInput:
    """An input of a replay."""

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
class Replay:
    """Calls of the reference, of which the last gives the results to judge."""

    calls: list[TapeCall]
    given: dict[int, ReplayInput]
    twin: TapeCall
    """The candidate's counterpart of the last call."""
    dtypes: list[torch.dtype]
    """Those of the candidate's results."""
    device: torch.device
    working: torch.dtype | None = None
    """For a segment of calls that the candidate does in its own way: the coarsest dtype that it uses."""
    follow_sizes: bool = False
    """The integers among the options depend on the data, so they are the candidate's."""
    cotangents: dict[int, torch.Tensor] | None = None
    """The gradients of the last call's results. With them, the replay gives those of the `wanted` inputs."""
    wanted: list[int] = attrs.Factory(list)

    @property
    def is_random(self) -> bool:
        return any(call.seed is not None for call in self.calls)

    @property
    def narrows(self) -> bool:
        return self.working is None and any(given.narrows for given in self.given.values())

    @property
    def is_exact(self) -> bool:
        """Whether it only picks elements, and so gives the same in any precision."""
        call = self.calls[0]
        return not (self.working or self.cotangents or call.computes or call.is_cast or self.narrows)

    def run(self, mode: Mode, perturb: int = 0) -> list[torch.Tensor]:
        """With `perturb`, each value moves by up to a rounding error; ``-perturb`` moves it the other way."""
        generator = torch.Generator().manual_seed(abs(perturb)) if perturb else None
        blur = (
            unit(self.working) if self.working else min(unit(torch.float32), *map(_unit_or_one, self.dtypes))
        )

        def perturbed(tensor: torch.Tensor, size: float) -> torch.Tensor:
            if generator is None or not is_real(tensor):
                return tensor
            noise = (
                torch.rand(tensor.shape, generator=generator).mul_(2).sub_(1).to(tensor.device, torch.float64)
            )
            return tensor * noise.mul_(size if perturb > 0 else -size).add_(1)

        # Picking rows of a large table is exact in any dtype.
        widen = bool(perturb or self.working or self.cotangents) or self.calls[0].computes
        values = {}
        for number, given in self.given.items():
            tensor = given.to(mode, widen=widen)
            if self.working and mode == "control":
                tensor = _rounded(tensor, self.working)
            values[number] = perturbed(tensor, max(blur, given.doubt))
        if self.cotangents is not None:
            cotangents = {at: perturbed(_wide(it), blur) for at, it in self.cotangents.items()}
            results = self._backward(values, cotangents, mode)
        else:
            last_use = {number: call for call in self.calls for number in call.inputs}
            for call in self.calls[:-1]:
                results = self._call(call, [values[number] for number in call.inputs], mode)
                for number, result in zip(call.outputs, results, strict=True):
                    if self.working and call.computes:
                        result = (
                            _rounded(result, self.working) if mode == "control" else perturbed(result, blur)
                        )
                    values.setdefault(number, result)
                for number in call.inputs:
                    if last_use[number] is call:
                        values.pop(number, None)
            results = self._call(self.calls[-1], [values[number] for number in self.calls[-1].inputs], mode)
        if mode == "control" and len(results) == len(self.dtypes):
            pairs = zip(results, self.dtypes, strict=True)
            results = [
                it.to(to) if it.is_floating_point() and to.is_floating_point else it for it, to in pairs
            ]
        return results

    def _backward(
        self, values: dict[int, torch.Tensor], cotangents: dict[int, torch.Tensor], mode: Mode
    ) -> list[torch.Tensor]:
        call = self.calls[-1]
        inputs = [values[number].detach() for number in call.inputs]
        leaves = [inputs[place].requires_grad_() for place in self.wanted]
        with torch.enable_grad():
            outputs = self._call(call, inputs, mode)
            roots = [outputs[at] for at in cotangents]
            weights = [it.to(root) for it, root in zip(cotangents.values(), roots, strict=True)]
            return list(torch.autograd.grad(roots, leaves, weights, materialize_grads=True))

    def _call(self, call: TapeCall, inputs: list[torch.Tensor], mode: Mode) -> list[torch.Tensor]:
        assert call.captured is not None
        if call.op in ("view", "view_as"):  # the candidate's strides may not allow it
            inputs = [it.contiguous() for it in inputs]
        twin = self.twin if call is self.calls[-1] else None
        device = torch.device("cpu") if self.device.type == "mps" and mode != "control" else self.device
        seed = call.seed if twin is None or twin.seed is None else twin.seed

        def fill(path: str, leaf: Any) -> Any:
            theirs = None if twin is None else twin.options.get(path)
            if is_device_option(path, leaf):
                return device
            if isinstance(leaf, torch.Generator):
                return torch.Generator(device).manual_seed(seed or 0)
            if isinstance(leaf, torch.dtype) and leaf.is_floating_point and call.op != "view":
                if mode != "control":
                    return torch.float64
                if self.working:
                    return torch.promote_types(self.working, torch.float32)
                return FLOAT_NAMED.get(str(theirs), leaf)
            if is_same_limit(leaf, theirs) or (self.follow_sizes and type(leaf) is type(theirs) is int):
                return theirs
            return leaf

        autocast = self.twin.autocast if mode == "control" and not self.working else None
        captured = attrs.evolve(call.captured.map_options(fill), autocast=autocast)
        results = tensors_in(captured.replay(inputs, seed=seed))
        if self.working is None:
            return results
        if call.is_cast and mode != "control":
            return [inputs[0]]  # x.half() does not say its dtype in an argument
        return results if mode == "control" else [_wide(it) for it in results]


def _unit_or_one(dtype: torch.dtype) -> float:
    return unit(dtype) or 1.0


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounded to `dtype`, and held in at least float32, so that all of a segment has one dtype."""
    if not tensor.is_floating_point():
        return tensor
    wide, limit = torch.promote_types(dtype, torch.float32), torch.finfo(dtype).max
    tensor = tensor.to(wide)
    return tensor.clamp(-limit, limit).to(dtype).to(wide).where(tensor.isfinite(), tensor)
