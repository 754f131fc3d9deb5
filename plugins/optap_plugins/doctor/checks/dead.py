"""The check ``dead``."""

import re
import weakref
from typing import Any

import attrs
import torch
from torch import nn

from optap.tracing import Call, tensors_in
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import read, readable, some_of
from optap_plugins.wording import count

_RECTIFIERS = re.compile(r"(relu6?|threshold|gelu|silu|mish|hardswish)_?")
_CHOICES = frozenset({"topk", "argmax", "max", "multinomial"})
_MIXTURE = re.compile(r"expert|moe|router|gat(e|ing)|mixture|switch", re.IGNORECASE)
_SILENT = 1e-6  # a smooth rectifier never reaches zero
_LOOKS = 3  # inspected steps in a row in which a unit must be silent
_ROWS = 64  # that it must be silent for, at least
# Shares of a layer's units. A healthy one may lose half of them, but early or little by little.
_DEAD, _RISE, _BORN_DEAD, _AT_ONCE = 0.8, 0.3, 0.97, 0.45
_SETTLED = 8  # the step from which a loss of units counts as sudden
_PICKS = 32  # for each expert, among which a dead one has none

_IN_A_ROW = 12  # steps that confirm a few dead experts, since the batches of several tasks may take turns
_LONG = 40  # steps for which those must have been silent, and for a third of the run
_ROUTER_ADVICE = "Add a load-balancing loss or noise to the router, or lower its learning rate."


@attrs.define
class _Expert:
    """One expert's use on the inspected steps, up to the last on which it was chosen."""

    picks: float = 0
    of: int = 0
    """All of the router's picks until then."""
    age: int = 0


@attrs.define
class _Layer:
    """The units of one rectifier, or the experts of one router."""

    source: str | None
    is_router: bool
    first: list[float] = attrs.Factory(list)
    """How often each fired on the first inspected step."""
    recent: list[tuple[set[int], int]] = attrs.Factory(list)
    """Those that were silent on each of the latest ones, with its number of rows."""
    usual: float = 1.0
    """The share of silent ones on the latest inspected step that raised no suspicion, once settled."""
    experts: list[_Expert] = attrs.Factory(list)
    picks: int = 0
    """Of a router, on all inspected steps."""

    def note_picks(self, fired: list[float], age: int) -> None:
        if len(self.experts) != len(fired):
            self.experts, self.picks = [_Expert() for _ in fired], 0
        self.picks += round(sum(fired))
        for expert, times in zip(self.experts, fired, strict=True):
            if times:
                expert.picks, expert.of, expert.age = expert.picks + times, self.picks, age

    def abandoned(self, age: int) -> dict[int, _Expert]:
        """The experts that had at least half of a fair share, and have had no pick for a long time."""
        return {
            at: one
            for at, one in enumerate(self.experts)
            if one.picks >= max(_PICKS / 2, one.of / len(self.experts) / 2)
            and age - one.age >= max(_LONG, age / 3)
        }

    def stopped(self) -> list[int]:
        """The silent ones, if they are enough for a finding."""
        silent, units = sorted(set.intersection(*(one for one, _ in self.recent))), len(self.first)
        if self.is_router:
            fair = sum(self.first) / units
            used = {at for at, times in enumerate(self.first) if times >= fair / 4}
            stopped, left = sorted(used.intersection(silent)), units - len(silent)
            # A router that began with few experts cannot lose half of all.
            has_collapsed = 2 * left < len(used) and 4 * left <= units
            return stopped if 2 * len(stopped) >= units or has_collapsed else []
        share, at_first = len(silent) / units, self.first.count(0) / units
        limit = min(_BORN_DEAD, max(_DEAD, at_first + _RISE), self.usual + _AT_ONCE)
        return silent if share >= limit else []

    @property
    def rows_needed(self) -> int:
        return _PICKS * len(self.first) if self.is_router else _ROWS

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.recent)


def _is_router(call: Call, experts: int) -> bool:
    """Whether this chooses among experts, and not among classes or tokens."""
    owner = call.owner
    has_list = any(isinstance(one, nn.ModuleList) and len(one) == experts for one in owner.children())
    return 2 <= experts <= 1024 and (
        has_list or bool(_MIXTURE.search(f"{call.module} {type(owner).__name__}"))
    )


