"""Run the reference's operators again, on the candidate's values, in a precision of choice."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import attrs
import torch

from optap.provisional import supports_dtype
from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.checks.quantized_calls import QuantizedCall
from optap_plugins.analysis.comparison.distance import is_out_of_memory, is_real, pieces
from optap_plugins.analysis.comparison.runs.options import FLOAT_NAMED, is_same_limit
from optap_plugins.analysis.comparison.runs.tape import CallKey, Tape, TapeCall, coarsest, unit
from optap_plugins.capture import CapturedCall
from optap_plugins.capture.captured_call import is_device_option
from optap_plugins.capture.generators import default_generators, seeded

Mode = Literal["exact", "rounded", "control", "reference"]
"""In a wide dtype; the same on weights rounded as the candidate has them; in the candidate's dtypes; in the
reference's own dtypes, with its casts, its autocast and its use of autograd."""

Link: TypeAlias = tuple[int, int]
"""A value of the reference and the candidate's that stands for it, both as their roots."""


@attrs.frozen(eq=False)
class ReplayInput:
    """A value that a `Replay` starts from. Its tensor is read only when it is needed."""

    ours: int
    """The reference's value."""
    theirs: int | None
    """The candidate's value that is used in its place. None where the reference's own is used."""
    dtype: torch.dtype
    """The dtype in which the candidate has it."""
    narrowest: torch.dtype
    """The coarsest dtype that the candidate's has gone through."""
    doubt: float = 0.0
    """How far, relatively, the candidate's may be from the reference's own by rounding alone."""
    before_autocast: torch.dtype | None = None
    """What `narrowest` is if autocast leaves this input alone, as it does the weights of a norm."""


@attrs.frozen(eq=False)
class Randomness:
    """What a random call needs to draw the same numbers again."""

    device: torch.device
    state: torch.Tensor | None
    seed: int | None


