"""What `tune` returns, and how it is written to a run folder."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
import yaml
from torch import nn

import optap
from optap.features import RunFolder
from optap.provisional import loads_old_fields, warn
from optap_plugins.analysis.tuning.arguments import check_model, list_batches
from optap_plugins.analysis.tuning.building import (
    Builder,
    NamedTarget,
    check_export_path,
    op_of,
    smoothed,
)
from optap_plugins.analysis.tuning.display import to_html
from optap_plugins.analysis.tuning.findings import conclusion
from optap_plugins.analysis.tuning.guard import evaluating
from optap_plugins.analysis.tuning.plan_data import CurvePoint, PlanData, RankedOperator
from optap_plugins.analysis.tuning.saved_plans import CONFIG_FILE, TARGET_CONFIG_FILE, read_plan
from optap_plugins.analysis.tuning.smoothing import with_scales_saved
from optap_plugins.examples import Example
from optap_plugins.run_store.whole_run import whole_run
from optap_plugins.targets import QuantizedModel

# Plans that were pickled by an earlier release look for the classes of their parts in this module.
__all__ = ["CONFIG_FILE", "CurvePoint", "RankedOperator", "TunePlan", "check_folder"]

_SUMMARY = (
    *("verdict", "met", "metric", "score_metric", "output", "budget", "max_keep"),
    *("value", "untuned", "holdout", "holdout_met", "formats", "keep", "bits", "runs"),
    *("kept_share", "remedy", "target", "bytes_before", "bytes_after", "latency_before", "latency_after"),
    *("latency_steady", "left_out", "matrix_work"),
)


@attrs.frozen(eq=False)
class Origin:
    """What a plan for a target holds of the call that made it. It is neither saved nor pickled."""

    batches: list[Example]
    built: QuantizedModel
    """The very model that was measured."""


@loads_old_fields()
@attrs.frozen(kw_only=True, repr=False)
class TunePlan(PlanData):
    """Which operators stay in high precision, what that achieves, and the config that does it."""

    _origin: Origin | None = attrs.field(default=None, eq=False)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in attrs.fields(PlanData)}

    @property
    def conclusions(self) -> list[optap.Finding]:
        """The verdict as findings, in the words with which a report begins."""
        return [conclusion(self._summary(), [attrs.asdict(operator) for operator in self.operators])]

    def _summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SUMMARY}

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as ``optap tune --json`` prints it."""
        return {
            **self._summary(),
            "config": self.config,
            "target_config": self.target_config,
            "operators": [attrs.asdict(operator) for operator in self.operators],
            "curve": [attrs.asdict(point) for point in self.curve],
        }

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a new run folder with the plan's records, and return the path of the config in it.

        If that fails, as on a full disk, it raises an `OptapError` and leaves nothing behind.
        """
        check_folder(folder)
        verdict = {"kind": "verdict", **self._summary(), "operators": len(self.operators)}
        records: list[dict[str, Any]] = [{"feature": "tune", "values": verdict}]
        for rank, operator in enumerate(self.operators, start=1):
            values = {"kind": "operator", "rank": rank, **attrs.asdict(operator)}
            records.append({"feature": "tune", "address": values.pop("address"), "values": values})
        records += [{"feature": "tune", "values": {"kind": "curve", **attrs.asdict(p)}} for p in self.curve]
        with whole_run(folder, config=self.config, details={"analysis": "tune"}) as run:
            (run.path / CONFIG_FILE).write_text(
                yaml.safe_dump(with_scales_saved(self.config, run.path), sort_keys=False), encoding="utf-8"
            )
            if self.target_config is not None:
                (run.path / TARGET_CONFIG_FILE).write_text(json.dumps(self.target_config), encoding="utf-8")
            run.add_operators({"address": one.address, "source": one.source} for one in self.operators)
            run.write(0, records)
        return Path(folder).expanduser().absolute() / CONFIG_FILE

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """The plan that `save` or ``optap tune`` has written to this run folder."""
        return cls(**read_plan(Path(folder).expanduser()))

    def apply(self, model: nn.Module, batches: Example | Iterable[Example] | None = None) -> nn.Module:
        """A really quantized model for evaluation, made by the plan's target. `model` is left as it was.

        Args:
            model: The model that was tuned, or one with the same architecture.
            batches: Inputs, for a target that exports or calibrates. By default, those that were tuned on;
                a plan that was loaded has none.
        """
        return self._built(model, batches).module

    def export(
        self,
        path: str | os.PathLike[str],
        model: nn.Module | None = None,
        batches: Example | Iterable[Example] | None = None,
    ) -> Path:
        """Write the quantized model in the target's own format, which loads without optap. Return the path.

        Without `model`, it is the very model that `tune` has measured. A plan that was loaded needs the
        arguments of `apply`.
        """
        target, full = self._target(), check_export_path(path)
        if model is not None:
            built = self._built(model, batches)
        elif self._origin is None or batches is not None:
            raise optap.ConfigError(
                "A plan that was loaded, or is given other batches, needs the model: "
                "plan.export(path, model, batches)."
            )
        else:
            built = self._origin.built
        with target.blamed(f"write {path}"):
            full.parent.mkdir(parents=True, exist_ok=True)
            built.save(full)
        if self.met is False:
            warn(f"{path} is written, but its plan does not meet the budget of {self.budget:g}.")
        return full

    def _target(self) -> NamedTarget:
        if self.target is None:
            raise optap.ConfigError(
                "This plan is a simulation, which optap.attach(model, plan.config) applies. For a really "
                f"quantized model, tune with a target: {', '.join(optap.plugins.names('target'))}."
            )
        return NamedTarget(self.target)

    def _built(self, model: nn.Module, batches: Any) -> QuantizedModel:
        check_model(model)
        known = [] if self._origin is None else self._origin.batches
        inputs = known if batches is None else list_batches(model, batches, "batches")
        with evaluating(model, 0):
            return self._builder(model, inputs).build(self.weights)

    def _builder(self, model: nn.Module, batches: Sequence[Example], *, smooth: bool = True) -> Builder:
        target, parameters, ops = self._target(), dict(model.named_parameters()), dict[str, set[str]]()
        for one in self.operators:
            parameter = parameters.get(one.weight or "")
            if parameter is None or parameter.numel() != one.elements:
                raise optap.ConfigError(
                    f"The plan is for another model: this one has no parameter {one.weight} with "
                    f"{one.elements:,} elements."
                )
            ops.setdefault(one.weight or "", set()).add(op_of(one.address))
        return Builder(target, smoothed(model, self.config) if smooth else model, ops, batches)

    def __repr__(self) -> str:
        return f"<TunePlan: {self.verdict}>"

    def _repr_html_(self) -> str:
        return to_html(self)


def check_folder(folder: str | os.PathLike[str]) -> None:
    """Fail before the work if its result could not be saved, or would replace a config."""
    RunFolder.check_free(folder)
    if os.path.lexists(Path(folder).expanduser() / CONFIG_FILE):
        raise optap.OptapError(f"{folder} holds {CONFIG_FILE} already. Choose another folder.")
