"""`compare` names the operator that a compiler has broken."""

import copy
import inspect
import json
import math
import operator
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import miscompiling
from compare_models import Apply
from miscompiling import CULPRITS, Backend, Block, after_aot_autograd, deep, replacing
from optap.features import to_json
from optap_plugins.analysis import compare
from repro_scripts import run

long = pytest.mark.long


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def small(activation=miscompiling.relu):
    return nn.Sequential(nn.Linear(16, 16), Block(activation)), torch.randn(4, 16)


def wrong_relu(only=lambda node: True):
    return replacing(torch.relu, lambda x: x.clamp(min=0.25), only)


def compiled(model, backend, **options):
    return torch.compile(copy.deepcopy(model), backend=backend, **options)


def line_of(function, offset=1):
    return f"{inspect.getsourcefile(function)}:{inspect.getsourcelines(function)[1] + offset}"


# Healthy models


def test_a_healthy_model_takes_one_compilation():
    (model, x), backend = small(), Backend()
    result = compare(model, compiled(model, backend), x, gradients=True)
    assert (result.outcome, backend.graphs, result.compiled.compiles) == ("equal", 1, 1)
    assert result.candidate == "Sequential in float32 on cpu, compiled with Backend"
    assert compare(model, copy.deepcopy(model), x).compiled is None


def test_fused_code_that_keeps_more_precision_is_no_fault():
    def angles(x):  # bfloat16 has no odd integers over 256
        return x * (torch.arange(1000, 1016).to(x.dtype) * 3).sin()

    def unrounded(graph):
        for node in graph.nodes:
            if node.target == "to":
                node.args = (node.args[0], torch.float32)
            elif node.target == "sin":
                node.op, node.target = "call_function", lambda x: x.sin().bfloat16()

    model, x, backend = Apply(angles), torch.randn(4, 16).bfloat16(), Backend(unrounded)
    result = compare(model, compiled(model, backend), x)
    assert result.outputs["output"].rel_l2 > 0.5
    assert (result.outcome, backend.graphs) == ("rounding", 1)
    assert any("keeps more precision" in note for note in result.notes)


@pytest.mark.parametrize(("scale", "culprit"), [(2.0, None), pytest.param(1.0, "1/dropout/0", marks=long)])
def test_other_random_numbers_are_no_fault_and_another_distribution_is(scale, culprit):
    model, x = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.5), nn.Linear(64, 4)), torch.randn(32, 16)
    backend = replacing(functional.dropout, lambda x, *_: x * (torch.randn_like(x) > 0) * scale)
    result = compare(model, compiled(model, backend), x, gradients=True)
    assert (result.ok, result.culprit) == (culprit is None, culprit)


def attend(x):
    return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


def attention_by_hand(query, key, value, dropout_p, scale=0.25):
    weights = (query @ key.mT * scale).softmax(-1)
    return weights * (torch.randn_like(weights) > -1.28155) / (1 - dropout_p) @ value


def with_half_gradient(y):
    return (y + y.detach()) / 2


def sdpa(*args, **options):
    return functional.scaled_dot_product_attention(*args, **options)


@pytest.mark.parametrize(
    ("attention", "phase"),
    [
        pytest.param(lambda *x, **p: sdpa(*x, **p, scale=0.251), "forward", id="scale"),
        pytest.param(
            lambda *x, **p: with_half_gradient(sdpa(*x, **p)), "backward", id="gradient", marks=long
        ),
        pytest.param(attention_by_hand, None, id="other draws", marks=long),
        pytest.param(
            lambda *x, **p: attention_by_hand(*x, **p).flip(-2), "forward", id="and other rows", marks=long
        ),
        pytest.param(
            lambda *x, **p: with_half_gradient(attention_by_hand(*x, **p)),
            "backward",
            id="and another gradient",
            marks=long,
        ),
    ],
)
def test_dropout_hides_no_fault_of_attention(attention, phase):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), Apply(attend)), torch.randn(4, 2, 12, 16)
    backend = replacing(functional.scaled_dot_product_attention, attention)
    result = compare(model, compiled(model, backend), x, gradients=True)
    expected = [("2/scaled_dot_product_attention/0", phase)] * bool(phase)
    assert ([(it.address, it.phase) for it in result.suspects], result.ok) == (expected, not phase)
    assert result.confirmed is (True if phase else None)


