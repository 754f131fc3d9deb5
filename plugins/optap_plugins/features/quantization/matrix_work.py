"""Count a model's matrix work, and find the weights in products that are no GEMM with a weight."""

import math
from collections.abc import Callable, Collection
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from optap.provisional import gemm_axes
from optap.tracing import Call, Run, tensors_in
from optap_plugins.features.quantization.parameter_names import ParameterNames
from optap_plugins.rules.einsum import einsum_axes, parse_equation
from optap_plugins.wording import listed

SKIPPED = "Weights are left unrounded"
"""How the warning begins."""

_ATTENTION = "scaled_dot_product_attention"
_OTHER_PRODUCTS = {
    *("addbmm", "addmv", "mv", "bilinear", "tensordot", "inner", "linalg_multi_dot", "chain_matmul"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("addmm_", "baddbmm_", "addbmm_", "addmv_", "convolution", "conv_tbc", "_scaled_mm", "scripted"),
}
_COLLECTIVES = ("c10d", "_c10d", "fsdp", "_dtensor")


@attrs.define
class Product:
    """An operator that multiplies matrices, over all its calls."""

    work: int
    """Multiply-adds."""
    hidden_weights: dict[str, None] = attrs.Factory(dict)
    """The parameters that it multiplies by, if it is no GEMM with a weight."""
    is_einsum_gemm: bool = False
    """Whether the rule set ``einsum`` would make it one."""
    out_of_reach: dict[str, None] = attrs.Factory(dict)
    """Those of `hidden_weights` that have no role in the call, so that no feature is given them."""

    def unrounded(self, *, is_taken: bool) -> dict[str, None]:
        return self.out_of_reach if is_taken else self.hidden_weights


@attrs.define
class MatrixWork:
    """The products of a model by address. `ProductCounter` fills it, for ``fake_quant`` and ``tune``."""

    products: dict[str, Product] = attrs.Factory(dict)

    def merge(self, other: "MatrixWork") -> None:
        for address, theirs in other.products.items():
            if (ours := self.products.setdefault(address, theirs)) is not theirs:
                ours.work += theirs.work
                ours.hidden_weights |= theirs.hidden_weights
                ours.out_of_reach |= theirs.out_of_reach

    def share(self, addresses: Collection[str]) -> float | None:
        """The part of all multiply-adds that these operators do; None if there are none."""
        # The products inside fused attention have addresses that end in attention.matmul/0.
        opened = {address.rpartition(".matmul/")[0] for address in list(addresses)}
        products = list(self.products.items())  # another thread may be running the model
        done = sum(
            product.work
            for address, product in products
            if address in addresses or address.rpartition("/")[0] in opened
        )
        total = sum(product.work for _, product in products)
        return done / total if total else None

    def skipped(self, rounded: Collection[str], is_selected: Callable[[str], bool]) -> list[str]:
        """The selected products with a weight that is not rounded, and would not be by default."""
        left = (at for at, one in list(self.products.items()) if one.unrounded(is_taken=at in rounded))
        return list(filter(is_selected, left))

    def warning(
        self,
        skipped: list[str],
        rounded: Collection[str],
        *,
        who: str = "fake_quant",
        of: str = "the model",
        switch: str = "`rules: [einsum]` to the config",
        takes_named: bool = True,
    ) -> str:
        """What to tell of the `skipped` products.

        `switch` is how `who` takes the rule set ``einsum``, and `takes_named` whether it rounds any operator
        that a selector names.
        """
        products = {address: self.products[address] for address in skipped}
        weights = [*{n: None for at, one in products.items() for n in one.unrounded(is_taken=at in rounded)}]
        sentences = [
            f"{SKIPPED}: {who} does not take {listed(weights, 3)} in {listed(skipped, 3)}.",
            f"That is {percent(self.share(skipped))} of the matrix work of {of}, and {who} covers "
            f"{percent(self.share(set(rounded).difference(skipped)))}.",
        ]
        if any(product.is_einsum_gemm for product in products.values()):
            sentences.append(f"To take such an einsum as a GEMM, add {switch}.")
        named = products if takes_named else {}
        if others := [at for at, one in named.items() if not (one.is_einsum_gemm or one.out_of_reach)]:
            sentences.append(f"To round {others[0]} and its like, select them by name as well as '*'.")
        if fused := [at for at, one in named.items() if one.out_of_reach]:
            sentences.append(f"Even if it is selected by name, at most one weight of {fused[0]} is rounded.")
        return " ".join([*sentences, "To leave them as they are without this warning, exclude them."])


def percent(share: float | None) -> str:
    """Whole per cents, of which 0 and 100 are exact."""
    if not share or share == 1:
        return f"{share or 0:.0%}"
    return "under 1%" if share < 0.005 else "over 99%" if share >= 0.995 else f"{share:.0%}"


class ProductCounter:
    """An ``around`` hook for every operator, which fills a `MatrixWork`. It reads shapes only."""

    def __init__(self, model: nn.Module) -> None:
        self.found = MatrixWork()
        self.names = ParameterNames(model)
        self._buffers = set(map(id, model.buffers()))
        # The tensors that do not depend on the input, with the weights that they are computed from.
        self._constants = WeakIdKeyDictionary()  # type: ignore[no-untyped-call,unused-ignore]
        self._last_pass: dict[tuple[str, int], tuple[int, int]] = {}

    def __call__(self, call: Call, run: Run) -> Any:
        result = run(in_place=True)
        key, now = (call.address, call.visit), (call.step, call.forward)
        if call.recomputing or any(tensor.is_nested for tensor in call.tensors):
            return result
        outputs, origins = tensors_in(result), [self._origin(call, tensor) for tensor in call.tensors]
        product = self._product(call, outputs[0]) if outputs else None
        if product is not None and self._last_pass.get(key) != now:  # several entries may share this hook
            self._last_pass[key] = now
            self.found.merge(MatrixWork({call.address: product}))
        # An expert that the data picks from a stack of matrices is still a weight.
        picks = call.op in ("getitem", "index_select") and origins[0] and call.tensors[0].dim() > 2
        known = origins[:1] if picks else origins
        is_new = product is not None or call.op == "embedding"
        for tensor in outputs:
            if None in known:
                self._constants.pop(tensor, None)
            elif not isinstance(tensor, nn.Parameter) and id(tensor) not in self._buffers:
                names = () if is_new else (name for origin in known for name in origin or ())
                self._constants[tensor] = tuple(dict.fromkeys(names))
        return result

    def _origin(self, call: Call, tensor: torch.Tensor) -> tuple[str, ...] | None:
        """The names of the matrices that `tensor` is made from, or None if it depends on the input."""
        if (parameter := call.parameter_of(tensor)) is not None:
            is_matrix = isinstance(parameter, nn.Parameter) and parameter.dim() > 1
            return (self.names.of(parameter) or "a parameter",) if is_matrix else ()
        return () if id(tensor) in self._buffers else self._constants.get(tensor)  # type: ignore[no-any-return,unused-ignore]

    def _product(self, call: Call, output: torch.Tensor) -> Product | None:
        op, factors = call.op, call.tensors
        inputs = call.inputs
        if op == _ATTENTION and len(inputs) == 2:
            query, key = inputs.values()
            return Product((query.numel() + output.numel()) * key.shape[-2])
        if (axes := gemm_axes(call, list(inputs.values()))) is not None:
            left, right = factors = list(inputs.values())
            work = output.numel() * math.prod(right.shape[axis] for axis in axes.forward[1])
            if op.startswith("conv_transpose"):
                work = left.numel() * math.prod(right.shape[1:])
            return Product(work, {} if "weight" in inputs else self._weights(call, factors))
        if op == "einsum" and call.args and isinstance(call.args[0], str):
            return self._einsum(call)
        if op not in _OTHER_PRODUCTS and ("::" not in op or op.startswith(_COLLECTIVES)):
            return None
        factors += call.owner.parameters() if op == "scripted" else []
        matrices = [tensor for tensor in factors if self._origin(call, tensor)]
        activation = next((one for one in factors if one.dim() and self._origin(call, one) is None), None)
        if not matrices or activation is None:
            return None
        # An estimate: each row of the input meets each element of the weights once.
        work = math.prod(activation.shape[:-1]) * sum(matrix.numel() for matrix in matrices)
        roleless = [one for one in matrices if all(one is not tensor for tensor in inputs.values())]
        return Product(work, self._weights(call, matrices), out_of_reach=self._weights(call, roleless))

    def _einsum(self, call: Call) -> Product | None:
        tensors = call.tensors
        dims = tuple(tensor.dim() for tensor in tensors)
        if len(tensors) < 2 or (parsed := parse_equation(call.args[0], dims)) is None:
            return None
        sizes: dict[str, int] = {}
        for labels, tensor in zip(parsed[0], tensors, strict=True):
            sizes |= {one: max(n, sizes.get(one, 0)) for one, n in zip(labels, tensor.shape, strict=True)}
        if sizes.keys() <= set(parsed[1]):  # it sums over nothing
            return None
        is_gemm = "weight" in call.inputs and einsum_axes(call.args[0], dims) is not None
        return Product(math.prod(sizes.values()), self._weights(call, tensors), is_gemm)

    def _weights(self, call: Call, factors: list[torch.Tensor]) -> dict[str, None]:
        return dict.fromkeys(name for tensor in factors for name in self._origin(call, tensor) or ())
