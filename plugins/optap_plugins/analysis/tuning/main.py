"""`tune`: check the arguments, and make a plan by simulation or for a target."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import nn

import optap
from optap.provisional import warn
from optap.tracing import Selector
from optap_plugins.analysis.tuning.arguments import check_count, check_model, goal_of, several
from optap_plugins.analysis.tuning.building import NamedTarget
from optap_plugins.analysis.tuning.formats import RoundingScope, candidates
from optap_plugins.analysis.tuning.outputs import MaskChoice, OutputChoice
from optap_plugins.analysis.tuning.plan import TunePlan, check_folder
from optap_plugins.analysis.tuning.ranks import Ranks, is_sharded, request_text
from optap_plugins.analysis.tuning.simulated import simulated_plan
from optap_plugins.analysis.tuning.study import Settings, open_study
from optap_plugins.analysis.tuning.switchable_quant import SwitchableQuant
from optap_plugins.analysis.tuning.targeted import targeted_plan
from optap_plugins.examples import Example
from optap_plugins.features.quantization.site_format import FormatSpec

_METHODS = ("estimate", "measure")


def tune(
    model: nn.Module,
    batches: Example | Iterable[Example],
    *,
    format: FormatSpec | Sequence[FormatSpec] | None = None,
    max_kl: float | None = None,
    max_error: float | None = None,
    metric: str | Mapping[str, Any] | Callable[[Any, Any, Any], Any] | None = None,
    max_metric: float | None = None,
    holdout: Example | Iterable[Example] | None = None,
    select: str | Iterable[str] = "*",
    exclude: str | Iterable[str] = (),
    tensors: str | Iterable[str] | None = None,
    rules: str | Iterable[str] = (),
    max_keep: int | None = None,
    smooth: bool = False,
    output: OutputChoice = None,
    mask: MaskChoice = None,
    method: Literal["estimate", "measure"] = "estimate",
    draws: int | None = None,
    prune_runs: int = 24,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    target: str | Mapping[str, Any] | None = None,
    group: Any = None,
) -> TunePlan:
    """Rank operators by the harm that a number format does there, and find few to keep out of it.

    The model runs in evaluation mode, and is left exactly as it was. Without a budget, this only ranks.

    Args:
        model: Any module, in the precision that is the reference.
        batches: Its inputs: each a tensor, a tuple of arguments or a mapping of keyword arguments.
        format: As for ``fake_quant``. With a list, each operator gets one of them, for the fewest bits.
            With a target, some of its own formats; by default, it chooses.
        max_kl: The budget for the mean KL per position, for a model that gives logits.
        max_error: The budget for the relative L2 error of the output.
        metric: A registered metric, named as a format is. Or a function ``(output, reference, batch)``
            that gives a number for one batch, of which the mean counts. Lower is better.
        max_metric: The budget for `metric`.
        holdout: Batches that play no part in the choice, and on which the result is reported.
        select: The operators to round, as in a config. By default, the GEMMs that have a weight.
        exclude: Operators that are left as they are, and not ranked.
        tensors: What to round, such as ``"weight"``. By default, both inputs.
        rules: Operator rules of plugins, as in a config.
        max_keep: The most operators that may be kept.
        smooth: Where outliers in an activation are the cause, move their scale into the weights.
            What is still kept is then chosen for the fewest bits, as with several formats.
        output: The tensor to judge: a key, a place in a tuple, or a function of the output.
        mask: ``mask(batch)``: True at the output's positions that count. By default, ``attention_mask``.
        method: ``"measure"`` scores every operator by a run of its own.
        draws: Backward passes for each batch. By default 4, and up to 16 for very few samples.
        prune_runs: The most runs to spend on pruning.
        seed: Fixes the estimate's draws, and any that the model makes.
        out: A run folder to write, with the config as ``optap.yaml``. Of several ranks, the first writes.
        progress: Show bars, if stderr is a terminal.
        target: A runtime, such as ``"onnxruntime"`` or ``"torchao"``. The plan is then for the fewest bytes,
            its figures come from the really quantized model, and it can `apply` and `export` that.
        group: The ranks that share the batches: a process group, True for all, or False for this one alone.
            By default all, if they all call it with the same model, arguments and batches.
    """
    check_model(model)
    goal = goal_of(max_kl, max_error, metric, max_metric)
    scope = RoundingScope(
        Selector(select, exclude), None if tensors is None else several(tensors), several(rules)
    )
    if method not in _METHODS:
        raise optap.ConfigError(f"tune has no method {method!r}.{optap.suggest(str(method), _METHODS)}")
    if mask is not None and not callable(mask):
        raise optap.ConfigError(f"mask= is a function of a batch, not a {type(mask).__name__}.")
    check_count("draws", 1 if draws is None else draws, 1)
    check_count("max_keep", 0 if max_keep is None else max_keep, 0)
    check_count("prune_runs", prune_runs, 0)
    check_count("seed", seed, 0)
    if out is not None:
        check_folder(out)

    if target is not None and is_sharded(model):
        raise optap.ConfigError(
            "A target needs the whole weights, and FSDP has sharded them. Give no target."
        )
    request = [format, target, max_kl, max_error, metric, max_metric, max_keep, smooth, output, mask, method]
    request += [
        scope.selector.select,
        scope.selector.exclude,
        scope.tensors,
        scope.rules,
        draws,
        prune_runs,
        seed,
    ]
    settings = Settings(
        goal=goal,
        output=output,
        mask=mask,
        max_keep=max_keep,
        smooth=smooth,
        method=method,
        draws=draws,
        prune_runs=prune_runs,
        seed=seed,
        progress=progress,
        ranks=Ranks(group, request_text(request)),
    )
    if target is None:
        formats = candidates(format)
        with open_study(model, batches, holdout, SwitchableQuant(formats), scope, settings) as study:
            plan = simulated_plan(study, formats, scope)
    elif tensors is not None:
        raise optap.ConfigError("A target's formats say which tensors are rounded. Leave tensors out.")
    else:
        named = NamedTarget(target)
        plan = targeted_plan(model, batches, holdout, named, named.format_names(format), scope, settings)
    if out is not None and settings.ranks.index == 0:
        try:
            plan.save(out)
        except optap.OptapError as error:  # the plan may have taken hours
            warn(f"{error} The plan is returned all the same: call its save() to try again.")
    return plan
