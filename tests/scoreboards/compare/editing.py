"""Changes the code of one module, as someone who ports a model would, and finds the address of a change.

Code is edited as text, in the form that `ast.unparse` gives it. The edited module gets a class of its own,
so the change survives a deep copy and touches no other module.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import re
import sys
import zlib

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import optap

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "SiLUActivation": "silu",
    "ReLU": "relu",
}
# Operators that pass a weight on without computing with it.
_VIEWS_AND_CASTS = {"to", "float", "getitem", "squeeze", "unsqueeze", "transpose", "expand", "view", "T"}


def is_called(module):
    return not hasattr(module, "never_called")


def activation_name(module):
    return _ACTIVATIONS.get(type(module).__name__) if is_called(module) else None


def is_plain_linear(module):
    return type(module) is nn.Linear and is_called(module)


def is_linear(module):
    return isinstance(module, nn.Linear | Conv1D)


def is_layer(module):
    return is_linear(module) or isinstance(module, nn.Conv2d)


def is_norm(module):
    return "Norm" in type(module).__name__ and hasattr(module, "weight")


def paths(model, accept):
    return [path for path, module in model.named_modules() if accept(module)]


def extend_class(module, **members):
    """Give one module a subclass with the same name and these members."""
    module.__class__ = type(type(module).__name__, (type(module),), members)


def sources(module):
    """The text of a transformers module's `forward`, and of the methods and functions that it calls."""
    found = getattr(module, "edited_sources", None) or _sources_of_class(type(module))
    if getattr(getattr(module, "config", None), "_attn_implementation", "eager") != "eager":
        return {name: text for name, text in found.items() if name != "eager_attention_forward"}
    return found


@functools.cache
def _sources_of_class(cls):
    forward = inspect.unwrap(cls.forward)
    if not forward.__module__.startswith("transformers.") or hasattr(cls, "config_class"):
        return {}
    definitions = _definitions(forward.__module__, forward.__qualname__.partition(".")[0])
    found, pending = {}, ["self.forward"]
    while pending:
        definition = definitions[name := pending.pop()]
        definition.decorator_list = []
        if ast.get_docstring(definition):
            del definition.body[0]
        found[name] = ast.unparse(definition)
        words = set(re.findall(r"(?:self\.)?\w+", found[name]))
        pending += sorted(words & definitions.keys() - found.keys() - set(pending))
    return {} if "super()" in found["self.forward"] else found


@functools.cache
def _parse(module_name):
    return ast.parse(inspect.getsource(sys.modules[module_name])).body


def _definitions(module_name, class_name):
    """The functions of a file and the plain methods of one of its classes, by the words that call them."""
    nodes = _parse(module_name)
    (owner,) = (node for node in nodes if isinstance(node, ast.ClassDef) and node.name == class_name)
    return {
        prefix + node.name: node
        for prefix, body in (("", nodes), ("self.", owner.body))
        for node in body
        if isinstance(node, ast.FunctionDef) and "staticmethod" not in map(ast.unparse, node.decorator_list)
    }


def matches(module, pattern):
    """Each place in a module's code where the pattern is found, as (function's name, match)."""
    return [(name, match) for name, text in sources(module).items() for match in re.finditer(pattern, text)]


def edit(module, pattern, template, index=None):
    """Replace the match with this index, or all matches, as `re.sub` does."""
    texts, found = dict(sources(module)), matches(module, pattern)
    assert found, f"{type(module).__name__} has no code like {pattern}"
    for name, match in reversed(found if index is None else [found[index]]):
        texts[name] = texts[name][: match.start()] + match.expand(template) + texts[name][match.end() :]

    home = next(cls.__module__ for cls in type(module).__mro__ if cls.__module__.startswith("transformers."))
    namespace = {**vars(sys.modules[home]), "F": nn.functional, "blame": blame, "blame_makers": blame_makers}
    methods = {}
    for name, text in texts.items():
        file = f"<{type(module).__name__}.{name.removeprefix('self.')} {zlib.crc32(text.encode()):08x}>"
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        defined = {}
        exec(compile(text, file, "exec"), namespace, defined)
        (methods if name.startswith("self.") else namespace).update(defined)
    extend_class(module, edited_sources=texts, **methods)


def blame(value):
    """In edited code: the operator that has just run is the fault. It is no operator itself."""
    if CallLog.active:
        CallLog.active.marked.add(CallLog.active.calls[-1][0])
    return value


def blame_makers(tensor):
    """In edited code: the operator that made this tensor, and those that passed it on as it is."""
    if log := CallLog.active:
        log.marked.update(address for address, _, _, result in log.calls if result is tensor)
    return tensor


class CallLog:
    """The operator calls of one forward, from which a fault reads the addresses that count as exact.

    It uses optap's tracing, which defines addresses, and nothing of `compare`.
    """

    active = None

    def __init__(self, model, example):
        self.calls = []  # (address, module, input tensors, result)
        self.marked = set()
        with optap.attach(model) as tap, self._as_active(), torch.no_grad():
            tap.after("*", lambda call, out: self.calls.append((call.address, call.owner, call.tensors, out)))
            model(**example)
        self._paths = {module: path for path, module in model.named_modules()}

    @contextlib.contextmanager
    def _as_active(self):
        CallLog.active = self
        try:
            yield
        finally:
            CallLog.active = None

    def inside(self, module, *operators):
        """The module's own calls of these operators, or all its calls."""
        return {
            address
            for address, owner, _, _ in self.calls
            if owner is module and (not operators or address.split("/")[1] in operators)
        }

    def function(self, module, function):
        """The address of the only call of an `autograd.Function` in this module."""
        return {f"{self._paths[module]}/{function.__name__}/0"}

    def readers(self, weight):
        """The calls that compute with a weight or a slice of one, and the views and casts on its way."""
        found, forms = set(), [weight]
        for address, _, inputs, result in self.calls:
            read = [tensor for tensor in inputs if any(_overlap(tensor, form) for form in forms)]
            if not read:
                continue
            if address.split("/")[1] in _VIEWS_AND_CASTS:
                if not any(_overlap(result, tensor) for tensor in read):
                    forms.append(result)  # a copy
                elif not any(_overlap(result, form) for form in forms):
                    continue  # a view of another slice, such as another expert's
            found.add(address)
        return found


def _overlap(first, second):
    (start, end), (other_start, other_end) = _bytes_of(first), _bytes_of(second)
    return start < other_end and other_start < end


def _bytes_of(tensor: torch.Tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())
