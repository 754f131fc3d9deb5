"""Operator rules: what plugins declare about operators and module classes, and the look-up of both."""

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import attrs
from torch import nn

from optap import _torch, plugins
from optap._errors import PluginError, suggest
from optap._pickles import loads_old_fields
from optap.plugins._catalog import registrations
from optap.tracing import _names
from optap.tracing._selectors import escape

Axes: TypeAlias = tuple[int, ...]
Category: TypeAlias = Literal[
    "view", "move", "cast", "empty", "fill", "elementwise", "division", "logarithm", "softmax", "loss"
]


def _check_category(rule: "OperatorRule", _: object, word: object) -> None:
    if word is not None and word not in get_args(Category):
        hint = suggest(str(word), get_args(Category))
        raise PluginError(f"The rule for {rule.op!r} has the unknown category {word!r}.{hint}")


@attrs.frozen
class GemmAxes:
    """The axes that are summed over in a matrix product (a GEMM) ``out = left x right`` and its gradients.

    An `OperatorRule.gemm` returns it. Each field has the axes of the two factors of one product.
    """

    forward: tuple[Axes, Axes]  # of left, of right
    left_grad: tuple[Axes, Axes]  # of the gradient, of right
    right_grad: tuple[Axes, Axes]  # of left, of the gradient


@loads_old_fields()
@attrs.frozen
class OperatorRule:
    """Facts about one operator. A later rule overrides the fields that it sets.

    Attributes:
        op: The operator's name in addresses, or the function itself.
        name: Another name for it.
        ignore: It is no operator: it has no address, and no hook sees it.
        open: Give the operators inside it addresses: ``"always"``, in place of its own, or
            ``"on_request"``, as ``name.inner``, where a selector asks for those.
        trace: A function with the same arguments and result, run in its place when it is open.
            Without one, only a function written in Python can be opened.
        inputs: Keyword and position of the arguments that can be its activation, weight and other
            input, in that order of preference. Without this, all its tensor arguments can.
        gemm: It is linear in each of its two `inputs`. Given their numbers of axes, returns `GemmAxes`.
            If the function has a true attribute ``takes_arguments``, it also gets the call's positional
            arguments, may return None for a call that is no GEMM, and needs no `inputs`.
        keeps_weight: It is a cast or a view: if its first argument is a weight, so is its result.
        category: What sort of operator it is, for hooks that treat some sorts specially. They read it
            as `Call.category`. Without one, an operator is taken to do arbitrary arithmetic.

            - ``"view"``: its result shares its input's memory and repeats no element, like ``transpose``.
            - ``"move"``: it copies, selects or reorders elements and computes nothing, like ``gather``.
            - ``"cast"``: it converts its first argument to another dtype or device, like ``to``.
            - ``"empty"``: its result is uninitialised memory, and it reads no input, like ``empty_like``.
            - ``"fill"``: it writes a number that it is given into its result, like ``masked_fill``.
            - ``"elementwise"``: each element of its result depends only on the same element of each
              (broadcast) input, and its exact value is finite if those are, like ``exp``.
            - ``"division"``: elementwise, but its exact value is infinite where an input is zero,
              like ``div``.
            - ``"logarithm"``: it cannot overflow, so an infinity is its exact value, like ``log``.
            - ``"softmax"``: ``-inf`` in its input is a mask, and its result is finite, like ``softmax``.
            - ``"loss"``: it reduces its inputs to the number that is minimised, like ``mse_loss``.
    """

    op: str | Callable[..., Any]
    name: str | None = attrs.field(default=None, kw_only=True)
    ignore: bool | None = attrs.field(default=None, kw_only=True)
    open: Literal["always", "on_request"] | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.in_((None, "always", "on_request"))
    )
    trace: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    inputs: Mapping[str, int] | None = attrs.field(default=None, kw_only=True)
    gemm: Callable[..., GemmAxes | None] | None = attrs.field(default=None, kw_only=True)
    keeps_weight: bool | None = attrs.field(default=None, kw_only=True)
    category: Category | None = attrs.field(default=None, kw_only=True, validator=_check_category)


