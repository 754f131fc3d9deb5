"""Every public name, argument, flag, hook and option is a promise. data/public_api.txt lists them.

A line may be added to that file, on purpose. None is ever changed or removed, but for a new optional
argument at its end. ``python tests/test_public_api.py`` prints the present list.
"""

import enum
import importlib
import inspect
import pkgutil
import typing
from pathlib import Path

import attrs
import click

import optap
from optap._cli import main
from optap.features import config_schema

MODULES = [
    "optap",
    *(f"optap.{name}" for name in ("plugins", "tracing", "features", "runtime", "testing", "hookspecs")),
    *(
        f"optap_plugins.{name}"
        for name in ("analysis", "capture", "report", "testing", "dtypes.affine", "dtypes.external")
    ),
    "optap_plugins.backends.onnx_graph",
    "optap_plugins.targets",
]

# Objects that the manual shows, of classes that are not exported: their attributes are promised, and their
# classes' names are not. Each is a public class and a chain of attributes that leads from it.
PARTS = [
    "optap_plugins.analysis.Comparison rows",
    "optap_plugins.analysis.Comparison rows error",
    "optap_plugins.analysis.Comparison rows own",
    "optap_plugins.analysis.Comparison outputs",
    "optap_plugins.analysis.Comparison repair",
    "optap_plugins.analysis.Comparison only_reference",
    "optap_plugins.analysis.Comparison only_candidate",
    "optap_plugins.analysis.TunePlan operators",
    "optap_plugins.analysis.TunePlan curve",
]
# Single names that the manual shows.
SHOWN = ["optap_plugins.cli.demo.model.factory"]


def arguments(function):
    parameters = [
        parameter.replace(annotation=parameter.empty, default=plain(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_") and parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def plain(default):
    simple = default is inspect.Parameter.empty or isinstance(default, str | int | float | tuple | None)
    return default if simple else ...


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("optap")]
    names = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    names |= {field.name for field in attrs.fields(cls)} if attrs.has(cls) else set()
    for member in sorted(m for m in names if not m.startswith(("_", "test_"))):
        value = inspect.getattr_static(cls, member, None)
        is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
        number = f" = {cls[member].value}" if isinstance(getattr(cls, member, None), enum.Enum) else ""
        yield f"{name}.{member}{arguments(getattr(cls, member)) if is_method else number}"


def class_in(annotation):
    """The attrs class in an annotation such as ``list[Row]`` or ``Distance | None``."""
    if attrs.has(annotation):
        return annotation
    return next(filter(None, map(class_in, typing.get_args(annotation))), None)


def parts():
    for owner, *chain in map(str.split, PARTS):
        cls = pkgutil.resolve_name(owner)
        for attribute in chain:
            cls = class_in(typing.get_type_hints(cls)[attribute])
        yield from members(".".join([owner, *chain]), cls)
    yield from (name + arguments(pkgutil.resolve_name(name)) for name in SHOWN)
    entry = class_in(typing.get_type_hints(optap.features.Config)["entries"])
    yield from (line for line in members("optap.features.Config.entries", entry) if line.endswith(".options"))


def library():
    yield from parts()
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name + (arguments(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value):
                yield from members(name, value)
    yield from (f"hook {name}" for name in dir(optap.hookspecs) if name.startswith("optap_"))
    yield from (f"hook {kind.hook}" for kind in optap.plugins.kinds().values())


def flags(name, command):
    for parameter in command.params:
        yield f"{name} {' '.join([*parameter.opts, *parameter.secondary_opts])}"


def built_ins():
    yield from flags("optap", main)
    for row in optap.plugins.status():
        if row.distribution == "optap":
            yield f"{row.kind} {row.name}"
            # Its options are known only where its extra is installed.
            factory = None if row.name == "onnxruntime" else optap.plugins.get(row.kind, row.name)
            if isinstance(factory, click.Command):
                yield from flags(f"command {row.name}", factory)
            elif factory is not None:
                yield from (
                    f"{row.kind} {row.name} {o.name}" for o in optap.plugins.describe(factory).options
                )
    yield from (f"config {key}" for key in config_schema()["properties"])


def test_the_public_api_is_the_promised_one():
    promised = (Path(__file__).parent / "data" / "public_api.txt").read_text().splitlines()
    present = {*library(), *built_ins()}
    assert sorted(set(promised) - present) == [], "These promises are broken."
    assert sorted(present - set(promised)) == [], "These are public, by accident or not yet listed."


def test_the_errors_have_one_base():
    exported = (getattr(m, name) for m in map(importlib.import_module, MODULES) for name in m.__all__)
    errors = [
        v for v in exported if inspect.isclass(v) and issubclass(v, Exception) and not issubclass(v, Warning)
    ]
    assert len(errors) > 3
    assert all(issubclass(error, optap.OptapError) for error in errors)


if __name__ == "__main__":
    print(*sorted({*library(), *built_ins()}), sep="\n")
