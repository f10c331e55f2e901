"""`mode=`, as `torch.compile` spells it."""

# Only "reduce-overhead" changes anything: there is no autotuning to turn on.
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")


def wants_cuda_graphs(mode: str | None) -> bool:
    if mode is not None and mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; choose among {', '.join(map(repr, MODES))}")
    return mode == "reduce-overhead"
