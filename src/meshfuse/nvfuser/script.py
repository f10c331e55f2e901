"""`meshfuse nvfuser script.py`: run a script whose nvFuser imports get meshfuse."""

import argparse
import runpy
import sys
from pathlib import Path

from meshfuse.nvfuser.aliases import install


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, help="a Python file that imports nvfuser or nvfuser_direct")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def run(options: argparse.Namespace) -> int:
    if not options.script.is_file():
        print(f"meshfuse nvfuser: there is no file {options.script}", file=sys.stderr)
        return 2
    install()
    sys.argv = [str(options.script), *options.arguments]
    sys.path.insert(0, str(options.script.resolve().parent))  # as `python script.py` does
    runpy.run_path(str(options.script), run_name="__main__")
    return 0
