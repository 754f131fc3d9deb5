"""The built-in checks pass `CheckSuite`, and faulty ones fail it."""

import pytest
import torch

from optap_plugins import testing
from optap_plugins.features import CHECKS

for _name in CHECKS:
    globals()[f"Test_{_name}"] = type(f"Test_{_name}", (testing.CheckSuite,), {"name": _name})


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
@pytest.mark.parametrize(
    ("method", "test", "message"),
    [
        (lambda *_: torch.rand(1), "test_it_changes_no_bit", "draws a random number"),
        (lambda *_: 1 / 0, "test_it_runs_and_finds_nothing_in_a_healthy_run", "ZeroDivisionError"),
        (lambda _, context: context.report("Oh."), "test_it_runs_and_finds_nothing_in_a_healthy_run", "Oh."),
        (lambda *_: None, "test_it_says_what_it_needs", "needs"),
    ],
)
def test_a_faulty_check_fails(register, method, test, message):
    register("checks", faulty=type("Faulty", (), {"end_step": method}))
    with pytest.raises(AssertionError, match=message):
        getattr(type("Suite", (testing.CheckSuite,), {"name": "faulty"})(), test)()
