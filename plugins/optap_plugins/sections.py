"""The built-in report sections. Findings of one level appear in this order."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_report_sections(register: Register) -> None:
    register("nonfinite", "optap_plugins.features.nonfinite.section:NonFiniteSection")
    register("doctor", "optap_plugins.doctor.section:DoctorSection")
    register("training", "optap_plugins.features.training.section:TrainingSection")
    register("compare", "optap_plugins.analysis.comparison.section:CompareSection")
    register("record", "optap_plugins.features.record.section:RecordSection")
    register("diff", "optap_plugins.analysis.diffing.section:DiffSection")
    register("tune", "optap_plugins.analysis.tuning.section:TuneSection")
    register("quant_stats", "optap_plugins.features.quantization.section:QuantStatsSection")
    register("stats", "optap_plugins.features.stats.section:StatsSection")
