"""Finding models and ending steps, in this process. test_run.py has the command itself."""

import contextlib
import copy
import gc
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from optap_plugins.autotap import ScriptObserver
from stats_oracle import assert_stats


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.head = nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.encoder(x * 2))

    def twice(self, x):
        return self.encoder(self.encoder(x))


class Teacher(Net):
    pass


@pytest.fixture(autouse=True)
def _alone():
    # Hide the models and optimizers that other tests have left behind.
    gc.freeze()
    yield
    gc.unfreeze()


@contextlib.contextmanager
def following(entry=(), *, more=(), **options):
    entry = {"use": "stats", "tensors": ["activation", "gradient"], "stats": ["l1_norm"], **dict(entry)}
    with optap.Tap({"features": [entry, *more]}) as tap, ScriptObserver(tap, **options) as observer:
        yield tap
        observer.steps.finish()


def where(tap, address="head/linear/0", tensor="activation"):
    return [(r["model"], r["step"]) for r in tap.records if (r["address"], r["tensor"]) == (address, tensor)]


def steps(tap, address="head/linear/0", tensor="activation"):
    return [step for _, step in where(tap, address, tensor)]


def assert_inputs(tap, groups, address="/mul/0"):
    """Step n saw the inputs `groups[n]`, and no others."""
    records = [r for r in tap.records if (r["address"], r["tensor"]) == (address, "activation")]
    assert [record["step"] for record in records] == list(range(len(groups)))
    for record, group in zip(records, groups, strict=True):
        assert_stats(record["values"], group)


def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.01)


def inputs(count):
    return list(torch.randn(count, 3, 4))


# Steps


def test_micro_batches_share_the_step_of_their_optimizer_step():
    xs = inputs(6)
    with following() as tap:
        model = Net()
        optimizer = sgd(model)
        for index, x in enumerate(xs):
            model(x).sum().backward()
            if index % 2:
                optimizer.step()
                assert tap.current_step == index // 2 + 1  # at once, so that a kill loses nothing
    assert_inputs(tap, [xs[0:2], xs[2:4], xs[4:6]])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_each_forward_is_a_step_where_nothing_trains(mode):
    xs = inputs(3)
    with following() as tap, mode():
        model = Net()
        for x in xs:
            nn.MSELoss()(model(x), x)
    assert_inputs(tap, [[x] for x in xs])


def test_a_schedule_holds_from_the_very_call_that_begins_a_step():
    xs = inputs(5)
    with following({"every": 2}) as tap, torch.no_grad():
        model = Net()
        for x in xs:
            model(x)
    records = [r for r in tap.records if r["address"] == "/mul/0"]
    assert [r["step"] for r in records] == [0, 2, 4]
    for record in records:
        assert_stats(record["values"], [xs[record["step"]]])


def test_the_forwards_of_two_models_are_steps_of_their_own_where_nothing_trains():
    with following() as tap, torch.no_grad():
        first, second = Net(), Net()
        for x in inputs(2):
            second(first(x))
    assert where(tap) == [("Net", 0), ("Net#2", 1), ("Net", 2), ("Net#2", 3)]


def test_a_manual_update_keeps_teacher_loss_and_backward_in_one_step():
    with following() as tap:
        teacher, model, loss = Teacher(), Net(), nn.MSELoss()
        for x in inputs(3):
            with torch.no_grad():
                target = teacher(x)
            loss(model(x), target).backward()
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
            model.zero_grad()
    assert where(tap) == [(name, step) for step in range(3) for name in ("Teacher", "Net")]
    assert where(tap, tensor="gradient") == [("Net", 0), ("Net", 1), ("Net", 2)]


def test_optimizers_that_step_in_a_row_end_one_step():
    xs = inputs(3)
    with following() as tap:
        model = Net()
        optimizers = [sgd(model.encoder), sgd(model.head), sgd(model.head)]
        for x in xs:
            model(x).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_inputs(tap, [[x] for x in xs])
    assert tap.current_step == 3


