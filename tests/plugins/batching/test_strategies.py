import pytest
import torch

import optap
from offloading import BACKENDS, Spy, mlp, same


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("strategy", ["dynamic", "bucket", "pad"])
@pytest.mark.parametrize("dynamic_shapes", [True, False])
def test_every_size_gives_the_eager_result(backend, strategy, dynamic_shapes):
    model = mlp()
    options = {"backend": backend, "backend_options": {"dynamic_shapes": dynamic_shapes}, "max_batch": 4}
    if strategy == "dynamic" and not dynamic_shapes:
        with pytest.raises(optap.ConfigError, match="needs dynamic shapes.*Use 'pad'"):
            optap.offload(model, torch.randn(1, 4), strategy=strategy, **options)
        return
    fast = optap.offload(model, torch.randn(1, 4), strategy=strategy, **options)
    for rows in (0, 1, 3, 4, 5, 9):
        same(fast(x := torch.randn(rows, 4)), model(x))


@pytest.mark.parametrize(
    ("strategy", "options", "expected"),
    [
        ("dynamic", {}, [1, 3, 6, 6, 6, 1]),
        ("pad", {}, [6, 6, 6, 6, 6, 6]),
        ("bucket", {}, [1, 4, 6, 6, 6, 1]),
        ("bucket", {"sizes": [3, 2]}, [2, 3, 6, 6, 6, 2]),
    ],
)
def test_a_strategy_runs_the_sizes_that_it_promises(strategy, options, expected):
    spy = Spy()
    fast = optap.offload(
        mlp(), torch.ones(2, 4), backend=spy, strategy=strategy, strategy_options=options, max_batch=6
    )
    for rows in (0, 1, 3, 6, 13):
        fast(torch.ones(rows, 4))
    assert spy.sizes == expected


def test_strict_neither_pads_nor_splits():
    spy = Spy()
    fast = optap.offload(mlp(), torch.ones(4, 4), backend=spy, strategy="strict")
    assert [len(fast(torch.ones(rows, 4))) for rows in (0, 1, 4)] == [0, 1, 4]
    assert spy.sizes == [1, 4]
    with pytest.raises(optap.OptapError, match="5 is above max_batch=4"):
        fast(torch.ones(5, 4))


def test_the_default_is_dynamic_where_the_backend_can():
    assert optap.offload(mlp(), torch.ones(3, 4), backend=Spy()).strategy == "dynamic"
    static = Spy(dynamic_shapes=False)
    fast = optap.offload(mlp(), torch.ones(3, 4), backend=static)
    fast(torch.ones(7, 4))
    assert (fast.strategy, [graph.inputs[0].shape for graph in static.graphs]) == ("pad", [(3, 4)])


def test_buckets_pad_sequences_to_their_lengths():
    spy, options = Spy(), {"sizes": [2], "lengths": [4]}
    fast = optap.offload(
        mlp(), torch.ones(1, 3, 4), backend=spy, strategy="bucket", strategy_options=options, max_seq=9
    )
    assert [fast(torch.ones(1, length, 4)).shape for length in (3, 5)] == [(1, 3, 3), (1, 5, 3)]
    assert [inputs[0].shape for inputs, _ in spy.runs] == [(2, 4, 4), (2, 9, 4)]


def test_a_plugins_strategy_is_used_and_checked(register):
    class Even:
        needs_dynamic_shapes = True

        def split(self, batch, max_batch):
            return [(min(batch, 6), batch + batch % 2)]

    register("batch_strategies", even=Even)
    spy, model = Spy(), mlp()
    fast = optap.offload(model, torch.ones(2, 4), backend=spy, strategy="even")
    same(fast(x := torch.randn(3, 4)), model(x))
    assert spy.sizes == [4]
    with pytest.raises(optap.PluginError, match=r"plans \[\(6, 8\)\] for a batch of 7"):
        fast(torch.ones(7, 4))


@pytest.mark.parametrize("sizes", [[], [0], [2, -1]])
def test_bad_buckets_are_refused(sizes):
    with pytest.raises(optap.ConfigError, match="positive integers"):
        optap.plugins.create("batch_strategy", "bucket", sizes=sizes)
