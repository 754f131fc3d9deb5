import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import optap
from tapping import Block, Lambda, Net, addresses, assert_nothing_left, assert_same, results, watch

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def test_a_call_says_where_it_is():
    model, found = Net(), []
    with optap.attach(model) as tap:
        tap.step()
        tap.before(
            "b.fc", lambda c: found.append((c.module, c.op, c.visit, c.step, c.owner, c.source, c.inputs))
        )
        model(X)
    module, op, visit, step, owner, source, inputs = found[0]
    assert (module, op, visit, step, owner) == ("b.fc", "linear", 0, 1, model.b.fc)
    assert source.endswith(f"tapping.py:{Block.forward.__code__.co_firstlineno + 1}")
    assert inputs["weight"] is model.b.fc.weight
    assert_same(inputs["activation"], model.a(X))


def test_before_hooks_replace_positional_keyword_and_nested_arguments():
    model = Lambda(lambda _, x: torch.cat([torch.add(x, other=x, alpha=1), x.mul(1)], dim=0))

    def keyword(call):
        call.kwargs["alpha"] = 3

    def positional(call):
        call.args = (call.args[0], 5)

    def nested(call):
        call.args, call.kwargs = ([call.args[0][0], -call.args[0][1]],), {"dim": 1}

    with optap.attach(model) as tap:
        tap.before("/add", keyword), tap.before("/mul", positional), tap.before("/cat", nested)
        assert_same(model(X), torch.cat([X + 3 * X, -5 * X], dim=1))


def test_after_hooks_replace_every_kind_of_output():
    model = Lambda(lambda _, x: (x.max(1).values, x.chunk(2)[0], x.T))
    with optap.attach(model) as tap:
        tap.after("/max", lambda call, out: type(out)((out.values + 1, out.indices)))
        tap.after("/chunk", lambda call, out: out[::-1])
        tap.after("/T", lambda call, out: out * 0)
        assert_same(model(X), (X.amax(1) + 1, X[1:], X.T * 0))


def test_hooks_run_in_order_and_handles_remove_them():
    model = Lambda(lambda _, x: x + 0)
    with optap.attach(model) as tap:
        first = tap.after("*", lambda call, out: out + 1)
        with tap.after("*", lambda call, out: out * 2):
            assert_same(model(X), (X + 1) * 2)
        assert_same(model(X), X + 1)
        first.remove(), first.remove()
        assert "forward" not in vars(model)
        assert_same(model(X), X)


def test_a_hook_that_removes_itself_runs_once():
    model, seen = Net(), []
    with optap.attach(model) as tap:
        handle = tap.before("*", lambda call: (seen.append(call.address), handle.remove()))
        model(X)
    assert seen == ["a.fc/linear/0"]


def test_around_hooks_run_the_operator_themselves():
    model = Lambda(lambda _, x: x.exp())
    with optap.attach(model) as tap:
        tap.around("*", lambda call, run: run() - call.args[0])
        assert_same(model(X), X.exp() - X)


def test_what_a_hook_does_is_never_traced():
    model = Net()
    with optap.attach(model) as tap, optap.attach(model) as other:
        seen, also = watch(tap), watch(other)
        tap.after("a.fc", lambda call, out: model.b(out * 1) * 0 + out)
        model(X)
    assert seen == also == list(Net.ADDRESSES)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ValueError])
@pytest.mark.parametrize("where", ["forward", "before", "after", "around", "module hook"])
def test_nothing_is_left_behind_after_any_exception(error, where):
    armed = [True]

    def fail(*_):
        if armed and armed.pop():
            raise error

    model = Net()
    expected = model(X)
    if where == "forward":
        model.a.act = Lambda(lambda _, x: fail() or x.tanh())
    if where == "module hook":
        model.a.act.register_forward_pre_hook(fail)
    with optap.attach(model) as tap:
        seen = watch(tap)
        if where in ("before", "after"):
            getattr(tap, where)("a.act", fail)
        if where == "around":
            tap.around("a.act", lambda call, run: fail() or run())
        with pytest.raises(error):
            model(X)
        assert_nothing_left()
        seen.clear()
        assert_same(model(X), expected)
    assert seen == list(Net.ADDRESSES)


