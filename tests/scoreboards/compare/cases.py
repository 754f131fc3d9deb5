"""Draws a balanced, seeded list of cases, and builds each one with what is expected of `compare`."""

import collections
import copy
import functools
from random import Random
from typing import NamedTuple

import code_faults  # noqa: F401 (it registers its kinds)
import measuring
import torch
from architectures import ARCHITECTURES, build, cast
from editing import CallLog, paths
from faults import FAULTS
from rewrites import REWRITES, Prefixed, rename
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
VARIANTS = ("same", "prefixed", "renamed", "fused")
FAULT_COUNT, REWRITE_COUNT = 305, 105
# A fault must be found if its effect is this many times the rounding noise.
VISIBLE = 3.0
# The largest relative error in float64 of a rewrite that counts as harmless.
HARMLESS = 1e-9


class Case(NamedTuple):
    """One comparison. Its fields, which make up its id, decide everything about it."""

    group: str  # "fault", "fault+rewrite" or "harmless"
    kind: str
    architecture: str
    variant: str
    number: int  # seeds the choice of the site and of the details, which are the same in both dtypes
    dtype: str

    @property
    def id(self):
        return "/".join(map(str, self))


class Built(NamedTuple):
    """A case that is ready to be compared."""

    reference: nn.Module
    candidate: nn.Module
    example: dict
    options: dict  # further arguments of `compare`
    text: str
    expected: set  # the addresses that count as exact; empty for a harmless rewrite
    noise: float  # the relative error of a healthy twin
    ratio: float  # the fault's effect, or the rewrite's error, over the noise


def draw(seed):
    """All cases of a seed. Kinds take turns, and each gets the architecture and the variant used least."""
    random, cases = Random(seed), []
    for group, kinds, count in (("fault", FAULTS, FAULT_COUNT), ("harmless", REWRITES, REWRITE_COUNT)):
        hosts = {kind: [name for name in ARCHITECTURES if variants_of(kind, name)] for kind in kinds}
        assert all(hosts.values()), (
            f"these kinds fit no architecture: {[it for it in kinds if not hosts[it]]}"
        )
        # A kind that fits few architectures has few distinct cases, and gets fewer turns.
        turns = [
            kind
            for turn in range(len(ARCHITECTURES))
            for kind in random.sample(list(kinds), len(kinds))
            if turn <= len(hosts[kind])
        ]
        used = collections.Counter()
        for index, kind in enumerate(turns[:count]):
            architecture = _least_used(hosts[kind], kind, used, random)
            variant = _least_used(variants_of(kind, architecture), kind, used, random)
            label = "fault+rewrite" if group == "fault" and index % 6 == 5 else group
            number = random.randrange(10_000)
            cases += [Case(label, kind, architecture, variant, number, dtype) for dtype in dtypes_of(kind)]
    return cases


def _least_used(choices, kind, used, random):
    choice = min(choices, key=lambda it: (used[kind, it], used[it], random.random()))
    used.update([choice, (kind, choice)])
    return choice


def dtypes_of(kind):
    if kind in FAULTS:
        return FAULTS[kind].dtypes
    return ("bf16",) if REWRITES[kind].autocast else tuple(DTYPES)


@functools.cache
def variants_of(kind, architecture):
    """The variants in which this kind fits this architecture."""
    plain, fused = build(architecture)[0], _fused(architecture)
    if architecture in (FAULTS | REWRITES)[kind].not_on:
        return []
    if kind in FAULTS:
        fault = FAULTS[kind]
        fits, fits_fused, allowed = (
            fault.sites(plain),
            fused and fault.sites(fused),
            fault.variants or VARIANTS,
        )
    else:
        rewrite, allowed = REWRITES[kind], VARIANTS
        fits = paths(plain, rewrite.accept)
        fits_fused = (
            fused
            and kind != "fused_qkv"
            and (fits if rewrite.needs_projections else paths(fused, rewrite.accept))
        )
    return [variant for variant in allowed if (fits_fused if variant == "fused" else fits)]


@functools.cache
def _fused(architecture):
    model = copy.deepcopy(build(architecture)[0])
    with torch.no_grad():
        return model if _rewrite(model, "fused_qkv", Random(0)) else None


def _rewrite(model, kind, random):
    """Rewrite all modules that fit, or one of them. Returns their paths."""
    rewrite = REWRITES[kind]
    chosen = paths(model, rewrite.accept)
    if chosen and not rewrite.everywhere and random.random() < 0.4:
        chosen = [random.choice(chosen)]
    for module in [model.get_submodule(path) for path in chosen]:
        rewrite.apply(module)
    return chosen


class Port:
    """A copy of the reference, rewritten and fused as a case asks, in which a fault can then be planted."""

    def __init__(self, case, kind=None, dtype=torch.float32):
        self.case = case
        self.model = copy.deepcopy(build(case.architecture)[0]).to(dtype)
        self._originals = dict(self.model.named_parameters())
        steps = [kind] if kind else []
        if case.variant == "fused":
            steps.insert(1 if kind and REWRITES[kind].needs_projections else 0, "fused_qkv")
        torch.manual_seed(case.number)
        with torch.no_grad():
            done = {step: _rewrite(self.model, step, Random(case.number)) for step in steps}
        self.rewritten = done.get(kind, [])

    def finish(self):
        """Give the modules the names of the case's variant."""
        if self.case.variant == "renamed":
            rename(self.model)
        elif self.case.variant == "prefixed":
            self.model = Prefixed(self.model)
        return self

    def run(self, dtype, gradients, autocast=False):
        """Cast the model and run it. Gradients are those of the parameters that the reference has too."""
        cast(self.model, self.case.architecture, dtype)
        present = set(self.model.parameters())
        shared = {name: it for name, it in self._originals.items() if gradients and it in present}
        return measuring.run(self.model, build(self.case.architecture)[1], dtype, shared, autocast)


