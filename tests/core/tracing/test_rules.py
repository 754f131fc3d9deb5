"""Composites, opaque modules, custom operators, and the rules that say what they are."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import optap
from optap.tracing import ModuleRule, OperatorRule
from tapping import Block, Lambda, Net, addresses, assert_same, results, watch

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.linspace(-1, 1, 8).reshape(2, 4)
SDPA = "scaled_dot_product_attention"


@torch.library.custom_op("optap_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


def test_multihead_attention_is_open_and_unchanged():
    model = Lambda(lambda self, x: self.attn(x, x, x)[0], attn=nn.MultiheadAttention(4, 2))
    expected = results(model, X[None])
    with optap.attach(model) as tap:
        seen = watch(tap, ["*/linear", "*/softmax", "*/bmm"])
        assert_same(results(model, X[None]), expected)
    assert seen == ["attn/linear/0", "attn/bmm/0", "attn/softmax/0", "attn/bmm/1", "attn/linear/1"]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("selector", ["layers.1.linear1", "layers.0.self_attn/linear/0"])
def test_the_fused_encoder_gives_way_with_one_notice(selector):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, True, True]])
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            expected = model(x, src_key_padding_mask=padding)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    with pytest.warns(optap.OptapWarning, match="fused fast path") as notices:
        with torch.no_grad(), optap.attach(model) as tap:
            seen = watch(tap, selector)
            assert_same([model(x, src_key_padding_mask=padding) for _ in range(2)], [expected] * 2)
    assert len(seen) == 2
    assert len(notices) == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.tensor([[True, False, True], [False] * 3, [True] * 3])},
        {"attn_mask": torch.linspace(-2, 2, 9).view(3, 3)},
    ],
)
def test_fused_attention_opens_on_request_and_shifts_no_address(options):
    def forward(_, x):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True, **options)
        return x @ x.mT

    model, x = Lambda(forward), torch.randn(1, 4, 3, 8)
    expected = results(model, x)
    assert [a for a in addresses(model, x) if "matmul" in a] == ["/matmul/0"]
    with optap.attach(model) as tap:
        seen = watch(tap, [f"*/{SDPA}.matmul", f"*/{SDPA}", "*/matmul"])
        torch.testing.assert_close(results(model, x), expected, rtol=1e-4, atol=1e-4)
    inner = [f"/{SDPA}.matmul/{n}" for n in range(4)]
    assert seen == [*inner[:2], f"/{SDPA}/0", *inner[2:], f"/{SDPA}/1", "/matmul/0"]


def test_a_tap_does_not_see_into_what_another_has_opened():
    model = Lambda(lambda _, x: F.scaled_dot_product_attention(x, x, x))
    with optap.attach(model) as tap, optap.attach(model) as other:
        inner, outer = watch(tap, f"*/{SDPA}.softmax"), watch(other)
        model(X)
    assert (inner, outer) == ([f"/{SDPA}.softmax/0"], [f"/{SDPA}/0"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.cpu_only("the fused kernel of nn.LSTM")
def test_torchscript_and_lstm_are_one_operator_each():
    model = Lambda(
        lambda self, x: self.lstm(self.script(x))[0], script=torch.jit.script(Block()), lstm=nn.LSTM(4, 4)
    )
    expected = model.lstm(model.script(X) * 2)[0]
    with optap.attach(model) as tap:
        seen = watch(tap, ["script", "lstm/lstm"])
        tap.after("script/scripted/0", lambda call, out: out * 2)
        assert_same(model(X), expected)
    assert seen == ["script/scripted/0", "lstm/lstm/0"]
    assert_same(model.lstm(model.script(X) * 2)[0], expected)


def test_work_in_other_threads_gets_a_notice_and_its_modules_are_tapped():
    class Threaded(Net):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(lambda: self.a(x) * 2).result()

    with pytest.warns(optap.OptapWarning, match="Threaded seems to start work in other threads"):
        assert addresses(Threaded(), X) == list(Net.ADDRESSES[:4])


def test_custom_operators_have_addresses():
    model = Lambda(lambda _, x: torch.ops.optap_tests.triple(triple(x)))
    expected = ["/optap_tests::triple/0", "/optap_tests::triple/1"]
    assert addresses(model, X) == addresses(model, X, selector="*/triple") == expected


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (OperatorRule(torch.tanh, name="squash"), ["/squash/0", "/softsign/0", "/optap_tests::triple/0"]),
        (OperatorRule(triple, ignore=True), ["/tanh/0", "/softsign/0"]),
        (
            OperatorRule("softsign", open="always"),
            ["/tanh/0", "/abs/0", "/add/0", "/div/0", "/optap_tests::triple/0"],
        ),
        (OperatorRule(triple, trace=lambda x: x + x + x), ["/tanh/0", "/softsign/0", "/add/0", "/add/1"]),
    ],
)
def test_a_third_partys_rule_applies_only_when_named(register, rule, expected):
    register("operator_rules", mine=lambda: [rule])
    model = Lambda(lambda _, x: triple(F.softsign(x.tanh())))
    assert addresses(model, X) == ["/tanh/0", "/softsign/0", "/optap_tests::triple/0"]
    assert addresses(model, X, config={"rules": ["mine"]}) == expected


def test_a_rule_gives_arguments_their_roles(register):
    register("operator_rules", mine=lambda: [OperatorRule("lerp", inputs={"end": 1})])
    model, found = Lambda(lambda _, x: torch.lerp(x, end=x * 2, weight=0.5)), []
    with optap.attach(model, {"rules": "mine"}) as tap:
        tap.before("/lerp", lambda call: found.append(call.inputs))
        model(X)
    assert_same(found, [{"activation": X * 2}])


def test_module_classes_can_be_transparent_or_opaque(register):
    register(
        "operator_rules",
        mine=lambda: [ModuleRule(Lambda, transparent=True), ModuleRule("tapping.Block", opaque=True)],
    )
    model = nn.Sequential(Lambda(lambda self, x: self.inner(x * 1), inner=nn.Tanh()), Block())
    assert addresses(model, X, config={"rules": ["mine"]}) == ["0/tanh/0", "1/forward/0"]


def test_opening_a_native_operator_needs_a_trace_function(register):
    register("operator_rules", mine=lambda: [OperatorRule("tanh", open="always")])
    with pytest.raises(optap.PluginError, match="Give the rule a trace="):
        addresses(Net(), X, config={"rules": ["mine"]})


def test_the_core_traces_with_every_plugin_blocked(monkeypatch):
    monkeypatch.setenv("OPTAP_BLOCK", "*")
    assert optap.plugins.names("operator_rules") == []
    assert addresses(Net(), X) == list(Net.ADDRESSES)
    assert [node.address for node in optap.trace(Net(), X).nodes] == list(Net.ADDRESSES)
