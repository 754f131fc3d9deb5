"""Load a model that ``tune`` has exported, and measure it, in a process that cannot import optap.

As a script it takes the file and a file of cases, and prints the errors. `errors_without_optap` runs it.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch


def error_of(outputs, references, metric, masks):
    """The mean KL or the relative error over all positions that are no padding."""
    new, old = (
        torch.cat(
            [
                (it if mask is None else it[mask.bool()]).flatten(0, -2)
                for it, mask in zip(each, masks, strict=True)
            ]
        ).double()
        for each in (outputs, references)
    )
    if metric == "kl":
        return float((old.softmax(-1) * (old.log_softmax(-1) - new.log_softmax(-1))).sum(-1).mean())
    return float((new - old).norm() / old.norm())


def measured(call, batches, references, metric):
    with torch.no_grad():
        outputs = [call(batch) for batch in batches]
    return error_of(outputs, references, metric, [batch.get("attention_mask") for batch in batches])


def onnx_call(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda batch: torch.from_numpy(session.run(None, {k: v.numpy() for k, v in batch.items()})[0])


def torchao_call(path, architecture, folder):
    """The architecture with random weights, and then the file's."""
    import torchao  # noqa: F401  # lets torch.load take its tensors
    import transformers

    model = getattr(transformers, architecture)(transformers.AutoConfig.from_pretrained(folder))
    model.load_state_dict(torch.load(path, weights_only=True), assign=True)
    return lambda batch: model.eval()(**batch)[0]


def errors_without_optap(path, model, sets, metric):
    """The exported file's error against `model`, a model of transformers, for each list of batches."""
    path = Path(path)
    with torch.no_grad():
        cases = [(batches, [model(**batch)[0] for batch in batches]) for batches in sets]
    torch.save((cases, metric, type(model).__name__), path.parent / "cases.pt")
    model.config.save_pretrained(path.parent)
    done = subprocess.run([sys.executable, __file__, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


if __name__ == "__main__":
    sys.modules.update(optap=None, optap_plugins=None, optap_torchao=None)
    file = Path(sys.argv[1])
    cases, metric, architecture = torch.load(file.parent / "cases.pt")
    call = onnx_call(file) if file.suffix == ".onnx" else torchao_call(file, architecture, file.parent)
    print(json.dumps([measured(call, batches, references, metric) for batches, references in cases]))
