"""Checks many random programs: `PYTHONPATH=tests python -m conformance.run_programs --programs 20000 failures/`.

Programs run in batches, each with a seed and a process of its own, so that a fault on a guard page ends only its
batch. A failing program is saved in the folder, as text to read, and `--retry` checks those again.
"""

import argparse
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


def _save(path, program, problem):
    path.with_suffix(".pickle").write_bytes(pickle.dumps(program))
    path.with_suffix(".txt").write_text(f"{program}\n\n{problem}\n")


def _forget(path):
    for suffix in (".pickle", ".txt"):
        path.with_suffix(suffix).unlink()


def _run_batch(seed, count, options, checked, failed):
    logging.disable(logging.CRITICAL)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    for number, program in enumerate(draw_programs(seed, count, call_counts=options.calls)):
        path = options.folder / f"{options.target}-{seed}-{number}"
        _save(path, program, "The process ended while this ran.")
        try:
            checked.value += options.check(program, options.target, options.compiler) > 0
        except Exception:
            _save(path, program, traceback.format_exc())
            checked.value += 1
            failed.value += 1
        else:
            _forget(path)


def _retry(options):
    for path in sorted(options.folder.glob(f"{options.target}-*.pickle")):
        program = pickle.loads(path.read_bytes())
        try:
            options.check(program, options.target, options.compiler)
        except Exception:
            _save(path, program, traceback.format_exc())
            print(f"{path.stem} still fails")
        else:
            _forget(path)
    return any(options.folder.glob(f"{options.target}-*.pickle"))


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
        return _retry(options)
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
