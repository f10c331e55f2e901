"""What a report says of each step of a host program."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from meshfuse.graph.ir import Origin
from meshfuse.kernel.ir import Launchable


@dataclass(frozen=True)
class Boundary:
    """A value that passes through memory from an earlier step, and why the two steps are not one kernel."""

    step: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int  # from 1, in the order of running
    name: str
    origins: tuple[Origin, ...]
    boundaries: tuple[Boundary, ...]
    chunks: int | None  # how many times it runs, if it is in a stream's loop
    read_nbytes: int  # over all chunks
    written_nbytes: int

    @property
    def lines(self) -> dict[Origin, list[str]]:
        """The user's lines, each with the short names of its ops that are in this step."""
        ops: dict[Origin, dict[str, None]] = {}
        for origin in self.origins:
            line = Origin(origin.file, origin.line, origin.code)
            ops.setdefault(line, {})[origin.op.removeprefix("aten.").partition(".")[0]] = None
        return {line: list(filter(None, names)) for line, names in ops.items()}


@dataclass(frozen=True, kw_only=True)
class KernelStep(Step):
    prelude: str = field(repr=False)  # what the target puts before every kernel
    text: str = field(repr=False)
    kernel: Launchable = field(repr=False)
    schedule: str
    eager_nbytes: int  # as `nbytes`, for its ops run one by one

    @property
    def nbytes(self) -> int:
        return self.read_nbytes + self.written_nbytes

    @property
    def source(self) -> str:
        """All that the target's compiler gets."""
        return self.prelude + self.text


def total_traffic(kernels: Sequence[KernelStep]) -> tuple[int, int]:
    """Their bytes, and eager's."""
    return sum(kernel.nbytes for kernel in kernels), sum(kernel.eager_nbytes for kernel in kernels)


@dataclass(frozen=True, kw_only=True)
class LibraryStep(Step):
    """A matmul, a convolution or attention, which we leave to PyTorch by design."""


@dataclass(frozen=True, kw_only=True)
class FallbackStep(Step):
    """Any other op that runs through PyTorch."""


@dataclass(frozen=True, kw_only=True)
class CollectiveStep(Step):
    team: tuple[int, ...]
    rank: int  # this one
    root: int | None
    nbytes: int  # of one chunk
    reason: str  # if a better rule for some op would make it unnecessary
    is_fused: bool  # the kernel that follows reads every rank's operand itself

    @property
    def kind(self) -> str:
        return self.name
