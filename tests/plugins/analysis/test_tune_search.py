"""The search of tune on made-up harms, where the estimates can be as wrong as one likes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from optap_plugins.analysis.tuning.search import FormatOption, MoveOrder, Search


def solve(estimates, measure, budget, prune_runs=24):
    """The operators kept, and the number of runs."""
    runs = []

    def counted(choice):
        runs.append(choice)
        return measure({name for name, level in choice.items() if level is not None})

    order = MoveOrder(
        {name: [FormatOption(0, 0, harm), FormatOption(None, 1, 0)] for name, harm in estimates.items()}
    )
    search = Search(counted, float, budget, predicts=True, prune_runs=prune_runs)
    choice = order.choice(search.prune(order, search.shortest(order)))
    return {name for name, level in choice.items() if level is None}, len(runs)


def adding(harms):
    return lambda rounded: sum(harms[name] for name in rounded)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=1, max_size=10),
    st.integers(0, 300),
)
def test_whatever_the_estimates_the_budget_holds_and_no_kept_operator_is_needless(pairs, budget):
    estimates, truth = (dict(enumerate(column)) for column in zip(*pairs, strict=True))
    kept, _ = solve(estimates, adding(truth), budget)
    harm = adding(truth)(truth.keys() - kept)
    assert harm <= budget and all(harm + truth[name] > budget for name in kept)


def test_a_culprit_at_the_end_of_a_long_ranking_takes_few_runs():
    estimates = {n: 1 / (n + 1) for n in range(200)}
    kept, runs = solve(estimates, lambda rounded: 10.0 * (190 in rounded), budget=1)
    assert kept == {190} and runs < 50


def test_pruning_keeps_to_its_runs():
    harms = dict.fromkeys(range(100), 1)
    searching = solve(harms, adding(harms), 30, prune_runs=0)[1]
    assert solve(harms, adding(harms), 30, prune_runs=5) == (set(range(70)), searching + 5)


def test_an_operator_stays_if_its_error_only_cancels_anothers():
    harms = {"a": 10, "b": 5, "c": 4, "d": 1}
    kept, _ = solve(harms, lambda rounded: adding(harms)(rounded) - 4.5 * ({"b", "d"} <= rounded), budget=2)
    assert kept == {"a", "b", "c"}


def test_a_format_that_gains_little_for_its_bits_is_stepped_over():
    options = [
        FormatOption(0, 4, 100),
        FormatOption(1, 6, 99),
        FormatOption(2, 8, 1),
        FormatOption(3, 8, 5),
        FormatOption(None, 32, 0),
    ]
    assert [move.after.level for move in MoveOrder({"a": options}).moves] == [2, None]
