"""Turn a fault into a record, and into a warning or an error."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import attrs

import optap
from optap.provisional import warn
from optap_plugins.features.nonfinite import replay
from optap_plugins.features.nonfinite.calls import Cause, Operation
from optap_plugins.features.nonfinite.classifier import Fault
from optap_plugins.features.nonfinite.operators import averages_nothing
from optap_plugins.features.nonfinite.optimizers import OptimizerWatch
from optap_plugins.features.nonfinite.repro import FirstFault
from optap_plugins.features.nonfinite.text import explain, render

_INPUTS = 16  # listed in a record: an optimizer's call may have thousands
RECEIVED = ("input", "weight", "gradient", "output")
"""The kinds of finding for a value that was born elsewhere, such as on another rank."""


class NonFiniteError(optap.OptapError):
    """A NaN or an overflow was born, under ``action: raise``. `finding` is its record."""

    def __init__(self, message: str, finding: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.finding = finding


@attrs.define
class FaultReporter:
    """Records each `Fault` of `OriginClassifier`, and acts on it as the feature's options say."""

    action: str
    save: bool
    repeats: int
    first: FirstFault | None = None
    optimizers: OptimizerWatch | None = None
    _steps: Counter[object] = attrs.Factory(Counter)  # on how many steps each fault was recorded
    _last: dict[object, int] = attrs.Factory(dict)  # the last of those steps
    _process: int = attrs.field(init=False, factory=os.getpid, repr=False)

    def report(self, fault: Fault) -> None:
        call, tap = fault.call, fault.call.tap
        is_named = fault.kind in ("input", "weight") and fault.name is not None
        # Outside the models, a loop gives one line a new address on each turn.
        site = (call.source, call.op) if tap.is_outside else call.address
        key = tap.name, fault.name if is_named else site, fault.kind, fault.gradient is None
        is_first = key not in self._last
        is_recorded = self._last.get(key) != tap.current_step and self._steps[key] < self.repeats
        if not (is_recorded or self.action == "raise"):
            return
        values = _values(fault)
        if self.optimizers is not None and fault.gradient is None:
            values |= self.optimizers.explain(fault.kind, call, fault.name)
        may_write = self.save and os.getpid() == self._process  # a forked child records nothing
        if is_first and may_write and tap.folder is not None and call.inputs:
            try:
                values["file"] = replay.save(call, tap.folder, backward=fault.gradient is not None)
            except (OSError, ValueError) as error:
                warn(f"nonfinite could not save the inputs of {call.address}: {error}.")
        if is_recorded:
            self._last[key] = tap.current_step
            self._steps[key] += 1
            tap.record(call.address, values, visit=call.visit)
        place = _place(call) | _present(rank=tap.rank)
        record = {"step": tap.current_step, "feature": "nonfinite", **place, "values": values}
        if self.first is not None:
            self.first.note(fault, record)
        if self.action == "raise":
            raise NonFiniteError(render(record), record)
        if self.action == "warn" and is_first:
            warn(render(record))
        elif self.action == "print" and is_first:
            with contextlib.suppress(OSError, ValueError):  # the script may have closed the stream
                print(f"optap: {render(record).splitlines()[0]}", file=sys.stderr, flush=True)


def as_finding(record: Mapping[str, Any]) -> optap.Finding:
    """The finding of a record, also of one that an earlier release stored without a level."""
    finding = optap.Finding.from_record({**record, "values": {**record["values"], "level": "fault"}})
    if finding is None:
        raise ValueError(f"This is no record of nonfinite: {record!r:.200}")
    return finding


def births_first(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Records come rank by rank, so one rank's echo of a NaN may stand before its birth on another."""
    if len({record.get("rank") for record in records}) < 2:
        return records
    return sorted(records, key=lambda record: (record["step"], record["values"]["kind"] in RECEIVED))


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _place(call: Operation) -> dict[str, Any]:
    return _present(model=call.tap.name, address=call.address, visit=call.visit or None)


def _origin(cause: Cause | None, call: Operation) -> dict[str, Any] | None:
    if cause is None or cause.birth is None:
        return None
    birth = cause.birth
    facts = {"kind": cause.reason, **_place(birth), "op": birth.op, "source": birth.source}
    return facts | _present(name=cause.name, is_here=birth is call or None)


def _values(fault: Fault) -> dict[str, Any]:
    call = fault.call
    if fault.gradient is None:
        result = min(call.outputs, key=lambda snapshot: (snapshot.is_finite, not snapshot.has_nan)).describe()
    else:
        result = fault.gradient[1].describe() | ({"of_input": fault.gradient[0]} if call.inputs else {})
    is_born_here = fault.kind in ("nan", "overflow") and not (fault.origin or fault.gradient)
    values = {
        "kind": fault.kind,
        "level": "fault",
        "phase": "forward" if fault.gradient is None else "backward",
        "op": call.op,
        "source": call.source,
        "dtype": result["dtype"],
        "inputs": [
            snapshot.describe() | _present(name=call.names.get(place))
            for place, snapshot in enumerate(call.inputs[:_INPUTS])
        ],
        "result": result,
    } | _present(
        gradients=fault.gradient and [snapshot.describe() for snapshot in call.gradients.values()],
        name=fault.name,
        parameter=fault.name if fault.kind in ("weight", "gradient") else None,
        origin=_origin(fault.origin, call),
        reached=fault.reached,
        empty=averages_nothing(call) if is_born_here else None,
        wide_amax=replay.wide_amax(call) if is_born_here else None,
    )
    values["message"], values["advice"] = explain(values, call.like)
    if call.tap.rank is not None and fault.kind in RECEIVED:
        values["advice"] += " It may also have come from another rank: look at their findings first."
    return values