def _clamps_at_zero(call: Call) -> bool:
    if call.op.rstrip("_") not in ("clamp", "clamp_min", "clip"):
        return False
    low = call.args[1] if len(call.args) > 1 else call.kwargs.get("min")
    return isinstance(low, (int, float)) and low == 0


class Dead:
    """Finds layers in which most units have stopped firing, and routers that have dropped their experts."""

    needs = "a rectifier such as ReLU or a router, and three steps on which operators are tapped"

    def __init__(self) -> None:
        self._layers: dict[str, _Layer] = {}
        self._counts: dict[str, tuple[torch.Tensor, int]] = {}  # of this step, with the number of rows
        self._is_channels_first = False
        self._gemm: tuple[weakref.ref[torch.Tensor], str] | None = None  # the latest: result, address
        self._reported: set[bool] = set()  # whether of routers
        self._watch = range(0)  # the ages of the latest steps in a row that it has asked for
        self._watched_from = 0  # the first of the latest such steps that have all been seen

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        if not (context.is_inspected and context.is_learning):
            return
        op = call.op
        if op.startswith("conv") or op in ("linear", "addmm", "matmul"):
            self._is_channels_first = op.startswith("conv")
            self._gemm = (weakref.ref(output), call.address) if isinstance(output, torch.Tensor) else None
        elif _RECTIFIERS.fullmatch(op) or (_clamps_at_zero(call) and self._gemm_of(call.tensors)):
            self._note_units(call.address, call.source, output)
        elif op in _CHOICES and (scores := readable(call.tensors[0])) is not None and scores.dim() >= 2:
            chosen = readable(tensors_in(output)[-1])
            is_of_rows = chosen is not None and chosen.shape[: scores.dim() - 1] == scores.shape[:-1]
            experts = scores.shape[-1]
            if (
                chosen is not None
                and is_of_rows
                and not chosen.is_floating_point()
                and _is_router(call, experts)
            ):
                picks = chosen.reshape(-1).clamp(0, experts - 1)
                counts = picks.new_zeros(experts).scatter_add_(0, picks, torch.ones_like(picks))
                self._note(call.address, _Layer(call.source, is_router=True), counts, len(picks))

    def on_outside(self, context: CheckContext, op: str, inputs: list[Any], output: Any, source: str) -> None:
        """A script, or a Lightning module's step, may call the layers itself. The units are the layer's."""
        if _RECTIFIERS.fullmatch(op) and context.is_learning and (address := self._gemm_of(inputs)):
            self._note_units(address, source, output)

    def _gemm_of(self, inputs: list[torch.Tensor]) -> str | None:
        """The address of the latest GEMM, if the first input is its result."""
        return self._gemm[1] if self._gemm and inputs and self._gemm[0]() is inputs[0] else None

    def _note_units(self, address: str, source: str | None, output: Any) -> None:
        if (values := readable(output)) is None or values.dim() < 2:
            return
        axis = 1 if self._is_channels_first else values.dim() - 1
        if values.shape[axis] >= 4:
            peaks = values.abs().amax([other for other in range(values.dim()) if other != axis])
            # Positions of an image are much alike, so each sample counts as one row.
            rows = values.shape[0] * 4 if self._is_channels_first else values.numel() // values.shape[axis]
            self._note(address, _Layer(source, is_router=False), peaks > _SILENT, rows)

    def _note(self, address: str, if_new: _Layer, counts: torch.Tensor, rows: int) -> None:
        self._layers.setdefault(address, if_new)
        earlier, more = self._counts.get(address, (None, 0))
        # One module may serve layers of several widths. The last one counts then.
        if earlier is not None and earlier.shape == counts.shape:
            counts, rows = earlier + counts, rows + more
        self._counts[address] = counts.float(), rows

    def end_step(self, context: CheckContext) -> None:
        if not self._counts:
            return context.skip_until_inspected()
        counts, self._counts = self._counts, {}
        found: dict[bool, list[str]] = {False: [], True: []}
        for address, fired in _read_all({address: one for address, (one, _) in counts.items()}).items():
            layer = self._layers[address]
            if len(layer.first) != len(fired):
                layer.first, layer.recent = fired, []
            if layer.is_router:
                layer.note_picks(fired, context.age)
            # The evidence begins anew whenever units that were silent have fired.
            layer.recent.append(({at for at, times in enumerate(fired) if not times}, counts[address][1]))
            if not layer.stopped():
                layer.recent = layer.recent[-1:]
            if context.age >= _LOOKS - 1:
                context.note_checked()
            if not layer.stopped() and context.age >= _SETTLED:
                layer.usual = fired.count(0) / len(fired)
            if not layer.stopped() or layer.is_router in self._reported or context.ignores(address):
                layer.recent = []
            elif len(layer.recent) >= _LOOKS and layer.rows >= layer.rows_needed:
                found[layer.is_router].append(address)
            else:
                context.inspect_within(1)
        for is_router, addresses in found.items():
            if addresses:
                self._report(context, addresses, is_router=is_router)
        self._watch_experts(context)

    def _abandoned(self, context: CheckContext) -> dict[str, dict[int, _Expert]]:
        """By the router's address. After a finding on any router there are none."""
        layers = {} if True in self._reported else self._layers
        found = ((address, layer.abandoned(context.age)) for address, layer in layers.items())
        return {address: experts for address, experts in found if experts and not context.ignores(address)}

    def _watch_experts(self, context: CheckContext) -> None:
        """Ask for steps in a row if an expert seems abandoned, but ever more rarely."""
        if context.age == self._watch.stop:
            self._watched_from = self._watch.start
        elif context.age >= 1.5 * self._watch.stop and any(
            one.age >= self._watched_from
            for some in self._abandoned(context).values()
            for one in some.values()
        ):
            self._watch = range(context.age, context.age + _IN_A_ROW)
        if context.age in self._watch:
            context.inspect_within(1)

    def finish(self, context: CheckContext) -> None:
        """A few silent experts may only be idle, so they count only if they never come back."""
        for address, experts in self._abandoned(context).items():
            layer = self._layers[address]
            stopped = {
                str(at): one
                for at, one in experts.items()
                if one.age < self._watched_from and layer.picks - one.of >= layer.rows_needed
            }
            if stopped:
                since = layer.picks - max(one.of for one in stopped.values())
                return context.report(
                    f"{len(stopped)} of the {len(layer.experts)} experts of {address} had been in use, and "
                    f"got none of its last {since:,} inspected choices: {some_of(list(stopped))}.",
                    advice=_ROUTER_ADVICE,
                    details={"dead": len(stopped), "of": len(layer.experts)},
                    address=address,
                    source=layer.source,
                )

    def _report(self, context: CheckContext, addresses: list[str], *, is_router: bool) -> None:
        self._reported.add(is_router)
        layer = self._layers[addresses[0]]
        stopped, units = layer.stopped(), len(layer.first)
        if is_router:
            message = (
                f"{len(stopped)} of the {units} experts that {addresses[0]} chose at the start got none "
                "of its "
                f"last {layer.rows:,} choices: {some_of([str(one) for one in stopped])}."
            )
            advice = _ROUTER_ADVICE
        else:
            message = (
                f"{len(stopped):,} of the {units:,} units of {addresses[0]} fired for no input in "
                f"{count(len(layer.recent), 'step')}, so they get no gradient. At the start, "
                f"{layer.first.count(0):,} were silent."
            )
            advice = "Lower the learning rate or warm it up, and look at the bias and the input's scale."
        if len(addresses) > 1:
            message += f" It is the same at {some_of(addresses[1:])}."
        details = {"dead": len(stopped), "of": units}
        place: dict[str, Any] = {"address": addresses[0], "related": addresses[1:4], "source": layer.source}
        context.report(message, advice=advice, details=details, **place)


def _read_all(counts: dict[str, torch.Tensor]) -> dict[str, list[float]]:
    """Vectors of several lengths, in one transfer."""
    longest = max(map(len, counts.values()), default=0)
    padded = read({key: nn.functional.pad(one, (0, longest - len(one))) for key, one in counts.items()})
    return {key: padded[key][: len(one)] for key, one in counts.items()}