def residual_dropout(x):
    return functional.dropout(x.sin(), 0.25) + x


@pytest.mark.parametrize("layers", [1, 2])
def test_a_wrong_fusion_with_dropout_does_not_pass_for_other_draws(layers):
    def fused(graph):
        for node in graph.nodes:
            if node.target is operator.add and node.args[0].target is functional.dropout:
                node.target = lambda dropped, x: dropped * 0.75 + x

    model, x = nn.Sequential(*(Apply(residual_dropout) for _ in range(layers))), torch.randn(32, 16)
    result = compare(model, compiled(model, Backend(fused)), x)
    assert (result.compiled.group, result.suspects[0].reason) == (("0/dropout/0", "0/add/0"), "fusion")


def test_a_norm_that_rounds_otherwise_beside_other_draws_is_no_fault():
    def body(x):
        normed = functional.layer_norm(x, (64,))
        return functional.dropout(functional.dropout(normed).sin()) + normed

    def by_hand(x, *_):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()

    draws = replacing(functional.dropout, lambda x, *_: x * (torch.randn_like(x) > 0) * 2)
    norm = replacing(functional.layer_norm, by_hand)
    backend = Backend(lambda graph: (draws.edit(graph), norm.edit(graph)))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), Apply(body))
    assert compare(model, compiled(model, backend), torch.randn(32, 16)).outcome == "rounding"


def test_draws_in_another_order_are_no_fault():
    def swapped(graph):
        nodes = graph.find_nodes(op="call_function", target=functional.dropout)
        if len(nodes) == 2 and nodes[0].args[0] is nodes[1].args[0]:
            nodes[0].prepend(nodes[1])

    model = Apply(lambda x: functional.dropout(x, 0.25).sin() + functional.dropout(x, 0.5) * 2)
    result = compare(model, compiled(model, Backend(swapped)), torch.randn(32, 16), gradients=True)
    assert result.ok and result.outputs["output"].rel_l2 > 0.1


@long
def test_dropping_an_outlier_is_no_other_distribution():
    model, x = nn.Dropout(0.05), torch.randn(32, 16).index_put((torch.tensor(0),) * 2, torch.tensor(1e4))

    def drops_it(x, p, *_):
        return x * (torch.randn_like(x) > -1.645) * (x < 1e3) / (1 - p)

    assert compare(model, compiled(model, replacing(functional.dropout, drops_it)), x).ok


@long
def test_a_fault_is_found_behind_other_random_numbers():
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), Block(miscompiling.relu))
    draws, relu = replacing(functional.dropout, lambda x, *_: x * (torch.randn_like(x) > 0) * 2), wrong_relu()
    backend = Backend(lambda graph: (draws.edit(graph), relu.edit(graph)))
    result = compare(model, compiled(model, backend), torch.randn(32, 16))
    assert ([it.address for it in result.suspects], result.confirmed) == (["2/relu/0"], True)


@long
def test_a_choice_that_rounding_flips_is_no_fault():
    table = torch.randn(2, 64)

    def routed(x):  # the two scores are equal, so the first is chosen
        scores = torch.stack([x.exp(), x.clone().exp()], -1)
        return table[scores.argmax(-1)]

    def one_bit_more(graph):
        last = graph.find_nodes(op="call_method", target="exp")[-1:]
        for node in (it for it in last if len(graph.find_nodes(op="call_method", target="exp")) > 1):
            node.op, node.target = "call_function", lambda x: x.exp().nextafter(torch.tensor(math.inf))

    model = Apply(routed)
    result = compare(model, compiled(model, Backend(one_bit_more)), torch.arange(8).log1p().long().float())
    assert result.outputs["output"].rel_l2 > 0.5
    assert result.outcome == "rounding"


# One operator


