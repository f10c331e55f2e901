"""nvFuser's options. They steer its schedulers and runtimes, so here they are checked and have no effect."""

from collections.abc import Iterable

_ENABLE = frozenset(
    """
    cutlass_scheduler fast_math fuse_matmul fuse_multiple_matmuls host_ir_jit host_ir_lowering id_model
    id_model_extra_validation infer_contiguity insert_resharding_after io_to_lower_precision kernel_db kernel_debug
    kernel_lineinfo kernel_profile memory_promotion multicast_protocol p2p_protocol p2p_transport parallel_serde
    resize_scheduler reuse_zeroed_memory static_fusion_count tma_inner_persistent tma_pointwise tma_reduction
    tma_transpose wait_debugger warn_register_spill ws_normalization
    """.split()  # noqa: SIM905
)
_DISABLE = frozenset(
    """
    compile_to_sass contig_indexing expr_simplify fallback fma greedy_scheduler grouped_grid_welford_outer_opt id_model
    index_hoist infer_contiguity kernel_reuse magic_zero matmul_expr_eval multidevice nvrtc_caching nvtx
    parallel_compile parallel_serde predicate_elimination python_inline_definitions resize_scheduler
    reuse_mismatched_type_registers var_name_remapping welford_vectorization
    """.split()  # noqa: SIM905
)


def require_known(enabled: Iterable[str], disabled: Iterable[str]) -> None:
    for kind, options, known in (("enable", enabled, _ENABLE), ("disable", disabled, _DISABLE)):
        for option in options:
            if option not in known and option.partition("(")[0] not in known:  # as in "id_model(all)"
                raise RuntimeError(f"Unrecognized {kind}_option: {option}. There are: {', '.join(sorted(known))}")
