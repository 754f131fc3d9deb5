"""Bring a backend, a pass or a Function into a script: imported if it is installed, else as its source."""

import ast
import inspect
import operator
import sys
import sysconfig
import textwrap
import types
from pathlib import Path
from typing import Any

from optap_plugins.repro import _torch
from optap_plugins.repro.literals import Variable, arguments, function_name, is_name, literal
from optap_plugins.repro.program import NotReproducibleError

# What the script itself defines at its top level.
_TAKEN = frozenset({"expected", "got", "control", "error_of", "gradients", "show", "main", "TOLERANCE"})


class UserCode:
    """The imports and definitions that some functions need. Each program has its own."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, None] = {}
        self._named: dict[str, Any] = {}

    def spell(self, value: Any) -> Any:
        """`value` if it has a literal, and else a `Variable` with an expression for it."""
        if isinstance(value, set | frozenset):
            return Variable(f"set({literal([self.spell(it) for it in value])})")
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.spell, value))
        if isinstance(value, dict):
            return {self.spell(key): self.spell(it) for key, it in value.items()}
        if not callable(value):
            literal(value)
            return value
        if (name := function_name(value)) is not None:
            return Variable(name)
        if (given := _torch.aot_autograd_arguments(value)) is not None:
            self.imports[f"import {_torch.AOT_BACKENDS}"] = None
            return Variable(f"{_torch.AOT_BACKENDS}.aot_autograd({arguments((), self.spell(given))})")
        if inspect.isfunction(value) and value.__name__ == "<lambda>":
            self._bind_names_in(tree := _lambda_tree(value), value)
            return Variable(f"({ast.unparse(tree)})")
        if inspect.isroutine(value) or inspect.isclass(value):
            return Variable(self._define(value))
        # An instance, such as a custom pass, is made again with the attributes that it has.
        cls = self._define(type(value))
        state = self.spell(dict(getattr(value, "__dict__", {})))
        if not state:
            return Variable(f"object.__new__({cls})")
        self.definitions[_INSTANCE] = None
        return Variable(f"instance_of({cls}, {literal(state)})")

    def _define(self, value: Any) -> str:
        module, name = getattr(value, "__module__", None) or "", value.__name__
        if _is_installed(module) and getattr(sys.modules[module], name, None) is value:
            self.imports[f"import {module}"] = None
            return f"{module}.{name}"
        if not self._claim(name, value):
            return str(name)
        try:
            text = textwrap.dedent(inspect.getsource(value))
            tree = ast.parse(text)
        except (OSError, TypeError, SyntaxError) as error:
            raise NotReproducibleError(
                f"the source of {name} cannot be read, and it is not installed"
            ) from error
        self._bind_names_in(tree, value)
        self.definitions[text.rstrip()] = None
        return str(name)

    def _bind_names_in(self, tree: ast.AST, value: Any) -> None:
        """Define the variables that `value`, whose source is `tree`, reads from around it."""
        module = getattr(value, "__module__", None) or ""
        scope = dict(vars(sys.modules[module])) if module in sys.modules else {}
        for function in vars(value).values() if inspect.isclass(value) else [value]:
            if inspect.isfunction(function := inspect.unwrap(getattr(function, "__func__", function))):
                scope |= {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        names = [it for it in ast.walk(tree) if isinstance(it, ast.Name)]
        local = {it.id for it in names if not isinstance(it.ctx, ast.Load)}
        local |= {it.arg for it in ast.walk(tree) if isinstance(it, ast.arg)}
        for used in dict.fromkeys(it.id for it in names if it.id in scope and it.id not in local):
            self._bind(used, scope[used])

    def _claim(self, name: str, value: Any) -> bool:
        """Reserve a name of the script for `value`. False if it has that name already."""
        if not is_name(name) or name in _TAKEN or self._named.get(name, value) is not value:
            raise NotReproducibleError(f"it uses {name}, which a script cannot define by that name")
        is_new = name not in self._named
        self._named[name] = value
        return is_new

    def _bind(self, name: str, value: Any) -> None:
        is_namespace = getattr(value, "__name__", "") == "torch.ops.aten"
        if isinstance(value, types.ModuleType) and not is_namespace:
            if not _is_installed(value.__name__):
                raise NotReproducibleError(f"it uses the module {value.__name__}, which is not installed")
            self.imports[f"import {value.__name__}" + f" as {name}" * (name != value.__name__)] = None
            return
        expression = "torch.ops.aten" if is_namespace else literal(self.spell(value))
        if expression != name and self._claim(name, value):
            self.definitions[f"{name} = {expression}"] = None


_INSTANCE = """def instance_of(cls, attributes):
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance"""


def _lambda_tree(function: types.FunctionType) -> ast.Lambda:
    """A line may have several lambdas, so it is the one whose body holds the instructions of its code."""
    code = function.__code__
    try:
        nodes = ast.walk(ast.parse("".join(inspect.findsource(function)[0])))
    except (OSError, SyntaxError) as error:
        raise NotReproducibleError("the source of a lambda cannot be read") from error
    starts = [
        (line, start) for line, _, start, end in code.co_positions() if line and start is not None and end
    ]

    def holds_code(body: ast.expr) -> bool:
        first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
        return any(first <= it < last for it in starts)

    def compiles_alike(tree: ast.Lambda) -> bool:
        made = compile(ast.Expression(tree), "", "eval").co_consts
        parts = operator.attrgetter("co_code", "co_consts", "co_varnames")
        return any(isinstance(it, types.CodeType) and repr(parts(it)) == repr(parts(code)) for it in made)

    found = [it for it in nodes if isinstance(it, ast.Lambda) and it.lineno == code.co_firstlineno]
    # Python 3.12 gives no columns for a lambda that only returns a constant.
    found = [it for it in found if (holds_code(it.body) if starts else compiles_alike(it))]
    if not found:
        raise NotReproducibleError("the source of a lambda cannot be read")
    return found[-1]  # the innermost


def _is_installed(name: str) -> bool:
    """Whether a module is Python's own or comes from a package, and so is not the user's or optap's."""
    root = name.partition(".")[0]
    if name not in sys.modules or root.startswith("optap") or not all(map(is_name, name.split("."))):
        return False
    if root == "torch" or root in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(root), "__file__", None)
    folders = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    return file is not None and ("site-packages" in Path(file).parts or file.startswith(folders))
