import io
import pdb

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import optap
from optap.tracing import Selector
from tapping import Block, Lambda, Net, addresses, assert_same, watch

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def test_an_address_is_module_operator_and_count():
    assert addresses(Net(), X) == list(Net.ADDRESSES)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("add", [lambda a: a + a, lambda a: 1 + a, lambda a: torch.add(a, a), lambda a: a.add(1)]),
        ("add", [lambda a: torch.ops.aten.add.Tensor(a, a), lambda a: torch.ops.aten.add(a, a)]),
        (
            "sub",
            [lambda a: a - 1, lambda a: 1 - a, lambda a: torch.subtract(a, a), lambda a: torch.rsub(a, 1)],
        ),
        ("div", [lambda a: a / 2, lambda a: 2 / a, lambda a: torch.true_divide(a, 2)]),
        ("pow", [lambda a: a**2, lambda a: 2**a, lambda a: a.pow(2)]),
        ("floor_divide", [lambda a: a // 2, lambda a: 2 // a, lambda a: torch.floor_divide(a, 2)]),
        ("remainder", [lambda a: a % 2, lambda a: 2 % a]),
        ("eq", [lambda a: a == 1, lambda a: torch.eq(a, a)]),
        ("neg", [lambda a: -a, torch.negative]),
        ("matmul", [lambda a: a @ a, lambda a: torch.linalg.matmul(a, a), lambda a: a.matmul(a)]),
        ("threshold", [lambda a: F.threshold(a, 0, 0), lambda a: torch.threshold(a, 0, 0)]),
        (
            "softmax",
            [lambda a: F.softmax(a, -1), lambda a: a.softmax(-1), lambda a: torch.special.softmax(a, 1)],
        ),
        ("add_", [lambda a: a.add_(1), lambda a: a.__iadd__(1)]),
        ("T", [lambda a: a.T]),
        ("getitem", [lambda a: a[0]]),
    ],
)
def test_one_operator_has_one_name(name, spellings):
    for spelling in spellings:
        assert addresses(Lambda(lambda _, a, f=spelling: f(a)), torch.ones(2, 2)) == [f"/{name}/0"]


def test_metadata_printing_and_grad_modes_are_no_operators(device):
    def forward(_, x):
        with (
            torch.no_grad(),
            torch.autocast(device.type, torch.bfloat16, enabled=False),
            torch.profiler.record_function("x"),
        ):
            facts = x.shape, x.size(0), x.dim(), x.ndim, x.dtype, x.device, x.numel(), len(x), x.stride()
            facts += x.is_contiguous(), x.requires_grad, x.type(), torch.is_floating_point(x), x.tolist()
            facts += repr(x), str(x), f"{x}", torch.device("cpu"), x.data_ptr(), x.grad_fn
        return x * len(facts)

    assert addresses(Lambda(forward), X) == ["/mul/0"]


@pytest.mark.cpu_only("it reads a printed tensor")
def test_what_a_debugger_evaluates_is_no_operator():
    screen = io.StringIO()

    def forward(_, x):
        commands = io.StringIO("p (x * 0 + 7).max()\ncontinue\n")
        pdb.Pdb(stdin=commands, stdout=screen, nosigint=True, readrc=False).set_trace()
        return x * 2

    assert addresses(Lambda(forward), X) == ["/mul/0"]
    assert "tensor(7.)" in screen.getvalue()


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("a", ["a.fc/linear/0", "a.act/tanh/0", "a/mul/0", "a/add/0"]),
        ("a/*", ["a/mul/0", "a/add/0"]),
        ("*/linear", ["a.fc/linear/0", "b.fc/linear/0"]),
        ("*/mul/0", ["a/mul/0", "b/mul/0", "/mul/0"]),
        ("/mul/0", ["/mul/0"]),
        (["a.fc", "b/add"], ["a.fc/linear/0", "b/add/0"]),
        (r"re:^b\.", ["b.fc/linear/0", "b.act/tanh/0"]),
        ("[ab].act", ["a.act/tanh/0", "b.act/tanh/0"]),
    ],
)
def test_selectors_take_what_they_say(selector, expected):
    assert addresses(Net(), X, selector=selector) == expected
    assert [address for address in Net.ADDRESSES if Selector(selector).matches(address)] == expected


def test_a_module_name_is_no_prefix_of_its_siblings():
    model = nn.Sequential(*(nn.Tanh() for _ in range(11)))
    assert addresses(model, X, selector="1") == ["1/tanh/0"]


def test_special_characters_in_names_are_escaped_and_select_themselves():
    model = nn.Sequential()
    for name in ("a/b", "*", "x@1", "[0]", "50%", "re:a", "why?"):
        model.add_module(name, nn.Tanh())
    expected = [f"{name}/tanh/0" for name in ("a%2Fb", "%2A", "x%401", "%5B0]", "50%25", "re%3Aa", "why%3F")]
    assert addresses(model, X) == expected
    for address in expected:
        assert addresses(model, X, selector=address) == [address]


