"""`Finding`: a conclusion about a model or a run, and its stored form."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias, get_args

import attrs

from optap.features._feature_tap import FeatureTap
from optap.features._site import Site

Level: TypeAlias = Literal["fault", "warning", "fine", "note"]
LEVELS: tuple[Level, ...] = get_args(Level)
"""In the order in which outputs list them. An all-clear answers a question, so it comes before a note."""

# The fields that a record has beside its values. The others are stored among the values.
_LABELS = ("step", "feature", "model", "address", "tensor", "gemm", "visit", "rank")


def _check_level(_finding: object, _field: object, level: object) -> None:
    if level not in LEVELS:
        raise ValueError(f"A finding's level is one of {', '.join(LEVELS)}, not {level!r}.")


def _of_type(kind: type, *, required: bool = False) -> Any:
    """A validator whose error names the field."""

    def check(_finding: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if not isinstance(value, kind) and (required or value is not None):
            raise TypeError(f"A finding's {field.name} must be of type {kind.__name__}, not {value!r}.")
        if required and not value:
            raise ValueError(f"A finding's {field.name} must not be empty.")

    return check


def _optional(kind: type) -> Any:
    return attrs.field(kw_only=True, default=None, validator=_of_type(kind))


def _addresses(given: Iterable[str]) -> tuple[str, ...]:
    addresses = (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(address, str) for address in addresses):
        raise TypeError(f"A finding's related must be addresses, not {given!r}.")
    return addresses


@attrs.frozen(repr=False)
class Finding:
    """A conclusion in words, with the place that it is about.

    Features record findings, and analyses and report sections return them. The report, the commands
    and the sinks show all of them alike. ``str(finding)`` is the place and the message in one sentence.
    """

    kind: str = attrs.field(validator=_of_type(str, required=True))
    """A short, stable name for programs, such as ``dead_units``. Outputs group findings by it."""
    message: str = attrs.field(validator=_of_type(str, required=True))
    """What was found, in whole sentences of plain text."""
    level: Level = attrs.field(kw_only=True, default="warning", validator=_check_level)
    """``fault``: it is wrong. ``warning``: it may be. ``fine``: a check passed. ``note``: worth knowing."""
    advice: str | None = _optional(str)
    """What to do next."""
    title: str | None = _optional(str)
    """The heading in the report. Default: the kind, in words."""

    address: str | None = _optional(str)
    related: tuple[str, ...] = attrs.field(kw_only=True, default=(), converter=_addresses)
    """The addresses of further operators of the same model that it is about."""
    parameter: str | None = _optional(str)
    """The name of a parameter, as ``named_parameters`` gives it."""
    model: str | None = _optional(str)
    source: str | None = _optional(str)
    """``file:line``. Default in the report: the line of the operator at `address`."""
    step: int | None = _optional(int)
    rank: int | None = _optional(int)
    visit: int | None = _optional(int)
    tensor: str | None = _optional(str)
    gemm: str | None = _optional(str)
    statistic: str | None = _optional(str)
    """The name of a recorded number that shows it. The report's link opens the curve of that number."""
    feature: str | None = _optional(str)
    """The feature or the analysis that found it."""
    details: Mapping[str, Any] | None = attrs.field(
        kw_only=True, default=None, validator=_of_type(Mapping), hash=False
    )
    """Further plain data, for programs. Tensors in it are read back when the step ends."""

    def record(self, where: Site | FeatureTap) -> None:
        """Write it as one record of the current step. A site supplies the address and the tensor."""
        values = self._fields()
        if isinstance(where, FeatureTap):
            address, tensor = values.pop("address", None), values.pop("tensor", None)
            where.record(address, values, tensor=tensor, visit=values.pop("visit", 0))
        else:
            where.record(**values)

    def to_record(self) -> dict[str, Any]:
        """Plain data in the form of a record, for JSON or for ``RunFolder.write``."""
        values = self._fields()
        labels = {name: values.pop(name) for name in _LABELS if name in values}
        return {**labels, "values": values}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self | None:
        """The finding that a record holds; None for any other record.

        A record holds one if its values have a ``kind``, a ``message`` and one of the four levels.
        """
        values = record.get("values")
        if not isinstance(values, Mapping) or not {"kind", "message", "level"} <= values.keys():
            return None
        # A finding may be about another place than the one where it was recorded, such as an earlier step.
        fields = {name: record[name] for name in _LABELS if name in record}
        fields |= {name: values[name] for name in attrs.fields_dict(cls) if values.get(name) is not None}
        try:
            return cls(**fields)
        except (TypeError, ValueError):
            return None

    def _fields(self) -> dict[str, Any]:
        """Those that are set."""
        fields = attrs.asdict(self, recurse=False) | {"related": list(self.related) or None}
        return {name: value for name, value in fields.items() if value is not None}

    def __str__(self) -> str:
        numbers = {"visit": self.visit or None, "rank": self.rank, "step": self.step}
        tensor = None if self.tensor == self.kind else self.tensor  # it only tells merged records apart
        places = [self.model, self.address, *self.related, self.parameter, tensor]
        places += [f"{name} {number}" for name, number in numbers.items() if number is not None]
        unnamed = [place for place in places if place and not mentions([place]).search(self.message)]
        return f"{', '.join(unnamed)}: {self.message}" if unnamed else self.message

    def __repr__(self) -> str:
        return f"<Finding {self.kind} ({self.level}): {self}>"


def mentions(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of `names` as a whole: ``1/add/0`` is not found in ``h.1/add/0``."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(rf"(?<![\w./])({'|'.join(map(re.escape, longest_first))})(?![\w/]|\.\w)")