def test_a_wrong_operator_is_named_with_its_line_in_three_compilations():
    (model, x), backend = small(), wrong_relu()
    fast = compiled(model, backend)
    result = compare(model, fast, x)
    assert (result.culprit, result.confirmed, backend.graphs) == ("1/relu/0", True, 3)
    row = result.suspects[0]
    assert (row.source, row.phase, row.reason) == (line_of(miscompiling.relu), "forward", "compiler")
    assert (result.compiled.stage, result.compiled.group) == ("backend", ("1/relu/0",))
    with torch.no_grad():
        assert result.outputs["output"].max_abs == pytest.approx(float((fast(x) - model(x)).abs().max()))
    assert json.loads(to_json(result.to_dict()))["compiled"]["stage"] == "backend"
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_a_wrong_backward_is_named():
    model, x = nn.Sequential(nn.Linear(8, 8), Apply(miscompiling.sin)), torch.randn(4, 8)
    backend = after_aot_autograd(miscompiling.wrong_derivative_of_sin)
    result = compare(model, compiled(model, backend), x, gradients=True)
    assert (result.culprit, result.suspects[0].phase, result.confirmed) == ("1/sin/0", "backward", True)
    assert (result.compiled.stage, backend.graphs) == ("backend", 3)
    assert result.outputs["output"].max_abs == 0
    assert result.gradients["0.weight"] > 0.5


def test_a_wrong_decomposition_is_aot_autograds_fault():
    model, x = nn.Sequential(nn.Linear(8, 8), Apply(miscompiling.mish)), torch.randn(4, 8)
    backend = after_aot_autograd(decompositions={torch.ops.aten.mish.default: miscompiling.wrong_mish})
    result = compare(model, compiled(model, backend), x)
    assert (result.culprit, result.compiled.stage) == ("1/mish/0", "aot_autograd")
    assert "in a decomposition" in result.suspects[0].detail


def test_code_that_dynamo_traces_otherwise_is_dynamos_fault():
    def scaled(x):
        return (x.cos() * (3 if torch.compiler.is_compiling() else 2)).exp()

    model, backend = nn.Sequential(nn.Linear(8, 8), Apply(scaled)), Backend()
    result = compare(model, compiled(model, backend), torch.randn(4, 8))
    assert (result.culprit, result.compiled.stage, backend.graphs) == ("1/mul/0", "dynamo", 1)
    assert result.suspects[0].source == line_of(scaled)


@long
def test_another_path_to_the_same_values_shifts_no_address():
    def body(x):
        x = x / 3 * torch.ones(8) if torch.compiler.is_compiling() else x * (1 / 3)
        return torch.relu(x.sin() * torch.ones(8))

    model = nn.Sequential(nn.Linear(8, 8), Apply(body), nn.Linear(8, 8), Apply(body))
    result = compare(model, compiled(model, wrong_relu()), torch.randn(4, 8))
    assert [it.address for it in result.suspects] == ["1/relu/0", "3/relu/0"]


@long
def test_an_overflow_that_only_the_expansion_has():
    model = nn.Sequential(nn.Linear(8, 3), Apply(lambda x: torch.sinh(x.clamp(-89, 89)) * 1e-38))
    backend = replacing(torch.sinh, lambda x: (x.exp() - (-x).exp()) / 2)
    result = compare(model, compiled(model, backend), torch.randn(1, 8) * 2000)
    assert (result.culprit, result.confirmed) == ("1/sinh/0", True)


@long
@pytest.mark.parametrize("gradients", [False, True])
def test_an_operator_that_writes_through_a_view(gradients):
    def body(x):
        y = x * 2
        y[:, :4].mul_(3)
        y[0] = 1.0
        return y.cos()

    model = nn.Sequential(nn.Linear(8, 8), Apply(body))
    backend = replacing("mul_", lambda x, factor: x.add_(factor))
    result = compare(model, compiled(model, backend), torch.randn(4, 8), gradients=gradients)
    assert ([it.address for it in result.suspects], result.confirmed) == (["1/mul_/0"], True)


@long
def test_an_operator_with_several_results():
    model = nn.Sequential(nn.Linear(8, 8), Apply(lambda x: torch.topk(x, 2).values.exp()))
    backend = replacing(torch.topk, lambda x, k: torch.topk(x, k, largest=False))
    result = compare(model, compiled(model, backend), torch.randn(4, 8), gradients=True)
    assert (result.culprit, result.confirmed) == ("1/topk/0", True)


@long
def test_one_of_many_operators_of_a_kind():
    model = nn.Sequential(*(Block(miscompiling.relu) for _ in range(4)))
    backend = wrong_relu(
        lambda node: any(path.endswith("2") for path, _ in node.meta["nn_module_stack"].values())
    )
    result = compare(model, compiled(model, backend), torch.randn(4, 16))
    assert ([it.address for it in result.suspects], result.confirmed) == (["2/relu/0"], True)