def test_both_phases_of_a_gan_are_one_step():
    with following() as tap:
        generator, critic = Net(), Teacher()
        for_generator, for_critic = sgd(generator), sgd(critic)
        for x in inputs(3):
            critic(generator(x).detach()).sum().backward()
            for_critic.step()
            critic(generator(x)).sum().backward()
            for_generator.step()
    assert where(tap, tensor="gradient") == [(name, step) for step in range(3) for name in ("Teacher", "Net")]


def test_an_optimizer_that_never_steps_holds_up_only_the_first_step():
    with following() as tap:
        model = Net()
        used, _unused = sgd(model.head), sgd(model.encoder)
        for x in inputs(5):
            model(x).sum().backward()
            used.step()
    assert steps(tap) == [0, 1, 2, 3]


def test_the_optimizer_of_a_model_that_was_made_anew_holds_up_no_step():
    with following() as tap:
        kept = []
        for _ in range(2):
            kept.append((model := Net(), optimizer := sgd(model)))
            for x in inputs(2):
                model(x).sum().backward()
                optimizer.step()
    assert steps(tap) == [0, 1, 2, 3]


def test_an_optimizer_that_calls_its_base_class_ends_one_step():
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()

    with following() as tap:
        model = Net()
        sgd(model)  # torch hooks a class's step when the class is first used
        optimizer = Clipped(model.parameters())
        for x in inputs(3):
            model(x).sum().backward()
            optimizer.step()
    assert steps(tap) == [0, 1, 2]


def test_all_evaluations_of_a_closure_are_one_step():
    with following() as tap:
        model, x = Net(), torch.randn(3, 4)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().sum()).backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure)
    assert steps(tap) == [0, 1]


