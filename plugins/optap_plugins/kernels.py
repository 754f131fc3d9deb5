"""Kernels: plugins that do the work of a statistic, a format or a sketch faster, with the same results."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol, Self, TypeAlias

import attrs
import torch

import optap
from optap.provisional import warn
from optap.runtime import ElementRange
from optap_plugins._torch import is_plain_eager

KIND = "kernel"

Kernel: TypeAlias = Callable[..., Any]
"""Does one job on a tensor that has elements. It may return None, which leaves that tensor to torch."""


@attrs.frozen
class SummaryJob:
    """The sums and extremes that ``stats`` needs. Its kernel maps a contiguous tensor to them, by name."""

    fields: frozenset[str]
    """The names that the kernel's result must have. Any others are ignored."""


@attrs.frozen
class SketchJob:
    """The sums that ``record`` needs. Its kernel maps a contiguous matrix and weights to them, by name."""


@attrs.frozen
class FormatJob:
    """The base of the jobs for a built-in number format. Blocks run along a tensor's last axis."""

    format: str
    """The format's name, such as ``mxfp4``."""
    element: ElementRange
    options: Mapping[str, Any] = attrs.field(hash=False)
    """All of the format's options, with their defaults filled in."""
    changed: frozenset[str]
    """The options that differ from their defaults. A kernel must decline if it does not know one of them."""


@attrs.frozen
class RoundTripJob(FormatJob):
    """Its kernel returns the rounded tensor, with the strides that ``torch.empty_like`` gives."""


@attrs.frozen
class QuantErrorJob(FormatJob):
    """Its kernel returns the totals of ``quant_stats``, by name, without storing the rounded tensor."""


class KernelProvider(Protocol):
    """What a ``kernel`` plugin defines."""

    def kernel(self, job: Any, dtype: torch.dtype, device: torch.device) -> Kernel | None:
        """A kernel for this job, or None. It is asked once for each, and may take time to compile."""


class Kernels:
    """The kernel plugins that were there when a feature or a format was made, and their answers so far.

    Make it in a constructor, where a config's own plugins and blocks hold.
    """

    def __init__(self, providers: Mapping[str, KernelProvider] | None = None) -> None:
        self._providers = dict(_installed() if providers is None else providers)
        self._chosen: dict[Hashable, Kernel | None] = {}

    def __bool__(self) -> bool:
        return bool(self._providers)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # Another process has its own plugins.

    def find(self, tensor: torch.Tensor, key: Hashable, make_job: Callable[[], object]) -> Kernel | None:
        """The kernel for `tensor`, if there is one. `key` stands for the job, which is made only once."""
        if not (self._providers and is_plain_eager(tensor)):
            return None
        case = (key, tensor.dtype, tensor.device)
        try:
            return self._chosen[case]
        except KeyError:
            job = make_job()
            return self._chosen.setdefault(case, None if job is None else self._choose(job, *case[1:]))

    def _choose(self, job: object, dtype: torch.dtype, device: torch.device) -> Kernel | None:
        for name, provider in list(self._providers.items()):
            try:
                if (kernel := provider.kernel(job, dtype, device)) is not None:
                    return kernel
            except Exception as error:
                self._providers.pop(name, None)
                _warn_of_failure(name, error)
        return None


def _installed() -> dict[str, KernelProvider]:
    providers = {}
    for name in optap.plugins.names(KIND) if KIND in optap.plugins.kinds() else ():
        try:
            providers[name] = optap.plugins.create(KIND, name)
        except Exception as error:
            _warn_of_failure(name, error)
    return providers


def _warn_of_failure(name: str, error: Exception) -> None:
    warn(
        f"The kernel plugin {name!r} failed ({type(error).__name__}: {error}). optap goes on without it: "
        f"the results are the same, and slower. To leave it out, set OPTAP_BLOCK={name}."
    )
