"""How run/ was made: a job of two ranks that meets a full disk and an error, is resumed, and hangs."""

import contextlib
import multiprocessing
import os
import resource
import signal
import socket
import time

import torch
import torch.distributed as dist

import optap

with socket.create_server(("127.0.0.1", 0)) as listener:
    PORT = listener.getsockname()[1]
CONFIG = {"features": [{"use": "stats", "stats": ["max"], "tensors": ["activation"]}]}


def work(rank):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{PORT}", rank=rank, world_size=2)
    model = torch.nn.Linear(1, 1)
    with contextlib.suppress(KeyError), optap.attach(model, CONFIG, out="run") as tap:
        for step in range(4):
            model(torch.tensor([10.0 * step + rank]))
            if step == 3:
                raise KeyError
            if (rank, step) == (0, 1):
                resource.setrlimit(resource.RLIMIT_FSIZE, (150, resource.RLIM_INFINITY))
            tap.step()
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    tap = optap.attach(model, CONFIG, out="run", resume=True)
    for step in (3, 4):
        if (rank, step) == (1, 4):
            time.sleep(15)
            break
        model(torch.tensor([10.0 * step + rank]))
        tap.step()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    for rank in range(2):
        multiprocessing.Process(target=work, args=[rank]).start()
