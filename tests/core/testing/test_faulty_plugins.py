"""Every check of every suite fails for a plugin with the fault that it looks for."""

import itertools
import time
from pathlib import Path

import attrs
import pytest
import torch
import torch.nn.functional as F

import optap
from optap import testing
from optap.runtime import Descriptor, Encoded
from optap.tracing import GemmAxes, OperatorRule

COUNTER = itertools.count(1)
KEPT = []


def plugin(**members):
    return type("Faulty", (), {"__doc__": "A faulty plugin.", **members})


def inspecting(function, **members):
    return plugin(inspect_tensor=lambda self, site, tensor: function(site, tensor), **members)


def counting(self):
    self.calls = getattr(self, "calls", 0) + 1
    return self.calls


@attrs.frozen
class Latest:
    size: int

    def merge(self, other):
        return other

    def result(self):
        return {"size": self.size}


FEATURES = {
    "it_and_its_options_are_described": plugin(__init__=lambda self, secret=1: None, annotate=print),
    "it_fires_and_its_records_can_be_stored": inspecting(print, inspect_tensor_enabled=lambda *_: False),
    "an_observer_changes_no_bit": inspecting(lambda site, tensor: torch.rand(1)),
    "parameters_and_inputs_stay_as_they_are": plugin(
        modify_tensor=lambda self, site, tensor: tensor.round_()
    ),
    "it_takes_every_shape_layout_dtype_and_value": inspecting(lambda site, tensor: tensor.view(-1)),
    "two_taps_share_no_state": inspecting(lambda site, tensor: site.record(n=next(COUNTER))),
    "checkpointing_changes_nothing": plugin(
        modify_tensor=lambda self, site, tensor: tensor * (1.5 if site.recomputing else 1)
    ),
    "no_activation_outlives_its_step": inspecting(lambda site, tensor: KEPT.append(tensor)),
    "partials_merge_in_any_order_and_travel_between_ranks": inspecting(
        lambda site, tensor: site.accumulate(Latest(tensor.numel()))
    ),
    "it_goes_on_from_its_saved_state": plugin(
        inspect_tensor=lambda self, site, tensor: site.record(calls=counting(self)),
        state_dict=lambda self: {},
        load_state_dict=lambda self, state: None,
    ),
}


def rounding(function, **members):
    return plugin(round_trip=lambda self, tensor: function(tensor), **members)


def describing(describe, restore):
    return plugin(
        describe_value=lambda self, v, name: describe(v, name), restore_value=lambda self, d: restore(d)
    )


DTYPES = {
    "it_is_a_number_format_or_a_value_type": plugin(),
    "rounding_keeps_shape_and_dtype": rounding(lambda t: t.float().round()),
    "rounding_leaves_its_input_alone": rounding(lambda t: t.round_().clone()),
    "rounding_depends_on_the_values_alone": rounding(lambda t: (t + torch.rand_like(t)).floor()),
    "zeros_stay_zeros": rounding(lambda t: t / t.abs().max()),
    "a_nan_stays_visible": rounding(lambda t: t.nan_to_num().round()),
    "the_encoding_agrees_with_the_round_trip": rounding(
        torch.round, encode=lambda self, t: Encoded(t.floor(), dtype=t.dtype)
    ),
    "it_declines_values_of_other_types": describing(
        lambda v, name: Descriptor.of_tensor(torch.ones(1)), None
    ),
    "values_come_back_on_the_same_memory": describing(Descriptor.of_tensor, lambda d: d.to_tensor().clone()),
}


def backend(run, **flags):
    """``run(function, inputs, state)`` gives the output descriptors."""

    def compile(self, graph, weights):
        state = {}
        return plugin(run=lambda _, inputs, outputs, cancel: run(graph.function, inputs, state))()

    return plugin(compile=compile, dynamic_shapes=True, allocates_outputs=True, **flags)


def each(descriptors, function):
    return [Descriptor.of_tensor(function(descriptor.to_tensor())) for descriptor in descriptors]


def reusing(function, inputs, state):
    results = function(inputs)
    for kept, result in zip(state.setdefault(inputs[0].shape, results), results, strict=True):
        kept.to_tensor().copy_(result.to_tensor())
    return state[inputs[0].shape]


def racing(function, inputs, state):
    state["inputs"] = inputs[0].to_tensor()[:1]
    time.sleep(0.005)  # another thread's inputs take the place of these
    first = torch.cat([state["inputs"], inputs[0].to_tensor()[1:]])
    return function([Descriptor.of_tensor(first), *inputs[1:]])


def scribbling(function, inputs, state):
    results = function(inputs)
    inputs[0].to_tensor().zero_()
    return results


def stale():
    first = {}
    return backend(lambda function, inputs, _: first.setdefault("function", function)(inputs))


