"""Runs the OpInfo database: `PYTHONPATH=tests python -m conformance.run_opinfo results.jsonl`.

Each entry's outcome is appended to the results file, so a run that is stopped goes on where it left off. Entries run
in a child process. If that dies, its entry is recorded as a crash and another child takes the rest.
"""

import argparse
import json
import logging
import multiprocessing
import sys
from collections import Counter
from pathlib import Path

from conformance.opinfo import ENTRIES, check_entry


def _read(path):
    """The last record of each entry."""
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {record["entry"]: record for record in records}


def _append(path, **record):
    with path.open("a") as file:
        print(json.dumps(record), file=file)


def _work(names, options, current):
    logging.disable(logging.CRITICAL)  # torch logs a traceback for each sample that it cannot trace
    for current.value, name in enumerate(names):
        outcome = check_entry(name, options.device, options.samples, options.seed)
        _append(
            options.results,
            entry=name,
            counts=outcome.counts,
            failures=outcome.failures,
            fallbacks=sorted(outcome.fallbacks),
            introduced=sorted(outcome.introduced),
            library_calls=sorted(outcome.library_calls),
        )


def _run(names, options):
    context = multiprocessing.get_context("fork")
    while names:
        current = context.Value("i", 0)
        child = context.Process(target=_work, args=(names, options, current), daemon=True)
        child.start()
        child.join()
        if child.exitcode == 0:
            return
        failures = [f"the process ended with status {child.exitcode}"]
        crash = {"counts": {"crashed": 1}, "failures": failures, "fallbacks": [], "library_calls": []}
        _append(options.results, entry=names[current.value], **crash)
        names = names[current.value + 1 :]


def _summarise(records):
    for record in records:
        for failure in record["failures"]:
            print(f"{record['entry']}: {' '.join(failure.split())}")
    counts = sum((Counter(record["counts"]) for record in records), Counter())
    passing = [record for record in records if record["counts"].get("passed") and not record["failures"]]
    no_fallback = [record for record in passing if not record["fallbacks"]]
    generated = [record for record in no_fallback if not record["library_calls"]]
    print("samples: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    print(f"entries: {len(records)} run, {len(passing)} passed, {len(no_fallback)} of them with no fallback")
    for record in (record for record in records if record.get("introduced")):
        print(f"{record['entry']} is taken apart into fallbacks: {', '.join(record['introduced'])}")
    print(f"entries with neither a fallback nor a library call: {len(generated)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, help="how many to draw for each entry and variant (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slice", default="0/1", metavar="I/N", help="every Nth entry, starting with number I")
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, metavar="NAME", default=list(ENTRIES))
    parser.add_argument("--retry", action="store_true", help="run the entries that failed again")
    options = parser.parse_args()

    first, step = map(int, options.slice.split("/"))
    chosen = options.entries[first::step]
    done = {name for name, record in _read(options.results).items() if not (options.retry and record["failures"])}
    _run([name for name in chosen if name not in done], options)
    records = [record for name, record in _read(options.results).items() if name in chosen]
    _summarise(records)
    return any(record["failures"] for record in records)


if __name__ == "__main__":
    sys.exit(main())
