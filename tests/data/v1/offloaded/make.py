"""How the first release wrote the files beside this one. Never run it again."""

import pickle
from pathlib import Path

import torch
from torch import nn

import optap


def model():
    """Gives ``[relu(a + 2b + 1), relu(a - b)]``, summed with the weights 3 and 5."""
    layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1, bias=False)).eval()
    weights = {"0.weight": [[1.0, 2.0], [1.0, -1.0]], "0.bias": [1.0, 0.0], "2.weight": [[3.0, 5.0]]}
    layers.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return layers


OPTIONS = {
    "dynamic": {"backend": "eager", "timeout": 60, "cache": "/nonexistent/optap"},
    "bucket": {"backend": "eager", "strategy": "bucket", "strategy_options": {"sizes": [2, 4]}},
    "pad": {"backend": "eager", "backend_options": {"dynamic_shapes": False}, "max_batch": 4},
    "strict": {
        "backend": "eager",
        "strategy": "strict",
        "max_batch": 4,
        "output_shapes": {0: (4, 1)},
        "batch_from": "input",
        "batch_axes": {"input": 0},
        "seq_axes": None,
        "offline": "2.*",
        "adjust_offset": True,
        "probe": False,
    },
    "submodule": {"backend": "eager", "submodule": "0"},
    "onnxruntime": {"backend": "onnxruntime", "backend_options": {"providers": "CPUExecutionProvider"}},
    "openvino": {"backend": "openvino"},
}

if __name__ == "__main__":
    here = Path(__file__).parent
    for name, options in OPTIONS.items():
        whole = model()
        fast = optap.offload(whole, torch.ones(2, 2), **{"cache": False, **options})
        stored = whole if "submodule" in options else fast
        (here / f"{name}.pkl").write_bytes(pickle.dumps(stored))
        torch.save(stored, here / f"{name}.pt")
    optap.offload(model(), torch.ones(2, 2), backend="onnxruntime", cache=here / "cache")