BACKENDS = {
    "it_computes_in_the_modules_precision": backend(
        lambda function, inputs, _: each(function(inputs), lambda t: t.bfloat16().to(t.dtype))
    ),
    "every_batch_size_works": backend(lambda f, inputs, _: each(f(inputs), lambda t: t * (len(t) > 1))),
    "strided_inputs_are_read_rightly": backend(
        lambda f, inputs, _: f(each(inputs, lambda t: t if t.is_contiguous() else t * 0)), takes_strides=True
    ),
    "inputs_stay_as_they_are": backend(scribbling),
    "a_result_never_changes_afterwards": backend(reusing),
    "it_runs_in_several_threads_at_once": backend(racing),
    "it_uses_the_weights_that_it_is_given": stale(),
}


def splitting(function, **members):
    return plugin(
        split=lambda self, batch, bound: function(batch, bound), needs_dynamic_shapes=True, **members
    )


STRATEGIES = {
    "it_says_whether_it_needs_dynamic_shapes": plugin(),
    "every_row_runs_once": splitting(lambda batch, bound: [(min(batch, bound), bound)]),
    "each_run_holds_its_rows_and_keeps_to_max_batch": splitting(lambda batch, bound: [(batch, batch)]),
    "a_size_always_gives_the_same_runs": splitting(lambda batch, bound: [(batch, batch + next(COUNTER))]),
    "a_padded_sequence_holds_the_real_one_and_keeps_to_max_seq": splitting(
        None, length=lambda _, n, bound: 64
    ),
}


def writing(function, **members):
    return plugin(write=lambda self, step, records: function(self, records), **members)


def buffered(self, *, folder, resume):
    self.file = (folder / "log").open("w")


def _buffering():
    return writing(
        lambda self, r: self.file.write(repr(r)), open=buffered, close=lambda self: self.file.close()
    )


SINKS = {
    "it_takes_every_kind_of_value": writing(
        lambda _, rs: [float(v) for r in rs for v in r["values"].values()]
    ),
    "records_stay_as_they_are": writing(lambda _, records: records[0].pop("values")),
    "it_closes_when_nothing_was_written": writing(print, close=lambda self: self.file.close()),
    "without_a_run_folder_it_works_or_refuses_at_the_start": _buffering(),
    "each_step_is_on_disk_before_the_run_ends": _buffering(),
    "a_resumed_run_adds_to_the_first": _buffering(),
    "a_modules_name_cannot_lead_out_of_the_folder": writing(
        lambda _, records: Path(records[0]["address"].rpartition("/")[0]).write_text("x")
    ),
}

AXES = GemmAxes(((0,), (0,)), ((0,), (0,)), ((0,), (0,)))
RULES = {
    "it_gives_rules_and_nothing_else": lambda: ["relu"],
    "outputs_and_gradients_stay_as_they_are": lambda: [
        OperatorRule("softmax", trace=lambda x, dim: F.relu(x))
    ],
    "named_inputs_are_tensors": lambda: [OperatorRule("softmax", inputs={"dim": 1})],
    "a_gemm_is_linear_in_each_input_and_has_the_axes_it_names": lambda: [
        OperatorRule("layer_norm", gemm=lambda left, right: AXES),
        OperatorRule("matmul", gemm=lambda left, right: attrs.evolve(AXES, forward=((7,), (0,)))),
    ],
}

FAULTS = {
    testing.FeatureSuite: FEATURES,
    testing.DtypeSuite: DTYPES,
    testing.BackendSuite: BACKENDS,
    testing.BatchStrategySuite: STRATEGIES,
    testing.SinkSuite: SINKS,
    testing.OperatorRulesSuite: RULES,
}
# These checks let the plugin's own error through.
CRASHES = {
    "it_takes_every_shape_layout_dtype_and_value": RuntimeError,
    "it_takes_every_kind_of_value": (TypeError, ValueError),
    "it_closes_when_nothing_was_written": AttributeError,
    "without_a_run_folder_it_works_or_refuses_at_the_start": TypeError,
}


@pytest.mark.parametrize(("suite", "check"), [(suite, check) for suite in FAULTS for check in FAULTS[suite]])
def test_a_check_fails_for_its_fault(suite, check, optap_register):
    optap_register(suite.kind, faulty=FAULTS[suite][check])
    case = type("Case", (suite,), {"name": "faulty", "values": lambda self: [torch.ones(2)]})()
    with pytest.raises(CRASHES.get(check, AssertionError)):
        getattr(case, f"test_{check}")()


@pytest.mark.parametrize("suite", FAULTS)
def test_every_check_has_a_fault(suite):
    checks = {name.removeprefix("test_") for name in dir(suite) if name.startswith("test_")}
    assert checks == {*FAULTS[suite], "it_and_its_options_are_described"}


def test_the_fixtures_give_a_model_and_its_records(optap_model, optap_records):
    model, x = optap_model
    [record] = optap_records(model, x, use="stats", select="stem", tensors="activation", stats="max")
    assert record["values"] == {"max": x.max().item()}
    assert "test0" not in {row.distribution for row in optap.plugins.status()}
