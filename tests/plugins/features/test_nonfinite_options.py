import gc
import json
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import optap
from nan_cases import Apply, brief, config, either_path, run  # noqa: F401
from optap_plugins.analysis import NonFiniteError, replay_call
from optap_plugins.features.nonfinite import calls

pytestmark = pytest.mark.usefixtures("on_device")

BAD = torch.tensor([-1.0, 4])


@pytest.mark.usefixtures("either_path")
def test_raise_stops_every_bad_call_and_the_next_good_one_is_right():
    model = Apply(torch.sqrt)
    with optap.attach(model, config(action="raise")) as tap:
        for _ in range(2):
            with pytest.raises(NonFiniteError, match="nan at /sqrt/0") as caught:
                model(BAD)
        assert model(BAD.abs()).tolist() == [1, 2]
    assert isinstance(caught.value, optap.OptapError)
    assert [record["values"] for record in tap.records] == [caught.value.finding["values"]]


@pytest.mark.usefixtures("either_path")
def test_raise_in_backward_comes_before_the_optimizer():
    model = Apply(torch.sqrt)
    with optap.attach(model, config(action="raise")):
        loss = model(torch.zeros(1, requires_grad=True)).sum()
        with pytest.raises(NonFiniteError, match="backward of sqrt"):
            loss.backward()


def test_a_finding_warns_once_and_is_recorded_on_a_few_steps():
    model = Apply(torch.sqrt)
    with pytest.warns(optap.OptapWarning, match="sqrt makes a NaN") as caught:
        with optap.attach(model, {"features": [{"use": "nonfinite", "repeats": 3}]}) as tap:
            for _ in range(5):
                model(BAD), model(BAD)
                tap.step()
    assert len(caught) == 1
    assert [record["step"] for record in tap.records] == [0, 1, 2]


def test_a_loop_outside_the_models_is_one_finding():
    with optap.Tap(config()) as tap, tap.outside():
        for _ in range(50):
            BAD.sqrt()
    assert brief(tap.records) == [("/sqrt/0", "nan", "forward")]


def test_the_schedule_holds():
    model = Apply(torch.sqrt)
    with optap.attach(model, config(every=2)) as tap, tap.outside():
        for _ in range(4):
            model(BAD), BAD.log()
            tap.step()
    assert [(r["step"], r["address"]) for r in tap.records] == [
        (s, a) for s in (0, 2) for a in ("/sqrt/0", "/log/0")
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action": "stop"}, "action"),
        ({"repeats": 0}, "repeats"),
        ({"ignore": "re:("}, "re:"),
        ({"save": True}, "run folder"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(optap.ConfigError, match=message):
        optap.attach(nn.Linear(1, 1), config(**options))


@pytest.mark.usefixtures("either_path")
def test_it_works_beside_hooks_that_replace_in_place_results():
    def function(x):
        y = x + 0
        y.sqrt_()
        return y * 2

    model = Apply(function)
    with optap.attach(model, config()) as tap:
        tap.after("*", lambda call, out: None)
        model(BAD)
    assert brief(tap.records) == [("/sqrt_/0", "nan", "forward")]


def test_fused_attention_can_be_opened():
    x = torch.full((1, 2, 4), 300.0).half()
    records = run(F.scaled_dot_product_attention, x, x, x, select=["*", "*/scaled_dot_product_attention.*"])
    assert records[0]["address"] == "/scaled_dot_product_attention.matmul/0"


def saved(tmp_path, function, x, backward=False):
    model = function if isinstance(function, nn.Module) else Apply(function)
    with optap.attach(model, config(save=True), out=tmp_path):
        output = model(x)
        if backward:
            output.backward(torch.full_like(output, 3))
    [record] = optap.read_records(tmp_path)
    return tmp_path / record["values"]["file"], output


CALLS = {
    "reflected": lambda x: 0 / (x * 0),
    "keywords": lambda x: F.normalize(x[None] * 0, p=2.0, dim=(1,), eps=0),
    "in place": lambda x: (x + 0).sqrt_(),
    "a view": lambda x: x.expand(3, 2).T.log(),
    "a dtype": lambda x: (x * 1e5).to(dtype=torch.float16, device=x.device),
    "a slice": lambda x: (y := torch.zeros(1, 3).half(), y.__setitem__((..., slice(1, None)), x * 1e5))[0],
    "a pole": lambda x: (x + 1).log(),
}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("name", CALLS)
def test_a_saved_call_gives_the_same_result_again(tmp_path, name):
    file, output = saved(tmp_path, CALLS[name], BAD)
    torch.testing.assert_close(
        replay_call(file, device=output.device), output, rtol=0, atol=0, equal_nan=True
    )


def test_a_call_is_replayed_under_its_autocast_or_in_a_wider_type(device, tmp_path):
    model, x = nn.Linear(2, 1), torch.full((2,), 300.0)
    nn.init.constant_(model.weight, 300)
    with torch.autocast(device.type, torch.float16):
        file, _ = saved(tmp_path, model, x)
    assert replay_call(file).isinf().all()
    assert torch.equal(replay_call(file, dtype=torch.float32, device=device), model(x))
    assert torch.equal(safetensors.torch.load_file(file)["input.1"], model.weight.cpu())


@pytest.mark.usefixtures("either_path")
def test_a_backward_is_replayed_with_its_gradient(tmp_path):
    x = torch.tensor([0.0, 9], requires_grad=True)
    file, _ = saved(tmp_path, lambda x: (x * 1).sqrt(), x, backward=True)
    assert replay_call(file)[0].tolist() == [torch.inf, 3 / (2 * 3)]


def test_a_file_can_name_only_an_operator(tmp_path):
    facts = {"function": "torch.save", "args": [], "kwargs": {}, "autocast": None, "needs_grad": []}
    safetensors.torch.save_file({}, tmp_path / "call", {"optap.call": json.dumps(facts)})
    with pytest.raises(optap.OptapError, match="not one of torch's own operators"):
        replay_call(tmp_path / "call")
    safetensors.torch.save_file({"x": BAD}, tmp_path / "other")
    for name in ("other", "missing"):
        with pytest.raises(optap.OptapError, match="holds no call"):
            replay_call(tmp_path / name)


def test_a_folder_that_cannot_be_written_loses_no_finding(tmp_path):
    model = Apply(torch.sqrt)
    with optap.attach(model, config(save=True), out=tmp_path) as tap:
        (tmp_path / "nonfinite").touch()
        with pytest.warns(optap.OptapWarning, match="could not save"):
            model(BAD)
    assert brief(tap.records) == [("/sqrt/0", "nan", "forward")]


def test_a_finding_draws_no_random_numbers():
    def draw(x):
        return F.dropout(x, 0.5), torch.rand(4)

    x, model = torch.full((64,), 6e4).half(), Apply(draw)
    torch.manual_seed(1)
    expected = draw(x)[1]
    torch.manual_seed(1)
    with optap.attach(model, config()) as tap:
        assert torch.equal(model(x)[1], expected)
    assert brief(tap.records) == [("/dropout/0", "overflow", "forward")]


@pytest.fixture
def reads(monkeypatch):
    """Treat the CPU as an accelerator, and list the reads that would wait for it."""
    seen = []
    monkeypatch.setattr(calls, "waits", lambda tensor: True)
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=original: (seen.append(1), read(self))[1])
    return seen


def stack(depth):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.ReLU(inplace=True))))


