"""The values of a record of ``record``: one update of the weights, and the passes that led to it."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import attrs
import cattrs
from cattrs.gen import make_dict_unstructure_fn

from optap_plugins.features.record.sketch import Sketch

VERSION = 1
Origin: TypeAlias = Literal["op", "data", "buffer", "unseen"]
Live: TypeAlias = tuple[float, float, float]
"""Of a result's rows whose gradient is not zero, and so are no padding: the number of elements, the sum of
the rows' products with the weights of the columns, and the sum of squares."""


@attrs.define(kw_only=True, eq=False)
class Node:
    """An operator call in all micro-batches and on all ranks, or a tensor that no recorded call has made."""

    address: str
    """For a tensor, a name."""
    origin: Origin = "op"
    model: str | None = None
    visit: int = 0
    """How many calls with this address came before it, since the last backward pass."""
    source: str | None = None
    """``file:line``. As stored, the file is a place in `Update.files`."""
    inputs: list[tuple[int, int]] = attrs.Factory(list)
    """For each, a place in `Update.nodes` and which of its results; or -1 and a place in `weights`."""
    weights: list[str] = attrs.Factory(list)
    options: dict[str, Any] = attrs.Factory(dict)
    """The arguments that are plain numbers and words, by keyword or position."""
    calls: int = 1
    dtype: str = ""
    """Of its first result."""
    width: int = 0
    """The length of that result's last axis, if it has two or more."""
    results: dict[int, Sketch] = attrs.Factory(dict)
    """A call that only casts or reshapes has none."""
    gradients: dict[int, Sketch] = attrs.Factory(dict)
    live: dict[int, Live] = attrs.Factory(dict)
    draws: int = 0
    """If it drew random numbers, a hash of the generator's state and of the shape."""
    function: str | None = None
    """The ``autograd.Function`` that returns its result, or one of its inputs."""

    @property
    def op(self) -> str:
        return self.address.split("/")[1] if self.origin == "op" else ""


@attrs.define(kw_only=True, eq=False)
class Copies:
    """The sketch of one of a parameter's tensors. It counts once, however many ranks hold it."""

    mean: Sketch
    versions: int = 1
    """How many different values the ranks hold in the same place."""
    spread: float = 0.0
    """The largest distance between two of those."""
    odd_ranks: list[int] = attrs.Factory(list)
    """The first few of those that differ from the majority, if there is one."""


@attrs.define(kw_only=True, eq=False)
class Parameter:
    """One parameter as an optimizer is about to step."""

    name: str
    model: str | None = None
    aliases: list[str] = attrs.Factory(list)
    """The further names of a tied weight."""
    group: int | None = None
    """A place in `Update.groups`. None if no optimizer stepped it."""
    tensors: dict[str, Copies] = attrs.Factory(dict)
    """``value``, ``grad``, ``update``, and ``signs``: the signs of a sample of the gradient."""


@attrs.define(kw_only=True, eq=False)
class Update:
    """A step has one of these, or several if it has more backward passes after an optimizer's step."""

    version: int
    is_full: bool
    """Else it has only the arguments of the models, the loss, the groups and one parameter's value."""
    number: int = 0
    """Its place in the step."""
    ranks: int = 1
    backwards: int = 0
    """The backward passes of one rank."""
    loss: float | None = None
    """Summed over the backward passes, averaged over the ranks, and without the loss scale."""
    loss_scale: float | None = None
    scale_drops: bool = False
    """The loss scale is lower by the end of the step, as after an overflow."""
    clipping: tuple[float, float] | None = None
    """The least and the largest factor by which a rank's ``clip_grad_norm_`` has scaled the gradients."""
    draws: int = 0
    """Without operators: if random numbers were drawn in a forward pass, a hash of the generators' states."""
    groups: list[dict[str, Any]] = attrs.Factory(list)
    """The options of the optimizers' groups, with the ``optimizer``, its ``line`` and the ``state_step``."""
    nodes: list[Node] = attrs.Factory(list)
    """Each comes after its inputs."""
    parameters: list[Parameter] = attrs.Factory(list)
    files: list[str] = attrs.Factory(list)
    settings: dict[str, Any] = attrs.Factory(dict)


_converter = cattrs.Converter(detailed_validation=False)
_converter.register_unstructure_hook(Sketch, Sketch.to_dict)
_converter.register_structure_hook(Sketch, lambda stored, _: Sketch.from_dict(stored))
# JSON's keys are text, and a record in memory must equal the stored one.
_converter.register_unstructure_hook_func(
    lambda kind: getattr(kind, "__origin__", None) is dict and get_args(kind)[0] is int,
    lambda by_index: {str(index): _converter.unstructure(it) for index, it in by_index.items()},
)
_converter.register_unstructure_hook_factory(
    lambda kind: kind in (Node, Copies, Parameter, Update),
    lambda kind: make_dict_unstructure_fn(kind, _converter, _cattrs_omit_if_default=True),
)


def to_values(update: Update) -> dict[str, Any]:
    files: dict[str, int] = {}

    def shortened(node: Node) -> Node:
        if node.source is None:
            return node
        file, _, line = node.source.rpartition(":")
        return attrs.evolve(node, source=f"{files.setdefault(file, len(files))}:{line}")

    nodes = [shortened(node) for node in update.nodes]
    values: dict[str, Any] = _converter.unstructure(attrs.evolve(update, nodes=nodes, files=list(files)))
    return values


def from_values(values: Mapping[str, Any]) -> Update:
    """It raises ValueError, TypeError, LookupError or AttributeError for values of another form."""
    update = _converter.structure(values, Update)
    for place, node in enumerate(update.nodes):
        if node.source is not None:
            file, _, line = node.source.partition(":")
            node.source = f"{update.files[int(file)]}:{line}"
        is_wired = all(0 <= at < place or (at == -1 and 0 <= n < len(node.weights)) for at, n in node.inputs)
        if not is_wired or node.calls < 1 or (node.origin == "op" and node.address.count("/") != 2):
            raise ValueError(f"the call {node.address!r} is malformed")
    if update.ranks < 1 or any(
        not 0 <= (one.group or 0) < len(update.groups) + (one.group is None) for one in update.parameters
    ):
        raise ValueError("the ranks or a parameter's group are out of range")
    return update
