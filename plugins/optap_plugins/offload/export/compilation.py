"""What is compiled for one structure of arguments: its axes, results, exported graphs and executables."""

import functools
import sys
from collections.abc import Sequence

import attrs
import torch

from optap import OptapError
from optap.provisional import OffloadOptions, dense_strides, warn
from optap.runtime import Computation, Descriptor
from optap_plugins.offload._torch import fake_tensor_mode
from optap_plugins.offload.batching.axes import (
    Axis,
    Shapes,
    agree,
    find_axes,
    reshaped,
    resized,
    shapes_of,
    with_size,
)
from optap_plugins.offload.batching.probes import BatchSafety, first_difference, probe_batch, probe_sequence
from optap_plugins.offload.export import sharing
from optap_plugins.offload.export.fingerprint import (
    PLAIN,
    FingerprintMode,
    class_digest,
    digest,
    settings,
    tensor_digest,
    weights_digest,
)
from optap_plugins.offload.export.program import export
from optap_plugins.offload.export.sharing import SharedExecutable, Translation
from optap_plugins.offload.export.weights import attribute_names, describe_weights, named_weights
from optap_plugins.offload.flattening.flat_module import FlatModule, Parts, plain_torch, result_leaves
from optap_plugins.offload.flattening.values import descriptors, outline, part_names, tensors

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}


class WeightSnapshot:
    """The descriptors and the digest of a module's weights at one time.

    Hashing all weights takes a while, so `Planner` makes one snapshot for all of a module's compilations.
    """

    def __init__(self, module: torch.nn.Module, options: OffloadOptions) -> None:
        self.descriptors = describe_weights(module, options.offline, strict=options.translates)
        self.digest = weights_digest(self.descriptors)


def _state(module: torch.nn.Module) -> dict[tuple[str, str], object]:
    """The attributes and buffers of all submodules, in a form that shows whether a forward changed them."""
    state: dict[tuple[str, str], object] = {}
    for path, child in module.named_modules():
        for name in attribute_names(child):
            value = vars(child)[name]
            content = settings(value) if isinstance(value, (*PLAIN, tuple, torch.Tensor)) else None
            state[path, name] = content, isinstance(value, PLAIN) or id(value)
        state |= {(path, name): tensor_digest(it) for name, it in child.named_buffers(recurse=False)}
    return state


