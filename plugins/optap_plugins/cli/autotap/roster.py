"""Which model a called module belongs to, what that model is named, and when the tap lets go of it."""

import gc
import itertools
import weakref
from collections import Counter

import attrs
from torch import nn

import optap
from optap_plugins.cli.autotap import heap

_WRAPPERS = ("torch.nn.parallel.", "torch.distributed.", "torch._dynamo.")  # the packages of their classes
_LOOKS = 4  # for the owner of a class that never had one: a loss may be made afresh on every step
_RETURNS = 2
_WAITING = 32  # models of one class that are kept for a backward that may never come


@attrs.define(eq=False)
class Model:
    """An outermost module of the script."""

    name: str
    kind: type
    """The class inside any wrappers."""
    reference: "weakref.ref[nn.Module]"
    weights: frozenset[int]
    site: object
    """The line that first called it."""
    is_tapped: bool = False
    awaits_backward: bool = False
    returns: int = 0
    members: list[int] = attrs.Factory(list)

    @property
    def has_weights(self) -> bool:
        return bool(self.weights)

    @property
    def may_be_dropped(self) -> bool:
        """One that keeps coming back is not worth letting go again."""
        return self.is_tapped and not self.awaits_backward and self.returns < _RETURNS


def _own_class(module: nn.Module) -> type:
    """``fully_shard`` wraps nothing: it gives the module a new class, derived from its own."""
    return next(c for c in type(module).__mro__ if all(b.__name__ != "FSDPModule" for b in c.__mro__))


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP, DataParallel, FSDP, a checkpoint wrapper or ``torch.compile``."""
    while _own_class(module).__module__.startswith(_WRAPPERS) and len(inner := list(module.children())) == 1:
        module = inner[0]
    return module


class Roster:
    """The script's models. Only the tap holds them strongly, and one that it lets go returns when called."""

    def __init__(self, tap: optap.Tap) -> None:
        self.names: dict[str, None] = {}
        self._tap = tap
        self._models: list[Model] = []
        # By id, since a module may define its own equality; the reference shows that the id is still its.
        self._members: dict[int, tuple[weakref.ref[nn.Module], Model]] = {}
        self._looks: Counter[str] = Counter()

    @property
    def has_weights(self) -> bool:
        return any(model.has_weights for model in self._models)

    def known(self, module: nn.Module) -> Model | None:
        reference, model = self._members.get(id(module), (None, None))
        return (
            model if reference and model and reference() is module and model.reference() is not None else None
        )

    def stand_in(self, module: nn.Module) -> nn.Module:
        """A slice such as ``model.features[:4]`` is no model: its call counts as its first layer's."""
        is_new = type(module) is nn.Sequential and self.known(module) is None
        layers = list(module.children()) if is_new else []
        return layers[0] if layers and all(map(self.known, layers)) else module

    def enrol(self, module: nn.Module, site: object = None) -> Model:
        """Find the model of a module that is not known yet."""
        root = self._owner(module)
        model = self.known(root) or self._new_model(root, site)
        for member in root.modules():
            if self.known(member) is None:
                self._members[id(member)] = weakref.ref(member), model
                model.members.append(id(member))
        return model

    def _new_model(self, root: nn.Module, site: object) -> Model:
        inner, name = unwrapped(root), None
        # A model that ran alone may since have been wrapped, or become part of a larger one.
        for member in root.modules():
            if (old := self.known(member)) is not None and old.reference() is member:
                name = old.name if unwrapped(member) is inner else name
                self.release(old)
                self._forget(old)
        weights = frozenset(map(id, root.parameters()))
        inherited = self._make_room(type(inner), weights, site)
        name = name or inherited or self._new_name(inner, bool(weights))
        model = Model(name, type(inner), weakref.ref(root), weights, site)
        self._models.append(model)
        return model

    def tap(self, model: Model) -> None:
        if not model.is_tapped and (module := model.reference()) is not None:
            self._tap.add(module, model.name)
            model.is_tapped = True
            model.returns += model.name in self.names
            self.names[model.name] = None

    def release(self, model: Model) -> None:
        if model.is_tapped and (module := model.reference()) is not None:
            model.is_tapped = False
            self._tap.remove(module)

    def release_idle(self) -> None:
        """Let the script free the models that it has dropped."""
        if idle := [model for model in self._models if model.has_weights and model.may_be_dropped]:
            for model in idle:
                self.release(model)
            gc.collect()  # what the tap knew of a model holds it in cycles

    def settle(self) -> None:
        """No backward is to come for the calls so far."""
        for model in self._models:
            model.awaits_backward = False

    def _owner(self, module: nn.Module) -> nn.Module:
        kind = type(module).__qualname__
        if self._looks[kind] >= _LOOKS:
            return module
        # Starting from a layer also finds the model that a Sequential is a slice of.
        parts = list(module) if type(module) is nn.Sequential and len(module) else [module]
        wanted = set(map(id, parts))
        tops = [(top, set(map(id, top.modules()))) for top in heap.tops_above(parts[0])]
        fits = [(top, members) for top, members in tops if wanted <= members]
        owner = max(fits, key=lambda fit: len(fit[1]))[0] if fits else module
        self._looks[kind] += owner is module
        return owner

    def _make_room(self, kind: type, weights: frozenset[int], site: object) -> str | None:
        """A new model is often the successor of one of its class, which only the tap still holds.

        One that the same line made afresh, with the same weights or none, hands on its name.
        """
        name = None
        for age, model in enumerate(reversed([model for model in self._models if model.kind is kind])):
            # The ids of a model that the tap has let go may have been used again.
            is_twin = (model.site, model.weights) == (site, weights) and (model.is_tapped or not weights)
            if is_twin and (not model.awaits_backward or age >= _WAITING):
                self.release(model)
                self._forget(model)
                name = model.name
            elif weights and (model.may_be_dropped or age >= _WAITING):
                self.release(model)
        for model in [model for model in self._models if model.reference() is None]:
            self._forget(model)
        return name

    def _forget(self, model: Model) -> None:
        self._models.remove(model)
        for key in model.members:
            if key in self._members and self._members[key][1] is model:
                del self._members[key]

    def _new_name(self, module: nn.Module, has_weights: bool) -> str:
        # Other weights make another model, so such a name is never given again.
        taken = {model.name for model in self._models}.union(self.names if has_weights else ())
        base = _own_class(module).__name__
        names = itertools.chain([base], (f"{base}#{n}" for n in itertools.count(2)))
        return next(name for name in names if name not in taken)