# Fusions


def test_a_fusion_is_narrowed_to_its_operators():
    model = nn.Sequential(nn.Linear(8, 8), Apply(miscompiling.tanh_of_product), nn.Linear(8, 8))
    x, backend = torch.randn(4, 8), Backend(miscompiling.wrong_fusion)
    result = compare(model, compiled(model, backend), x)
    assert result.compiled.group == ("1/mul/0", "1/tanh/0")
    assert (result.culprit, result.suspects[0].reason, result.confirmed) == ("1/tanh/0", "fusion", True)
    assert backend.graphs == result.compiled.compiles <= 2 * math.log2(len(result.rows)) + 3


@long
def test_a_fusion_of_operators_that_are_far_apart():
    def body(x):
        early = x * 1.5
        for _ in range(40):
            x = x.cos() + 1
        return x + torch.tanh(early)

    model = nn.Sequential(nn.Linear(8, 8), Apply(body))
    result = compare(model, compiled(model, Backend(miscompiling.wrong_fusion)), torch.randn(4, 8))
    assert result.compiled.group == ("1/mul/0", "1/tanh/0")


@long
def test_a_fusion_through_a_comparison_is_not_taken_for_a_flipped_choice():
    def fused(graph):
        for node in graph.nodes:
            if node.target is torch.where and node.args[0].target is operator.gt:
                node.args = (node.args[0], node.args[2], node.args[1])

    model = nn.Sequential(nn.Linear(8, 8), Apply(lambda x: torch.where(x > 0, x, 0.5)))
    result = compare(model, compiled(model, Backend(fused)), torch.randn(4, 8))
    assert result.compiled.group == ("1/gt/0", "1/where/0")


@long
@pytest.mark.parametrize("fault", CULPRITS)
def test_each_kind_of_fault_in_a_deep_model(fault):
    model, x = deep()
    backend = {
        "relu": wrong_relu(),
        "backward": after_aot_autograd(miscompiling.wrong_derivative_of_sin),
        "decomposition": after_aot_autograd(
            decompositions={torch.ops.aten.mish.default: miscompiling.wrong_mish}
        ),
        "fusion": Backend(miscompiling.wrong_fusion),
    }[fault]
    result = compare(model, compiled(model, backend), x, gradients=fault == "backward")
    operators = sum(row.phase == "forward" for row in result.rows)
    assert operators > 200
    assert (result.compiled.group, result.confirmed) == (CULPRITS[fault], True)
    assert backend.graphs <= (2 * math.log2(operators) + 3 if fault == "fusion" else 3)


# Ways to compile


@long
def test_across_a_graph_break():
    def body(x):
        x = torch.relu(x + 1)
        torch._dynamo.graph_break()
        return torch.relu(x - 2).sin()

    model = nn.Sequential(nn.Linear(8, 8), Apply(body))
    backend = wrong_relu(lambda node: bool(node.graph.find_nodes(op="call_method", target="sin")))
    result = compare(model, compiled(model, backend), torch.randn(4, 8))
    assert ([it.address for it in result.suspects], result.confirmed) == (["1/relu/1"], True)
    assert result.suspects[0].source == line_of(body, 3)


@long
@pytest.mark.parametrize("way", ["wrapped", "in place", "forward"])
def test_compiled_submodules_keep_their_own_backends(way):
    model, x = nn.Sequential(*(Block(miscompiling.relu) for _ in range(3))), torch.randn(4, 16)
    fast = copy.deepcopy(model)
    for place, backend in ((0, "eager"), (2, wrong_relu())):
        if way == "wrapped":
            fast[place] = torch.compile(fast[place], backend=backend)
        elif way == "in place":
            fast[place].compile(backend=backend)
        else:
            fast[place].forward = torch.compile(fast[place].forward, backend=backend)
    result = compare(model, fast, x)
    assert ([it.address for it in result.suspects], result.confirmed) == (["2/relu/0"], True)


@long
def test_a_compiled_function_that_the_model_calls_in_each_layer():
    def blocks(activation):
        torch.manual_seed(0)
        return nn.Sequential(Block(activation), Block(activation))

    fast = blocks(torch.compile(miscompiling.relu, backend=wrong_relu()))
    result = compare(blocks(miscompiling.relu), fast, torch.randn(4, 16))
    assert ([it.address for it in result.suspects], result.confirmed) == (["0/relu/0", "1/relu/0"], True)


