"""The phrases that the printed report and the page share."""

from pathlib import PurePath

from meshfuse.graph.ir import Origin
from meshfuse.report.steps import CollectiveStep, FallbackStep, KernelStep, LibraryStep, Step

KINDS: dict[type[Step], str] = {
    KernelStep: "kernel",
    LibraryStep: "library call",
    FallbackStep: "fallback",
    CollectiveStep: "collective",
}
_MOST_RANKS_LISTED = 8


def size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes} B"


def count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"


def place(line: Origin) -> str:
    return f"{PurePath(line.file).name}:{line.line}" if line.line else "(no line)"


def traffic(nbytes: int, eager_nbytes: int) -> str:
    if not nbytes or not eager_nbytes:
        return size(nbytes)
    return f"{size(nbytes)}; eager moves {size(eager_nbytes)}, {eager_nbytes / nbytes:.1f}x as much"


def transfer(step: CollectiveStep) -> str:
    ranks = [str(rank) for rank in step.team]
    if len(ranks) > _MOST_RANKS_LISTED:
        ranks = [*ranks[:3], "...", f"{ranks[-1]} ({len(ranks)} in all)"]
    root = "" if step.root is None else f"; the root is {step.root}"
    return f"{size(step.nbytes)}{' a chunk' if step.chunks else ''} among ranks {', '.join(ranks)}{root}"


def facts(step: Step) -> dict[str, str]:
    """What there is to say of a step besides its lines and its boundaries, by heading."""
    said = {}
    if isinstance(step, KernelStep):
        said = {"moves": traffic(step.nbytes, step.eager_nbytes), "schedule": step.schedule}
    elif isinstance(step, CollectiveStep):
        said = {"carries": transfer(step)} | ({"because": step.reason} if step.reason else {})
    return said | ({"stream": f"runs for each of {count(step.chunks, 'chunk')}"} if step.chunks else {})
