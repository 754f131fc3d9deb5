"""Which tensors of which operators can hold masks or integers, going by their names."""

import functools

from optap_plugins.features.nonfinite.operators import FILLS, MASK_USES, MOVES, SOFTMAXES, VIEWS

_INPUTS = ("activation", "other")
_ATTENTION = "scaled_dot_product_attention"  # its mask is none of the tensors that features get
# A mask can be in their inputs and in their results.
_PASS_MASKS = (VIEWS | MOVES | FILLS | MASK_USES | {"mul", "div", "neg", "dropout", "zeros_like"}) - SOFTMAXES
# A mask ends in these.
_TAKE_MASKS = (SOFTMAXES | {"exp", "sigmoid", "cross_entropy", "argmax", "eq", "ne", "lt", "gt"}) - {
    _ATTENTION
}
# By operator, the tensor that holds nothing but indices.
_INDICES = {
    **dict.fromkeys(["embedding", "embedding_bag", "one_hot", "bincount"], "activation"),
    **dict.fromkeys(["cross_entropy", "nll_loss", "gather", "index_select"], "other"),
    **dict.fromkeys(["argmax", "argmin", "argsort", "multinomial", "nonzero", "randint", "long"], "output"),
}
# Models compute positions, lengths and labels with these, and activations too.
_ON_EITHER = VIEWS | MOVES | FILLS | {"add", "sub", "mul", "cumsum", "sum", "arange", "clamp", "remainder"}
_ON_EITHER |= {"floor_divide", "min", "max", "eq", "ne", "lt", "le", "gt", "ge", "isin", "zeros_like"}


@functools.lru_cache(maxsize=4096)
def may_hold_mask(op: str, tensor: str) -> bool:
    """Whether masks pass through this tensor of this operator. In any other, an infinity is a fault."""
    op = op.removesuffix("_")
    if tensor == "output":
        return op in _PASS_MASKS or op == "log_softmax"
    return tensor in _INPUTS and (op in _PASS_MASKS or op in _TAKE_MASKS)


def makes_or_takes_mask(op: str, tensor: str) -> bool:
    """Whether this is the result of a fill or the input of a softmax, where -inf is there on purpose."""
    return op in FILLS if tensor == "output" else op in SOFTMAXES


def holds_indices(op: str, tensor: str) -> bool:
    return _INDICES.get(op.removesuffix("_")) == tensor


@functools.lru_cache(maxsize=4096)
def may_hold_integers(op: str, tensor: str) -> bool:
    is_forward = tensor in (*_INPUTS, "output")
    return holds_indices(op, tensor) or (is_forward and op.removesuffix("_") in _ON_EITHER)
