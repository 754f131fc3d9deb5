"""`optap.Finding`: its checks, its sentence and its stored form."""

import json

import attrs
import pytest
import torch

import optap
from optap import Finding

FULL = {
    "level": "fault",
    "advice": "Mend it.",
    "title": "Dead",
    "address": "fc/linear/0",
    "related": ("act/relu/0",),
    "parameter": "fc.weight",
    "model": "Net",
    "source": "net.py:3",
    "step": 7,
    "rank": 1,
    "visit": 2,
    "tensor": "output",
    "gemm": "fprop",
    "statistic": "amax",
    "feature": "units",
    "details": {"share": 0.5},
}


def test_every_field_comes_back_from_json():
    assert {"kind", "message", *FULL} == attrs.fields_dict(Finding).keys()
    finding = Finding("dead", "It is dead.", **FULL)
    assert Finding.from_record(json.loads(json.dumps(finding.to_record()))) == finding


def test_the_stored_form_is_that_of_any_record():
    finding = Finding("dead", "It is dead.", address="fc/linear/0", step=0, parameter="fc.weight")
    values = {"kind": "dead", "message": "It is dead.", "level": "warning", "parameter": "fc.weight"}
    assert finding.to_record() == {"step": 0, "address": "fc/linear/0", "values": values}


@pytest.mark.parametrize(
    "values",
    [
        None,
        {"amax": 1.0},
        {"kind": "row", "message": "No level."},
        {"kind": "log", "message": "Another plugin's level.", "level": "debug"},
        {"kind": 3, "message": "No name.", "level": "fault"},
    ],
)
def test_other_records_hold_no_finding(values):
    assert Finding.from_record({"step": 0, "values": values}) is None


@pytest.mark.parametrize(
    ("fields", "error", "text"),
    [
        ({"level": "error"}, ValueError, "one of fault, warning, fine, note, not 'error'"),
        ({"kind": ""}, ValueError, "kind must not be empty"),
        ({"message": None}, TypeError, "message must be of type str"),
        ({"step": "7"}, TypeError, "step must be of type int"),
        ({"related": [3]}, TypeError, "related must be addresses"),
        ({"details": [1]}, TypeError, "details must be of type Mapping"),
    ],
)
def test_a_wrong_field_is_named(fields, error, text):
    with pytest.raises(error, match=text):
        Finding(**{"kind": "dead", "message": "It is dead.", **fields})


@pytest.mark.parametrize(
    ("message", "place", "sentence"),
    [
        ("Dead.", {}, "Dead."),
        ("Dead.", {"address": "1/add/0", "rank": 0, "step": 0, "visit": 0}, "1/add/0, rank 0, step 0: Dead."),
        ("1/add/0 died at step 3.", {"address": "1/add/0", "step": 3}, "1/add/0 died at step 3."),
        (
            "h.1/add/0 at step 30.",
            {"address": "1/add/0", "step": 3},
            "1/add/0, step 3: h.1/add/0 at step 30.",
        ),
    ],
)
def test_its_sentence_names_each_part_of_its_place_once(message, place, sentence):
    assert str(Finding("dead", message, **place)) == sentence


def recorded(feature, **entry):
    model = torch.nn.ReLU()
    with optap.attach(model, {"features": [{"use": feature, **entry}]}) as tap:
        model(torch.tensor([-1.0, 3.0]))
    return [Finding.from_record(record) for record in tap.records]


def test_a_site_supplies_the_place_and_reads_tensors_back(register):
    class AtSite:
        def inspect_tensor(self, site, tensor):
            Finding("large", "It is large.", details={"amax": tensor.max()}).record(site)

    register("features", mine=AtSite)
    [finding] = recorded("mine", tensors="output")
    assert (finding.address, finding.tensor, finding.step, finding.feature) == (
        "/relu/0",
        "output",
        0,
        "mine",
    )
    assert finding.details == {"amax": 3.0}


def test_a_features_tap_records_findings_with_and_without_an_operator(register):
    class WholeCalls:
        def attach(self, tap):
            def hook(call):
                Finding("here", "Here.", address=call.address, tensor="activation").record(tap)
                Finding("nowhere", "Nowhere.", parameter="w", step=5).record(tap)

            tap.before("*", hook)

    register("features", mine=WholeCalls)
    assert sorted(map(str, recorded("mine"))) == ["/relu/0, activation, step 0: Here.", "w, step 5: Nowhere."]
