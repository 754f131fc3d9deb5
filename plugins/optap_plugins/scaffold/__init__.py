"""The package that ``optap new-plugin`` writes."""

import keyword
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jinja2

import optap


class KindTemplate(NamedTuple):
    """What `write_package` fills in for one kind, beside its files ``KIND.py`` and ``test_KIND.py``."""

    suite: str
    """The conformance suite, with its module."""
    usage: str
    """Ends the README's sentence "Use it as". ``%s`` stands for the plugin's name."""


KINDS = {
    "feature": KindTemplate("optap.testing.FeatureSuite", "`use: %s` under `features:` in a config"),
    "dtype": KindTemplate(
        "optap.testing.DtypeSuite", "`format: %s` in a `fake_quant` entry, or in `optap.fake_quantize`"
    ),
    "backend": KindTemplate("optap.testing.BackendSuite", '`optap.offload(module, example, backend="%s")`'),
    "batch_strategy": KindTemplate(
        "optap.testing.BatchStrategySuite", '`optap.offload(module, example, strategy="%s")`'
    ),
    "sink": KindTemplate("optap.testing.SinkSuite", "`sinks: [%s]` in a config"),
    "operator_rules": KindTemplate("optap.testing.OperatorRulesSuite", "`rules: [%s]` in a config"),
    "report_section": KindTemplate(
        "optap_plugins.testing.ReportSectionSuite",
        "it is: `optap report` shows `%s` for runs with its features",
    ),
    "statistic": KindTemplate("optap_plugins.testing.StatisticSuite", "`stats: [%s]` in a `stats` entry"),
    "metric": KindTemplate("optap_plugins.testing.MetricSuite", "`optap tune --metric %s`"),
    "target": KindTemplate("optap_plugins.testing.TargetSuite", "`optap tune MODEL --target %s`"),
    "check": KindTemplate("optap_plugins.testing.CheckSuite", "`optap doctor --check %s train.py`"),
    "kernel": KindTemplate(
        "optap_plugins.testing.KernelSuite", "it is: optap asks `%s` once it is installed"
    ),
}


def write_package(name: str, kind: str, parent: Path) -> Path:
    """Write an installable package for the plugin `name` into a new folder of `parent`, and return that."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise optap.ConfigError(
            f"{name!r} is no plugin name: use letters and digits, with - or _ between words."
        )
    name = name.lower().replace("-", "_").removeprefix("optap_")
    if not name.isidentifier() or f"optap_{name}" in sys.modules:
        raise optap.ConfigError(f"The package optap_{name} cannot be used. Choose another name.")
    if name in optap.plugins.names(kind):
        raise optap.ConfigError(f"There is a {kind} named {name!r} already. Choose another name.")
    distribution = f"optap-{name.replace('_', '-')}"
    folder = parent / distribution
    if folder.exists():
        raise optap.ConfigError(
            f"{folder} exists already, and stays as it is. Choose another name or folder."
        )
    title = name.title().replace("_", "")
    values = {
        "name": name,
        "kind": kind,
        "package": f"optap_{name}",
        "distribution": distribution,
        "cls": f"{title}Plugin" if keyword.iskeyword(title) or title in _IMPORTED else title,
        "hook": optap.plugins.kinds()[kind].hook,
        "suite": KINDS[kind].suite,
        "suite_module": KINDS[kind].suite.rpartition(".")[0],
        "usage": KINDS[kind].usage % name,
        "version": optap.__version__,
    }
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/optap_{name}/__init__.py": "init.py",
        f"src/optap_{name}/{kind}.py": f"{kind}.py",
        f"tests/test_{name}.py": f"test_{kind}.py",
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__), undefined=jinja2.StrictUndefined, keep_trailing_newline=True
    )
    try:
        for path, template in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(templates.get_template(f"{template}.jinja").render(values), "utf-8")
    except OSError as error:
        raise optap.ConfigError(f"{folder} cannot be written: {error}") from error
    return folder


# The names that the templates import, which a plugin's class must not hide.
_IMPORTED = {
    "Any",
    "Descriptor",
    "Executable",
    "Computation",
    "Path",
    "Sequence",
    "Site",
    "Cancellation",
    "Mapping",
    "Offer",
    "QuantizedModel",
}
