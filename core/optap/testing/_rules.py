"""The conformance suite for operator rules."""

from typing import Any

import pytest
import torch
from torch import nn

from optap.features._attach import attach
from optap.testing._models import Sample, example, train
from optap.testing._suite import Suite, assert_close
from optap.tracing import Call, ModuleRule, OperatorRule, Run
from optap.tracing._call import gemm_axes, roles_of
from optap.tracing._tensor_tree import replace_at


class OperatorRulesSuite(Suite):
    """Checks a set of rules on a `model` that uses what they speak of."""

    kind = "operator_rules"

    def model(self) -> tuple[nn.Module, tuple[Any, ...]]:
        """A model, and its positional arguments."""
        return Sample(), (example(),)

    def _train(self, model: nn.Module, args: tuple[Any, ...], hook: Any) -> list[torch.Tensor]:
        with attach(model, {"rules": [self.name]}) as tap:
            tap.around(["*", "*/*.*"], hook)  # the second opens all that can be opened
            return train(model, *args)

    def _each_call(self, check: Any) -> None:
        checked = []

        def hook(call: Call, run: Run) -> Any:
            checked.append(check(call))
            return run()

        self._train(*self.model(), hook)
        if not any(checked):
            pytest.skip("the model has no such operator")

    def test_it_gives_rules_and_nothing_else(self) -> None:
        rules = list(self.create())
        assert rules, "It gives no rule."
        for rule in rules:
            assert isinstance(rule, OperatorRule | ModuleRule), f"{rule!r} is no rule."

    def test_outputs_and_gradients_stay_as_they_are(self) -> None:
        model, args = self.model()
        expected = train(model, *args)
        got = self._train(model, args, lambda call, run: run())
        assert_close(got, expected, "A trace function computes something else than its operator.")

    def test_named_inputs_are_tensors(self) -> None:
        def check(call: Call) -> bool:
            if call._op.inputs:
                assert call.inputs, f"None of {dict(call._op.inputs)} is a tensor argument of {call.address}."
            return bool(call._op.inputs)

        self._each_call(check)

    def test_a_gemm_is_linear_in_each_input_and_has_the_axes_it_names(self) -> None:
        def check(call: Call) -> bool:
            tensors = [tensor.detach() for tensor in call.tensors]
            places = list(roles_of(call, call.tensors)[0].values())
            if (axes := gemm_axes(call, [tensors[place] for place in places])) is None:
                return False

            def result(place: int, factor: float) -> Any:
                scaled = {**dict(enumerate(tensors)), place: tensors[place] * factor}
                args, kwargs = replace_at((call.args, call.kwargs), scaled)
                return call.func(*args, **kwargs)

            for place in places:
                complaint = f"{call.address} is declared a GEMM, but is not linear in its inputs."
                assert_close(result(place, 1) + result(place, -1), 2 * result(place, 0), complaint, 1e-3)
            left, right = (tensors[place] for place in places)
            out = result(places[0], 1)
            pairs = ((axes.forward, left, right), (axes.left_grad, out, right), (axes.right_grad, left, out))
            for (first, second), a, b in pairs:
                exist = all(0 <= axis < t.ndim for t, summed in ((a, first), (b, second)) for axis in summed)
                assert exist, f"{axes} names axes that the tensors of {call.address} do not have."
            return True

        self._each_call(check)