@loads_old_fields()
@attrs.frozen
class ModuleRule:
    """Facts about a module class and its subclasses.

    Attributes:
        module: The class, or its ``package.module.Class`` name, which needs no import.
        transparent: It only wraps: its child takes its path, and its own operators have no address.
            True for a wrapper with one child, or the name of the wrapped child.
        opaque: A call of it is one operator, and nothing inside has an address. True, or that
            operator's name in place of ``forward``.
        fused: In evaluation it may skip its children for one kernel, unless it is being traced.
        gemm: It multiplies its first argument by its weight where optap cannot see, as in an
            ``autograd.Function``. A call of it is then one GEMM, named ``linear`` unless `opaque` gives
            a name, whose tensors features can inspect but not modify. True if it multiplies as
            ``nn.Linear`` does; otherwise a function like `OperatorRule.gemm`.
        weight: With `gemm`, the name of the parameter that it multiplies by.
    """

    module: type[nn.Module] | str
    transparent: bool | str = attrs.field(default=False, kw_only=True)
    opaque: bool | str = attrs.field(default=False, kw_only=True)
    fused: bool = attrs.field(default=False, kw_only=True)
    gemm: bool | Callable[[int, int], GemmAxes] = attrs.field(default=False, kw_only=True)
    weight: str = attrs.field(default="weight", kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.gemm, bool) or callable(self.gemm)):
            raise PluginError(
                f"The rule for {self.module!r} has gemm={self.gemm!r}, where True or a function belongs."
            )
        if self.gemm and self.transparent:
            raise PluginError(f"The rule for {self.module!r} cannot make it both a GEMM and transparent.")


_NO_RULE = ModuleRule(nn.Module)


@attrs.frozen(eq=False)
class OpInfo:
    """What the rules say about one torch function. `Rules` makes it, and the mode reads it on each call."""

    name: str
    addressed: bool = True  # False for what is no operator, and for a composite that is always open
    body: Callable[..., Any] | None = None  # for a composite: what to run to see its inner operators
    in_place: bool = False
    special: bool = False  # it needs the mode's general path, `_dispatch`
    inputs: Mapping[str, int] | None = None
    gemm: Callable[..., Any] | None = None
    keeps_weight: bool = False
    special_for_weights: bool = False  # it is `special` only where its first argument is a weight
    is_module: bool = False  # it stands for the forward of an opaque module
    category: Category | None = None


Op = OpInfo  # the name in graphs that optap 0.1 pickled


