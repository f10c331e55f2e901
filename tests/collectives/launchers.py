"""Running a program as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

LAUNCHERS = {
    "python": (1, []),
    "torchrun": (2, [sys.executable, "-mtorch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]),
    "mpirun": (3, ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"]),
}


def run_python(source, launcher=()):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "PET_LOCAL_ADDR": "127.0.0.1"}
    result = subprocess.run(
        [*launcher, sys.executable, "-c", source], env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
