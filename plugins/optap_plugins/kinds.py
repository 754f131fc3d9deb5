"""The kinds of plugin that the built-in features, analyses and report are open to."""

import optap
from optap.hookspecs import RegisterKind


@optap.hookimpl
def optap_add_kinds(register: RegisterKind) -> None:
    register(
        "statistic",
        "optap_register_statistics",
        "Statistics, for ``stats:``. ``factory()`` gives an object whose ``partial(tensor)`` can be merged.",
    )
    register(
        "metric",
        "optap_register_metrics",
        "Metrics, for ``tune``. ``factory()`` gives an object with ``of_rows(rows, reference)``.",
    )
    register(
        "target",
        "optap_register_targets",
        "Runtimes, for ``tune``. ``factory()`` gives an object that makes a really quantized model.",
    )
    register(
        "report_section",
        "optap_register_report_sections",
        "Sections of the report. ``factory()`` gives an object that reads records and draws conclusions.",
    )
    register(
        "check",
        "optap_register_checks",
        "Checks, for ``doctor``. ``factory()`` gives an object that watches one model train.",
    )
    register(
        "kernel",
        "optap_register_kernels",
        "Faster statistics and formats. ``factory()`` gives an object with ``kernel(job, dtype, device)``.",
    )
