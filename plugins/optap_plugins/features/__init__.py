"""The built-in features."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_features(register: Register) -> None:
    register("stats", "optap_plugins.features.stats.feature:Stats")
    register("dump", "optap_plugins.features.dump:Dump")
    register("probe", "optap_plugins.features.probe:Probe")
    register("fake_quant", "optap_plugins.features.quantization.fake_quant:FakeQuant")
    register("keep_precision", "optap_plugins.features.quantization.fake_quant:KeepPrecision")
    register("quant_stats", "optap_plugins.features.quantization.quant_stats:QuantStats")
    register("nonfinite", "optap_plugins.features.nonfinite.feature:NonFinite")
