"""Which arguments of torch's operators can be an activation or a weight."""

from collections.abc import Iterator

from optap.tracing import OperatorRule

# Biases, running statistics, masks, indices and tensors that only lend a shape or a dtype have no role.
_INPUTS: dict[str, dict[str, int]] = {
    "layer_norm rms_norm group_norm": {"input": 0, "weight": 2},
    "batch_norm instance_norm": {"input": 0, "weight": 3},
    "embedding embedding_bag prelu": {"input": 0, "weight": 1},
    "bilinear": {"input1": 0, "input2": 1, "weight": 2},
    "addmv addr addbmm": {"mat": 1, "vec": 2},
    # The weights come third, or fourth after a packed sequence's batch sizes.
    "lstm gru rnn_tanh rnn_relu": {"input": 0, "params": 2, "packed_params": 3},
    "where": {"input": 1, "other": 2},
    "setitem": {"self": 0, "value": 2},
    "index_copy index_copy_ index_add index_add_": {"input": 0, "source": 3},
    "scatter scatter_ scatter_add scatter_add_": {"input": 0, "src": 3},
    "cross_entropy nll_loss": {"input": 0, "target": 1},
    "to type_as view_as reshape_as expand_as getitem gather index_select take_along_dim": {"input": 0},
    "masked_fill masked_fill_ masked_select repeat_interleave": {"input": 0},
    "empty_like zeros_like ones_like full_like rand_like randn_like": {},
    "new_empty new_zeros new_ones new_full new_tensor": {},
}
_CASTS = "to type type_as float double half bfloat16 cpu cuda contiguous clone detach data"
_VIEWS = "t T mT transpose permute movedim view view_as reshape flatten unflatten squeeze unsqueeze expand"


def rules() -> Iterator[OperatorRule]:
    """Which arguments are activations and weights, and which operators only cast or view a weight."""
    for names, inputs in _INPUTS.items():
        yield from (OperatorRule(name, inputs=inputs) for name in names.split())
    yield from (OperatorRule(name, keeps_weight=True) for name in f"{_CASTS} {_VIEWS}".split())
