"""The notes through which a third party's feature works with ``fake_quant``, in either order of entries."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap

X = torch.tensor([1.0, 257.0])
ROUNDED = [1.0, 256.0]


@pytest.fixture(params=[1, -1], ids=["before", "after"])
def tapped(request):
    def attach(model, feature):
        where = {"select": "*/relu", "tensors": "output"}
        entries = [{"use": feature, **where}, {"use": "fake_quant", "format": "bf16", **where}]
        return optap.attach(model, {"features": entries[:: request.param]})

    return attach


def test_format_has_the_label_and_a_format_to_round_with(tapped):
    class Reader:
        def inspect_tensor(self, site, tensor):
            note = site.notes["format"]
            site.record(label=note.label, rounded=optap.fake_quantize(X, note.fork().format))

    with tapped(model := nn.ReLU(), Reader) as tap:
        model(X)
    assert [record["values"] for record in tap.records] == [{"label": "bf16", "rounded": ROUNDED}]


@pytest.mark.filterwarnings("ignore:.*fake_quant never fired")
@pytest.mark.parametrize("exempt", [True, False])
def test_keep_precision_exempts_the_site(tapped, exempt):
    class Exempter:
        def annotate(self, site):
            if exempt:
                site.notes["keep_precision"] = True
                site.notes.pop("format", None)

        def inspect_tensor(self, site, tensor):
            site.record(has_format="format" in site.notes)

    with tapped(model := nn.ReLU(), Exempter) as tap:
        assert model(X).tolist() == (X.tolist() if exempt else ROUNDED)
    assert tap.records[0]["values"] == {"has_format": not exempt}


def test_unrounded_gets_the_detached_original_once_under_checkpointing(tapped):
    seen = []

    class Receiver:
        def annotate(self, site):
            site.notes.setdefault("unrounded", []).append(lambda site, tensor: seen.append(tensor))

    class Checkpointed(nn.Module):
        def forward(self, x):
            return checkpoint(lambda x: x.relu().square(), x, use_reentrant=False)

    with tapped(model := Checkpointed(), Receiver):
        model(X.clone().requires_grad_()).sum().backward()
    assert [(tensor.tolist(), tensor.requires_grad) for tensor in seen] == [(X.tolist(), False)]
