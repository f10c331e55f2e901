"""The errors for the parts of nvFuser that meshfuse does not have."""

from typing import Any, NoReturn


def needs_blackwell(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what}: meshfuse leaves out nvFuser's Blackwell-only block-scaled and FP4 ops")


def matmul_setting(name: str) -> type:
    """A class for nvFuser's matmul scheduler, which a script can import but not use."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name}: meshfuse leaves out nvFuser's matmul scheduler, and picks the tiles of a product itself"
        )

    return type(name, (), {"__init__": refuse})
