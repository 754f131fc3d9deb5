"""A dry run of a config, for ``optap check``: find where each entry would act, and let none of them act."""

import warnings
from collections.abc import Callable
from typing import Any

import attrs
import torch

import optap
from optap.features import PARAMETER_TENSORS, Config, Site
from optap.tracing import Call, Run, named_tensors
from optap_plugins.examples import Example, call_model


@attrs.define
class _FeatureProxy:
    """Takes a feature's place in the tap of `dry_run`, and notes in `found` where the feature would act.

    The feature still says which tensors it wants. Its methods that inspect or modify them are not called.
    """

    always_due: bool  # the entry has no schedule, so it acts on every step
    feature: Any = None
    found: dict[str, dict[str, None]] = attrs.Factory(dict)  # the names of the tensors, by address

    def wrap(self, feature: Any) -> "_FeatureProxy":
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
        # A note such as keep_precision stops other entries. One that holds on some steps only is left
        # out, so that the result shows what those entries do on the other steps.
        if self.always_due:
            self.feature.annotate(site)

    def _note(self, site: Site, tensor: torch.Tensor | None = None) -> torch.Tensor | None:
        name = f"{site.gemm}:{site.tensor}" if site.gemm else site.tensor.partition(".")[0]
        self.found.setdefault(site.address, {})[name] = None
        return tensor

    def note_call(self, call: Any) -> None:
        self.found.setdefault(call.address, {})


def _differentiable(output: Any) -> list[torch.Tensor]:
    return [t for _, t in named_tensors(output) if t.requires_grad and t.is_floating_point()]


def _needs_backward(config: Config, proxies: list[_FeatureProxy]) -> bool:
    forward = {"activation", "weight", "other", "output", "fprop"}
    for entry, proxy in zip(config.entries, proxies, strict=True):
        tensors = entry.tensors or getattr(proxy.feature, "default_tensors", ())
        if not forward.issuperset([*tensors, *(entry.gemms or ())]):
            return True
    return False


def _takes_parameters(config: Config, proxies: list[_FeatureProxy]) -> bool:
    return any(
        not set(entry.tensors or getattr(proxy.feature, "default_tensors", ())).isdisjoint(PARAMETER_TENSORS)
        for entry, proxy in zip(config.entries, proxies, strict=True)
    )


def dry_run(
    config: Config, model: torch.nn.Module, example: Example, around: Callable[[Call, Run], Any] | None = None
) -> list[dict[str, list[str]]]:
    """For each entry, the addresses at which it acts on `example`, with the tensors there.

    `around` is a further hook for every operator.
    """
    proxies = [_FeatureProxy(entry.schedule == type(entry.schedule)()) for entry in config.entries]
    entries = tuple(entry.for_dry_run(p.wrap) for entry, p in zip(config.entries, proxies, strict=True))
    tap = optap.attach(model, attrs.evolve(config, entries=entries, sinks=()), group=False)
    try:
        if around is not None:
            tap.around("*", around)
        for entry, proxy in zip(config.entries, proxies, strict=True):
            if hasattr(proxy.feature, "attach") and not proxy.takes_tensors:
                tap.before(entry.selector, proxy.note_call)
        with torch.set_grad_enabled(_needs_backward(config, proxies)):
            if outputs := _differentiable(call_model(model, example)):
                torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        if _takes_parameters(config, proxies) and (weights := list(model.parameters())):
            torch.optim.SGD(weights, lr=0, momentum=0.9).step()  # with momentum, so that there is a state
    finally:
        with warnings.catch_warnings(action="ignore", category=optap.OptapWarning):
            tap.detach()  # it warns of entries that never fired, which the result shows
    return [{address: list(names) for address, names in proxy.found.items()} for proxy in proxies]
