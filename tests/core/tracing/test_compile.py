from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import optap
from tapping import Block, Lambda, Net, assert_same, watch

X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Backend:
    """Counts compilations, and calls of compiled code."""

    def __init__(self):
        torch.compiler.reset()
        self.compilations = self.calls = 0

    def __call__(self, graph, _):
        self.compilations += 1

        def run(*args):
            self.calls += 1
            return graph(*args)

        return run


def in_place(model, **options):
    model.compile(**options)
    return model


WAYS = {
    "wrapper": torch.compile,
    "in place": in_place,
    "function": lambda model, **options: torch.compile(lambda x: model(x), **options),
    "forward": lambda model, **options: (
        vars(model).update(forward=torch.compile(model.forward, **options)) or model
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("order", ["compile, run, attach", "compile, attach", "attach, compile"])
def test_hooks_fire_idle_steps_run_compiled_and_switching_recompiles_nothing(way, order):
    backend, model = Backend(), Net()
    expected = model(X)
    config = {"features": [{"use": "stats", "tensors": "output", "stats": "max", "every": 2}]}
    tap = optap.attach(model, config) if order.startswith("attach") else None
    compiled = WAYS[way](model, backend=backend)
    if "run" in order:
        compiled(X)
    with tap or optap.attach(compiled if isinstance(compiled, nn.Module) else model, config) as tap:
        counts = []
        for step in range(8):
            calls = backend.calls
            assert_same(compiled(X), expected)
            tap.step()
            counts.append(backend.compilations)
            assert step % 2 == 0 or backend.calls > calls
    assert [(r["step"], r["address"]) for r in tap.records] == [
        (s, a) for s in (0, 2, 4, 6) for a in Net.ADDRESSES
    ]
    assert counts[-1] == counts[1]


def test_a_compiled_torch_module_is_tapped():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    compiled = torch.compile(model, backend=Backend())
    compiled(X)
    with optap.attach(model) as tap:
        seen = watch(tap)
        compiled(X)
    assert seen == ["0/linear/0", "1/tanh/0"]


def test_a_full_graph_is_tapped_through_its_wrapper():
    compiled = torch.compile(Net(), backend=Backend(), fullgraph=True)
    with optap.attach(compiled) as tap:
        seen = watch(tap)
        compiled(X)
    assert seen == list(Net.ADDRESSES)


@pytest.mark.parametrize("way", [torch.compile, in_place])
def test_compiled_blocks_without_hooks_stay_compiled(way):
    backend, model = Backend(), Net()
    model.a, model.b = way(model.a, backend=backend), way(model.b, backend=backend)
    model(X)
    with optap.attach(model) as tap:
        seen = watch(tap, "a")
        backend.calls = 0
        model(X)
    assert seen == list(Net.ADDRESSES[:4])
    assert backend.calls == 1


def test_a_compiled_function_inside_a_tapped_module_is_seen():
    helper = torch.compile(lambda x: x.sin() * 2, backend=Backend())
    model = Lambda(lambda self, x: helper(self.block(x)) * 3, block=Block())
    expected = model(X)
    with optap.attach(model) as tap:
        seen = watch(tap, "/*")
        assert_same([model(X), model(X)], [expected] * 2)
    assert seen == ["/sin/0", "/mul/0", "/mul/1"] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda m: torch.export.export(m, (X,)).module(),
        lambda m: torch.jit.trace(m, X, check_trace=False),
        torch.fx.symbolic_trace,
    ],
)
def test_a_captured_program_is_that_of_the_plain_model(capture):
    model = Net()
    expected = model(X)
    with optap.attach(model) as tap:
        tap.after("*", lambda call, out: out + 1)
        program = capture(model)
    assert_same(program(X), expected)


def test_an_export_in_one_thread_does_not_silence_a_tap_in_another():
    model = Net()
    with optap.attach(model) as tap, ThreadPoolExecutor(1) as pool:
        seen = watch(tap)
        torch.export.export(Lambda(lambda _, x: (pool.submit(model, X).result(), x * 2)[1]), (X.clone(),))
    assert seen == list(Net.ADDRESSES)
