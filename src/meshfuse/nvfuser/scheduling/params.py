"""The parameters of nvFuser's automatic schedulers, of its launches and of its compiler."""

from dataclasses import astuple, dataclass, field, fields
from typing import Any, ClassVar

from meshfuse.nvfuser.enums import DataType, ParallelType, SchedulerType

UNSET = -1


@dataclass(slots=True)
class LaunchParams:
    gdimx: int = UNSET
    gdimy: int = UNSET
    gdimz: int = UNSET
    bdimx: int = UNSET
    bdimy: int = UNSET
    bdimz: int = UNSET

    def extents(self) -> dict[ParallelType, int]:
        """Those that are set."""
        names = [f"{level}_{axis}" for level in ("grid", "block") for axis in "xyz"]
        return {ParallelType[name]: extent for name, extent in zip(names, astuple(self)) if extent != UNSET}


@dataclass(slots=True, kw_only=True)
class CompileParams:
    """Accepted, and without effect: the compiler picks the index type and the registers."""

    index_type: DataType | None = None
    maxrregcount: int = 255
    enable_magic_zero: bool = True
    enable_ptxas_verbose: bool = False
    device: Any = None
    include_paths: list[str] = field(default_factory=list)


@dataclass(slots=True)
class HeuristicParams:
    scheduler_type: SchedulerType = SchedulerType.none
    lparams: LaunchParams = field(default_factory=LaunchParams)
    cparams: CompileParams = field(default_factory=CompileParams)
    # The vector width and the block size that the compiler filled in. While they stand, they ask for nothing.
    own_choice: tuple[int | None, int | None] = field(default=(None, None), repr=False, compare=False)

    _FOLLOWED: ClassVar[tuple[str, ...]] = ("scheduler_type", "lparams", "cparams", "own_choice")

    def hash(self) -> int:
        return hash(repr(self))

    def vector_width(self) -> int | None:
        return None

    def set_vector_width(self, width: int, is_along_rows: bool) -> None:
        """`is_along_rows` says whether the vectors run along a reduced axis."""

    def others_changed(self) -> list[str]:
        """The settings that are not at their defaults, besides the vector width and the launch."""
        defaults = type(self)()
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in self._FOLLOWED}
        return [f"{name}={value}" for name, value in values.items() if value != getattr(defaults, name)]


@dataclass(slots=True)
class PointwiseParams(HeuristicParams):
    scheduler_type: SchedulerType = SchedulerType.pointwise
    vectorization_factor: int = 1
    unroll_factor_inner: int = 1
    unroll_factor_outer: int = 1
    break_point: int = 0
    split_block: bool = False
    split_grid_y_dim: bool = False
    flip_grid_binding: bool = False

    _FOLLOWED = (*HeuristicParams._FOLLOWED, "vectorization_factor")

    def vector_width(self) -> int | None:
        return self.vectorization_factor

    def set_vector_width(self, width: int, is_along_rows: bool) -> None:
        self.vectorization_factor = width


@dataclass(slots=True)
class ReductionParams(HeuristicParams):
    scheduler_type: SchedulerType = SchedulerType.reduction
    fastest_dim: bool = True
    persistent_kernel: bool = False
    vectorize_inner_reduction: bool = False
    unroll_factor_inner_reduction: int = 1
    vectorize_iter_dom: bool = False
    unroll_factor_iter_dom: int = 1
    # The rest describe loops that only nvFuser generates.
    batches_per_block_inner_reduction: int = 1
    batches_per_block_outer_reduction: int = 1
    block_dim_inner_reduction: ParallelType = ParallelType.serial
    block_dim_inner_reduction_extra: ParallelType = ParallelType.serial
    block_dim_iter_dom: ParallelType = ParallelType.serial
    block_dim_outer_reduction: ParallelType = ParallelType.serial
    combined_inner_outer: bool = False
    combined_split_grid_inner_dim: bool = False
    compute_persistent_buffer_with_first_consumer: bool = False
    cross_block_inner_reduction: bool = False
    cross_block_outer_reduction: bool = False
    cross_grid_inner_reduction: bool = False
    cross_grid_outer_reduction: bool = False
    flip_grid: bool = False
    grid_dim_inner_reduction: ParallelType = ParallelType.serial
    grid_dim_iter_dom: ParallelType = ParallelType.serial
    grid_dim_outer_reduction: ParallelType = ParallelType.serial
    multiple_reds_per_blk: bool = False
    pad_inner_reduction_to_warp: bool = False
    pad_outer_reduction_to_warp: bool = False
    project_persistent_buffers: bool = False
    schedule_3D: bool = False
    split_grid_dim_inner_reduction: bool = False
    split_grid_dim_iter_dom_inner: bool = False
    split_grid_dim_iter_dom_outer: bool = False
    static_bdimx: bool = False
    static_bdimy: bool = False
    tidx_for_outer_reduction: bool = False
    unroll_factor_outer_reduction: int = 1
    unroll_factor_top_of_vectorization: int = 1
    vectorization_factor_outer: int = 1
    vectorization_factor_tmp_gmem_write: int = 1

    _FOLLOWED = (
        *HeuristicParams._FOLLOWED,
        *("fastest_dim", "persistent_kernel", "vectorize_inner_reduction", "vectorize_iter_dom"),
        *("unroll_factor_inner_reduction", "unroll_factor_iter_dom"),
    )

    def vector_width(self) -> int | None:
        if self.vectorize_inner_reduction:
            return self.unroll_factor_inner_reduction
        return self.unroll_factor_iter_dom if self.vectorize_iter_dom else 1

    def set_vector_width(self, width: int, is_along_rows: bool) -> None:
        self.fastest_dim = self.vectorize_inner_reduction = is_along_rows
        self.vectorize_iter_dom = not is_along_rows
        self.unroll_factor_inner_reduction, self.unroll_factor_iter_dom = (width, 1) if is_along_rows else (1, width)

    def others_changed(self) -> list[str]:
        """A factor whose axis is not vectorized asks for unrolling."""
        unrolled = {
            "unroll_factor_inner_reduction": 1
            if self.vectorize_inner_reduction
            else self.unroll_factor_inner_reduction,
            "unroll_factor_iter_dom": 1 if self.vectorize_iter_dom else self.unroll_factor_iter_dom,
        }
        changed = [f"{name}={factor}" for name, factor in unrolled.items() if factor != 1]
        return changed + HeuristicParams.others_changed(self)