@long
def test_a_compiled_reference_is_checked_too():
    model, x = small()
    result = compare(compiled(model, wrong_relu()), model, x)
    assert result.culprit == "1/relu/0"
    assert any("When the reference runs compiled" in note for note in result.notes)


@long
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fault_that_only_dynamic_shapes_have(dynamic):
    def is_symbolic(node):
        return isinstance(node.meta["example_value"].shape[0], torch.SymInt)

    model = nn.Sequential(
        nn.Linear(8, 8), Apply(lambda x: torch.relu(x.view(x.shape[0] * 2, 4)) / x.shape[0])
    )
    result = compare(model, compiled(model, wrong_relu(is_symbolic), dynamic=dynamic), torch.randn(5, 8))
    assert (result.culprit, result.confirmed) == (("1/relu/0", True) if dynamic else (None, None))


@long
@long
def test_the_repair_under_dynamic_shapes_of_an_operator_with_a_float_option():
    def wrong_slope(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.leaky_relu.default):
            node.args = (node.args[0], 0.5)

    model, x = small(nn.LeakyReLU(0.1))
    result = compare(model, compiled(model, after_aot_autograd(wrong_slope), dynamic=True), x)
    assert (result.culprit, result.confirmed) == ("1.activation/leaky_relu/0", True)


@pytest.mark.parametrize("inside", [False, True])
def test_under_autocast(inside):
    class Lowered(Block):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16, enabled=inside):
                return super().forward(x)

    def is_lowered(node):
        return node.meta["example_value"].dtype is torch.bfloat16

    model, x = nn.Sequential((Lowered if inside else Block)(torch.tanh)), torch.randn(4, 16)
    options = {"autocast": None if inside else torch.bfloat16, "gradients": True}
    assert compare(model, compiled(model, "aot_eager"), x, **options).ok
    backend = replacing(functional.linear, lambda x, w, b: functional.linear(x, w, -b), is_lowered)
    result = compare(model, compiled(model, backend), x, **options)
    if inside and torch.__version__.startswith("2.11."):  # its Dynamo cannot trace a graph's autocast again
        assert (result.outcome, result.culprit) == ("differs", None) and "could not be tried" in str(result)
        return
    assert ([it.address for it in result.suspects], result.confirmed) == (
        ["0.up/linear/0", "0.down/linear/0"],
        True,
    )


@long
def test_inside_a_checkpoint():
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, x = nn.Sequential(Block(torch.tanh), Checkpointed(miscompiling.sin)), torch.randn(4, 16)
    backend = after_aot_autograd(miscompiling.wrong_derivative_of_sin)
    result = compare(model, compiled(model, backend), x, gradients=True)
    assert (result.culprit, result.confirmed) == ("1/sin/0", True)


@long
def test_what_torch_compiles_by_itself_is_no_region_of_the_users():
    from torch.nn.attention.flex_attention import flex_attention

    def body(x):
        x = flex_attention(x, x, x)
        return torch.relu(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))

    model, x = Apply(body), torch.randn(1, 1, 4, 16)
    result = compare(model, copy.deepcopy(model), x)
    assert (result.outcome, result.compiled) == ("equal", None)
    assert compare(model, compiled(model, wrong_relu()), x).culprit == "/relu/0"


@long
def test_the_backend_gets_the_users_mode_and_options():
    given, inner = [], wrong_relu()

    def backend(graph, inputs, **options):
        given.append(options)
        return inner(graph, inputs)

    model, x = small()
    assert (
        compare(model, compiled(model, backend, options={"level": 3}, fullgraph=True), x).culprit
        == "1/relu/0"
    )
    assert given == [{"options": {"level": 3}}] * 3


@long
def test_a_fault_of_the_model_comes_before_one_of_the_compiler():
    model, x = small()
    other = copy.deepcopy(model)
    other[1].norm.eps = 0.1
    result = compare(model, torch.compile(other, backend=wrong_relu()), x)
    assert [(it.address, it.reason) for it in result.suspects] == [
        ("1.norm/layer_norm/0", "option"),
        ("1/relu/0", "compiler"),
    ]