class Compilation:
    """Exports and compiles a module for the calls that have one structure, dtypes, ranks and devices.

    `Planner` makes one for each such kind of call. A `BatchPlan` asks it whether padding and splitting are
    safe, and a `BoundExecutable` for the executable and the output shapes at given input shapes. `volatile`
    are the attributes and buffers that the forward itself changes, and `constants` the tensors that it
    reads beside its inputs and weights.
    """

    def __init__(
        self, flat: FlatModule, parts: Parts, options: OffloadOptions, weights: WeightSnapshot
    ) -> None:
        self.flat, self.options, self.weights = flat, options, weights
        self.name = type(flat.module).__name__
        self.inputs = flat.leaves
        self.input_names = part_names(self.inputs)
        self.kinds = [(part.dtype, part.dim(), part.device) for part in parts]
        for name, leaf in self.inputs:
            if leaf.opaque and options.translates:
                kind = type(leaf.opaque.owner).__name__
                raise OptapError(f"{name!r} is opaque ({kind}), and {options.backend_name} cannot read it.")
        self.input_axes = find_axes(flat.isolated(), parts, options)
        self.example = resized(parts, self.input_axes.batch, 2)
        self._observe()
        self._translations: list[Translation] = []
        self.reset(weights)

    def reset(self, weights: WeightSnapshot) -> None:
        """Forget what depends on the values of the weights."""
        self.weights = weights
        self._translations = [it for it in self._translations if not it.formulas.copies_weights]
        self._compiled: dict[tuple[str, Shapes], SharedExecutable] = {}
        self._inferred: dict[Shapes, Shapes | None] = {}
        for probe in ("batch_safety", "fills"):
            vars(self).pop(probe, None)

    def _observe(self) -> None:
        """Run the example, to learn the result's structure, what else the forward does, and a fingerprint."""
        scratch = self.flat.isolated()
        before = _state(scratch.module)
        modules = list(scratch.module.named_modules())
        found = [(path, name, it) for path, child in modules for name, it in vars(child).items()]
        plain = {(path, name): settings(it) for path, name, it in found if name not in _MODULE_INTERNALS}
        inputs = [part.clone() for part in self.example]
        mode = FingerprintMode([*inputs, *(it for _, it in named_weights(scratch.module))])
        with plain_torch(inputs), mode:
            self.result, outputs = scratch(inputs)
        self.outputs = result_leaves(self.result)
        self.output_names = part_names(self.outputs)
        self.output_kinds = [(output.dtype, output.device) for output in outputs]
        self.constants = mode.constants
        after = _state(scratch.module)
        self.volatile = {key for key in before | after if repr(before.get(key)) != repr(after.get(key))}
        if self.options.translates:
            self._refuse_effects(scratch, inputs, outputs)
        attributes = [(key, value) for key, value in plain.items() if key not in self.volatile]
        kinds = [type(child) for _, child in modules]
        packages = sorted({kind.__module__.partition(".")[0] for kind in kinds})
        versions = [str(getattr(sys.modules.get(package), "__version__", "")) for package in packages]
        call = [(name, outline(spec)) for name, spec in self.flat.arguments], self.kinds
        self._fingerprint = digest(
            class_digest(kinds), attributes, mode.calls, call, outline(self.result), versions
        )

    def _refuse_effects(self, scratch: FlatModule, inputs: Parts, outputs: Parts) -> None:
        """Raise if the forward has a side effect or randomness that an exported graph would lose."""
        backend = self.options.backend_name
        buffers = [
            name for name, _ in scratch.module.named_buffers() if name.rpartition(".")[::2] in self.volatile
        ]
        if buffers:
            raise OptapError(
                f"{self.name} changes its buffer {buffers[0]!r} as it runs, which {backend} would not do. "
                "BatchNorm in training does so, and makes rows influence each other: call eval() first."
            )
        is_training = any(child.training for child in scratch.module.modules())
        if is_training or self.volatile:
            outputs = [output.clone() for output in outputs]
            if first_difference(scratch.probe(self.example)[1], outputs) is not None:
                raise OptapError(
                    f"{self.name} gives different results for the same input, which {backend} cannot repeat. "
                    "Dropout in training does so: call eval() first."
                )
        for name, used, original in zip(self.input_names, inputs, self.example, strict=True):
            if tensor_digest(used) != tensor_digest(original):
                warn(f"{self.name} writes to its input {name!r}. On {backend}, the input stays as it is.")

    def fits(self, flat: FlatModule, parts: Parts) -> bool:
        """Whether a call with these arguments can use this compilation."""
        if flat.arguments != self.flat.arguments:
            return False
        if [(part.dtype, part.dim(), part.device) for part in parts] != self.kinds:
            return False
        shapes, pads = shapes_of(parts), self.options.max_seq and hasattr(self.options.strategy, "length")
        return agree(shapes, self.input_axes.batch) and (not pads or agree(shapes, self.input_axes.seq))

    @functools.cached_property
    def batch_safety(self) -> BatchSafety:
        scratch = self.flat.isolated()
        return probe_batch(
            scratch, self.example, self.input_axes, self.output_names, check=self.options.probe
        )

    @functools.cached_property
    def fills(self) -> dict[int, float] | str:
        scratch = self.flat.isolated()
        return probe_sequence(
            scratch, self.example, self.input_axes, self.output_names, check=self.options.probe
        )

    def _varying(self, shapes: Shapes) -> list[Axis]:
        """The batch, the sequence, and any axis that has been seen at a second size."""
        found = {*self.input_axes.batch, *self.input_axes.seq}
        for index, (shape, example) in enumerate(zip(shapes, self.example, strict=True)):
            found |= {(index, axis) for axis, size in enumerate(shape) if size != example.shape[axis]}
        for translation in self._translations:
            found.update(translation.formulas.varying())
        return sorted(found)

    def translation(self, parts: Parts, shapes: Shapes) -> Translation | None:
        """A translation that is right for `shapes`, exported now if need be."""
        if not self.options.translates:
            return None
        for translation in self._translations:
            if translation.formulas.admits(shapes):
                return translation
        varying = [(index, axis) for index, axis in self._varying(shapes) if shapes[index][axis]]
        ones = [(index, axis) for index, axis in varying if shapes[index][axis] == 1]
        # Tracing at a size of 1 would fix it. The exact shapes are the last resort.
        attempts = [with_size(shapes, ones, 2), shapes]
        if not self._translations:
            attempts.insert(0, with_size(attempts[0], self.input_axes.batch, 2))
        for traced in dict.fromkeys(attempts):
            if traced != shapes and any(it.formulas.admits(traced) for it in self._translations):
                continue
            try:
                translation = self._translate(parts, traced, shapes, varying)
            except Exception:
                if traced == shapes or not self.rejects(reshaped(parts, traced)):
                    raise
                continue
            self._translations.append(translation)
            if translation.formulas.admits(shapes):
                return translation
        return translation

    def rejects(self, parts: Parts) -> bool:
        try:
            return self.flat.isolated().probe(parts)[0] != self.result
        except Exception:
            return True

    def _translate(self, parts: Parts, traced: Shapes, wanted: Shapes, varying: list[Axis]) -> Translation:
        varying = [(index, axis) for index, axis in varying if traced[index][axis] > 1]
        batch = [axis for axis in varying if axis in self.input_axes.batch]
        others = [axis for axis in varying if axis not in batch]
        trials = [*(with_size(traced, axes, 1) for axes in (batch, others, varying)), wanted]
        source = digest(self._fingerprint, self.weights.digest, traced, varying)
        return sharing.translation(
            self.options,
            source,
            lambda: export(self.flat, reshaped(parts, traced), varying, self.result, trials),
        )

    def compiled(self, parts: Parts, shapes: Shapes, translation: Translation | None) -> SharedExecutable:
        """The executable for `shapes`. With dynamic shapes, one serves all sizes of the varying axes."""
        if self.options.backend.dynamic_shapes:
            varying = translation.formulas.varying() if translation else self._varying(shapes)
            shapes = with_size(shapes, varying, -1)
        key = translation.key if translation else "", shapes
        if key not in self._compiled:
            inputs = self._offline_inputs(parts, shapes)
            source: object = key[0]
            weights = self.weights.descriptors
            if translation:
                computation = Computation(inputs, translation.content, weights=weights)
            else:
                computation = Computation(
                    inputs, function=_TorchFunction(self.flat, self.result), weights=weights
                )
                source = id(self.flat.module), self._fingerprint
            identity = digest(source, shapes, self.weights.digest)
            self._compiled[key] = sharing.compiled(self.options, identity, computation, weights)
        return self._compiled[key]

    def _offline_inputs(self, parts: Parts, shapes: Shapes) -> tuple[Descriptor, ...]:
        found, start = [], 0
        for (name, leaf), it in zip(self.inputs, descriptors(self.inputs, parts), strict=True):
            if not leaf.opaque:
                shape = leaf.packed_shape or shapes[start]
                strides = dense_strides(shape) if -1 not in shape else (-1,) * len(shape)
                it = attrs.evolve(it, shape=shape, strides=strides, pointer=0, owner=None, offline=True)
            found.append(it)
            start += len(leaf.names(name))
        return tuple(found)

    def output_shapes(self, parts: Parts, shapes: Shapes) -> Shapes | None:
        """The shapes of the outputs for inputs of `shapes`; None if they depend on the data."""
        if shapes not in self._inferred:
            known = next((it.formulas for it in self._translations if it.formulas.admits(shapes)), None)
            found = known.output_shapes(shapes) if known else self._infer(reshaped(parts, shapes))
            self._inferred[shapes] = found
        return self._inferred[shapes]

    def _infer(self, parts: Parts) -> Shapes | None:
        scratch = self.flat.isolated()
        # Fake tensors are safe only on a copy: the user's module might keep them in a cache.
        if scratch.module is not self.flat.module and not any(part.is_quantized for part in parts):
            try:
                with plain_torch(parts), fake_tensor_mode() as mode:
                    return shapes_of(scratch([mode.from_tensor(part) for part in parts])[1])
            except Exception as error:
                if type(error).__name__ == "DynamicOutputShapeException":
                    return None
        # Fake tensors did not work, as when the forward reads values, so it runs on real ones.
        return shapes_of(self.flat.isolated().probe(parts)[1])

    def forget_shapes(self) -> None:
        self._inferred.clear()

    @property
    def graphs(self) -> int:
        return max(len(self._translations), 1)


@attrs.frozen(eq=False)
class _TorchFunction:
    """The ``Computation.function`` of a backend that runs the module in PyTorch.

    It refers to no `Compilation`, because that would make a reference cycle through the executable.
    """

    flat: FlatModule
    result: object

    def __call__(self, inputs: Sequence[Descriptor]) -> list[Descriptor]:
        parts = tensors(inputs)
        with plain_torch(parts):
            spec, outputs = self.flat(parts)
        if spec != self.result:
            name = type(self.flat.module).__name__
            raise OptapError(
                f"The structure of {name}'s result changes with the sizes or values of its inputs."
            )
        # A module may return its input, a weight or a buffer that it writes again.
        fresh = [it.detach().clone(memory_format=torch.contiguous_format).resolve_conj() for it in outputs]
        return descriptors(result_leaves(spec), fresh)
