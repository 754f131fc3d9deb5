import dataclasses
import itertools
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

import optap
from optap._cli import main
from optap.tracing import Graph
from tapping import Block, Lambda, Net, assert_nothing_left

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def edges(graph):
    return {(edge.source, edge.target) for edge in graph.edges}


def test_a_node_describes_its_call():
    model = Lambda(lambda self, x: self.block(x).sum(dim=1, keepdim=True)[:1, ...], block=Block())
    graph = optap.trace(model, X)
    linear, total, item = graph["block.fc/linear/0"], graph["/sum/0"], graph["/getitem/0"]
    assert (linear.module, linear.op, linear.visit, linear.calls) == ("block.fc", "linear", 0, 1)
    assert [(i.shape, i.dtype) for i in linear.inputs] == [(s, torch.float32) for s in ((2, 4), (4, 4), (4,))]
    assert linear.parameters == ("block.fc.weight", "block.fc.bias")
    assert linear.source.endswith(f"tapping.py:{Block.forward.__code__.co_firstlineno + 1}")
    assert (total.kwargs, total.outputs[0].shape) == ({"dim": 1, "keepdim": True}, (2, 1))
    assert item.args[1] == (slice(None, 1), ...)
    with pytest.raises(KeyError, match="Did you mean '/sum/0'"):
        graph["/sum/1"]


def test_edges_follow_tensors_from_inputs_to_outputs():
    assert edges(optap.trace(Block(), X)) == {
        ("input:x", "fc/linear/0"),
        ("fc/linear/0", "act/tanh/0"),
        ("act/tanh/0", "/mul/0"),
        ("/mul/0", "/add/0"),
        ("input:x", "/add/0"),
        ("/add/0", "output:0"),
    }


def test_edges_go_through_containers():
    @dataclasses.dataclass
    class Result:
        joined: torch.Tensor
        rest: dict

    def forward(_, batch):
        first, second = batch["pair"][0].chunk(2)
        return Result(torch.cat([second, batch["pair"][1]]), {"first": first})

    graph = optap.trace(Lambda(forward), batch={"pair": [X, X + 1]})
    assert {(e.source, e.output, e.target, e.input) for e in graph.edges} == {
        ("input:batch.pair.0", 0, "/chunk/0", 0),
        ("/chunk/0", 1, "/cat/0", 0),
        ("input:batch.pair.1", 0, "/cat/0", 1),
        ("/cat/0", 0, "output:joined", 0),
        ("/chunk/0", 0, "output:rest.first", 0),
    }


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_write_reaches_the_views_that_overlap_it_and_no_others(mode):
    def forward(_, x):
        y = x * 2
        left, right = y[:, :2], y[:, 2:]
        left.add_(1)
        return y.sum(), right.exp(), left.sin()

    with mode():
        found = edges(optap.trace(Lambda(forward), X))
    assert {target for source, target in found if source == "/add_/0"} == {"/sum/0", "/sin/0"}


def test_edges_go_through_what_has_no_address():
    model = Lambda(lambda self, x: optap.untraced(torch.sin)(self.act(x)) * 2, act=nn.Tanh())
    model.act.register_forward_hook(lambda _, args, out: out + 1)
    assert ("act/tanh/0", "/mul/0") in edges(optap.trace(model, X))


def test_an_edge_from_another_thread_is_reported():
    with ThreadPoolExecutor(1) as pool, pytest.warns(optap.OptapWarning, match="input of /mul/0"):
        optap.trace(Lambda(lambda _, x: pool.submit(x.sin).result() * 2), X.clone().requires_grad_())


def test_a_cast_or_view_of_a_parameter_has_its_name():
    model = Lambda(lambda self, x: x.double() @ self.w.double().T, w=nn.Parameter(torch.eye(4)))
    with torch.no_grad():
        assert optap.trace(model, X)["/matmul/0"].parameters == ("w",)


def test_no_activation_is_kept_or_subclassed():
    alive = []

    def forward(_, x):
        y = x * 2
        alive.append(weakref.ref(y))
        assert type(y) is torch.Tensor
        y = y.sin()
        assert alive[0]() is None
        alive.append(weakref.ref(y))
        return y

    graph = optap.trace(Lambda(forward), X)
    assert (len(graph), alive[1]()) == (2, None)


