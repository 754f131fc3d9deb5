"""A dry run of a config: where each entry would act on a model."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch

import optap
from optap.features import Config, Site
from optap_plugins.examples import Example, call_model


@attrs.define
class _Watcher:
    """Stands in for a feature. It passes on the questions, and notes the calls without making them."""

    always_due: bool
    feature: Any = None
    found: dict[str, dict[str, None]] = attrs.Factory(dict)

    def watch(self, feature: Any) -> "_Watcher":
        self.feature = feature
        return self

    @property
    def takes_tensors(self) -> bool:
        return hasattr(self.feature, "inspect_tensor") or hasattr(self.feature, "modify_tensor")

    def __dir__(self) -> list[str]:
        return dir(self.feature)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.feature, name)
        if name in ("inspect_tensor", "modify_tensor"):
            return self._note if name == "modify_tensor" else lambda site, tensor: self._note(site)
        if name == "annotate" and not self.takes_tensors:
            return self._annotate
        if name in ("attach", "end_step", "detach"):
            return lambda *_: None
        return member

    def _annotate(self, site: Site) -> None:
        self._note(site)
        # An exemption for some steps must not hide what other entries do on the rest.
        if self.always_due:
            self.feature.annotate(site)

    def _note(self, site: Site, tensor: torch.Tensor | None = None) -> torch.Tensor | None:
        name = f"{site.gemm}:{site.tensor}" if site.gemm else site.tensor
        self.found.setdefault(site.address, {})[name] = None
        return tensor

    def note_call(self, call: Any) -> None:
        self.found.setdefault(call.address, {})


def _differentiable(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        if output.requires_grad and output.is_floating_point():
            yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _differentiable(item)
    elif hasattr(output, "__dataclass_fields__"):
        yield from _differentiable([getattr(output, name) for name in output.__dataclass_fields__])


def _needs_backward(config: Config, watchers: list[_Watcher]) -> bool:
    forward = {"activation", "weight", "other", "output", "fprop"}
    for entry, watcher in zip(config.entries, watchers, strict=True):
        tensors = entry.tensors or getattr(watcher.feature, "default_tensors", ())
        if not forward.issuperset([*tensors, *(entry.gemms or ())]):
            return True
    return False


def rehearse(config: Config, model: torch.nn.Module, example: Example) -> list[dict[str, list[str]]]:
    """For each entry, the addresses at which it acts on `example`, with the tensors there."""
    watchers = [_Watcher(entry.schedule == type(entry.schedule)()) for entry in config.entries]
    entries = tuple(entry.for_dry_run(w.watch) for entry, w in zip(config.entries, watchers, strict=True))
    tap = optap.attach(model, attrs.evolve(config, entries=entries, sinks=()), group=False)
    try:
        for entry, watcher in zip(config.entries, watchers, strict=True):
            if hasattr(watcher.feature, "attach") and not watcher.takes_tensors:
                tap.before(entry.selector, watcher.note_call)
        with torch.set_grad_enabled(_needs_backward(config, watchers)):
            if outputs := list(_differentiable(call_model(model, example))):
                torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    finally:
        with warnings.catch_warnings(action="ignore", category=optap.OptapWarning):
            tap.detach()  # it warns of entries that never fired, which the result shows
    return [{address: list(names) for address, names in watcher.found.items()} for watcher in watchers]
