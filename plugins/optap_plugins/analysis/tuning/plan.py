"""What `tune` returns, and how it is written to a run folder."""

import os
from pathlib import Path
from typing import Any

import attrs
import yaml

import optap
from optap.features import RunFolder
from optap_plugins.analysis.tuning.display import to_html
from optap_plugins.analysis.tuning.findings import conclusion
from optap_plugins.analysis.tuning.plan_data import CurvePoint, PlanData, RankedOperator
from optap_plugins.analysis.tuning.smoothing import with_scales_saved
from optap_plugins.run_store.whole_run import whole_run

# Plans that were pickled by an earlier release look for the classes of their parts in this module.
__all__ = ["CONFIG_FILE", "CurvePoint", "RankedOperator", "TunePlan", "check_folder"]

CONFIG_FILE = "optap.yaml"
_SUMMARY = (
    *("verdict", "met", "metric", "score_metric", "output", "budget", "max_keep"),
    *("value", "untuned", "holdout", "holdout_met", "formats", "keep", "bits", "runs"),
)


@attrs.frozen(kw_only=True, repr=False)
class TunePlan(PlanData):
    """Which operators stay in high precision, what that achieves, and the config that does it."""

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
            run.add_operators({"address": one.address, "source": one.source} for one in self.operators)
            run.write(0, records)
        return Path(folder).expanduser().absolute() / CONFIG_FILE

    def __repr__(self) -> str:
        return f"<TunePlan: {self.verdict}>"

    def _repr_html_(self) -> str:
        return to_html(self)


def check_folder(folder: str | os.PathLike[str]) -> None:
    """Fail before the work if its result could not be saved, or would replace a config."""
    RunFolder.check_free(folder)
    if os.path.lexists(Path(folder).expanduser() / CONFIG_FILE):
        raise optap.OptapError(f"{folder} holds {CONFIG_FILE} already. Choose another folder.")
