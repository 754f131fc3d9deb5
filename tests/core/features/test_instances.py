"""A config in Python can give a plugin as a class or as an instance, with no registration."""

import attrs
import pytest
import torch
from torch import nn

import optap
from optap.features import RunFolder


@attrs.define
class Largest:
    factor: float = 1.0
    seen: list = attrs.Factory(list)

    def inspect_tensor(self, site, tensor):
        self.seen.append(site.tensor)
        site.record(largest=tensor.max() * self.factor)


class Collect:
    def __init__(self):
        self.steps = []

    def write(self, step, records):
        self.steps.append(step)


def run(config, **options):
    model = nn.ReLU()
    with optap.attach(model, config, **options) as tap:
        model(torch.tensor([-5.0, 3.0]))
    return tap.records


def test_an_instance_is_used_as_it_is_and_recorded_under_the_name_of_its_class(tmp_path):
    feature = Largest(2.0)
    [record] = run({"features": [{"use": feature, "tensors": "output"}]}, out=tmp_path)
    assert (feature.seen, record["feature"], record["values"]) == (["output"], "Largest", {"largest": 6.0})
    assert RunFolder(tmp_path).manifest["config"]["features"] == [{"use": "Largest", "tensors": ["output"]}]


def test_a_bare_instance_serves_as_an_entry_and_as_a_sink():
    feature, sink = Largest(), Collect()
    run({"features": feature, "sinks": [sink]})
    assert (feature.seen, sink.steps) == (["activation", "output"], [0])


def test_a_class_takes_checked_options():
    [record] = run({"features": [{"use": Largest, "factor": 3, "tensors": "output"}]})
    assert record["values"] == {"largest": 9.0}
    with pytest.raises(optap.ConfigError, match="no option 'facter'. Did you mean 'factor'"):
        run({"features": [{"use": Largest, "facter": 3}]})


def test_an_option_beside_an_instance_is_refused_and_not_ignored():
    with pytest.raises(optap.ConfigError, match="made already, and takes no option 'factor'"):
        run({"features": [{"use": Largest(), "factor": 3}]})


def test_an_object_that_is_no_feature_is_refused():
    with pytest.raises(optap.PluginError, match="does nothing"):
        run({"features": [object()]})


def test_one_instance_cannot_serve_two_models_but_a_class_can():
    with optap.Tap({"features": [Largest]}) as tap:
        for name in "ab":
            tap.add(model := nn.ReLU(), name)
            model(torch.ones(1))
    assert {record["model"] for record in tap.records} == {"a", "b"}
    with optap.attach(model, {"features": [Largest()]}) as tap:
        model(torch.ones(1))
        with pytest.raises(optap.ConfigError, match="Give its class"):
            tap.add(nn.ReLU(), "second")