@pytest.mark.parametrize("depth", [2, 40])
def test_an_accelerator_is_read_once_for_the_forward_and_once_for_the_backward(reads, depth):
    assert run(stack(depth), torch.ones(2, 4), backward=True) == []
    assert len(reads) == 2


def test_waiting_calls_are_bounded_in_bytes(reads, monkeypatch):
    monkeypatch.setattr(calls, "_MOST_WAITING_BYTES", 10 * 400)
    alive, most = weakref.WeakSet(), []

    def chain(x):
        for _ in range(100):
            x = x + 1
            alive.add(x.untyped_storage())
            most.append(len(alive))
        return x

    assert run(chain, torch.zeros(100)) == []
    assert (max(most), len(reads)) == (11, 10)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("save", [False, True])
def test_no_tensor_outlives_its_step(tmp_path, save):
    storages = []

    def function(x):
        y = x + 1  # which autograd does not save
        masked = y.masked_fill(x > 0, -torch.inf)
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in (y, masked))
        return masked.softmax(0).sum()

    model = Apply(function)
    gc.disable()
    try:
        with optap.attach(model, config(save=save), out=tmp_path) as tap:
            loss = model(BAD.clone().requires_grad_())
            assert save or storages[0]() is None
            loss.backward()
            with torch.no_grad():
                model(BAD)
            tap.step()
            assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("either_path", "one_rank")
@pytest.mark.cpu_only("a process group on gloo")
def test_a_weight_is_named_though_fsdp_has_freed_it():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = stack(3)
    model[2].weight.data[0, 0] = torch.nan
    for module in (*model[::2], model):
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
    with optap.attach(model, config()) as tap, tap.outside():
        model(torch.ones(2, 4)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    assert [(r["address"], r["values"].get("name")) for r in tap.records] == [("2/linear/0", "2.weight")]


def test_an_accelerator_gives_the_findings_of_the_cpu(accelerator):
    def function(x):
        return (x.half() * 1e5).clamp(max=1).float() + x.sqrt()

    x = torch.tensor([0.0, 1], requires_grad=True, device="cpu")
    assert (
        brief(run(function, x.to(accelerator), backward=True)) == brief(run(function, x, backward=True)) != []
    )
