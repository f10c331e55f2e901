"""The errors for the two parts of nvFuser that meshfuse does not have."""


def needs_blackwell(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what}: meshfuse leaves out nvFuser's Blackwell-only block-scaled and FP4 ops")


def schedules_by_hand(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what}: meshfuse leaves out hand scheduling, and schedules every kernel itself. "
        "Remove the schedule and call `fd.execute`; the results are the same."
    )