@attrs.frozen(eq=False)
class Replay:
    """Calls of the reference, and the values to run them on. `ReplayBuilder` makes it, and `judge` runs it.

    It is either one call beside its counterpart, or a segment: calls that the candidate does in its own way.
    """

    reference: Tape
    candidate: Tape
    calls: list[TapeCall]
    inputs: dict[int, ReplayInput]
    """By value for a segment, and by place for one call."""
    outputs: list[int]
    dtypes: list[torch.dtype]
    """Those of the candidate's results."""
    wide: torch.dtype
    """The dtype of the exact run."""
    counterpart: TapeCall | None = None
    """For one call, the candidate's."""
    working: torch.dtype | None = None
    """For a segment, the coarsest dtype that the candidate computes in there."""
    last: torch.dtype | None = None
    """For a segment, the coarsest dtype that the candidate's result has gone through."""
    by_place: bool = False
    randomness: Randomness | None = None
    cotangents: Mapping[int, int] | None = None
    """The candidate's gradients of the call's results. With them, it gives those of the `wanted` inputs."""
    wanted: list[int] = attrs.Factory(list)
    slack: float = 0.0
    """The relative change of the inputs that stands for either side's shortcuts, such as TF32."""
    on_host: bool = False
    """It runs on the CPU, because the reference's device lacks the memory or the `wide` dtype."""
    quantized: Mapping[CallKey, QuantizedCall] = attrs.Factory(dict)
    """The reference's calls whose weights the candidate has quantized."""

    @property
    def formats(self) -> list[QuantizedCall]:
        return (
            [self.quantized[it.key] for it in self.calls if it.key in self.quantized]
            if self.quantized
            else []
        )

    @property
    def is_random(self) -> bool:
        return any(call.is_random for call in self.calls)

    @property
    def narrows(self) -> bool:
        """Whether the candidate rounds an input before it computes, as it does a weight."""
        if self.formats:
            return True
        return self.working is None and any(
            unit(it.narrowest) > unit(self._source(it)[0].values[self._source(it)[1]].narrowest)
            for it in self.inputs.values()
        )

    @property
    def rounds(self) -> bool:
        """Whether the candidate's results are narrower than an input, or it has rounded one."""
        dtypes = (tape.values[number].dtype for tape, number in map(self._source, self.inputs.values()))
        return self.narrows or any(it != self.dtypes[0] and it.is_floating_point for it in dtypes)

    @property
    def only_moves(self) -> bool:
        """Whether it only picks elements, which is exact in any dtype."""
        return not (self.working or self.cotangents or self.calls[0].computes)

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype that the candidate rounds results to."""
        return coarsest(filter(None, (*self.dtypes, self.working, self.last)), self.dtypes[0])

    def link(self, given: ReplayInput) -> Link | None:
        if given.theirs is None:
            return None
        return self.reference.values[given.ours].root, self.candidate.values[given.theirs].root

    @property
    def links(self) -> list[Link]:
        return [link for given in self.inputs.values() if (link := self.link(given))]

    def as_segment(self) -> "Replay":
        """The same, for inputs in the reference's shapes that need not have the candidate's dtypes."""
        if self.working is not None:
            return self
        working = coarsest(self.dtypes)
        return attrs.evolve(self, counterpart=None, working=working, last=working)

    def run(
        self,
        mode: Mode,
        *,
        perturbation: int = 0,
        substitute: Callable[[ReplayInput], torch.Tensor | None] | None = None,
        visit: Callable[[int, torch.Tensor], torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        """The results, or with `cotangents` the gradients.

        Args:
            mode: The precision.
            perturbation: If not 0, a seed by which each value moves by up to one rounding error.
            substitute: May give another tensor for an input.
            visit: Is shown each value that a call makes, and returns the one to go on with.
        """
        devices = {torch.device(self.reference.values[it].device) for it in self._reference_values()}
        # Another device would draw other random numbers.
        can_move = not (self.on_host or self.is_random) and any(it.type != "cpu" for it in devices)
        is_wide = mode in ("exact", "rounded") and not self.only_moves
        if not (can_move and is_wide) or all(supports_dtype(it, self.wide) for it in devices):
            try:
                return self._run(mode, perturbation, substitute, visit)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not can_move:
                    self.reference.out_of_memory += [call.address for call in self.calls[-1:]]
                    raise
        # Outside the handler, whose traceback would keep the device's tensors.
        on_host = attrs.evolve(self, on_host=True)
        return on_host.run(mode, perturbation=perturbation, substitute=substitute, visit=visit)

    def _reference_values(self) -> list[int]:
        return [*(it.ours for it in self.inputs.values()), *self.outputs]

    def _run(
        self,
        mode: Mode,
        perturbation: int,
        substitute: Callable[[ReplayInput], torch.Tensor | None] | None,
        visit: Callable[[int, torch.Tensor], torch.Tensor] | None,
    ) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(abs(perturbation)) if perturbation else None
        blur = unit(self.working) if self.working else min(unit(torch.float32), unit(coarsest(self.dtypes)))
        blur = max(blur, self.slack)

        def perturb(tensor: torch.Tensor, size: float) -> torch.Tensor:
            return (
                tensor
                if generator is None
                else perturbed(tensor, size * (perturbation / abs(perturbation)), generator)
            )

        def quantized(call: TapeCall, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            if mode not in ("control", "rounded") or (found := self.quantized.get(call.key)) is None:
                return inputs
            inputs = found.operands(inputs, perturbation if perturbation or mode == "control" else None)
            # A kernel may round the weight, its scale, the product and the scaled product.
            inputs[found.place] = perturb(inputs[found.place], 2 * unit(self.dtype))
            return inputs

        values = {}
        for key, given in self.inputs.items():
            tensor = substitute(given) if substitute else None
            tensor = self._converted(given, self._stored(given) if tensor is None else tensor, mode)
            doubt = unit(given.narrowest) if self.working and given.theirs is None else given.doubt
            values[key] = tensor if self.only_moves else perturb(tensor, max(blur, doubt))
        if self.cotangents is not None:
            inputs = quantized(self.calls[0], list(values.values()))
            return self._as_candidate(self._gradients(inputs, mode, perturb, blur), mode)
        last_use = {} if self.by_place else {number: call for call in self.calls for number in call.inputs}
        for call in self.calls:
            inputs = list(values.values()) if self.by_place else [values[number] for number in call.inputs]
            inputs = quantized(call, inputs)
            for number, result in zip(call.outputs, self._call(call, inputs, mode), strict=False):
                if self.working and call.computes:
                    result = rounded(result, self.working) if mode == "control" else perturb(result, blur)
                if self.by_place or number not in values:
                    values[~number if self.by_place else number] = visit(number, result) if visit else result
            for number in call.inputs:
                if last_use.get(number) is call and number not in self.outputs:
                    values.pop(number, None)
        keys = [~number for number in self.outputs] if self.by_place else self.outputs
        return self._as_candidate([values[key] for key in keys if key in values], mode)

    def _source(self, given: ReplayInput) -> tuple[Tape, int]:
        return (self.reference, given.ours) if given.theirs is None else (self.candidate, given.theirs)

    def _stored(self, given: ReplayInput) -> torch.Tensor:
        tape, number = self._source(given)
        return tape.store.get(number)

    def _converted(self, given: ReplayInput, tensor: torch.Tensor, mode: Mode) -> torch.Tensor:
        value = self.reference.values[given.ours]
        # The reference's own kernels do the work, as the candidate's device may be the one at fault.
        device = "cpu" if self.on_host else str(self.randomness.device) if self.randomness else value.device
        if device != str(tensor.device):
            tensor = tensor.to(device)
        if self.counterpart is None and tensor.shape != value.shape:
            with contextlib.suppress(RuntimeError):
                tensor = tensor.reshape(value.shape)
        if not is_real(tensor):
            return tensor
        if mode == "reference":
            return tensor.to(value.dtype) if value.is_float else tensor
        if self.only_moves:
            return tensor
        if self.working:
            return self._held(rounded(tensor, given.narrowest) if mode == "control" else tensor, mode)
        if mode != "exact" and tensor.is_floating_point():
            # The control of one call runs under the candidate's autocast, which rounds what it rounds there.
            is_autocast = mode == "control" and self.counterpart is not None
            tensor = tensor.to((is_autocast and given.before_autocast) or given.narrowest)
        return tensor.to(given.dtype) if mode == "control" else self._held(tensor, mode)

    def _holder(self, mode: Mode) -> torch.dtype:
        """The one dtype in which all floats of a run are held."""
        return (
            torch.promote_types(self.working, torch.float32)
            if mode == "control" and self.working
            else self.wide
        )

    def _held(self, tensor: torch.Tensor, mode: Mode) -> torch.Tensor:
        if tensor.is_complex():
            return tensor.to(self._holder(mode).to_complex())
        return tensor.to(self._holder(mode)) if tensor.is_floating_point() else tensor

    def _as_candidate(self, results: list[torch.Tensor], mode: Mode) -> list[torch.Tensor]:
        """Rounded as the candidate's results are, for the control."""
        if mode not in ("control", "rounded") or len(results) != len(self.dtypes):
            return results
        if self.only_moves:  # rounding what was picked spares a copy of a whole table
            narrowest = coarsest((it.narrowest for it in self.inputs.values()), torch.float64)
            results = [it.to(narrowest) if it.is_floating_point() else it for it in results]
        if mode == "rounded":
            return results
        if self.last is not None:
            results = [it.to(self.last) if it.is_floating_point() else it for it in results]
        pairs = zip(results, self.dtypes, strict=True)
        return [it.to(to) if it.is_floating_point() and to.is_floating_point else it for it, to in pairs]

    def _gradients(
        self,
        inputs: list[torch.Tensor],
        mode: Mode,
        perturb: Callable[[torch.Tensor, float], torch.Tensor],
        blur: float,
    ) -> list[torch.Tensor]:
        assert self.cotangents is not None
        inputs = [it.detach() for it in inputs]
        leaves = [inputs[place].requires_grad_() for place in self.wanted]
        with torch.enable_grad():
            outputs = self._call(self.calls[0], inputs, mode)
            roots = [outputs[at] for at in self.cotangents]
            stored = self.candidate.tensors(self.cotangents.values())
            weights = [perturb(it.to(root), blur) for it, root in zip(stored, roots, strict=True)]
            return list(torch.autograd.grad(roots, leaves, weights, materialize_grads=True))

    def _call(self, call: TapeCall, inputs: list[torch.Tensor], mode: Mode) -> list[torch.Tensor]:
        if call.is_cast and mode != "reference":
            return inputs[:1]  # x.half() does not say its dtype in an argument
        if call.op in ("view", "view_as"):  # the candidate's strides may not allow it
            inputs = [it.contiguous() for it in inputs]
        captured = self._adapted(call, mode)
        with contextlib.ExitStack() as stack:
            if call.untracked and mode == "reference":
                stack.enter_context(torch.no_grad())
            if call.is_random and self.randomness is not None:
                captured = stack.enter_context(_drawing(captured, self.randomness))
            results = tensors_in(captured.replay(inputs, device="cpu" if self.on_host else None))
        is_held = mode != "reference" and (self.working or mode != "control") and not self.only_moves
        return [self._held(it, mode) for it in results] if is_held else results

    def _adapted(self, call: TapeCall, mode: Mode) -> CapturedCall:
        """With the dtypes of this mode, and with the options that the candidate may choose for itself."""
        captured, other = call.captured, self.counterpart
        assert captured is not None
        is_direct_control = mode == "control" and other is not None
        autocast = (
            captured.autocast
            if mode == "reference"
            else other.autocast
            if is_direct_control and other
            else None
        )
        if captured.autocast != autocast:
            captured = attrs.evolve(captured, autocast=autocast)
        theirs = call.options if other is None else other.options
        if theirs == call.options and (mode == "reference" or FLOAT_NAMED.keys().isdisjoint(theirs.values())):
            return captured
        # Sizes follow the inputs, where the candidate's have another shape.
        follows_sizes = any(
            it.theirs is not None
            and self.candidate.values[it.theirs].shape != self.reference.values[it.ours].shape
            for it in self.inputs.values()
        )

        def adapt(path: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype) and leaf.is_floating_point and call.op != "view":
                if is_direct_control:
                    return FLOAT_NAMED.get(str(theirs.get(path)), leaf)
                return leaf if mode == "reference" else self._holder(mode)
            if is_same_limit(leaf, theirs.get(path)) or (
                follows_sizes and type(leaf) is type(theirs.get(path)) is int
            ):
                return theirs[path]
            return leaf

        return captured.map_options(adapt)