def test_optimizers_inside_backward_end_the_step_after_all_gradients():
    with following({"tensors": ["dgrad"]}) as tap:
        model = Net()
        optimizers = {p: torch.optim.SGD([p]) for p in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        for x in inputs(3):
            model(x.clone().requires_grad_()).sum().backward()
    assert steps(tap, "/mul/0", "dgrad") == [0, 1, 2]


def test_a_step_that_the_grad_scaler_skips_is_a_step_of_its_own():
    xs = inputs(8)
    with following() as tap:
        model, scaler = Net(), torch.amp.GradScaler("cpu")
        optimizer = sgd(model)
        for index, x in enumerate(xs):
            scaler.scale(model(x).sum() * (1e38 if index in (0, 5) else 1)).backward()
            if index % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert scaler.get_scale() == 2.0**14
    assert_inputs(tap, [xs[0:2], xs[2:4], xs[4:6], xs[6:8]])


@pytest.mark.parametrize("skip_eval", [False, True])
def test_evaluation_passes_do_not_shift_the_steps(skip_eval):
    xs, held_out = inputs(3), inputs(2)
    with following(skip_eval=skip_eval) as tap:
        teacher, model = Teacher().eval(), Net()
        optimizer = sgd(model)
        for x in xs:
            with torch.no_grad():
                for sample in held_out:
                    model.eval()(sample)
                target = teacher.head(x)
            (model.train()(x) - target).sum().backward()
            optimizer.step()
    assert_inputs(tap, [[x] if skip_eval else [*held_out, x] for x in xs])
    assert [step for name, step in where(tap) if name == "Teacher"] == [0, 1, 2]


def test_skipping_evaluation_keeps_the_history_of_delayed_scaling():
    def train(evaluates):
        torch.manual_seed(0)
        delayed = {"use": "fake_quant", "format": {"name": "fp8_e4m3", "scaling": "delayed"}}
        with following(more=[delayed], skip_eval=True):
            model = Net()
            optimizer = sgd(model)
            for scale, x in enumerate(inputs(3), start=1):
                model.train()(x * scale**3).sum().backward()
                optimizer.step()
                if evaluates:
                    with torch.no_grad():
                        model.eval()(x)
        return model.head.weight

    assert torch.equal(train(evaluates=True), train(evaluates=False))


def test_an_optimizer_made_after_the_first_forward_takes_over():
    xs = inputs(5)
    with following() as tap:
        model = Net()
        model(xs[0])
        optimizer = sgd(model)
        for pair in (xs[1:3], xs[3:5]):
            for x in pair:
                model(x).sum().backward()
            optimizer.step()
    assert_inputs(tap, [xs[:1], xs[1:3], xs[3:5]])


@pytest.mark.parametrize(("step_on", "count"), [("forward", 8), ("backward", 4), ("optimizer", 2)])
def test_the_user_can_say_what_ends_a_step(step_on, count):
    with following(step_on=step_on) as tap:
        model = Net()
        optimizer = sgd(model)
        for index, x in enumerate(inputs(4)):
            (model(x) + model(x)).sum().backward()
            if index % 2:
                optimizer.step()
    assert steps(tap) == list(range(count))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_no_outermost_call(reentrant):
    xs = inputs(3)
    with following() as tap:
        model = Net()
        for x in xs:
            checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert_inputs(tap, [[x] for x in xs])


def test_a_transform_without_weights_ends_no_step():
    with following() as tap, torch.no_grad():
        transform, model = nn.Tanh(), Net()
        for x in inputs(2):
            model(torch.stack([transform(row) for row in x]))
    assert steps(tap) == [0, 1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_the_call_after_an_interrupted_one_is_outermost(error):
    def interrupt(*_):
        raise error

    with following() as tap, torch.no_grad():
        model = Net()
        with model.head.register_forward_pre_hook(interrupt), pytest.raises(error):
            model(torch.randn(3, 4))
        for x in inputs(2):
            model(x)
    assert steps(tap) == [1, 2]


# Models


def test_a_submodule_called_before_its_owner_ever_ran_belongs_to_it():
    with following() as tap, torch.no_grad():
        model = copy.deepcopy(Net())  # a copy passes through none of torch's registration hooks
        for x in inputs(2):
            model.head(model.encoder(x))
    assert where(tap, "encoder.0/linear/0") == where(tap) == [("Net", 0), ("Net", 1)]


def test_the_encoder_call_of_a_generation_goes_with_the_forward_after_it():
    with following() as tap, torch.no_grad():
        model = Net()
        for x in inputs(2):
            model.head(x)
            model(x)
            model(x)
    norms = [r["values"]["l1_norm"] for r in tap.records if r["address"] == "head/linear/0"]
    assert steps(tap) == [0, 1, 2, 3]
    assert norms[0] > norms[1] and norms[2] > norms[3]


def test_a_method_that_calls_a_submodule_twice_is_one_step():
    with following() as tap, torch.no_grad():
        model = Net()
        for x in inputs(3):
            model.twice(x)
    assert steps(tap, "encoder.0/linear/0") == [0, 1, 2]


def test_calling_forward_directly_gives_the_same_steps():
    xs = inputs(4)
    with following() as tap, torch.no_grad():
        model = Net()
        for x in xs:
            model.forward(x)
    assert_inputs(tap, [[x * 2] for x in xs], "encoder.0/linear/0")


def test_a_slice_of_a_sequential_belongs_to_its_model():
    with following() as tap, torch.no_grad():
        model = Net()
        for x in inputs(8):
            model.encoder[:1](x)
    assert where(tap, "encoder.0/linear/0") == [("Net", step) for step in range(8)]


def test_a_model_that_ran_alone_joins_the_model_that_is_built_around_it():
    with following() as tap, torch.no_grad():
        backbone = Net()
        backbone(torch.randn(3, 4))
        whole = nn.Sequential(backbone, nn.Linear(4, 2))
        whole(torch.randn(3, 4))
        backbone(torch.randn(3, 4))
    assert where(tap) == [("Net", 0)]
    assert where(tap, "0.head/linear/0") == [("Sequential", 1), ("Sequential", 2)]


def test_a_wrapper_changes_neither_name_nor_addresses():
    with following() as tap, torch.no_grad():
        model, x = Net(), torch.randn(3, 4)
        model(x)
        wrapped = nn.DataParallel(model)
        wrapped(x)
        wrapped(x)
    assert where(tap) == [("Net", 0), ("Net", 1), ("Net", 2)]


def test_a_loss_made_afresh_keeps_one_name_and_is_freed():
    losses = []
    with following() as tap:
        model = Net()
        optimizer = sgd(model)
        for x in inputs(20):
            for _ in range(2):
                loss = nn.MSELoss()
                losses.append(weakref.ref(loss))
                loss(model(x), x).backward()
                del loss
            optimizer.step()
        assert list(tap.models) == ["Net", "MSELoss"]
        gc.collect()
        assert sum(loss() is not None for loss in losses) == 1
    assert where(tap, "/mse_loss/0", "gradient") == [("MSELoss", step) for step in range(20)]


def test_a_wrapper_made_afresh_around_the_same_weights_keeps_one_name():
    with following() as tap:
        model = Net()
        optimizer = sgd(model)
        for x in inputs(6):
            nn.Sequential(model, nn.Tanh())(x).sum().backward()
            optimizer.step()
    assert where(tap, "0.head/linear/0", "gradient") == [("Sequential", step) for step in range(6)]


def test_two_losses_of_one_class_both_give_their_gradients():
    with following() as tap:
        model = Net()
        optimizer = sgd(model)
        for x in inputs(2):
            (nn.MSELoss()(model(x), x) + nn.MSELoss()(model(x), -x)).backward()
            optimizer.step()
    found = sorted(where(tap, "/mse_loss/0", "gradient"))
    assert found == [("MSELoss", 0), ("MSELoss", 1), ("MSELoss#2", 0), ("MSELoss#2", 1)]


def test_a_model_that_the_script_drops_is_freed_before_the_next_is_built():
    with following() as tap, torch.no_grad():
        model = Net()
        model(torch.randn(3, 4))
        weight = weakref.ref(model.head.weight)
        del model
        model = Net()
        assert weight() is None
        model(torch.randn(3, 4))
    assert where(tap) == [("Net", 0), ("Net#2", 1)]


def test_building_a_module_between_forward_and_backward_loses_no_gradient():
    with following() as tap:
        model = Net()
        optimizer = sgd(model)
        for x in inputs(2):
            loss = model(x).sum()
            nn.Linear(2, 2)
            loss.backward()
            optimizer.step()
    assert steps(tap, tensor="gradient") == [0, 1]


def test_lazy_modules_and_threads_are_followed():
    with following() as tap:
        model = nn.Sequential(nn.LazyLinear(4))
        for x in inputs(2):
            thread = threading.Thread(target=lambda x=x: model(x).sum().backward())
            thread.start()
            thread.join()
    assert steps(tap, "0/linear/0") == [0, 1]


def test_a_selector_fails_only_if_it_matched_in_no_model():
    with following({"select": "head"}) as tap:
        nn.Tanh()(Net()(torch.randn(3, 4)))
    assert steps(tap) == [0]
    with (
        pytest.raises(optap.ConfigError, match="'haed' selects nothing in Net"),
        following({"select": "haed"}),
    ):
        Net()(torch.randn(3, 4))


def test_nothing_is_left_behind():
    model = Net()
    before = [dict(vars(module)) for module in model.modules()]
    with following():
        model(torch.randn(3, 4)).sum().backward()
    assert [vars(module) for module in model.modules()] == before
    assert not nn.modules.module._global_forward_pre_hooks
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


# torch.compile


@pytest.fixture
def backend():
    def backend(graph, _):
        def run(*args):
            backend.calls += 1
            return graph(*args)

        return run

    backend.calls = 0
    torch.compiler.reset()
    yield backend
    torch.compiler.reset()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_tapped_when_due_and_compiled_otherwise(backend, in_place):
    with warnings.catch_warnings(record=True) as caught, following({"every": 3}) as tap:
        warnings.simplefilter("always")
        model = Net()
        if in_place:
            model.compile(backend=backend)
        else:
            model = torch.compile(model, backend=backend, fullgraph=True)
        optimizer = sgd(model)
        for x in inputs(5):
            model(x).sum().backward()
            optimizer.step()
    assert where(tap, "/mul/0") == where(tap, tensor="gradient") == [("Net", 0), ("Net", 3)]
    assert backend.calls == 3
    assert not [warning for warning in caught if "global hooks" in str(warning.message)]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("dropout", "options", "warns"),
    [
        (0.5, {}, True),
        (0.0, {}, False),
        (0.5, {"options": {"fallback_random": True}}, False),
        (0.5, {"backend": "eager"}, False),
    ],
)
def test_one_warning_where_a_due_step_changes_the_draws_of_inductor(in_place, dropout, options, warns):
    with warnings.catch_warnings(record=True) as caught, following({"every": 1}):
        warnings.simplefilter("always")
        model = torch.nn.Sequential(Net(), torch.nn.Dropout(dropout))
        if in_place:
            model.compile(**options)
        else:
            model = torch.compile(model, **options)
        optimizer = sgd(model)
        for x in inputs(3):
            model(x).sum().backward()
            optimizer.step()
    assert sum("draws other random numbers" in str(it.message) for it in caught) == warns


@pytest.mark.parametrize(
    ("place", "dropout", "options", "warns"),
    [
        ("around", 0.5, {}, True),
        ("around", 0.0, {}, False),
        ("around", 0.5, {"options": {"fallback_random": True}}, False),
        ("disabled", 0.5, {}, False),
        ("inside", 0.5, {}, True),
        ("inside", 0.0, {}, False),
        ("inside", 0.5, {"backend": "eager"}, False),
    ],
)
def test_the_warning_on_draws_covers_compiled_functions(place, dropout, options, warns):
    class Dropping(Net):
        def forward(self, x):
            return drop(super().forward(x))

    def drop(x):
        return torch.nn.functional.dropout(x, dropout)

    torch.compiler.reset()
    model = call = Dropping()
    if place == "inside":
        drop = torch.compile(drop, **options)
    else:
        inner = torch.compiler.disable(lambda x: model(x)) if place == "disabled" else model
        call = torch.compile(lambda x: inner(x), **options)
    with warnings.catch_warnings(record=True) as caught, optap.attach(model) as tap:
        warnings.simplefilter("always")
        tap.before("*", lambda call: None)
        for x in inputs(3):
            call(x)
    torch.compiler.reset()
    assert sum("draws other random numbers" in str(it.message) for it in caught) == warns


def noise_in_a_loop(x):
    """After a graph break in a loop, Dynamo traces no more of the function."""
    for _ in range(2):
        x = x * 2 + torch.rand_like(x)
    return x


@pytest.mark.parametrize(
    ("draw", "warns"),
    [
        (noise_in_a_loop, True),
        (lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.5), True),
        (lambda x: torch.nn.functional.dropout1d(x), True),
        pytest.param(lambda x: x + torch.randint(3, x.shape), True, marks=pytest.mark.long),
        pytest.param(lambda x: torch.nn.functional.alpha_dropout(x), False, marks=pytest.mark.long),
    ],
)
def test_the_warning_on_draws_knows_other_operators_than_dropout(draw, warns):
    class Drawing(Net):
        def forward(self, x):
            return compiled(super().forward(x))

    compiled = torch.compile(draw)
    with warnings.catch_warnings(record=True) as caught, optap.attach(model := Drawing()) as tap:
        warnings.simplefilter("always")
        tap.before("*", lambda call: None)
        model(next(iter(inputs(1))))
    torch.compiler.reset()
    assert sum("draws other random numbers" in str(it.message) for it in caught) == warns


