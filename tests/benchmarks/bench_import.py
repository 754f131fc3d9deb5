"""What ``import optap`` and plugin discovery add to ``import torch``."""

import subprocess
import sys

from timing import show

CODE = """
import time, torch
start = time.process_time()
import optap
optap.plugins.names("feature")
print(time.process_time() - start)
"""

if __name__ == "__main__":
    times = [float(subprocess.check_output([sys.executable, "-c", CODE], cwd="/")) for _ in range(5)]
    show("import optap and discovery, after import torch", times, at_most=0.3, unit=" s")
