"""Call the user's ``transform``, so that a quantizer finds its weights and an edit finds its nodes.

The graph has all inputs and nodes of the export, and an initializer for each weight. The products read their
transposed weights from further initializers, the views. A transform that leaves those alone gets them undone.
"""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from google.protobuf.message import Message

from optap.provisional import get_logger
from optap.runtime import Descriptor
from optap_plugins.backends import onnx_weights

Transformed: TypeAlias = tuple[onnx.ModelProto, dict[str, Descriptor]]
"""A model whose weights are inputs, and the data of those that are no longer the module's."""


def transformed(
    exported: onnx.ModelProto,
    weights: Mapping[str, Descriptor],
    transform: Callable[[Any], Any],
    inputs: Sequence[str],
) -> Transformed:
    """A transform that fails with the views, or has no use for them, is called once more without them.

    It may be looking for a product by way of its weight's ``Transpose``.
    """
    offer = _Offer(exported, weights, inputs, with_views=True)
    if not offer.views:
        return offer.taken_back(transform(offer.model))
    try:
        result = transform(offer.model)
    except Exception as error:
        get_logger("optap.runtime").info("calling transform without transposed weights", error=repr(error))
        offer = _Offer(exported, weights, inputs, with_views=False)
        result = transform(offer.model)  # if it fails again, the traceback has both errors
    else:
        if offer.views_are_untouched(result):
            offer = _Offer(exported, weights, inputs, with_views=False)
            result = transform(offer.model)
    return offer.taken_back(result)


class _Offer:
    """The model for one call of a transform, and what it was before that call."""

    def __init__(
        self,
        exported: onnx.ModelProto,
        weights: Mapping[str, Descriptor],
        inputs: Sequence[str],
        *,
        with_views: bool,
    ) -> None:
        self.model = copy.deepcopy(exported)
        self.views = onnx_weights.add_weights(self.model.graph, weights, with_views=with_views)
        self._weights, self._inputs, self._outputs = list(weights), inputs, len(exported.graph.output)
        self._stored, self._readers = _initializers(self.model), self._view_readers(self.model)

    def _view_readers(self, model: onnx.ModelProto) -> set[bytes]:
        return {_digest(it) for it in model.graph.node if not self.views.keys().isdisjoint(it.input)}

    def views_are_untouched(self, result: object) -> bool:
        """Whether they are as they were, and so are the nodes that read them and all other initializers."""
        model = self.model if result is None else result
        return (
            isinstance(model, onnx.ModelProto)
            and self._view_readers(model) == self._readers
            and _initializers(model).items() >= self._stored.items()
        )

    def taken_back(self, result: object) -> Transformed:
        model = onnx_weights.checked(self.model if result is None else result, self._inputs, self._outputs)
        graph, stored = model.graph, _initializers(model)
        kept = {name for name, digest in self._stored.items() if stored.get(name) == digest}
        read = {name for node in graph.node for name in node.input}
        made = {name for node in graph.node for name in node.output}
        # Then an edit of a weight, or of the nodes that transpose it, takes effect.
        if all(name in kept and name in read and value in made for name, value in self.views.items()):
            onnx_weights.redirect(graph, self.views)
        if self.views:
            onnx_weights.remove_unused(graph)
        own = onnx_weights.take_weights(model, {*self._weights, *self.views})
        return model, {name: it for name, it in own.items() if name in self.views or name not in kept}


def _initializers(model: onnx.ModelProto) -> dict[str, bytes]:
    return {it.name: _digest(it) for it in model.graph.initializer}


def _digest(message: Message) -> bytes:
    return hashlib.sha256(message.SerializeToString()).digest()