@pytest.mark.parametrize("selector", ["a//0", "a/mul/x", "a@", "a/b/0/1", "re:(", "", [], 3, ["a", None]])
def test_a_malformed_selector_is_an_error(selector):
    with optap.attach(Net()) as tap, pytest.raises(optap.ConfigError):
        tap.before(selector, print)


def test_a_selector_without_a_module_names_the_nearest():
    model = Lambda(None, layers=nn.ModuleList(Lambda(None, mlp=Block()) for _ in range(3)))
    with optap.attach(model) as tap:
        with pytest.raises(
            optap.ConfigError, match=r"selects nothing in Lambda. Nearest: '\*.mlp.\*' \(6 mod"
        ):
            tap.before("*.mpl.*", print)
        with pytest.raises(optap.ConfigError, match=r"write '\*/linear'"):
            tap.before("linear", print)


def test_a_hook_that_never_fires_is_reported():
    with pytest.warns(optap.OptapWarning, match="'a/conv2d' never fired"):
        assert addresses(Net(), X, selector="a/conv2d") == []


def test_operators_of_an_unselected_child_are_not_its_parents():
    child = Lambda(lambda _, x: x * 3 * 4)
    model = Lambda(lambda self, x: self.child(x * 2) * 5, child=child)
    with optap.attach(model) as tap:
        factors = []
        tap.before("/mul", lambda call: factors.append((call.address, call.args[1])))
        model(X)
    assert factors == [("/mul/0", 2), ("/mul/1", 5)]


def test_a_module_passed_as_an_argument_keeps_its_own_operators():
    user = Lambda(lambda _, x, helper: helper(x) * 2)
    model = Lambda(lambda self, x: self.user(x, self.helper), user=user, helper=Lambda(lambda _, x: x * 3))
    assert addresses(model, X, selector="user") == ["user/mul/0"]


def test_every_way_of_calling_gives_the_same_addresses():
    model = Net()
    with optap.attach(model) as tap:
        seen = watch(tap)
        model.forward(X)
        model.b(model.a.forward(X))
    assert seen == [*Net.ADDRESSES, *Net.ADDRESSES[:-1]]


def test_a_shared_module_is_selected_by_either_name_and_counts_visits():
    shared = nn.Tanh()
    model = nn.Sequential(shared, nn.ReLU(), shared)
    for name in "02":
        assert addresses(model, X, selector=name, visits=True) == [("0/tanh/0", 0), ("0/tanh/0", 1)]
    assert addresses(model, X, selector="2@1", visits=True) == [("0/tanh/0", 1)]


def test_visits_start_again_with_each_outermost_call():
    model = Lambda(lambda self, x: self.act(self.act(x)), act=nn.Tanh())
    with optap.attach(model) as tap:
        seen = watch(tap, "act", visits=True)
        model(X), model(X)
    assert [visit for _, visit in seen] == [0, 1, 0, 1]


def test_recursion_counts_each_call_apart():
    model = Lambda(lambda self, x, n: self(x + 1, n - 1) + 1 if n else x)
    assert addresses(model, X, 2, visits=True) == [("/add/0", 0), ("/add/0", 1), ("/add/1", 1), ("/add/1", 0)]


def test_a_module_that_holds_its_parent_is_no_trouble():
    model = Net()
    model.a.owner = model
    assert addresses(model, X) == list(Net.ADDRESSES)


def test_operators_inside_an_autograd_function_are_ordinary():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    assert addresses(Lambda(lambda _, x: Double.apply(x) * 3), X) == ["/mul/0", "/mul/1"]


def test_operators_in_module_hooks_shift_no_address():
    model = Net()
    model.a.register_forward_pre_hook(lambda _, args: args[0] * 1)
    model.a.fc.register_forward_hook(lambda _, args, out: out * 1)
    model.b.register_full_backward_hook(lambda *_: None)
    assert addresses(model, X.clone().requires_grad_()) == list(Net.ADDRESSES)


def test_modules_added_after_attaching_get_addresses():
    model = Net()
    with optap.attach(model) as tap:
        seen = watch(tap, "a")
        model.a.act = nn.Sequential(Lambda(lambda _, x: x * 3))
        model(X)
    assert seen == ["a.fc/linear/0", "a.act.0/mul/0", "a/mul/0", "a/add/0"]


def test_untraced_hides_operators_and_modules():
    @optap.untraced()
    def hidden(x):
        return x * 3

    states = []

    def forward(self, x):
        states.append(optap.is_tracing())
        with optap.untraced():
            states.append(optap.is_tracing())
            x = self.block(x) * 2
        return optap.untraced(lambda y: y * 5)(hidden(x)) * 4

    model = Lambda(forward, block=Block())
    expected = model(X)
    with optap.attach(model) as tap:
        seen = watch(tap)
        assert_same(model(X), expected)
        assert not optap.is_tracing()
    assert seen == ["/mul/0"]
    assert states[2:] == [True, False]


def test_the_mode_is_on_only_in_modules_with_hooks():
    modes = {}

    def note(name):
        return Lambda(lambda _, x: modes.update({name: torch.overrides.has_torch_function((x,))}) or x * 1)

    model = nn.Sequential(note("first"), note("second"))
    addresses(model, X, selector="1")
    assert modes == {"first": False, "second": True}
