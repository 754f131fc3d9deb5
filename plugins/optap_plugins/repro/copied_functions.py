"""Copy the source of an ``autograd.Function`` that computes outside torch's operators, as in NumPy."""

import textwrap
from collections.abc import Sequence
from typing import Any, Self

import attrs
import torch

from optap_plugins.capture import CapturedCall
from optap_plugins.capture.generators import save_torch_generators
from optap_plugins.repro.literals import literal
from optap_plugins.repro.operators import Step, step_of
from optap_plugins.repro.program import NotReproducibleError, Resize
from optap_plugins.repro.user_code import UserCode

_CHECK_SIZES = frozenset({"torch", "numpy", "scipy", "math"})  # they raise an error if sizes do not fit


@attrs.frozen
class _Copy:
    """The `Definition` of a function that returns the class, so that its names clash with no others."""

    name: str
    body: str
    keeps_sizes: bool

    def resized(self, resize: Resize) -> Self:
        return self

    def text(self) -> str:
        return f"def {self.name}():\n{textwrap.indent(self.body, '    ')}"


def step_of_copy(
    cls: Any,
    captured: CapturedCall,
    tensors: Sequence[torch.Tensor],
    places: Sequence[int],
    *,
    name: str,
    inputs: Sequence[str],
    results: Sequence[str],
    comment: str,
) -> Step:
    """As `step_of_function`, but with the class's own source, and that of the functions which it calls."""
    code = UserCode()
    try:
        spelled = literal(code.spell(cls))
    except NotReproducibleError as error:
        raise NotReproducibleError(
            f"the autograd.Function {cls.__name__} computes outside torch's operators, and cannot be "
            f"copied: {error}"
        ) from error
    body = "\n\n".join(filter(None, ["\n".join(code.imports), *code.definitions, f"return {spelled}"]))
    is_native = any(it.split()[1].partition(".")[0] not in _CHECK_SIZES for it in code.imports)
    restore = save_torch_generators({it.device for it in tensors})
    try:
        with torch.no_grad():
            returned = cls.apply(*captured.bind([it.clone() for it in tensors])[0])
    finally:
        restore()
    names = [f"unused{at}" for at in range(len(returned) if isinstance(returned, tuple) else 1)]
    for place, result in zip(places, results, strict=True):
        names[place] = result
    step = step_of(
        captured,
        inputs,
        names,
        function=f"{name}().apply",
        comment=comment,
        unpacks=isinstance(returned, tuple),
    )
    # It may write to any of its inputs where no version counter shows that.
    return attrs.evolve(step, written=tuple(inputs), definition=_Copy(name, body, is_native))
