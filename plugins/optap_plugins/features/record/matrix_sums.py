"""The passes over a matrix that a sketch takes, in torch. A kernel for a `SketchJob` can replace them."""

import operator
import threading

import torch

_CHUNK = 1 << 19  # elements; on a CPU, the several passes over a chunk find it in the cache
_DEVICE_CHUNK = 1 << 26  # elsewhere, chunks only bound the size of temporary tensors
_CPU_PRECISION = operator.attrgetter("mkldnn.matmul.fp32_precision")
_scratch = threading.local()


def matrix_sums(
    matrix: torch.Tensor,
    rows: torch.Tensor,
    across: torch.Tensor,
    keys: torch.Tensor,
    *,
    projects: bool = True,
) -> dict[str, torch.Tensor]:
    """``columns`` is ``rows @ matrix``. Each row has one of ``norms``, ``hashes`` and ``products``.

    A hash is the sum of the row's bits times `keys`. The products are with `across`, if it `projects`.
    """
    dtype = rows.dtype
    length, width = matrix.shape
    height = max(1, (_CHUNK if matrix.is_cpu else _DEVICE_CHUNK) // width)
    columns = rows.new_zeros(2, width)
    # Unlike a product of matrices, one with a vector never uses TF32 or bfloat16. But it takes two passes.
    is_precise = matrix.is_cpu and _CPU_PRECISION(torch.backends) in ("none", "ieee")
    is_whole = length <= height
    chunks = [(matrix, rows)] if is_whole else zip(matrix.split(height), rows.split(height, 1), strict=True)
    is_ready = matrix.dtype is dtype and matrix.is_contiguous()
    norms, hashes, products = [], [], []
    room = None
    for piece, weights in chunks:
        chunk = piece if is_ready else piece.to(dtype).contiguous()
        # The simplest pass comes first, since it waits for the memory.
        norms.append(torch.linalg.vector_norm(chunk, dim=1))
        if is_precise:
            columns.addmm_(weights, chunk)
        else:
            for half in range(2):
                columns[half].addmv_(chunk.T, weights[half])
        if projects:
            products.append(torch.mv(chunk, across))
        bits = chunk.view(torch.int32)
        if dtype is torch.float64:
            bits = bits[:, ::2] + bits[:, 1::2]
        if room is None or room.shape != bits.shape:
            room = _room_for(bits)
        hashes.append(torch.mul(bits, keys, out=room).sum(1, dtype=torch.int32))
    found = {"columns": columns, "norms": _joined(norms), "hashes": _joined(hashes)}
    return found | {"products": _joined(products)} if projects else found


def _room_for(bits: torch.Tensor) -> torch.Tensor | None:
    """On a CPU, the page faults of a new temporary for each chunk can cost more than all the arithmetic."""
    if not bits.is_cpu or bits.numel() > _CHUNK:
        return None
    if not hasattr(_scratch, "room"):
        with torch.inference_mode(False):
            _scratch.room = torch.empty(_CHUNK, dtype=torch.int32, device="cpu")
    room: torch.Tensor = _scratch.room
    return room.as_strided(bits.shape, (bits.shape[1], 1))


def _joined(pieces: list[torch.Tensor]) -> torch.Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
