"""Read a plan back from the run folder that `TunePlan.save` has written."""

import json
from pathlib import Path
from typing import Any

import attrs
import cattrs

import optap
from optap.features import RunFolder
from optap_plugins.analysis.tuning.plan_data import PlanData

CONFIG_FILE = "optap.yaml"
TARGET_CONFIG_FILE = "target_config.json"


def read_plan(folder: Path) -> dict[str, Any]:
    """The fields of the plan. One that lacks operators or scales is refused: it would give another model."""
    found: dict[str, list[dict[str, Any]]] = {"verdict": [], "operator": [], "curve": []}
    for record in optap.read_records(folder, feature="tune"):
        values = record.get("values")
        if isinstance(values, dict) and isinstance(kind := values.get("kind"), str) and kind in found:
            found[kind].append({**values, "address": record.get("address")})
    if len(found["verdict"]) != 1:
        raise optap.OptapError(f"{folder} holds no plan. Give the folder that `optap tune` has written.")
    verdict, operators = found["verdict"][0], found["operator"]
    if not operators or verdict.get("operators") != len(operators):
        raise optap.OptapError(
            f"The plan in {folder} is damaged: {len(operators)} of {verdict.get('operators')} "
            "operators remain."
        )
    try:
        config = RunFolder(folder).manifest["config"]  # unlike the config's file, it holds any scales itself
        own = folder / TARGET_CONFIG_FILE
        stored = {"config": config, "target_config": json.loads(own.read_bytes()) if own.exists() else None}
        fields = verdict | stored | {"operators": operators, "curve": found["curve"]}
        plan = cattrs.Converter(detailed_validation=False).structure(fields, PlanData)
        has_scales = "smooth" in [entry["use"] for entry in config["features"]]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise optap.OptapError(
            f"The plan in {folder} cannot be read: {type(error).__name__}: {error}"
        ) from error
    if any(it.address.count("/") < 2 for it in plan.operators):
        raise optap.OptapError(f"The plan in {folder} is damaged: an operator has no address.")
    if not has_scales and any(it.smoothed for it in plan.operators):
        raise optap.OptapError(f"The plan in {folder} is damaged: it is smoothed, and its scales are gone.")
    return attrs.asdict(plan, recurse=False)
