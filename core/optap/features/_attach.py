"""Put a tap on a model, list the taps that are on it, and take them off."""

from functools import partial

from torch import nn

from optap._errors import OptapError
from optap.features._ranks import Group
from optap.features._reducer import Folder
from optap.features._tap import Tap, attached_to, run_all
from optap.features.config._reader import ConfigSource
from optap.tracing._outside import Outside


def attach(
    model: nn.Module,
    config: ConfigSource = None,
    *,
    out: Folder = None,
    resume: bool = False,
    group: Group = None,
) -> Tap:
    """Tap `model` until the returned `Tap` is detached, or its ``with`` block ends.

    Args:
        model: Any module. Its code, parameters and class stay as they are.
        config: The path of a YAML or TOML file, or the same as a mapping.
        out: The run folder to write.
        resume: Continue the run that is in `out`, and its step count.
        group: The ranks whose results are merged, all of which must attach: a process group or a device
            mesh. Default: the whole job. With False, the tap keeps to its own rank.
    """
    return Tap(config, out=out, resume=resume, group=group, _model=model)


def taps(model: nn.Module) -> list[Tap]:
    """The attached taps that see any module of `model`, oldest first, even if no variable holds them.

    That includes a tap on a part of `model`, and one on a wrapper around it.
    """
    return list(dict.fromkeys(tap for tap, _ in attached_to(_checked(model))))


def detach(model: nn.Module) -> None:
    """Take all `taps` off `model`, newest first. A tap that has other models too goes on with those."""
    found = list(attached_to(_checked(model)))
    actions = []
    for tap in reversed(dict.fromkeys(tap for tap, _ in found)):
        ours = [session.tracer.model for owner, session in found if owner is tap]
        others = [m for m in tap.models.values() if not (isinstance(m, Outside) or any(m is o for o in ours))]
        actions += [partial(tap.remove, one) for one in ours] if others else [partial(tap.detach)]
    run_all(actions)


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        advice = " For one tap, call its detach()." if isinstance(model, Tap) else ""
        raise OptapError(f"Taps are on a torch.nn.Module, and this is a {type(model).__name__}.{advice}")
    return model
