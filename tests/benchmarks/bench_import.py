"""What ``import optap`` and plugin discovery add to ``import torch``."""

import subprocess
import sys

from timing import show

CODE = """
import time, torch
start = time.perf_counter()
import optap
optap.plugins.names("feature")
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    times = [float(subprocess.check_output([sys.executable, "-c", CODE], cwd="/")) for _ in range(5)]
    show("import optap and discovery, after import torch", min(times), at_most=0.3, unit=" s")
