"""What fake_quant takes, what it reuses, and what it remembers."""

import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import optimizer as optimizers

import optap
from format_oracle import reference

pytestmark = pytest.mark.usefixtures("on_device")


def config(*entries, **keys):
    return {"version": 1, "features": [*entries, {"use": "fake_quant", "format": "int4", **keys}]}


def q(tensor):
    return reference(tensor, "int4")


def linear(layer, x):
    return F.linear(q(x), q(layer.weight), layer.bias)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.proj = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.proj(self.norm(x))
        return (y @ x.T).tanh()


def test_by_default_only_the_fprop_of_gemms_with_a_weight_is_rounded():
    model, x = Block(), torch.randn(4, 8)
    with optap.attach(model, config()):
        found = model(x)
    torch.testing.assert_close(found, (linear(model.proj, model.norm(x)) @ x.T).tanh())


def test_a_selector_that_names_matmul_takes_one_between_two_activations():
    model, x = Block(), torch.randn(4, 8)
    with optap.attach(model, config(select="*/matmul")):
        found = model(x)
    torch.testing.assert_close(found, (q(model.proj(model.norm(x))) @ q(x.T)).tanh())


def test_an_address_that_only_sometimes_has_a_weight_is_rounded_whenever_it_has():
    class Either(nn.Linear):
        def forward(self, x, other=None):
            return x @ (self.weight if other is None else other)

    model, x = Either(8, 8), torch.randn(8, 8)
    with optap.attach(model, config()) as tap:
        for _ in range(2):
            tap.step()
            torch.testing.assert_close(model(x, x), x @ x)
        torch.testing.assert_close(model(x), q(x) @ q(model.weight))


@pytest.mark.parametrize("keys", [{"select": "*/tanh"}, {"all_ops": True}])
def test_other_ops_round_the_named_tensors_with_a_straight_through_gradient(keys):
    model, x, g = nn.Tanh(), torch.randn(4, 8, requires_grad=True), torch.randn(4, 8)
    with optap.attach(model, config(tensors=["activation", "output", "gradient"], **keys)):
        found = model(x)
        found.backward(g)
    torch.testing.assert_close(found, q(q(x).tanh()))
    torch.testing.assert_close(x.grad, q(g) * (1 - q(x).tanh() ** 2))


def test_a_parameter_that_the_model_changes_in_place_is_never_rounded():
    class Clamped(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-0.2, 0.2)
                self.weight[0] = x
            return super().forward(x)

    model, x = Clamped(8, 8), torch.randn(8)
    expected = torch.cat([x[None], model.weight[1:].clamp(-0.2, 0.2)])
    with optap.attach(model, config(all_ops=True, tensors=["weight", "output"])):
        model(x)
    assert torch.equal(model.weight, expected)


def test_an_entry_that_rounds_nothing_is_not_silent():
    model = Block()
    with pytest.warns(optap.OptapWarning, match="fake_quant"):
        with optap.attach(model, config(select="norm")):
            model(torch.randn(4, 8))


def test_an_exemption_follows_its_selector_and_schedule():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    hidden = linear(model[0], x)
    kept, both = model[1](hidden), linear(model[1], hidden)
    with optap.attach(model, config({"use": "keep_precision", "select": "1/linear/0", "every": 2})) as tap:
        for expected in (kept, both, kept, both):
            torch.testing.assert_close(model(x), expected)
            tap.step()


def test_an_exemption_can_pick_one_visit():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    model, expected = nn.Sequential(layer, layer, layer), linear(layer, layer(linear(layer, x)))
    with optap.attach(model, config({"use": "keep_precision", "select": "0/linear/0@1"})):
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("int9", "Did you mean 'int"),
        ({"scaling": "row"}, "a format is a name"),
        ({"name": "int8", "scalng": "row"}, "Did you mean 'scaling'"),
        ("numpy", "no number format"),
    ],
)
def test_a_wrong_format_is_an_error_before_the_model_runs(format, message):
    with pytest.raises(optap.ConfigError, match=message):
        optap.attach(Block(), config(format=format))


