"""Run ``optap record`` on a script, in forked processes that need not import torch again."""

import gc
import os
import runpy
import signal
import socket
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch._dynamo  # An optimizer imports it, which takes seconds: do that once, before the forks.

import optap_plugins.cli.record
import optap_plugins.distributed.reducer
import optap_plugins.features.record.feature  # noqa: F401
from optap._cli import main


def record(folder, script, *words, options=(), ranks=1):
    """Record into `folder`, on gloo ranks as torchrun would start them. Returns what rank 0 has printed."""
    command = ["record", "-o", str(folder), *options, str(script), *words]
    return _on_ranks(Path(f"{folder}.log"), ranks, lambda: main(command))


def run_plainly(log, script, *words):
    def run():
        sys.argv = [str(script), *words]
        runpy.run_path(str(script), run_name="__main__")

    return _on_ranks(log, 1, run)


def _on_ranks(log, ranks, function):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    sys.stdout.flush()
    children = []
    for rank in range(ranks):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other tests' threads
            children.append(os.fork())
        if not children[-1]:
            _be_rank(log, rank, ranks, port, function)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    errors = "".join(Path(f"{log}.{rank}.2").read_text() for rank in range(ranks))
    assert not any(statuses), errors
    assert "OptapWarning" not in errors, errors
    return Path(f"{log}.0.1").read_text()


def _be_rank(log, rank, ranks, port, function):
    status = 1
    try:
        gc.freeze()  # hides the parent's models and optimizers
        signal.alarm(300)  # a rank whose peer has failed would wait for half an hour
        torch.set_num_threads(1)
        warnings.resetwarnings()
        if ranks > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OPTAP_RANK_TIMEOUT="180")
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(f"{log}.{rank}.{descriptor}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w", buffering=1))
        warnings.showwarning = lambda *args, **_: sys.stderr.write(warnings.formatwarning(*args[:4]))
        function()
        status = 0
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