def test_tracing_again_counts_calls_and_adds_new_branches_in_place():
    model = Lambda(lambda _, x, flag: (x.sin().exp() if flag else x.sin()).tanh())
    graph = optap.trace(model, X, False)
    first = graph.nodes[0]
    graph.trace(X, True).trace(X, True)
    assert [(node.op, node.calls) for node in graph.nodes] == [("sin", 3), ("exp", 2), ("tanh", 3)]
    assert graph.nodes[0] is first
    assert {("/sin/0", "/tanh/0"), ("/exp/0", "/tanh/0")} <= edges(graph)


def test_loops_fold_to_one_node_for_each_address():
    graph = optap.trace(Lambda(lambda self, x: self.act(self.act(self.act(x))), act=nn.Tanh()), X)
    assert [node.id for node in graph] == ["act/tanh/0", "act/tanh/0@1", "act/tanh/0@2"]
    folded = graph.folded()
    assert [(node.id, node.calls) for node in folded] == [("act/tanh/0", 3)]
    assert ("act/tanh/0", "act/tanh/0") in edges(folded)


def test_opened_attention_stays_connected():
    name = "/scaled_dot_product_attention"
    graph = Graph(Lambda(lambda _, x: F.scaled_dot_product_attention(x, x, x)), open=name[1:]).trace(X)
    chain = ["input:0", f"{name}.matmul/0", f"{name}.softmax/0", f"{name}.matmul/1", f"{name}/0", "output:0"]
    assert set(itertools.pairwise(chain)) <= edges(graph)


def test_a_model_too_large_to_load_is_listed_on_the_meta_device():
    with torch.device("meta"):
        graph = optap.trace(Block(10**6), torch.empty(2, 10**6))
    assert graph["fc/linear/0"].inputs[1].shape == (10**6, 10**6)
    assert len(graph.edges) == 6


def test_a_failed_trace_leaves_the_graph_and_the_model_as_they_were():
    model = Net()
    graph = optap.trace(model, X)
    with pytest.raises(RuntimeError):
        graph.trace(torch.ones(3))
    assert {node.calls for node in graph} == {1}
    assert "forward" not in vars(model)
    assert_nothing_left()


def test_exports_keep_names_as_text():
    model = nn.Sequential()
    model.add_module('a"<b>\\]', Lambda(lambda _, x: x.clamp(max=float("inf"))))
    graph = optap.trace(model, X)
    data = json.loads(graph.to_json(), parse_constant=pytest.fail)
    assert data["nodes"][0]["address"] == 'a"<b>\\]/clamp/0'
    assert data["nodes"][0]["outputs"] == [{"shape": [2, 4], "dtype": "float32"}]
    assert 'n0 [label="a\\"<b>\\\\]/clamp/0\\nfloat32[2, 4]"];' in graph.to_dot()
    assert 'n0["a#34;#60;b#62;#92;#93;/clamp/0<br>' in graph.to_mermaid()
    assert "p0 --> n0" in graph.to_mermaid()
    assert "<b>" not in graph._repr_html_()


@pytest.fixture
def ops(tmp_path):
    file = tmp_path / f"net_{tmp_path.name}.py"
    file.write_text("import torch, tapping\ndef make(): return tapping.Net(), torch.ones(2, 4)\n")
    return lambda *args: CliRunner().invoke(main, ["ops", f"{file}:make", *args])


@pytest.mark.cpu_only("the command makes the model")
def test_ops_prints_a_tree_of_the_selected_operators(ops):
    lines = ops("b", "--meta").stdout.splitlines()
    assert [line.split()[0] for line in lines] == [
        "Net",
        "b",
        "fc",
        "b.fc/linear/0",
        "act",
        *Net.ADDRESSES[5:8],
    ]
    assert "float32[2, 4], float32[4, 4], float32[4] -> float32[2, 4]  tapping.py:" in lines[3]
    assert [node["address"] for node in json.loads(ops("--json").stdout)["nodes"]] == list(Net.ADDRESSES)


@pytest.mark.parametrize(("selector", "message"), [("c", "selects nothing"), ("*/lineer", "mean 'linear'")])
@pytest.mark.cpu_only("the command makes the model")
def test_ops_refuses_a_selector_that_matches_nothing(ops, selector, message):
    result = ops(selector)
    assert result.exit_code == 2
    assert message in result.stderr