@functools.cache
def _reference_values(architecture, dtype, gradients):
    return Port(Case("harmless", "", architecture, "same", 0, "")).run(dtype, gradients)


def _noise(architecture, twin, gradients):
    """The distance of a healthy twin from the reference, and no less than the reference's own rounding."""
    expected = _reference_values(architecture, torch.float32, gradients)
    own = measuring.distances(expected, _reference_values(architecture, torch.float64, gradients))
    return {name: max(it, own[name]) for name, it in measuring.distances(twin, expected).items()}


def prepare(case):
    """Build a case. Raises if its rewrite is not harmless, or if its fault cannot be planted."""
    return _prepare_harmless(case) if case.group == "harmless" else _prepare_fault(case)


def _built(case, port, gradients, **fields):
    reference, example = build(case.architecture)
    options = {"gradients": True, "loss": measuring.loss} if gradients else {}
    if fields.pop("autocast", False):
        options["autocast"] = torch.bfloat16
    return Built(copy.deepcopy(reference), port.model, copy.deepcopy(example), options, **fields)


def _verify(case, kind, gradients):
    exact = _reference_values(case.architecture, torch.float64, gradients)
    # torch has no grouped matrix product in float64.
    dtype, limit = (torch.float32, 1e-5) if kind == "experts_grouped_mm" else (torch.float64, HARMLESS)
    values = Port(case, kind, dtype).finish().run(dtype, gradients)
    error = measuring.relative(measuring.distances(values, exact), exact)
    assert error < limit, f"{kind} is not harmless: its error in {dtype} is {error:.2g}"


def _prepare_harmless(case):
    rewrite, dtype = REWRITES[case.kind], DTYPES[case.dtype]
    gradients = rewrite.gradients or case.number % 4 == 0
    _verify(case, case.kind, gradients)
    port = Port(case, case.kind).finish()
    values = port.run(torch.float32 if rewrite.autocast else dtype, gradients, rewrite.autocast)
    expected = _reference_values(case.architecture, torch.float32, gradients)
    noise = _noise(case.architecture, _reference_values(case.architecture, dtype, gradients), gradients)
    where = port.rewritten[0] if len(port.rewritten) == 1 else f"{len(port.rewritten)} modules"
    return _built(
        case,
        port,
        gradients,
        autocast=rewrite.autocast,
        text=f"in {where or 'the model'}" + ", with gradients" * gradients,
        expected=set(),
        noise=measuring.relative(noise, expected),
        ratio=measuring.times_the_noise(measuring.distances(values, expected), noise, expected),
    )


def _placements(case, random):
    """The (rewrite or None, site) at which to try the fault, in a seeded order."""
    kinds = [None]
    if case.group == "fault+rewrite":
        fitting = [kind for kind in REWRITES if case.variant in variants_of(kind, case.architecture)]
        fitting = [kind for kind in fitting if kind not in ("plain_copy", "autocast")]
        kinds = random.sample(fitting, len(fitting))
    for kind in kinds:
        port = Port(case, kind)
        # Inside a rewritten module, it is a matter of opinion which operator is at fault.
        rewritten = [] if kind == "attention_implementation" else port.rewritten
        sites = [
            site
            for site in FAULTS[case.kind].sites(port.model)
            if not any(f"{part}.".startswith(f"{path}.") for path in rewritten for part in site[:2])
        ]
        random.shuffle(sites)
        if case.variant == "fused" and random.random() < 0.5:
            sites.sort(key=lambda site: "qkv_proj" not in site[0])
        yield from ((kind, site) for site in sites[:12])


def _prepare_fault(case):
    """Take the first site at which the fault shows in float32, or else the first at which it runs."""
    faint = None
    for kind, site in _placements(case, Random(case.number)):
        built, shows = _plant(case, kind, site)
        if built and shows:
            return built
        faint = faint or built
    assert faint, "the fault runs at none of its sites"
    return faint


def _plant(case, kind, site):
    """The built case, or None if the site's code never runs; and whether the fault shows in float32."""
    fault, dtype = FAULTS[case.kind], DTYPES[case.dtype]
    (reference, example), gradients = build(case.architecture), fault.gradients
    port = Port(case, kind)
    with torch.no_grad():
        planted = fault.plant(port.model, *site, random=Random(case.number))
    port.finish()

    expected = _reference_values(case.architecture, torch.float32, gradients)
    twin, effects, shows = Port(case, kind).finish(), [], None
    for step in dict.fromkeys([torch.float32, dtype]):
        healthy, values = twin.run(step, gradients), port.run(step, gradients)
        noise = _noise(case.architecture, healthy, gradients)
        effects += [measuring.distances(values, healthy), measuring.distances(values, expected)]
        # The smallest distance is the effect: a tiny fault can change the rounding or flip a top-k by chance.
        effect = {name: min(it[name] for it in effects if name in it) for name in values}
        ratio = measuring.times_the_noise(effect, noise, expected)
        shows = ratio >= 10 * VISIBLE if shows is None else shows

    if planted.in_reference:
        marked = copy.deepcopy(reference)
        locate = planted.in_reference(marked)
        addresses = locate(CallLog(marked, example))
    else:
        addresses = planted.locate(CallLog(port.model, measuring.in_dtype(example, dtype)))
    if not addresses or not any(effects[0].values()):
        return None, False
    if kind:
        _verify(case, kind, gradients)
    text = f"{site[0]}: {planted.text}" + (f"; on top of {kind}" if kind else "")
    level = measuring.relative(noise, expected)
    return _built(case, port, gradients, text=text, expected=addresses, noise=level, ratio=ratio), shows