def test_an_exception_that_the_parent_catches_shifts_no_address():
    def forward(self, x):
        with pytest.raises(RuntimeError):
            self.child(x * 1)
        return x * 2

    model = Lambda(forward, child=Lambda(lambda _, x: x * torch.ones(3)))
    assert addresses(model, X, selector="*/mul") == ["/mul/0", "/mul/1"]


def _ignores_result(self, x, edit):
    y = self.fc(x)
    edit(y)
    return y * y


IN_PLACE = {
    "relu_": (lambda y: y.relu_(), lambda y: y.relu() * 3),
    "relu": (lambda y: F.relu(y, inplace=True), lambda y: y.relu() * 3),
    "sigmoid_": (
        lambda y: y[:, ::2].sigmoid_(),
        lambda y: y.slice_scatter(y[:, ::2].sigmoid() * 3, 1, step=2),
    ),
    "setitem": (lambda y: y.__setitem__(0, 1.0), lambda y: torch.cat([torch.ones(1, 4), y[1:]]) * 3),
}


@pytest.mark.parametrize("op", IN_PLACE)
def test_replacing_an_in_place_result_takes_effect_with_right_gradients(op):
    edit, by_hand = IN_PLACE[op]
    fc = nn.Linear(4, 4)
    expected = results(Lambda(lambda self, x: by_hand(self.fc(x)) ** 2, fc=fc), X)
    model = Lambda(lambda self, x: _ignores_result(self, x, edit), fc=fc)
    with optap.attach(model) as tap:
        tap.after(f"/{op}", lambda call, out: out * 3)
        torch.testing.assert_close(results(model, X), expected)


def test_an_after_hook_still_sees_the_input_of_an_in_place_operator():
    model, seen = Lambda(lambda _, x: x.clone().relu_()), []
    with optap.attach(model) as tap:
        tap.after("/relu_", lambda call, out: seen.extend([call.args[0].clone(), out.clone()]))
        model(X)
    assert_same(seen, [X, X.relu()])


def test_replacing_the_target_of_an_in_place_operator_reaches_the_caller_and_spares_the_replacement():
    ones = torch.ones(2, 4)
    model = Lambda(lambda _, x: (x.add_(1), x)[1])
    with optap.attach(model) as tap:
        tap.before("/add_", lambda call: setattr(call, "args", (ones, 1)))
        assert_same(model(X.clone()), torch.full((2, 4), 2.0))
    assert_same(ones, torch.ones(2, 4))


def test_an_operator_may_fill_its_out_arguments_and_return_nothing():
    def forward(_, x):
        halves = [torch.empty(1, 4), torch.empty(1, 4)]
        assert torch.split_with_sizes_copy(x, [1, 1], out=halves) is None
        return torch.cat(halves)

    model = Lambda(forward)
    with optap.attach(model) as tap:
        tap.around("*", lambda _call, run: run())
        assert_same(model(X), X)


def test_replacements_reach_out_arguments():
    def forward(_, x):
        total, values, places = torch.empty(0), torch.empty(0), torch.empty(0, dtype=torch.long)
        torch.add(x, 1, out=total)
        assert torch.max(x, 1, out=(values, places)).values is values
        return total, values

    model = Lambda(forward)
    with optap.attach(model) as tap:
        tap.after("/add", lambda call, out: out * 2)
        tap.after("/max", lambda call, out: (out[0] * 2, out[1]))
        assert_same(model(X), ((X + 1) * 2, X.amax(1) * 2))


def test_a_replacement_that_cannot_be_written_in_place_is_an_error():
    model = Lambda(lambda _, x: x.clone().relu_())
    with optap.attach(model) as tap:
        tap.after("/relu_", lambda call, out: out[0])
        with pytest.raises(optap.OptapError, match=r"/relu_/0 works in place.*\[2, 4\]"):
            model(X)


def test_operators_that_reshape_in_place_still_do():
    model = Lambda(lambda _, x: (x.unsqueeze_(0), x.t().shape if x.ndim == 2 else x.shape)[1])
    with optap.attach(model) as tap:
        watch(tap)
        assert model(X.clone()) == (1, 2, 4)