def test_a_format_from_a_configs_own_plugin_file_works(tmp_path):
    (tmp_path / "sign.py").write_text(
        "import optap\n"
        "class Sign:\n"
        "    def round_trip(self, tensor): return tensor.sign()\n"
        "@optap.hookimpl\n"
        "def optap_register_dtypes(register): register('sign', Sign)\n"
    )
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    with optap.attach(model, config(format="sign") | {"plugins": [str(tmp_path / "sign.py")]}):
        found = model(x)
    torch.testing.assert_close(found, F.linear(x.sign(), model.weight.sign(), model.bias))


@pytest.fixture
def results(register):
    """Weak references to what the format ``counted``, which is int4, has returned."""
    made = []

    class Counted:
        def round_trip(self, tensor):
            made.append(weakref.ref(result := q(tensor)))
            return result

    register("dtypes", counted=Counted)
    return made


WEIGHTS = {"format": "counted", "tensors": "weight"}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.cpu_only("only the CPU reuses rounded tensors")
def test_a_weight_is_rounded_once_a_step_and_freed_at_its_end(results, autocast):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    with optap.attach(model, config(**WEIGHTS)) as tap:
        for step in (1, 2):
            for _ in range(3):
                with torch.autocast("cpu", enabled=autocast):
                    model(x).sum().backward()
            assert len(results) == step
            tap.step()
            assert results[-1]() is None


@pytest.mark.cpu_only("only the CPU reuses rounded tensors")
def test_the_budget_bounds_what_is_kept(results):
    model, x = nn.Sequential(*(nn.Linear(10, 10) for _ in range(3))), torch.randn(4, 10)
    with optap.attach(model, config(**WEIGHTS, cache_mb=800e-6)), torch.no_grad():
        assert torch.equal(model(x), model(x))
        assert [result() is not None for result in results] == [True, True, False, False]


def step_one_element(model, **options):
    # One element alone changes, so nothing but the optimizer's step can tell.
    model.weight.grad = torch.zeros_like(model.weight)
    model.weight.grad[0, 1] = 1
    torch.optim.AdamW([model.weight], lr=5, weight_decay=0, **options).step()


