"""When features are asked and called, and what becomes of what they record."""

import attrs
import pytest
import torch
from torch import nn

import optap
from tapping import Lambda, Net

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def spy(log, name="spy"):
    """A module that notes whether a mode was on, and whether it was wrapped."""

    def forward(self, x):
        log.append((name, torch.overrides.has_torch_function((x,)), "forward" in vars(self)))
        return x * 2

    return Lambda(forward)


def steps(model, config, count, **options):
    with optap.attach(model, {"features": config}, **options) as tap:
        for _ in range(count):
            model(X)
            tap.step()
    return tap


def scripted(register, answer):
    asked, called = [], []

    class Scripted:
        default_tensors = ("output",)

        def inspect_tensor_enabled(self, site, step):
            asked.append((step, site.address))
            return answer(site, step)

        def inspect_tensor(self, site, tensor):
            called.append((site.step, site.address))

    register("features", scripted=Scripted)
    return asked, called


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
@pytest.mark.parametrize(
    ("answer", "asks", "calls", "tapped"),
    [
        (lambda step: True, range(7), range(7), range(7)),
        (lambda step: False, range(7), [], range(7)),
        (lambda step: (True, None), [0], range(7), range(7)),
        (lambda step: (False, None), [0], [], [0]),
        (lambda step: (False, step + 3), [0, 3, 6], [], [0, 3, 6]),
        (lambda step: (step == 2, step + 2), [0, 2, 4, 6], [2, 3], [0, 2, 3, 4, 6]),
    ],
)
def test_an_answer_holds_until_the_step_it_names_and_idle_steps_run_untapped(
    register, answer, asks, calls, tapped
):
    log = []
    asked, called = scripted(register, lambda site, step: answer(step))
    inner = spy(log)
    model = Lambda(lambda self, x: self.parts[0](self.parts[0](x)), parts=nn.ModuleList([inner]))
    steps(model, [{"use": "scripted"}], 7)
    assert [step for step, _ in asked] == list(asks)
    assert [step for step, _ in called] == [step for step in calls for _ in range(2)]
    assert log[::2] == [("spy", step in tapped, step in tapped) for step in range(7)]


def test_only_the_modules_in_which_something_is_due_get_the_mode(register):
    log = []
    scripted(register, lambda site, step: (site.module == "1", None))
    steps(nn.Sequential(spy(log, "a"), spy(log, "b")), [{"use": "scripted"}], 2)
    assert [entry[:2] for entry in log] == [("a", True), ("b", True), ("a", False), ("b", True)]


def test_a_module_that_has_not_run_stays_tapped_and_a_new_branch_is_found_when_due(register):
    asked, _ = scripted(register, lambda site, step: (False, 4) if step < 4 else (True, None))
    model = Lambda(lambda self, x, n: self.late(x.sin()) if n >= 2 else x.cos(), late=nn.Tanh())
    with optap.attach(model, {"features": [{"use": "scripted"}]}) as tap:
        for step in range(5):
            model(X, step)
            tap.step()
    assert asked == [(0, "/cos/0"), (2, "late/tanh/0"), (4, "/sin/0"), (4, "late/tanh/0")]


def test_a_schedule_keeps_other_steps_untapped():
    log = []
    tap = steps(spy(log), [{"use": "stats", "tensors": "output", "every": 3, "start": 1, "stop": 6}], 10)
    assert [record["step"] for record in tap.records] == [3, 6]
    assert [step for step, (_, mode, wrapped) in enumerate(log) if mode or wrapped] == [3, 6]


@pytest.mark.parametrize("answer", [None, 1, (True,), (True, "soon"), torch.tensor(True)])
def test_a_malformed_answer_is_an_error(register, answer):
    scripted(register, lambda site, step: answer)
    with pytest.raises(optap.PluginError, match="scripted answered"):
        steps(Net(), [{"use": "scripted"}], 1)


@attrs.define
class Total:
    value: torch.Tensor

    def merge(self, other):
        return Total(self.value + other.value)

    def result(self):
        return {"total": self.value}


class Both:
    def inspect_tensor(self, site, tensor):
        site.record(first=tensor.view(-1)[0])
        site.accumulate(Total(tensor.sum()))


def test_record_is_for_each_call_accumulate_for_the_step_and_a_weight_counts_once(register):
    register("features", both=Both)
    model = Lambda(lambda self, x: self.fc(self.fc(x) * 0 + 2), fc=nn.Linear(4, 4))
    with optap.attach(
        model, {"features": [{"use": "both", "select": "fc", "tensors": ["activation", "weight"]}]}
    ) as tap:
        x = torch.ones(1, 4)
        model(x), model(x)
        x.zero_()  # a record must not change with its tensor
    common = {"step": 0, "feature": "both", "entry": 0, "address": "fc/linear/0", "tensor": "activation"}
    per_call = [{**common, "values": {"first": 1.0}}, {**common, "visit": 1, "values": {"first": 2.0}}]
    assert [r for r in tap.records if r["tensor"] == "activation"] == [
        *per_call * 2,
        {**common, "values": {"total": 24.0}},
    ]
    assert tap.records[-1]["values"] == {"total": model.fc.weight.sum().item()}


