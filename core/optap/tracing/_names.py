"""One name for each operator, however it is spelled, and the calls that are no operators."""

from collections.abc import Callable
from typing import Any

from optap import _torch
from optap.tracing._selectors import escape

_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_SPECIAL = "digamma erf erfc erfinv exp2 expm1 i0 log1p log_softmax logit logsumexp round sinc softmax xlogy"
# The operators for which Inductor has a random generator of its own.
_RANDOM = (
    "rand randn randint rand_like randn_like randint_like randperm bernoulli normal gumbel_softmax "
    "bernoulli_ uniform_ normal_ exponential_ cauchy_ geometric_ log_normal_ "
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
)
RANDOM = frozenset(_RANDOM.split())
_SYNONYMS = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"special_{name}": name for name in _SPECIAL.split()},
    **{f"linalg_{name}": name for name in ("matmul", "det", "slogdet", "matrix_power", "matrix_exp")},
    "_threshold": "threshold",
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "fix": "trunc",
    "ger": "outer",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "linalg_inv": "inverse",
    "moveaxis": "movedim",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "row_stack": "vstack",
    "rsub": "sub",
    "special_expit": "sigmoid",
    "special_gammaln": "lgamma",
    "subtract": "sub",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "true_divide": "div",
}
_NAMES = {
    **_SYNONYMS,
    **{f"{spelling}_": f"{name}_" for spelling, name in _SYNONYMS.items()},
    **{f"__{side}{word}__": name for word, name in _ARITHMETIC.items() for side in ("", "r")},
    **{f"__i{word}__": f"{name}_" for word, name in _ARITHMETIC.items()},
    **{f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")},
    "__getitem__": "getitem",
    "__setitem__": "setitem",
    "__invert__": "bitwise_not",
    "__pos__": "positive",
    "__reversed__": "flip",
}

_TENSOR_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})

_NO_OPERATORS = frozenset(
    """
    size dim ndimension numel nelement stride storage_offset element_size dim_order has_names get_device
    data_ptr const_data_ptr storage untyped_storage storage_type _typed_storage dense_dim sparse_dim _nnz
    qscheme q_scale q_zero_point q_per_channel_axis result_type promote_types can_cast device
    item tolist numpy equal allclose
    backward grad register_hook register_post_accumulate_grad_hook retain_grad requires_grad_
    record_stream share_memory_
    """.split()  # noqa: SIM905
)
_NO_OPERATOR_PREFIXES = (
    *("__", "is_", "_is_", "_has_", "sym_", "_assert", "_set_", "_enter_", "_exit_"),
    *("profiler::", "prim::"),
)

# These change a tensor's metadata and not its elements, so they cannot run on a copy.
_RESHAPING_IN_PLACE = frozenset(
    "as_strided_ detach_ rename_ resize_ resize_as_ set_ squeeze_ t_ transpose_ unsqueeze_".split()  # noqa: SIM905
)

# The modules in `_torch.BOOKKEEPING_MODULES` make these calls for their own purposes.
BOOKKEEPING = frozenset({"clone", "detach", "empty", "tensor", "view_as"})


def name_of(func: Callable[..., Any]) -> tuple[str, bool]:
    """The name of what reached the mode, and whether it is an operator."""
    if isinstance(func, _torch.OPERATOR_TYPES):
        name = _torch.operator_name(func).removeprefix("aten::")
    else:
        name = getattr(func, "__name__", type(func).__name__)
        if name == "__get__":
            descriptor = func.__self__  # type: ignore[attr-defined]
            name = getattr(getattr(descriptor, "fget", descriptor), "__name__", name)
            return name, name in _TENSOR_PROPERTIES
    name = escape(_NAMES.get(name, name))
    return name, name not in _NO_OPERATORS and not name.startswith(_NO_OPERATOR_PREFIXES)


def is_in_place(name: str) -> bool:
    """Whether an operator of this name writes to its first argument.

    Only torch's own names tell. A custom operator may write to any argument, whatever it is called.
    """
    return (name.endswith("_") and not name.startswith("_") and "::" not in name) or name == "setitem"


def reshapes_in_place(name: str) -> bool:
    return name in _RESHAPING_IN_PLACE
