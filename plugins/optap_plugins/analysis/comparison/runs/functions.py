"""Find the calls of ``autograd.Function`` classes, which are no operators, while a run is recorded."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

import optap
from optap.provisional import module_paths
from optap.tracing import Call, named_tensors
from optap_plugins.analysis.comparison.runs import _torch
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.autograd_functions import arguments_of, running_functions
from optap_plugins.capture import CapturedCall
from optap_plugins.capture.arguments import TensorSlot, without_tensors


class FunctionWatch:
    """Adds each call of a Function to `Tape.functions`, with the gradients of its results.

    A call shows as the ``grad_fn`` of a tensor that is used or returned. Its arguments are read from the
    stack if an operator runs in its forward, and else from the autograd graph. A run without gradients has
    only the stack, which is enough to fill `Tape.kernels`.
    """

    def __init__(self, tape: Tape, number_of: Callable[[torch.Tensor], int]) -> None:
        self._tape = tape
        self._number_of = number_of
        self._modules = [""]  # the paths of those that are running
        self._counts: list[Counter[str]] = [Counter()]
        self._visits = [0]
        self._visited: Counter[str] = Counter()
        self._frame: FrameType | None = None
        self._latest: TapeCall | None = None
        self._started: Counter[object] = Counter()
        self._begun: dict[int, tuple[CapturedCall, list[int]]] = {}  # by the number of the node
        self._found: dict[int, tuple[int, list[int]]] = {}  # its place on the tape, and its results' places
        self._values: dict[tuple[int, int], int] = {}  # by the number of the node, and the result's place

    @contextlib.contextmanager
    def following(self, model: nn.Module, rules: Iterable[str]) -> Iterator[None]:
        """Follow which module is running, for the addresses of Functions that run no operator."""
        paths = module_paths(model, rules) if self._tape.has_gradients else {}
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                if id(module) in paths and not isinstance(module, torch.jit.ScriptModule):
                    enter = partial(self._enter, paths[id(module)])
                    stack.callback(module.register_forward_pre_hook(enter, with_kwargs=True).remove)
                    stack.callback(module.register_forward_hook(self._leave, always_call=True).remove)
            yield
        self._frame = None

    @torch.compiler.disable  # type: ignore[untyped-decorator,unused-ignore]
    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.look_at(it for _, it in named_tensors((args, kwargs)))
        self._modules.append(path)
        self._counts.append(Counter())
        self._visits.append(self._visited[path])
        self._visited[path] += 1

    @torch.compiler.disable  # type: ignore[untyped-decorator,unused-ignore]
    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self.look_at(it for _, it in named_tensors(result))
        if len(self._modules) > 1:
            del self._modules[-1], self._counts[-1], self._visits[-1]

    def is_inside(self, call: Call) -> bool:
        """Whether an operator is part of the forward of a Function. Ask before its inputs are numbered."""
        every = () if torch.is_grad_enabled() else running_functions()
        running = [(frame, cls) for frame, cls in every if _torch.is_users(cls)]
        frame = running[-1][0] if running else None
        if frame is not self._frame and frame is not None:
            cls = running[-1][1]
            tensors: list[torch.Tensor] = []
            given, is_certain = arguments_of(frame, cls)
            args = without_tensors(given, tensors)
            if not is_certain:  # a replay then fails, where it would have run on other arguments
                args = ()
            self.look_at(tensors)
            inputs = list(map(self._number_of, tensors))
            self._begun[_torch.latest_node_number()] = CapturedCall(cls.apply, args, {}), inputs
            place = call.module, _name_of(cls), call.forward, call.visit
            address = f"{call.module}/{place[1]}/{self._started[place]}"
            self._started[place] += 1
            self._latest = TapeCall(
                len(self._tape.calls), address, call.visit, _source_of(cls.forward), inputs, []
            )
            self._tape.kernel_calls[self._latest] = CapturedCall(FunctionResults(cls, [0]), args, {}, address)
        elif frame is None and self._frame is None:  # what a Function returns is read by the very next call
            self._latest = None
        self._frame = frame
        return frame is not None

    def claim(self, number: int) -> None:
        """Put a value that no operator made down to the Function that is running, or has just run."""
        if self._latest is not None:
            self._latest.outputs.append(number)
            self._tape.kernels[number] = self._latest

    def note(self, tensor: torch.Tensor, number: int) -> None:
        """Remember which value a node of the autograd graph stands for."""
        if self._tape.has_gradients and tensor.grad_fn is not None:
            self._values[_torch.node_number(tensor.grad_fn), tensor.output_nr] = number

    def look_at(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._tape.has_gradients:
            with optap.untraced():
                for tensor in tensors:
                    if (cls := _torch.function_of(tensor.grad_fn)) is not None:
                        self._add_result(cls, tensor)

    def _add_result(self, cls: Any, tensor: torch.Tensor) -> None:
        node: Any = tensor.grad_fn
        if (key := _torch.node_number(node)) not in self._found:
            self._found[key] = len(self._tape.functions), []
            self._tape.functions.append(self._new_call(cls, node))
            node.register_prehook(partial(self._keep_gradients, *self._found[key]))
        place, results = self._found[key]
        if tensor.output_nr not in results:
            call, number = self._tape.functions[place], self._number_of(tensor)
            if number in call.inputs:  # it wrote to its input where no operator was seen
                return
            results.append(tensor.output_nr)
            call.outputs.append(number)
            # Even if it is a mere copy, its gradient is another than that of what it was copied from.
            self._tape.values[number].function, self._tape.values[number].root = place, number
            self.note(tensor, number)
            if call.captured is not None:
                call.captured = CapturedCall(
                    FunctionResults(cls, results), call.captured.args, {}, call.address
                )

    def _new_call(self, cls: Any, node: Any) -> TapeCall:
        captured, inputs = self._begun.pop(_torch.node_number(node), (None, []))
        if captured is None:
            for following, place in node.next_functions:
                if (leaf := getattr(following, "variable", None)) is not None:
                    inputs.append(self._number_of(leaf))
                elif following is not None and (_torch.node_number(following), place) in self._values:
                    inputs.append(self._values[_torch.node_number(following), place])
            captured = CapturedCall(cls.apply, tuple(map(TensorSlot, range(len(inputs)))), {})
        name = _name_of(cls)
        address = f"{self._modules[-1]}/{name}/{self._counts[-1][name]}"
        self._counts[-1][name] += 1
        number = len(self._tape.calls)
        return TapeCall(
            number, address, self._visits[-1], _source_of(cls.backward), inputs, [], captured=captured
        )

    def _keep_gradients(self, place: int, results: list[int], gradients: tuple[Any, ...]) -> None:
        for at, result in enumerate(results):
            if gradients[result] is not None:
                number = self._tape.keep(gradients[result], "gradient")
                self._tape.functions[place].output_gradients[at] = number


class FunctionResults:
    """Calls a Function, and returns those of its results that were used, in the order of the tape."""

    def __init__(self, cls: Any, places: list[int]) -> None:
        self.cls, self.places = cls, places

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        result = self.cls.apply(*args)
        return [(result if isinstance(result, tuple) else (result,))[place] for place in self.places]


def _name_of(cls: type) -> str:
    return "".join(it if it.isalnum() else "_" for it in cls.__name__)


def _source_of(method: Any) -> str | None:
    """The first line of its body."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None:
        return None
    # The code's own first line is that of its first decorator.
    lines = [line for _, _, line in code.co_lines() if line is not None and line > code.co_firstlineno]
    return f"{code.co_filename}:{min(lines, default=code.co_firstlineno)}"