@pytest.mark.parametrize("order", [1, -1])
def test_notes_reach_other_entries_in_any_order(register, order):
    class Note:
        def annotate(self, site):
            site.notes["skip"] = True

    register("features", note=Note)
    _, called = scripted(register, lambda site, step: not site.notes.get("skip"))
    steps(
        Net(), [{"use": "note", "select": "a", "start": 1}, {"use": "scripted", "select": "*.fc"}][::order], 2
    )
    assert called == [(0, "a.fc/linear/0"), (0, "b.fc/linear/0"), (1, "b.fc/linear/0")]


def test_a_feature_that_needs_whole_calls_keeps_to_its_selector_and_schedule(register):
    class Whole:
        def attach(self, tap):
            tap.after("*/linear", lambda call, out: tap.record(call.address, {"rows": len(out)}))

    register("features", whole=Whole)
    tap = steps(Net(), [{"use": "whole", "exclude": "a", "every": 2}], 4)
    assert [(r["step"], r["address"], r["values"]) for r in tap.records] == [
        (s, "b.fc/linear/0", {"rows": 2}) for s in (0, 2)
    ]


def test_tensors_on_a_feature_for_whole_calls_is_an_error(register):
    register("features", whole=type("Whole", (), {"attach": lambda self, tap: None}))
    with pytest.raises(optap.ConfigError, match="'tensors' would have no effect"):
        optap.attach(Net(), {"features": [{"use": "whole", "tensors": "output"}]})


def test_each_tap_has_its_own_instances_and_their_state_is_saved(register):
    @attrs.define
    class Count:
        calls: int = attrs.field(default=0, init=False)

        def inspect_tensor(self, site, tensor):
            self.calls += 1
            site.record(calls=self.calls)

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    register("features", count=Count)
    model, config = nn.Tanh(), [{"use": "count", "tensors": "output"}]
    state = steps(model, config, 3).state_dict()
    assert steps(model, config, 1).records[0]["values"] == {"calls": 1}
    with optap.attach(model, {"features": config}) as tap:
        tap.load_state_dict(state)
        model(X)
    assert (tap.records[0]["step"], tap.records[0]["values"]) == (3, {"calls": 4})
    with optap.attach(model) as tap, pytest.raises(optap.ConfigError, match="0:count"):
        tap.load_state_dict(state)


@pytest.mark.parametrize(
    ("methods", "message"),
    [({"inspect_tensors": print}, "Did you mean 'inspect_tensor'"), ({}, "does nothing")],
)
def test_a_feature_that_would_never_be_called_is_an_error(register, methods, message):
    register("features", typo=type("Typo", (), methods))
    with pytest.raises(optap.PluginError, match=message):
        optap.attach(Net(), {"features": [{"use": "typo"}]})


def test_an_error_in_a_feature_says_where(register):
    register("features", broken=type("Broken", (), {"inspect_tensor": lambda *_: 1 / 0}))
    with pytest.raises(ZeroDivisionError) as caught:
        steps(Net(), [{"use": "broken"}], 1)
    assert caught.value.__notes__ == ["optap: in broken, at the activation of a.fc/linear/0"]


def test_a_selector_without_a_module_fails_with_its_line_and_leaves_no_folder(tmp_path):
    (tmp_path / "c.yaml").write_text("features:\n  - use: stats\n    select:\n      - a\n      - '*.fcc'\n")
    with pytest.raises(
        optap.ConfigError, match=r"c.yaml:5: '\*.fcc' selects nothing in Net. Nearest: '\*.fc'"
    ):
        optap.attach(Net(), tmp_path / "c.yaml", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"select": "*/conv2d"}, "no operator that ran matched '.*conv2d'"),
        ({"tensors": "wgrad"}, "had no wgrad"),
        ({"start": 5}, "its schedule named none"),
    ],
)
def test_an_entry_that_never_fired_is_reported(entry, reason):
    with pytest.warns(optap.OptapWarning, match=f"stats never fired: .*{reason}"):
        steps(Net(), [{"use": "stats", **entry}], 2)


def test_several_models_share_a_run_and_a_selector_must_match_in_one(tmp_path):
    student, teacher = Net(), nn.Sequential(nn.Tanh())
    entries = [
        {"use": "stats", "select": select, "tensors": "output"} for select in (["a.fc", "0"], "nowhere")
    ]
    tap = optap.Tap({"features": entries}, out=tmp_path)
    tap.add(student, "student"), tap.add(teacher, "teacher")
    teacher(student(X))
    with pytest.raises(optap.ConfigError, match="'nowhere' selects nothing in Net"):
        tap.detach()
    expected = [("student", "a.fc/linear/0"), ("teacher", "0/tanh/0")]
    assert [(r["model"], r["address"]) for r in optap.read_records(tmp_path)] == expected
    assert [(o["model"], o["address"]) for o in optap.features.RunFolder(tmp_path).operators()] == expected
