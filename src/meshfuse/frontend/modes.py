"""`mode=`, as `torch.compile` spells it."""

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")


def wants_cuda_graphs(mode: str | None) -> bool:
    """Unlike Inductor's, "max-autotune" does not: a replay copies its arguments, and so can be the slower way."""
    if mode is not None and mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; choose among {', '.join(map(repr, MODES))}")
    return mode == "reduce-overhead"


def wants_autotuning(mode: str | None) -> bool:
    return mode in ("max-autotune", "max-autotune-no-cudagraphs")
