"""Run scenarios in real gloo processes on loopback, and hand what each rank returns to the tests.

Starting torch takes seconds, so all scenarios of a test file run in one go: one process imports the file
and forks the ranks.
"""

import contextlib
import datetime
import functools
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import attrs
import pytest
import torch
import torch.distributed as dist

import optap

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
_scenarios = defaultdict(list)


@attrs.frozen
class Rank:
    """What a scenario is given."""

    rank: int
    size: int
    folder: Path
    """The same on all ranks, and not there yet."""

    def share(self, batch):
        return batch.chunk(self.size)[self.rank]


@attrs.frozen
class Job:
    """What a test is given."""

    results: list
    warnings: list[list[str]]
    folder: Path

    @property
    def size(self):
        return len(self.results)

    @property
    def records(self):
        return list(optap.features.RunFolder(self.folder).records())


def on_ranks(*sizes, over=(None,)):
    """Make ``scenario(rank)``, or ``scenario(rank, case)`` for each of `over`, a fixture that gives a Job."""

    def decorate(scenario):
        file = scenario.__code__.co_filename
        runs = {
            "-".join(map(str, [size] if case is None else [size, case])): (size, case)
            for size in sizes
            for case in over
        }
        _scenarios[file] += [(f"{scenario.__name__}-{name}", scenario, *run) for name, run in runs.items()]

        @pytest.fixture(name=scenario.__name__, params=list(runs))
        def fixture(request, tmp_path_factory):
            root, output = _launch(file, tmp_path_factory.getbasetemp())
            name = f"{scenario.__name__}-{request.param}"
            paths = [root / f"{name}.{rank}" for rank in range(runs[request.param][0])]
            reports = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
            if failures := [failure for _, _, failure in reports if failure]:
                pytest.fail("\n".join(failures), pytrace=False)
            assert len(reports) == len(paths), f"{name} did not finish:\n{output}"
            return Job([report[0] for report in reports], [report[1] for report in reports], root / name)

        return fixture

    return decorate


def run(command, *, timeout, env=(), **options):
    """The status and output of a command, of which no process is left afterwards."""
    process = subprocess.Popen(
        command,
        env={**os.environ, **LOOPBACK, **dict(env)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun passes this on to its workers
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output = f"{process.communicate()[0]}\nStopped after {timeout} s."
    return process.returncode, output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@functools.cache
def _launch(file, base):
    root = Path(tempfile.mkdtemp(prefix="ranks", dir=base))
    code = "import sys, ranks; ranks.main(*sys.argv[1:])"
    return root, run([sys.executable, "-c", code, file, root], timeout=400, cwd=Path(__file__).parent)[1]


def main(file, root):
    sys.path.append(str(Path(file).parent))
    importlib.import_module(Path(file).stem)  # by name, so that its partials can be pickled
    for size in sorted({size for _, _, size, _ in _scenarios[file]}):
        children = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(size):
                if not (child := os.fork()):
                    try:
                        _serve(
                            [s for s in _scenarios[file] if s[2] == size], rank, size, listener, Path(root)
                        )
                    except BaseException:
                        traceback.print_exc()
                    os._exit(0)
                children.append(child)
        for child in children:
            os.waitpid(child, 0)


def _serve(scenarios, rank, size, listener, root):
    timeout = datetime.timedelta(seconds=90)
    port = listener.getsockname()[1]
    host = {"master_listen_fd": listener.detach()} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, timeout, **host)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    for name, scenario, _, case in scenarios:
        torch.manual_seed(0)
        os.environ["OPTAP_RANK_TIMEOUT"] = "180"  # a busy machine must not look like an absent rank
        result = failure = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", optap.OptapWarning)
            try:
                result = scenario(Rank(rank, size, root / name), *([] if case is None else [case]))
            except Exception:
                failure = f"Rank {rank}: {traceback.format_exc()}"
        said = [str(warning.message) for warning in caught if warning.category is optap.OptapWarning]
        (root / f"{name}.{rank}").write_bytes(pickle.dumps((result, said, failure)))
        dist.barrier()