def test_an_observed_view_stays_a_view_and_a_replaced_one_does_not():
    model = Lambda(lambda _, x: (x.view(-1).zero_(), x)[1])
    with optap.attach(model) as tap:
        watch(tap)
        assert_same(model(X.clone()), torch.zeros(2, 4))
        tap.after("/view", lambda call, out: out.clone())
        assert_same(model(X.clone()), X)


def test_each_thread_has_its_own_scope():
    barrier = threading.Barrier(4, timeout=30)
    model = Net()
    model.a.act.register_forward_pre_hook(lambda *_: (barrier.wait(), None)[1])
    seen, outputs = {}, []
    with optap.attach(model) as tap:
        tap.after("*", lambda call, out: seen.setdefault(threading.get_ident(), []).append(call.address))
        tap.after("/mul/0", lambda call, out: out + 1)
        threads = [
            threading.Thread(target=lambda: outputs.extend(model(X) for _ in range(50))) for _ in range(4)
        ]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    model.a.act._forward_pre_hooks.clear()
    assert list(seen.values()) == [list(Net.ADDRESSES) * 50] * 4
    assert_same(outputs, [model(X) + 1] * 200)


@pytest.mark.parametrize("first_to_go", [0, 1])
def test_two_taps_on_one_model_are_independent(first_to_go):
    model = Net()
    before, plain = dict(vars(model.a)), model(X)
    taps = [optap.attach(model), optap.attach(model)]
    taps[0].after("/mul/0", lambda call, out: out + 1)
    taps[1].after("/mul/0", lambda call, out: out * 3)
    seen = [watch(taps[0], "a"), watch(taps[1], "b/*")]
    assert_same(model(X), (plain + 1) * 3)
    assert seen == [list(Net.ADDRESSES[:4]), ["b/mul/0", "b/add/0"]]
    taps[first_to_go].detach()
    assert_same(model(X), plain + 1 if first_to_go else plain * 3)
    taps[1 - first_to_go].detach()
    assert vars(model.a) == before


def test_taps_on_a_model_and_on_its_part_each_use_their_own_paths():
    model = Net()
    with optap.attach(model) as whole, optap.attach(model.b) as part:
        outer, inner = watch(whole), watch(part)
        model(X)
    assert outer == list(Net.ADDRESSES)
    assert inner == ["fc/linear/0", "act/tanh/0", "/mul/0", "/add/0"]


def test_someone_elses_mode_inside_the_model_keeps_working():
    class Count(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    def forward(self, x):
        with count, torch.device("cpu"):
            return self.block(x * 2) * 3

    count, model = Count(), Lambda(forward, block=Block())
    model(X)
    plain, count.calls = count.calls, 0
    assert addresses(model, X, selector=["/*", "block.fc"]) == ["/mul/0", "block.fc/linear/0", "/mul/1"]
    assert count.calls == plain
    assert_nothing_left()


def test_no_tensor_waits_for_the_garbage_collector():
    model, alive = Net(), []
    config = {"features": [{"use": "stats", "tensors": list(optap.features.TENSORS)}]}
    gc.collect(), gc.disable()
    try:
        with optap.attach(model, config) as tap:
            tap.after("*", lambda call, out: alive.append(weakref.ref(out)))
            results(model, X)
            assert len(alive) == 9
            assert [reference() for reference in alive] == [None] * 9
    finally:
        gc.enable()


def test_misuse_is_named():
    with pytest.raises(optap.OptapError, match="this is a function"):
        optap.attach(lambda x: x)
    tap = optap.attach(Net())
    with pytest.raises(optap.OptapError, match="A hook is a function"):
        tap.before("*", None)
    tap.detach(), tap.detach()
    with pytest.raises(optap.OptapError, match="detached"):
        tap.step()


def test_writing_to_an_expanded_tensor_and_custom_in_place_operators_stay_as_they_are():
    @torch.library.custom_op("optap_tests::count_", mutates_args=["counter"])
    def count_(x: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
        counter.add_(1)
        return x * 2

    def forward(_, x):
        counter = torch.ones(1)
        counter.expand(3).zero_()
        return count_(x, counter), x, counter

    model = Lambda(forward)
    with optap.attach(model) as tap:
        watch(tap)
        assert_same(model(X.clone()), (X * 2, X, torch.ones(1)))
