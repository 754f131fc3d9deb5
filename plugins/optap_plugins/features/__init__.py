"""The built-in features, statistics and checks."""

import optap
from optap.hookspecs import Register
from optap.provisional import moved_classes

_STATISTICS = (
    *("min", "max", "mean", "std", "l1_norm", "l2_norm", "amax", "dynamic_range"),
    *("max_blockwise_dynamic_range", "nan_count", "inf_count", "zero_fraction", "histogram"),
)
# They run in this order, so that a cause is reported before what follows from it.
CHECKS = (
    *("lost_updates", "stale_gradients", "not_optimized", "no_gradient", "replicas_differ"),
    *("random_in_eval", "recompute_differs", "growth", "spike", "dead", "nan"),
)


@optap.hookimpl
def optap_register_features(register: Register) -> None:
    register("stats", "optap_plugins.features.stats.feature:Stats")
    register("dump", "optap_plugins.features.dump:Dump")
    register("probe", "optap_plugins.features.probe:Probe")
    register("fake_quant", "optap_plugins.features.quantization.fake_quant:FakeQuant")
    register("keep_precision", "optap_plugins.features.quantization.fake_quant:KeepPrecision")
    register("smooth", "optap_plugins.features.quantization.smooth:Smooth")
    register("quant_stats", "optap_plugins.features.quantization.quant_stats:QuantStats")
    register("nonfinite", "optap_plugins.features.nonfinite.feature:NonFinite")
    register("training", "optap_plugins.features.training.feature:Training")
    register("doctor", "optap_plugins.doctor.feature:Doctor")
    register("record", "optap_plugins.features.record.feature:Record")


@optap.hookimpl
def optap_register_statistics(register: Register) -> None:
    for name in _STATISTICS:
        register(name, f"optap_plugins.features.stats.builtin:{name.title().replace('_', '')}")


@optap.hookimpl
def optap_register_checks(register: Register) -> None:
    for name in CHECKS:
        register(name, f"optap_plugins.doctor.checks.{name}:{name.title().replace('_', '')}")


# A pickled config names the classes of its features.
moved_classes(
    f"{__name__}.fake_quant",
    FakeQuant=f"{__name__}.quantization.fake_quant:FakeQuant",
    KeepPrecision=f"{__name__}.quantization.fake_quant:KeepPrecision",
)
moved_classes(f"{__name__}.quant_stats", QuantStats=f"{__name__}.quantization.quant_stats:QuantStats")