def _unguarded(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body even though a mode is on.

    The original begins by asking ``has_torch_function``, and hands the whole call to the mode. In the copy,
    that says no.
    """
    if not isinstance(function, types.FunctionType):
        raise PluginError(f"A rule opens {name!r}, which is not written in Python. Give the rule a trace=.")
    guards = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    if not set(guards) & set(function.__code__.co_names):
        raise PluginError(f"A rule opens {name!r}, whose body optap cannot reach. Give the rule a trace=.")
    namespace = {**function.__globals__, **dict.fromkeys(guards, lambda *_: False)}
    copy = types.FunctionType(function.__code__, namespace, name, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_RuleSet: TypeAlias = tuple[list[tuple[str, dict[str, Any]]], dict[object, ModuleRule]]


def _read(source: str, rules: Iterable[object]) -> _RuleSet:
    """The fields that each rule sets, by operator name, and the module rules by class."""
    operators: list[tuple[str, dict[str, Any]]] = []
    modules: dict[object, ModuleRule] = {}
    for rule in rules:
        if isinstance(rule, ModuleRule):
            modules[rule.module] = rule
        elif isinstance(rule, OperatorRule):
            given = attrs.asdict(rule, recurse=False, filter=lambda _, value: value is not None)
            op = _torch.custom_operator(given.pop("op"))
            operators.append((op if isinstance(op, str) else _names.name_of(op)[0], given))
        else:
            raise PluginError(f"The rules {source!r} hold {rule!r}, which is no OperatorRule or ModuleRule.")
    return operators, modules


@functools.cache
def _built_in(factory: Callable[[], Iterable[object]]) -> _RuleSet:
    return _read("optap", factory())


class Rules(dict[Any, OpInfo]):
    """A table from a torch function to its `OpInfo`, filled in as each function is first called.

    A tap or a graph makes it, from optap's own rule sets and those in `names`, and gives it to its tracers.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._operators: dict[object, dict[str, Any]] = {}
        self._modules: dict[object, ModuleRule] = {}
        self._gemms: set[str] = set()
        self._by_class: dict[type, ModuleRule] = {}
        sets = [
            _built_in(registration.load())
            for registration in registrations("operator_rules")
            if registration.plugin.distribution == "optap" and not hasattr(registration.load(), "if_named")
        ]
        for name in [names] if isinstance(names, str) else names:
            sets.append(_read(name, plugins.create("operator_rules", name)))
        for operators, modules in sets:
            for op, given in operators:
                self._operators[op] = {**self._operators.get(op, {}), **given}
            self._modules |= modules

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        # A pickled `Graph` holds its rules. The entries are only a cache, and another release's may differ.
        vars(self).update(attributes)
        self.clear()

    def __missing__(self, func: Callable[..., Any]) -> OpInfo:
        name, is_operator = _names.name_of(func)
        in_place = _names.is_in_place(name)
        given = self._operators.get(name, {})
        if "name" in given:
            name = escape(given["name"])
            given = {**self._operators.get(name, {}), **given}
        opening = given.get("open", "always" if "trace" in given else None)
        if given.get("ignore", not is_operator):
            op = OpInfo(name, addressed=False)
        else:
            needs_inputs = "gemm" in given and not getattr(given["gemm"], "takes_arguments", False)
            if needs_inputs and len(given.get("inputs", ())) != 2:
                raise PluginError(f"A rule makes {name!r} a GEMM, so it must name its two inputs.")
            keeps_weight = given.get("keeps_weight", False)
            always_special = (
                bool(opening) or name == "type" or name in _names.BOOKKEEPING or name in _names.RANDOM
            )
            op = OpInfo(
                name,
                addressed=opening != "always",
                body=(given.get("trace") or _unguarded(func, name)) if opening else None,
                in_place=in_place,
                special=always_special or keeps_weight,
                special_for_weights=keeps_weight and not always_special,
                inputs=given.get("inputs"),
                gemm=given.get("gemm"),
                keeps_weight=keeps_weight,
                category=given.get("category"),
            )
        if op.gemm is not None:
            self._gemms.add(name)
        if len(self) > 10_000:  # a model that makes new functions on every call
            self.clear()
        self[func] = op
        return op

    def is_gemm(self, name: str) -> bool:
        """Whether an operator that has run under this name, perhaps inside a composite, is a GEMM."""
        return name in self._gemms or name.rpartition(".")[2] in self._gemms

    def of_module(self, module: nn.Module) -> ModuleRule:
        """The rule for the module's class, or for its nearest base class that has one."""
        cls = type(module)
        if cls not in self._by_class:
            keys = (key for base in cls.__mro__ for key in (base, f"{base.__module__}.{base.__qualname__}"))
            rule = next((self._modules[key] for key in keys if key in self._modules), _NO_RULE)
            self._by_class[cls] = self._as_gemm(rule) if rule.gemm else rule
        return self._by_class[cls]

    def _as_gemm(self, rule: ModuleRule) -> ModuleRule:
        """The rule with its defaults spelled out: the operator's name, and the function for its axes."""
        name = rule.opaque if isinstance(rule.opaque, str) and rule.opaque else "linear"
        self._gemms.add(escape(name))
        axes = rule.gemm if callable(rule.gemm) else self[nn.functional.linear].gemm
        return attrs.evolve(rule, opaque=name, gemm=axes or False)