@contextlib.contextmanager
def _drawing(captured: CapturedCall, randomness: Randomness) -> Iterator[CapturedCall]:
    """The call on that device, with the generator in the state that it had."""
    device, own = randomness.device, torch.Generator(randomness.device)

    def adapt(path: str, leaf: Any) -> Any:
        return own if isinstance(leaf, torch.Generator) else device if is_device_option(path, leaf) else leaf

    generators = [own, default_generators({device})[-1]]
    with seeded(generators, randomness.seed or 0):
        if randomness.state is not None:
            for generator in generators:
                generator.set_state(randomness.state)
        yield captured.map_options(adapt)


def rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounded to `dtype`, and held in its own. What is too large stays, as an overflow is no rounding."""
    if not tensor.is_floating_point() or not dtype.is_floating_point or tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype).to(tensor.dtype)
    return result if result.sum().isfinite() else result.where(result.isfinite(), tensor)


def perturbed(tensor: torch.Tensor, size: float, generator: torch.Generator) -> torch.Tensor:
    """With each element moved by a random part of itself, up to `size`."""
    if not is_real(tensor) or not size or not tensor.numel():
        return tensor
    work = torch.promote_types(tensor.dtype, torch.float32)
    change = torch.empty_like(tensor, dtype=work)
    for part, source in pieces(change, tensor.detach()):
        noise = torch.rand(part.shape, generator=generator, device="cpu").sub_(0.5).mul_(2 * size)
        magnitude = source.abs()
        # The ones of a mask are exact, and (1 - mask) * -1e38 would not forgive an error in them.
        is_exact = (magnitude == 1) | ~(magnitude < 1e30)
        part.copy_(source).mul_(noise.to(part.device)).masked_fill_(is_exact, 0)
    return (tensor + change if tensor.requires_grad else change.add_(tensor)).to(tensor.dtype)
