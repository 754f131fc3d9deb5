"""`find_nan`: run a model once, and name the operator at which a NaN or an overflow is born."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import torch
from torch import nn

import optap
from optap.features import RunFolder, load_config
from optap.provisional import loads_old_fields
from optap_plugins.analysis.comparison.compiled import check_model, run_eagerly
from optap_plugins.analysis.truth import warn_of_truth_test
from optap_plugins.capture import preserve_model
from optap_plugins.capture.model_state import ANALYSIS_COPY_MB
from optap_plugins.examples import Example, call_model
from optap_plugins.features.nonfinite.findings import as_finding
from optap_plugins.features.nonfinite.repro import FirstFault
from optap_plugins.features.nonfinite.text import render
from optap_plugins.repro import Reproducer, save_repro

Loss: TypeAlias = Callable[[Any], torch.Tensor]
_ALL_CLEAR = "No NaN and no overflow."
_KEPT_MB = 256  # of the inputs of calls, for a script that shows a finding in backward


@loads_old_fields()
@attrs.frozen
class NanReport:
    """What `find_nan` found. Print it for the same in words."""

    findings: list[dict[str, Any]]
    """The records of the ``nonfinite`` feature, in the order in which they were found."""
    _reproducer: Reproducer | None = attrs.field(default=None, eq=False, repr=False)
    unchecked: str | None = None
    """Why the model's compiled code could not be checked."""

    @property
    def culprit(self) -> str | None:
        """The address of the first finding."""
        return self.findings[0]["address"] if self.findings else None

    @property
    def ok(self) -> bool:
        """Whether all was checked, and nothing was found."""
        return not self.findings and self.unchecked is None

    def save_repro(self, path: str | os.PathLike[str]) -> Path:
        """Write a script that shows the first finding without optap and the model, and return its path.

        See `Comparison.save_repro`.
        """
        return save_repro(self._reproducer, path, self.culprit, "nothing was found")

    def __bool__(self) -> bool:
        warn_of_truth_test("NaN report")
        return True

    @property
    def conclusions(self) -> list[optap.Finding]:
        """A finding for each of the records, or else one that says that there are none."""
        all_clear = optap.Finding("no_nan", _ALL_CLEAR, level="fine", title="No NaN", feature="nonfinite")
        if self.unchecked is not None:
            return [optap.Finding("no_verdict", str(self), title="No verdict", feature="nonfinite")]
        return list(map(as_finding, self.findings)) or [all_clear]

    def __str__(self) -> str:
        if self.unchecked is not None:
            return f"Unknown. The eager run has no NaN and no overflow. {self.unchecked}"
        return "\n\n".join(map(render, self.findings)) or _ALL_CLEAR


def find_nan(
    model: nn.Module,
    example: Example,
    *,
    loss: Loss | None = None,
    select: str | Sequence[str] = "*",
    ignore: str | Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    rules: str | Sequence[str] = (),
) -> NanReport:
    """Run `model` on `example`, and report where non-finite values are born.

    Code under ``torch.compile`` runs eagerly. If that finds nothing, the model runs again, compiled.
    The model and the random generators are left as they were.

    Args:
        model: Any module, in the mode (training or evaluation) that it is to be checked in.
        example: A tensor, a tuple of arguments or a mapping of keyword arguments.
        loss: Makes one number of the model's output. With it, the loss and the backward are checked too.
        select: The operators to check. Default: all.
        ignore: Operators whose NaNs and overflows are intended, and reported only if they do harm.
        out: A run folder for the findings, and for the inputs of each call that is found.
        rules: The names of operator rule sets, which can give custom operators a category.
    """
    entry = {
        "use": "nonfinite",
        "select": select,
        "ignore": ignore,
        "action": "record",
        "save": out is not None,
    }
    entry["loss_scaling"] = False  # whatever scaler the process has besides
    rules = [rules] if isinstance(rules, str) else list(rules)
    config = {"features": [entry], "rules": rules}
    with run_eagerly() as regions:
        # A NaN would otherwise stay behind in gradients and in running statistics.
        with (
            preserve_model(model, copy_mb=ANALYSIS_COPY_MB) as state,
            FirstFault(_KEPT_MB).watching() as first,
        ):
            tap = optap.attach(model, config, out=out, group=False)
            tap.before("*", state.back_up)
            _run(tap, model, example, loss)
        if tap.records:
            return NanReport(tap.records, first.reproducer)
        compiled = check_model(model, example, regions, loss=loss, select=select, rules=rules)
    findings = [compiled.finding] if compiled.finding else []
    if findings and tap.folder is not None:
        with RunFolder.create(tap.folder, config=load_config(config), resume=True) as run:
            run.write(run.steps, [{**findings[0], "step": run.steps}])
    return NanReport(findings, compiled.reproducer, compiled.unchecked)


def _run(tap: optap.Tap, model: nn.Module, example: Example, loss: Loss | None) -> None:
    try:
        with tap, torch.set_grad_enabled(loss is not None):
            output = call_model(model, example)
            if loss is not None:
                with tap.outside("loss"):
                    value = loss(output)
                _check(value)
                value.backward()
    except Exception as error:
        # A NaN is often first noticed by an operator that refuses it.
        if tap.records:
            error.add_note(f"Before this, optap found:\n{render(tap.records[0])}")
        raise


def _check(value: Any) -> None:
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        got = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
        raise optap.OptapError(f"loss must return a tensor of one element, and returned one of {got}.")
    if not value.requires_grad:
        raise optap.OptapError(
            "The loss depends on nothing that requires a gradient, so there is no backward to check. "
            "Call requires_grad_() on the model or on an input, or leave loss out."
        )
