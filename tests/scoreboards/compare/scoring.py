"""Runs `compare` on one case, and adds up the scores of many."""

import collections
import time
import traceback
from typing import NamedTuple

from cases import VISIBLE, Case, prepare

from optap_plugins.analysis import compare

EXACT_TARGET = 0.97


class Score(NamedTuple):
    """What happened in one case. It holds no tensor, so a worker process can send it to the runner."""

    case: Case
    text: str = ""
    expected: tuple = ()
    noise: float = 0.0
    ratio: float = 0.0
    ok: bool | None = None  # None if `compare` gave no result
    outcome: str | None = None
    culprit: str | None = None
    confirmed: bool | None = None
    seconds: float = 0.0  # CPU time in `compare`
    exception: str = ""
    unbuilt: str = ""  # the error of the scoreboard's own code
    printed: str = ""

    @property
    def is_fault(self):
        return self.case.group != "harmless"

    @property
    def visible(self):
        return self.is_fault and self.ratio >= VISIBLE

    @property
    def exact(self):
        return self.ok is False and self.culprit in self.expected

    @property
    def failure(self):
        """Why the case counts against a target, or None."""
        if self.unbuilt:
            return "not built"
        if self.exception:
            return "exception"
        if self.ok is None:
            return None
        if not self.is_fault:
            return None if self.ok else "false accusation"
        if not self.visible or self.exact:
            return None
        return "false all-clear" if self.ok else "wrong operator"

    def describe(self):
        lines = [f"{(self.failure or 'pass').upper()}  {self.case.id}"]
        if self.unbuilt:
            return "\n".join([*lines, self.unbuilt])
        lines.append(f"    {self.text}")
        lines.append(f"    measured: {self.ratio:.3g} times the noise of {self.noise:.2g}")
        lines.append(f"    expected: {' or '.join(self.expected) or 'ok'}")
        if self.exception:
            lines.append(self.exception)
        elif self.ok is not None:
            lines.append(
                f"    got:      ok={self.ok} outcome={self.outcome} culprit={self.culprit}"
                f" confirmed={self.confirmed} ({self.seconds:.1f} s)"
            )
        return "\n".join(lines)


def score(case, build_only=False, devices=("cpu", "cpu")):
    """`devices` are the reference's and the candidate's. The case is built and measured on the CPU."""
    try:
        built = prepare(case)
        built.reference.to(devices[0]), built.candidate.to(devices[1])
        built.example.update({name: value.to(devices[0]) for name, value in built.example.items()})
    except Exception:
        return Score(case, unbuilt=traceback.format_exc(-3))
    known = Score(case, built.text, tuple(sorted(built.expected)), built.noise, built.ratio)
    if build_only:
        return known
    start = time.process_time()
    try:
        result = compare(built.reference, built.candidate, built.example, progress=False, **built.options)
        printed = str(result)
    except Exception:
        return known._replace(exception=traceback.format_exc(-3), seconds=time.process_time() - start)
    return known._replace(
        ok=bool(result.ok),
        outcome=getattr(result, "outcome", None),
        culprit=result.culprit,
        confirmed=getattr(result, "confirmed", None),
        seconds=time.process_time() - start,
        printed=printed,
    )


def _share(scores, holds):
    count = sum(bool(holds(it)) for it in scores)
    return f"{count} of {len(scores)}" + (f" ({count / len(scores):.1%})" if scores else "")


def breakdown(scores, field):
    """A line with the failures and the cases for each value of a field of `Case`."""
    cases = collections.Counter(getattr(it.case, field) for it in scores)
    failed = collections.Counter(getattr(it.case, field) for it in scores if it.failure)
    return f"failures by {field}: " + ", ".join(f"{key} {failed[key]}/{cases[key]}" for key in sorted(cases))


def summary(scores, build_only=False):
    """The lines of the scoreboard, and whether every target is met."""
    faults, harmless = [it for it in scores if it.is_fault], [it for it in scores if not it.is_fault]
    visible = [it for it in faults if it.visible]
    failures = collections.Counter(it.failure for it in scores)
    lines = [
        f"{len(faults)} cases with a fault, {len(visible)} of them at least {VISIBLE:g} times the noise; "
        f"{len(harmless)} harmless; {len({it.case.architecture for it in scores})} architectures"
    ]
    targets = [("cases not built", failures["not built"], "0", not failures["not built"])]
    if not build_only:
        exact_met = sum(it.exact for it in visible) >= EXACT_TARGET * len(visible)
        targets += [
            (label, _share(among, lambda it, word=word: it.failure == word), "0", not failures[word])
            for label, word, among in [
                ("false all-clears", "false all-clear", visible),
                ("false accusations", "false accusation", harmless),
                ("exceptions", "exception", scores),
            ]
        ]
        targets.append(
            ("exact operator", _share(visible, lambda it: it.exact), f"{EXACT_TARGET:.0%}", exact_met)
        )
    lines += [
        f"{label:<28}{value!s:<22}target {target}: {'met' if met else 'MISSED'}"
        for label, value, target, met in targets
    ]
    if not build_only:
        lines += [
            f"{'exact operator, all faults':<28}{_share(faults, lambda it: it.exact)}",
            f"{'confirmed':<28}{_share(visible, lambda it: it.confirmed)}",
            f"{'CPU time in compare':<28}{sum(it.seconds for it in scores):.0f} s",
        ]
    return lines, all(met for *_, met in targets)
