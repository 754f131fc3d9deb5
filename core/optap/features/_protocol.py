"""The feature protocol: the methods that a feature may define."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import torch

from optap.features._feature_tap import FeatureTap
from optap.features._site import Site
from optap.features.run_folder._run_folder import RunFolder

Answer: TypeAlias = bool | tuple[bool, int | None]


class Feature(Protocol):
    """The methods and attributes of a feature. Each is optional, but it needs one that does something."""

    default_tensors: tuple[str, ...]
    """For an entry without ``tensors:`` and ``gemms:``. Else: activation, weight and output."""

    gemms_only: bool
    """It takes only GEMMs and operators that the selector names, so the core may pass the others by."""

    hooks_only_watch: bool
    """Its hooks on whole calls are not its work, so the entry is unused if it took no tensor."""

    file_options: tuple[str, ...]
    """On the class: the options that name a file to read. A relative path starts at the config's folder."""

    def annotate(self, site: Site) -> None:
        """Write to ``site.notes``. All due entries do so, once a step, before any is asked or called."""

    def accepts(self, tensor: torch.Tensor) -> bool:
        """Whether to take `tensor`. Default: dense, non-empty floats and, for inspectors, integers too."""

    def inspect_tensor_enabled(self, site: Site, step: int) -> Answer:
        """Whether to call `inspect_tensor` at this site.

        A bool holds for this step, ``(answer, n)`` until step n, and ``(answer, None)`` for all later steps.
        """

    def inspect_tensor(self, site: Site, tensor: torch.Tensor) -> None:
        """Look at a detached tensor. It may change later: clone what you keep.

        Of a DTensor it is this rank's part, as a plain tensor; ``site.shard`` tells which.
        """

    def modify_tensor_enabled(self, site: Site, step: int) -> Answer:
        """As `inspect_tensor_enabled`."""

    def modify_tensor(self, site: Site, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor to use instead, of the same shape and dtype. Leave `tensor` as it is.

        A DTensor comes as it is, so that its operators mean what they do on the whole tensor.
        """

    def attach(self, tap: FeatureTap) -> None:
        """Add hooks on whole calls."""

    def end_step(self, step: int) -> None:
        """Called as each step ends, due or not, before its records are written."""

    def detach(self) -> None:
        """Release what the feature holds. What it records now is still written."""

    def reconcile(self, run: RunFolder) -> None:
        """Tidy the feature's files as `run` is resumed. It is called on the writing rank, before any rank's
        first step, and on an instance made for this alone.
        """

    def state_dict(self) -> Mapping[str, Any]:
        """State to save with a checkpoint."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""