CHANGES = {
    "AdamW": step_one_element,
    "fused AdamW": lambda model: step_one_element(model, fused=True),
    "in place": lambda model: model.weight.detach()[0, 1].add_(5),
    "load_state_dict": lambda model: model.load_state_dict(nn.Linear(40, 40).state_dict()),
    "new parameter": lambda model: setattr(model, "weight", nn.Parameter(torch.randn(40, 40))),
    "new data": lambda model: setattr(model.weight, "data", torch.randn(40, 40)),
    "through data": lambda model: model.weight.data.sub_(torch.randn(40, 40)),
    "EMA swap": lambda model: model.weight.data.copy_(torch.randn(40, 40)),
    "one element through data": lambda model: model.weight.data[0, 1].add_(5),
    "rows reordered through data": lambda model: model.weight.data.copy_(model.weight.data.roll(1, 0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_rounded_anew(change):
    model, x = nn.Linear(40, 40), torch.randn(4, 40)
    with optap.attach(model, config()):
        before = model(x)
        for _ in range(2):
            CHANGES[change](model)
            found = model(x)
            torch.testing.assert_close(found, linear(model, x))
    assert not torch.equal(found, before)


@pytest.mark.parametrize("autocast", [False, True])
def test_experts_that_share_an_address_do_not_share_a_rounded_weight(device, autocast):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, 40, 40))
            self.weight.data[1, 0, 1] = 4

        def forward(self, x, expert):
            return F.linear(x, self.weight[expert])

    model, x = Experts(), torch.eye(40)
    with (
        optap.attach(model, config(tensors="weight")),
        torch.autocast(device.type, torch.bfloat16, enabled=autocast),
    ):
        assert [model(x, expert)[1, 0].item() for expert in (0, 1, 0)] == pytest.approx([1, 4, 1])


@pytest.mark.parametrize("autocast", [False, True])
def test_what_an_earlier_modifier_made_of_a_weight_is_not_reused(device, autocast, register):
    class Spike:
        height = 1

        def modify_tensor(self, site, tensor):
            self.height *= 2
            return tensor.index_put((torch.tensor(0), torch.tensor(1)), tensor.new_tensor(self.height))

    register("features", spike=Spike)
    model, x = nn.Linear(40, 40, bias=False), torch.eye(40)
    with (
        optap.attach(model, config({"use": "spike", "tensors": "weight"})),
        torch.autocast(device.type, torch.bfloat16, enabled=autocast),
    ):
        assert [model(x)[1, 0].item() for _ in range(2)] == pytest.approx([2, 4])


@pytest.mark.cpu_only("only the CPU reuses rounded tensors")
def test_gemms_share_a_rounded_activation_only_while_it_is_the_same(register):
    shapes = []

    class Pure:
        def seeded(self, seed):
            return self

        def round_trip(self, tensor):
            shapes.append(tensor.shape)
            return reference(tensor, "int4", "row")

    class Shared(nn.Linear):
        def forward(self, x):
            first, second = x @ self.weight, x @ self.weight
            x.numpy()[-1, -1] = 9  # no version counter sees this
            return first, second, x @ self.weight, self.weight @ x

    register("dtypes", pure=Pure)
    model, x = Shared(8, 8), torch.randn(8, 8)
    before = reference(x, "int4", "row") @ model.weight
    with optap.attach(model, config(format="pure", tensors="activation")):
        found = model(x)
    after = reference(x, "int4", "row") @ model.weight, model.weight @ reference(x.T, "int4", "row").T
    torch.testing.assert_close(found, (before, before, *after))
    assert len(shapes) == 3


def test_training_may_follow_inference_mode():
    model, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    with optap.attach(model, config(gemms=["fprop", "dgrad"])):
        with torch.inference_mode():
            expected = model(x)
        found = model(x)
        found.sum().backward()
    assert torch.equal(found, expected)
    torch.testing.assert_close(x.grad, torch.ones(4, 8) @ q(model.weight))


def test_nothing_stays_behind_after_detaching(results):
    model, hooks = nn.Linear(8, 8), []
    for _ in range(2):
        with optap.attach(model, config(**WEIGHTS)):
            model(torch.randn(4, 8))
        hooks.append(len(optimizers._global_optimizer_post_hooks))
    gc.collect()
    assert all(result() is None for result in results)
    assert hooks[0] == hooks[1]  # one serves the whole process


class Pruning(nn.Linear):
    def forward(self, x, place, dtype):
        weight = self.weight.to(dtype, copy=True)
        weight[place] = 0
        return torch.nn.functional.linear(x, weight)


@pytest.mark.parametrize("context", ["autocast", "inference_mode"])
def test_a_copy_of_a_weight_that_the_model_edits_is_never_stale(device, context):
    model, x = Pruning(64, 64), torch.eye(64, dtype=torch.bfloat16)
    dtype = torch.float32 if context == "autocast" else torch.bfloat16
    inside = torch.autocast(device.type, torch.bfloat16) if context == "autocast" else torch.inference_mode()
    with optap.attach(model, config(format="mxfp8", tensors="weight")), inside:
        model(x, (1, 2), dtype)
        found = model(x, (1, 4), dtype)
    assert found[2, 1] != 0 and found[4, 1] == 0


@pytest.mark.parametrize(
    ("make", "place", "reason"),
    [(nn.LSTM, "cpu", "no GEMM or named operator that ran"), (nn.Linear, "meta", "no tensor that it takes")],
)
@pytest.mark.cpu_only("it names its devices")
def test_rounding_nothing_is_explained(make, place, reason):
    model = make(8, 8, device=place)
    with pytest.warns(optap.OptapWarning, match=reason), optap.attach(model, config()):
        model(torch.ones(2, 8, device=place))


def test_a_format_may_be_written_as_its_label():
    model, x = nn.Linear(8, 8, bias=False), torch.randn(4, 8)
    with optap.attach(model, config(format="int4(block_size=2x4,affine=true)", tensors="weight")):
        found = model(x)
    weight = optap.fake_quantize(model.weight, "int4", block_size=[2, 4], affine=True)
    torch.testing.assert_close(found, x @ weight.T)


def test_a_cached_weight_can_be_swapped(results):
    model, x = nn.Linear(8, 8, bias=False), torch.randn(4, 8)
    with optap.attach(model, config(**WEIGHTS)), torch.no_grad():
        model(x)
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.randn(8, 8)))
        torch.testing.assert_close(model(x), x @ q(model.weight).T)