def test_a_function_with_the_name_of_torchs_wrapper_does_not_hide_the_compiler():
    def _fn(x):
        return model(x)

    model = torch.nn.Sequential(Net(), torch.nn.Dropout())
    with pytest.warns(optap.OptapWarning, match="draws other random numbers"), optap.attach(model) as tap:
        tap.before("*", lambda call: None)
        torch.compile(_fn)(next(iter(inputs(1))))
    torch.compiler.reset()


def test_a_model_inside_a_compiled_function_is_found_through_its_optimizer(backend):
    with pytest.warns(optap.OptapWarning, match="Net is tapped from step 1"), following({"every": 2}) as tap:
        model = Net()
        optimizer = sgd(model)
        loss = torch.compile(lambda x: model(x).sum(), backend=backend)
        for x in inputs(5):
            loss(x).backward()
            optimizer.step()
    assert where(tap) == [("Net", 2), ("Net", 4)]
    assert {record["model"] for record in tap.records} == {"Net"}  # and none of the compiler's graphs


def test_a_compiled_optimizer_step_ends_a_step(backend):
    with following() as tap:
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        update = torch.compile(lambda: optimizer.step(), backend=backend)
        for x in inputs(3):
            model(x).sum().backward()
            update()
    assert steps(tap) == [0, 1, 2]
