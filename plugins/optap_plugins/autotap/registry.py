"""Find the model that a called module belongs to, name it, and add it to the tap or remove it."""

import gc
import itertools
import weakref
from collections import Counter

import attrs
from torch import nn

import optap
from optap_plugins import _torch
from optap_plugins.autotap import heap

# How often the heap is scanned in vain for the parents of one class: a loss may be made anew on every step.
_MAX_SCANS = 4
_MAX_RETAPS = 2  # a model that was released and called again this often stays tapped
_MAX_PENDING = 32  # models of one class that are kept for a backward that may never come


@attrs.define(eq=False)
class Model:
    """A module of the script that no other holds. `ModelRegistry` makes one record for each."""

    name: str
    kind: type
    """The class inside any wrappers."""
    reference: "weakref.ref[nn.Module]"
    weights: frozenset[int]
    """The ids of its parameters."""
    site: object
    """The line that first called it."""
    is_tapped: bool = False
    awaits_backward: bool = False
    """It has run with gradients on, and no backward has followed yet."""
    retaps: int = 0
    """How often it was tapped again after it had been released."""
    members: list[int] = attrs.Factory(list)
    """The ids of its modules."""

    @property
    def has_weights(self) -> bool:
        return bool(self.weights)

    @property
    def can_release(self) -> bool:
        """Whether removing it from the tap loses no gradients, and may free its memory."""
        return self.is_tapped and not self.awaits_backward and self.retaps < _MAX_RETAPS


def _own_class(module: nn.Module) -> type:
    """``fully_shard`` wraps nothing: it gives the module a new class, derived from its own."""
    return next(c for c in type(module).__mro__ if all(b.__name__ != "FSDPModule" for b in c.__mro__))


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP, DataParallel, FSDP, a checkpoint wrapper or ``torch.compile``."""
    while _own_class(module).__module__.startswith(_torch.WRAPPER_PACKAGES):
        if len(inner := list(module.children())) != 1:
            break
        module = inner[0]
    return module


class ModelRegistry:
    """The script's models, and which of them are tapped. `ScriptObserver` makes it and tells it of calls.

    The registry refers to models weakly, but the tap keeps them alive. So a model that the script may have
    dropped is released, that is, removed from the tap. If the script calls it after all, it is tapped again.
    """

    def __init__(self, tap: optap.Tap) -> None:
        self.names: dict[str, None] = {}  # of all the models ever tapped, in order
        self.has_compiled_module = False
        """Whether one of the models had a part under ``torch.compile`` when it was registered."""
        self._tap = tap
        self._models: list[Model] = []
        # By id, since a module may define its own equality. The reference tells whether an id was reused.
        self._members: dict[int, tuple[weakref.ref[nn.Module], Model]] = {}
        self._scans: Counter[str] = Counter()

    def use(self, tap: optap.Tap) -> None:
        """Go on with `tap`, which has none of the models yet."""
        self._tap = tap
        for model in self._models:
            model.is_tapped = False

    @property
    def has_weights(self) -> bool:
        return any(model.has_weights for model in self._models)

    def lists(self, weight: nn.Parameter) -> bool:
        """Whether a live model had `weight` when it was registered."""
        return any(id(weight) in model.weights and model.reference() is not None for model in self._models)

    def model_of(self, module: nn.Module) -> Model | None:
        """The live model that `module` is registered with, if any."""
        reference, model = self._members.get(id(module), (None, None))
        return (
            model if reference and model and reference() is module and model.reference() is not None else None
        )

    def resolve_slice(self, module: nn.Module) -> nn.Module:
        """A slice such as ``model.features[:4]`` is no model: its call counts as its first layer's."""
        is_new = type(module) is nn.Sequential and self.model_of(module) is None
        layers = list(module.children()) if is_new else []
        return layers[0] if layers and all(map(self.model_of, layers)) else module

    def register(self, module: nn.Module, site: object = None) -> Model:
        """Find the model that holds `module`, and register all its modules. `site` is the calling line."""
        root = self._owner(module)
        model = self.model_of(root) or self._new_model(root, site)
        for member in root.modules():
            self.has_compiled_module |= _torch.is_compiled(member)
            if self.model_of(member) is None:
                self._members[id(member)] = weakref.ref(member), model
                model.members.append(id(member))
        return model

    def _new_model(self, root: nn.Module, site: object) -> Model:
        inner, name = unwrapped(root), None
        # A model that ran alone may since have been wrapped, or become part of a larger one.
        for member in root.modules():
            if (old := self.model_of(member)) is not None and old.reference() is member:
                name = old.name if unwrapped(member) is inner else name
                self.release(old)
                self._forget(old)
        weights = frozenset(map(id, root.parameters()))
        inherited = self._release_predecessors(type(inner), weights, site)
        name = name or inherited or self._new_name(inner, bool(weights))
        model = Model(name, type(inner), weakref.ref(root), weights, site)
        self._models.append(model)
        return model

    def tap(self, model: Model) -> None:
        if not model.is_tapped and (module := model.reference()) is not None:
            self._tap.add(module, model.name)
            model.is_tapped = True
            model.retaps += model.name in self.names
            self.names[model.name] = None

    def release(self, model: Model) -> None:
        if model.is_tapped and (module := model.reference()) is not None:
            model.is_tapped = False
            self._tap.remove(module)

    def release_idle(self) -> None:
        """Release every model that can be, so that those which the script has dropped are freed."""
        if idle := [model for model in self._models if model.has_weights and model.can_release]:
            for model in idle:
                self.release(model)
            gc.collect()  # the tap's tables refer to a model in cycles

    def clear_pending_backwards(self) -> None:
        """Note that no backward is to come for the calls so far."""
        for model in self._models:
            model.awaits_backward = False

    def _owner(self, module: nn.Module) -> nn.Module:
        """The largest module without a parent that holds `module`, or `module` itself."""
        kind = type(module).__qualname__
        if self._scans[kind] >= _MAX_SCANS:
            return module
        # Starting from a layer also finds the model that a Sequential is a slice of.
        parts = list(module) if type(module) is nn.Sequential and len(module) else [module]
        wanted = set(map(id, parts))
        tops = [(top, set(map(id, top.modules()))) for top in heap.roots_above(parts[0])]
        fits = [(top, members) for top, members in tops if wanted <= members]
        owner = max(fits, key=lambda fit: len(fit[1]))[0] if fits else module
        self._scans[kind] += owner is module
        return owner

    def _release_predecessors(self, kind: type, weights: frozenset[int], site: object) -> str | None:
        """Release the earlier models of a new model's class, which often only the tap still holds.

        If one of them was first called by the same line and has the same weights (or none), the new model
        is taken to be that one made anew, and its name is returned for the new model to use.
        """
        name = None
        for age, model in enumerate(reversed([model for model in self._models if model.kind is kind])):
            # The ids of a model that was released may have been used again.
            is_remade = (model.site, model.weights) == (site, weights) and (model.is_tapped or not weights)
            if is_remade and (not model.awaits_backward or age >= _MAX_PENDING):
                self.release(model)
                self._forget(model)
                name = model.name
            elif weights and (model.can_release or age >= _MAX_PENDING):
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
