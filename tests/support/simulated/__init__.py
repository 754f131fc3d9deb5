"""A simulated accelerator, ``sim:0``, for machines without a GPU. Tests get it as the `sim` fixture.

It is a PrivateUse1 backend written in Python. Its tensors are plain `torch.Tensor` objects whose storage is
host memory under the device's label, and its kernels are the CPU's. So views, version counters, autograd's
device thread, autocast and ``torch.accelerator`` are torch's own.

As on CUDA, it refuses CPU tensors beside its own and ``.numpy()``, has its own random generator, follows
torch's TF32 switches, and captures graphs. It has no second device, no streams, no sparse or nested
tensors, and none of the kernels that only CUDA has, such as its fused attention and LSTM.

Importing it changes torch for the rest of the process, and must come before the first backward pass. That is
why it takes a run of its own: ``pytest --sim``.
"""

from simulated import backend
from simulated.graphs import capture
from simulated.state import DEVICE, Activity, count, settings

__all__ = ["DEVICE", "Activity", "capture", "count", "settings"]

backend.install()
