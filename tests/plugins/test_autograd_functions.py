import pytest
import torch
from torch.autograd import Function

from optap_plugins.autograd_functions import arguments_of, running_functions

SEEN = []


@pytest.fixture(autouse=True, params=["by the frame of apply, if it has one", "by the frame of forward"])
def method(request, monkeypatch):
    if request.param.endswith("forward"):
        monkeypatch.setattr("optap_plugins.autograd_functions._APPLY", None)


def look():
    SEEN.append([(cls, arguments_of(frame, cls)[0]) for frame, cls in running_functions()])


class Scale(Function):
    @staticmethod
    def forward(ctx, x, factor=2, *more):
        look()
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        look()
        return gradient


class Inherits(Scale):
    pass


class Decorated(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, factor=2, *more):
        look()
        return x * factor


class WithoutContext(Function):
    @staticmethod
    @torch.no_grad()
    def forward(x, factor=2):
        look()
        return x * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class ClassMethod(Function):
    @classmethod
    def forward(cls, ctx, x, factor=2):
        look()
        return x * factor


class Outer(Function):
    @staticmethod
    def forward(ctx, x):
        return Scale.apply(x, 3)


@pytest.mark.parametrize("cls", [Scale, Inherits, Decorated, WithoutContext, ClassMethod])
@pytest.mark.parametrize("rest", [(), (2,), (3,)])
def test_the_class_and_the_arguments_are_those_of_the_call(cls, rest):
    cls.apply(x := torch.ones(()), *rest)
    default = (2,) if cls is WithoutContext else ()  # its setup_context gets that too
    assert SEEN[-1][-1] == (cls, (x, *(rest or default)))


def test_variadic_arguments_follow_the_others():
    Scale.apply(x := torch.ones(()), 2, "more")
    assert SEEN[-1] == [(Scale, (x, 2, "more"))]


def test_the_innermost_comes_first():
    Outer.apply(x := torch.ones(()))
    assert SEEN[-1] == [(Scale, (x, 3)), (Outer, (x,))]


def test_a_backward_and_a_function_with_the_same_decorator_are_no_forward():
    Scale.apply(torch.ones((), requires_grad=True)).backward()
    torch.no_grad()(look)()
    assert SEEN[-2:] == [[], []]


@pytest.mark.parametrize("is_early", [False, True])
def test_an_argument_that_forward_assigns_to_is_not_misreported(is_early):
    def read():
        [(frame, cls)] = running_functions()
        return arguments_of(frame, cls)

    class Inverts(Function):
        @staticmethod
        def forward(ctx, x, temperature):
            before = read()
            temperature = 1 / temperature
            SEEN.append(before if is_early else read())
            return x * temperature

    Inverts.apply(x := torch.ones(()), 4.0)
    given, is_certain = SEEN[-1]
    assert is_certain == (given == (x, 4.0)) and (is_certain or not is_early)
