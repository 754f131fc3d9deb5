"""Graphs and rules that optap 0.1 pickled still load. Never regenerate the sample."""

import pickle
from pathlib import Path

import torch

from optap.tracing import Edge, Graph, OperatorRule

# The graph is that of nn.Sequential(nn.Linear(2, 2), nn.ReLU()) on torch.ones(1, 2).
SAMPLE = Path(__file__).parents[2] / "data" / "v1" / "graph.pickle"


def test_a_pickled_graph_loads_and_can_be_traced_into():
    graph = pickle.loads(SAMPLE.read_bytes())["graph"]
    assert type(graph) is Graph
    assert [node.address for node in graph] == ["0/linear/0", "1/relu/0"]
    assert Edge("0/linear/0", "1/relu/0") in graph.edges
    assert graph["0/linear/0"].outputs[0].shape == (1, 2)
    assert [node.calls for node in graph.trace(torch.ones(3, 2))] == [2, 2]
    assert len(pickle.loads(pickle.dumps(graph)).select("1")) == 1


def test_a_pickled_rule_gets_the_defaults_of_newer_fields():
    assert pickle.loads(SAMPLE.read_bytes())["rule"] == OperatorRule("lerp", inputs={"end": 1})
    rule = OperatorRule("lerp", category="elementwise")
    assert pickle.loads(pickle.dumps(rule)) == rule