def test_a_tap_can_step_and_run_inside_an_optimizer_hook(results):
    model, x, found = nn.Linear(8, 8, bias=False), torch.randn(4, 8), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, fused=True)

    def hook(*_):
        tap.step()
        found.append(model(x))

    with optap.attach(model, config(**WEIGHTS)) as tap, optimizers.register_optimizer_step_post_hook(hook):
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
            torch.testing.assert_close(found[-1], x @ q(model.weight).T)


def test_stochastic_rounding_differs_by_call_and_repeats_by_run():
    model, x = nn.Linear(32, 8), torch.randn(4, 32)

    def run(**options):
        with optap.attach(
            model, config(format={"name": "mxfp4", "rounding": "stochastic", **options})
        ) as tap:
            first, second = model(x), model(x)
            tap.step()
            return torch.stack([first, second, model(x)]).detach()

    state, found = torch.get_rng_state(), run()
    assert torch.equal(torch.get_rng_state(), state)
    assert len(found.unique(dim=0)) == 3
    assert torch.equal(run(), found)
    assert not torch.equal(run(seed=1), found)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(2))

    def forward(self, x):
        return torch.cat([x @ self.weight, (100 * x) @ self.weight])


DELAYED = config(format={"name": "int4", "scaling": "delayed", "history": 2}, tensors="activation")


def test_delayed_scaling_keeps_a_history_for_each_site_and_in_the_state_dict():
    model, saved = Pair(), io.BytesIO()

    def check(tap, amax, expected):
        found = model(torch.tensor([[amax, 2.6]]))
        torch.testing.assert_close(found, torch.tensor([[1.0], [100.0]]) * torch.tensor(expected))
        tap.step()

    with optap.attach(model, DELAYED) as tap:
        check(tap, 7.0, [7, 3])
        check(tap, 14.0, [7, 3])
        torch.save(tap.state_dict(), saved)
    saved.seek(0)
    state = torch.load(saved, weights_only=True)
    with optap.attach(model, DELAYED) as tap:
        # The second round loads over a history that has moved on.
        for _ in range(2):
            tap.load_state_dict(state)
            check(tap, 4.0, [4, 2])
            check(tap, 4.0, [4, 2])
            check(tap, 4.0, [4, 20 / 7])


class Gram(nn.Module):
    def forward(self, x):
        return x @ x.T


@pytest.mark.parametrize(
    ("model", "entries", "reason"),
    [
        (nn.Linear(4, 4), ["keep_precision"], r", perhaps because of keep_precision \(features"),
        (Gram(), [], r". `optap plugins fake_quant` says which it takes"),
    ],
)
def test_an_entry_that_rounded_nothing_is_told_why(model, entries, reason):
    with pytest.warns(optap.OptapWarning, match=f"fake_quant never fired: .* selected tensors{reason}"):
        with optap.attach(model, config(*entries)):
            model(torch.ones(4, 4))
