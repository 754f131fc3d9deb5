"""``nn.DataParallel`` over any devices, such as the CPU twice, where torch's own needs several GPUs."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch import nn

from optap.tracing import map_tensors

_replicating = importlib.import_module("torch.nn.parallel.replicate")


def over(*devices):
    """A subclass whose replicas are made by torch's own ``replicate``, and run in a thread each."""

    def broadcast(tensors, _, detach=False):
        with torch.set_grad_enabled(not detach):
            return [
                [_Copy.apply(it, device, place) for it in tensors] for place, device in enumerate(devices)
            ]

    def share(arguments, place):
        return map_tensors(
            arguments, lambda x: (x.chunk(len(devices))[place] if x.dim() else x).to(devices[place])
        )

    def forward(self, *args, **kwargs):
        with (
            mock.patch.object(_replicating, "_broadcast_coalesced_reshape", broadcast),
            mock.patch.object(_replicating, "_get_device_index", lambda index, optional: index),
        ):
            replicas = _replicating.replicate(self.module, range(len(devices)), not torch.is_grad_enabled())
        shares = [share((args, kwargs), place) for place in range(len(devices))]

        with_gradients = torch.is_grad_enabled()

        def run(replica, arguments):
            torch.set_grad_enabled(with_gradients)
            return replica(*arguments[0], **arguments[1])

        with ThreadPoolExecutor(len(devices)) as threads:
            return _gather(list(threads.map(run, replicas, shares)), devices[0])

    def init(self, module, **_):
        nn.Module.__init__(self)
        self.module = module

    members = {"__module__": nn.DataParallel.__module__, "__init__": init, "forward": forward}
    return type("DataParallel", (nn.DataParallel,), members)


class _Copy(torch.autograd.Function):
    """As torch's broadcast: the copy is no leaf, and lies somewhere in a larger buffer."""

    @staticmethod
    def forward(ctx, tensor, device, offset):
        ctx.device = tensor.device
        return (
            torch.cat([tensor.new_zeros(offset), tensor.flatten()])
            .to(device)[offset:]
            .view_as(tensor)
            .detach()
        )

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.device), None, None


def _gather(outputs, device):
    if isinstance(outputs[0], torch.Tensor):
        return torch.cat([torch.atleast_1d(output).to(device) for output in outputs])
    return type(outputs[0])(**{key: _gather([it[key] for it in outputs], device) for key in outputs[0]})
