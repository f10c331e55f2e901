"""Checks many random programs: `PYTHONPATH=tests python -m conformance.run_programs --programs 20000 failures/`.

Programs run in batches, each with a seed and a process of its own, so that a fault on a guard page ends only its
batch. A failing program is saved in the folder, as text to read, and `--retry` checks each again in the same way.
"""

import argparse
import functools
import gc
import logging
import math
import multiprocessing
import os
import pickle
import resource
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from conformance.decoding_programs import check_decoding_program, draw_decoding_programs
from conformance.differential import COMPILERS, check_gradients, check_program
from conformance.programs import CALL_COUNTS, draw_programs
from conformance.stateful_differential import check_stateful_program
from conformance.stateful_programs import draw_stateful_programs

_BATCH = 250
_CHECKED, _FAILED = 0, 1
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


def _batch(seed, count, options):
    """Its programs, and the check for them. Batches take the compilers in turn."""
    compiler = options.compiler[seed % len(options.compiler)]
    if options.stateful:
        return draw_stateful_programs(seed, count), functools.partial(check_stateful_program, compiler=compiler)
    if options.decoding:
        check = functools.partial(check_decoding_program, target=options.target, compiler=compiler)
        return draw_decoding_programs(seed, count), check
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    check = functools.partial(options.check, target=options.target, compiler=compiler)
    return draw_programs(seed, count, call_counts=options.calls), check


def _run_batch(seed, count, options, counts):
    logging.disable(logging.CRITICAL)
    gc.freeze()  # or each collection rescans all of torch's objects
    torch.set_num_threads(max(torch.get_num_threads() // options.workers, 1))
    programs, check = _batch(seed, count, options)
    with tempfile.TemporaryDirectory(prefix="meshfuse-cache-", ignore_cleanup_errors=True) as cache:
        os.environ["MESHFUSE_CACHE_DIR"] = cache
        for number, program in enumerate(programs):
            path = options.folder / f"{options.target}-{check.keywords['compiler']}-{seed}-{number}".replace(".", "_")
            ran, has_failed = _attempt(path, check, program)
            with counts.get_lock():
                counts[_CHECKED] += ran
                counts[_FAILED] += has_failed


def _run_batches(options):
    """Returns how many programs failed."""
    context = multiprocessing.get_context("fork")
    counts, seed = context.Array("i", 2), options.seed
    while (remaining := options.programs - counts[_CHECKED]) > 0:
        count = min(_BATCH, math.ceil(remaining / options.workers))
        seeds = range(seed, seed + min(options.workers, remaining))
        children = [context.Process(target=_run_batch, args=(s, count, options, counts), daemon=True) for s in seeds]
        for child in children:
            child.start()
        for child in children:
            child.join()
        crashes = sum(child.exitcode != 0 for child in children)
        counts[:] = [total + crashes for total in counts]
        print(f"to seed {seeds[-1]}: {counts[_CHECKED]} programs checked, {counts[_FAILED]} failed", flush=True)
        seed = seeds.stop
    return counts[_FAILED]


def _retry(folder):
    for path in sorted(folder.glob("*.pickle")):
        _, has_failed = _attempt(path, *pickle.loads(path.read_bytes()))
        print(path.stem, "still fails" if has_failed else "passes")
    return any(folder.glob("*.pickle"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--target", default="cpu", choices=("cpu", "non-temporal", "avx2", "portable", "shim", "cuda"))
    parser.add_argument("--compiler", nargs="+", default=["jit"], choices=COMPILERS)
    parser.add_argument("--stateful", action="store_true", help="programs that read and write Python state, on the CPU")
    parser.add_argument("--decoding", action="store_true", help="programs of products and attention, with few rows")
    parser.add_argument("--workers", type=int, default=1, help="processes at a time")
    parser.add_argument("--gradients", dest="check", action="store_const", const=check_gradients, default=check_program)
    parser.add_argument("--seed", type=int, default=0, help="of the first batch")
    parser.add_argument("--calls", type=int, nargs="+", default=CALL_COUNTS, help="of each program, with other sizes")
    parser.add_argument("--retry", action="store_true", help="check only the programs saved in the folder")
    options = parser.parse_args()
    if options.retry:
        return _retry(options.folder)
    options.folder.mkdir(parents=True, exist_ok=True)
    return _run_batches(options) > 0


if __name__ == "__main__":
    sys.exit(main())
