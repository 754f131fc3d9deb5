"""Snapshots of tensors: in memory up to a budget, and in safetensors files beyond it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

import optap


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements can be copied and compared."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


class Store:
    def __init__(self, folder: Path, budget: float) -> None:
        self.folder = folder
        self.files: list[str] = []
        self._budget = budget
        self._size = 0
        self._snapshots: dict[int, torch.Tensor] = {}
        self._lent: dict[int, torch.Tensor] = {}
        self._spilled: dict[int, tuple[Path, dict[str, Any]]] = {}

    def put(self, number: int, tensor: torch.Tensor) -> None:
        """Keep a copy of `tensor` as it is now."""
        if not is_plain(tensor):
            self._lent[number] = tensor
            return
        self._snapshots[number] = tensor.detach().clone()
        self._size += tensor.nbytes
        if self._size > self._budget:
            self.spill()

    def lend(self, number: int, tensor: torch.Tensor) -> None:
        """Refer to a tensor that lives on unchanged, such as a weight."""
        self._lent[number] = tensor

    def __contains__(self, number: int) -> bool:
        return number in self._snapshots or number in self._lent or number in self._spilled

    def is_comparable(self, number: int) -> bool:
        return is_plain(self._lent[number]) if number in self._lent else number in self

    def get(self, number: int) -> torch.Tensor:
        """The tensor itself, not to be written to. One that was spilled is on the host."""
        if number in self._snapshots:
            return self._snapshots[number]
        if number in self._lent:
            return self._lent[number].detach()
        path, layout = self._spilled[number]
        with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
            tensor: torch.Tensor = file.get_tensor(str(number)).clone()  # the clone lets go of the file
        if layout.get("complex"):
            tensor = torch.view_as_complex(tensor)
        order = layout.get("order")
        return tensor.permute([order.index(axis) for axis in range(len(order))]) if order else tensor

    def spill(self) -> None:
        """Move all snapshots to a new file."""
        if not self._snapshots:
            return
        tensors, layouts = {}, {}
        for number, tensor in self._snapshots.items():
            # The order of the axes in memory decides which kernel runs, and so how it rounds.
            order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
            layout: dict[str, Any] = {} if tensor.is_contiguous() else {"order": order}
            packed = (tensor.permute(order) if layout else tensor).contiguous().cpu()
            if packed.is_complex():
                packed, layout["complex"] = torch.view_as_real(packed.resolve_conj()), True
            tensors[str(number)], layouts[str(number)] = packed, layout
        path = self.folder / f"{len(self.files):05}.safetensors"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file(tensors, path, {"layouts": json.dumps(layouts)})
        except (OSError, safetensors.SafetensorError) as error:
            raise optap.OptapError(
                f"{path} cannot be written: {error}. Make room, or use a smaller example. "
                "TMPDIR chooses where a comparison spills to."
            ) from error
        self._spilled |= {int(number): (path, layout) for number, layout in layouts.items()}
        self.files.append(path.name)
        self._snapshots, self._size = {}, 0

    def adopt(self, names: Iterable[str]) -> None:
        """Take on the files that another store has spilled to this folder."""
        for name in names:
            path = self.folder / Path(name).name
            with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
                layouts = json.loads(file.metadata()["layouts"])
            self._spilled |= {int(number): (path, layout) for number, layout in layouts.items()}
