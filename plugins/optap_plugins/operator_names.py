"""The names of the operators that compute nothing: they cast, reshape or pick elements."""

CASTS = frozenset(
    "to type type_as float double half bfloat16 cpu cuda contiguous clone detach data".split()  # noqa: SIM905
)
RESHAPES = frozenset(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as".split()  # noqa: SIM905
)
MOVES = RESHAPES | frozenset(
    """
    t T mT transpose permute movedim getitem narrow select split split_with_sizes tensor_split chunk unbind
    repeat repeat_interleave flip roll embedding index_select gather
    """.split()  # noqa: SIM905
)