@long
@pytest.mark.parametrize("options", [{"exclude": "*/relu"}, {"tolerance": 10.0}])
def test_a_fault_that_the_user_accepts(options):
    model, x = small()
    assert compare(model, compiled(model, wrong_relu()), x, **options).ok


@long
def test_strict_names_the_first_other_bit():
    model, x = small()
    backend = replacing(torch.sigmoid, lambda x: torch.sigmoid(x) * (1 + 2e-7))
    assert compare(model, compiled(model, backend), x).outcome == "rounding"
    assert compare(model, compiled(model, backend), x, strict=True).culprit == "1/sigmoid/0"


# Scripts for a bug report


def wrong_sin_backend(module, inputs):
    for node in module.graph.nodes:
        if node.target is torch.sin:
            node.target = torch.cos
    module.recompile()
    return module.forward


def wrong_fusion_backend(module, inputs):
    for node in module.graph.nodes:
        if node.target is torch.tanh and node.args[0].target is operator.mul:
            node.args = (node.args[0].args[0],)
    module.recompile()
    return module.forward


def wrong_gradient_backend(module, inputs):
    def sin(x):
        return x.sin().detach() + x - x.detach()

    for node in module.graph.nodes:
        if node.target is torch.sin:
            node.target = sin
    module.recompile()
    return module.forward


@long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "backend"),
    [
        (miscompiling.sin, wrong_sin_backend),
        (miscompiling.tanh_of_product, wrong_fusion_backend),
        (miscompiling.sin, wrong_gradient_backend),
    ],
)
def test_a_script_shows_the_fault_while_the_backend_has_it(activation, backend, tmp_path):
    model, x = small(activation)
    result = compare(model, compiled(model, backend), x, gradients=True)
    script = result.save_repro(tmp_path / "repro.py")  # it has run in a new process, and ended with 1
    assert result.culprit in script.read_text()
    assert run(script, ("in module.graph.nodes", "in []"))[0] == 0


# Caches and settings


@pytest.mark.parametrize(("stance", "config"), [("force_eager", None), ("default", {"features": ["stats"]})])
def test_compiled_code_that_did_not_run_is_said_to_be_unchecked(stance, config):
    model, x = small(miscompiling.sin)
    candidate = compiled(model, wrong_sin_backend)
    with torch.compiler.set_stance(stance):
        assert "compiled code was not checked" in " ".join(compare(model, candidate, x, config=config).notes)
        assert not compare(model, model, x, config=config).notes


def test_the_users_caches_and_settings_stay_as_they_were():
    def settings():
        modules = torch._dynamo.config, torch._inductor.config, torch._functorch.config
        return [it.get_config_copy() for it in modules], torch._dynamo.eval_frame._stance

    model, backend = Apply(miscompiling.relu), wrong_relu()
    fast, x = compiled(model, backend), torch.randn(4, 8)
    with torch._dynamo.config.patch(recompile_limit=2):
        fast(x)
        before = settings()
        assert compare(model, fast, torch.randn(5, 8)).culprit == "/relu/0"
        assert settings() == before
        graphs = backend.graphs
        fast(x)
        assert backend.graphs == graphs
        # The one recompilation that is left is still there, and no size has become dynamic.
        shapes = []
        backend.edit = lambda graph: shapes.extend(
            it.meta["example_value"].shape for it in graph.nodes if it.users
        )
        fast(x.double())
    assert shapes == [(4, 8), (4, 8)]
    assert all(type(size) is int for shape in shapes for size in shape)


@long
def test_stale_code_in_the_cache_is_what_gets_judged():
    (model, x), backend = small(), wrong_relu()
    fast = compiled(model, backend)
    with torch.no_grad():
        fast(x)
    backend.edit = lambda graph: None
    result = compare(model, fast, x)
    assert (result.outcome, result.culprit) == ("differs", None)
    assert any("the cached code is stale" in note for note in result.notes)


@long
def test_a_model_that_dynamo_has_given_up_on_gets_no_verdict():
    model = Apply(miscompiling.relu)
    fast = compiled(model, wrong_relu())
    with torch._dynamo.config.patch(recompile_limit=0):
        fast(torch.randn(4, 8))
    result = compare(model, fast, torch.randn(4, 8))
    assert result.outcome == "unknown"
    assert "no compiled code was checked" in result.unknown
