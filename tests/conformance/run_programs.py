"""Checks many random programs: `PYTHONPATH=tests python -m conformance.run_programs --programs 20000 failures/`.

Programs run in batches, each with a seed and a process of its own, so that a fault on a guard page ends only its
batch. A failing program is saved in the folder, as text to read, and `--retry` checks each again in the same way.
"""

import argparse
import functools
import logging
import multiprocessing
import pickle
import resource
import sys
import traceback
from pathlib import Path

from conformance.differential import COMPILERS, check_gradients, check_program
from conformance.programs import CALL_COUNTS, draw_programs

_BATCH = 250
_MOST_BYTES = 3 << 30  # so that eager rejects a program whose lookups multiply two long axes


def _attempt(path, check, program):
    """Whether it ran, and whether it failed. It is saved first, in case it ends the process."""
    saved, text = path.with_suffix(".pickle"), path.with_suffix(".txt")
    saved.write_bytes(pickle.dumps((check, program)))
    text.write_text(f"{program}\n\nThe process ended while this ran.\n")
    try:
        ran = check(program) > 0
    except Exception:
        text.write_text(f"{program}\n\n{traceback.format_exc()}\n")
        return True, True
    saved.unlink()
    text.unlink()
    return ran, False


def _run_batch(seed, count, options, checked, failed):
    logging.disable(logging.CRITICAL)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    check = functools.partial(options.check, target=options.target, compiler=options.compiler)
    for number, program in enumerate(draw_programs(seed, count, call_counts=options.calls)):
        ran, has_failed = _attempt(options.folder / f"{options.target}-{seed}-{number}", check, program)
        checked.value += ran
        failed.value += has_failed


def _retry(folder):
    for path in sorted(folder.glob("*.pickle")):
        _, has_failed = _attempt(path, *pickle.loads(path.read_bytes()))
        print(path.stem, "still fails" if has_failed else "passes")
    return any(folder.glob("*.pickle"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--target", default="cpu", choices=("cpu", "streaming", "avx2", "portable", "shim", "cuda"))
    parser.add_argument("--compiler", default="jit", choices=COMPILERS)
    parser.add_argument("--gradients", dest="check", action="store_const", const=check_gradients, default=check_program)
    parser.add_argument("--seed", type=int, default=0, help="of the first batch")
    parser.add_argument("--calls", type=int, nargs="+", default=CALL_COUNTS, help="of each program, with other sizes")
    parser.add_argument("--retry", action="store_true", help="check only the programs saved in the folder")
    options = parser.parse_args()
    if options.retry:
        return _retry(options.folder)
    options.folder.mkdir(parents=True, exist_ok=True)

    context = multiprocessing.get_context("fork")
    checked, failed = context.Value("i", 0), context.Value("i", 0)
    seed = options.seed
    while checked.value < options.programs:
        count = min(_BATCH, options.programs - checked.value)
        child = context.Process(target=_run_batch, args=(seed, count, options, checked, failed), daemon=True)
        child.start()
        child.join()
        if child.exitcode:
            checked.value += 1
            failed.value += 1
        print(f"seed {seed}: {checked.value} programs checked on {options.target}, {failed.value} failed", flush=True)
        seed += 1
    return failed.value > 0


if __name__ == "__main__":
    sys.exit(main())
