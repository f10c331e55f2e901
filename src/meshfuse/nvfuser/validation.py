"""`validate`: comparing a definition's results with references, or with PyTorch running it op by op."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import meshfuse
from meshfuse.nvfuser import float64
from meshfuse.nvfuser.binding import flattened
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.runner import Device, Runner
from meshfuse.nvfuser.values import Step, Val

_SINGLE_SLACK = 100  # in units of epsilon: a chain of float or double ops, each a few units off
_NARROW_SLACK = 2  # narrower floats are computed as floats, so only their last rounding can differ


def validate(
    fusion: Fusion,
    execute: Callable[[list[Any]], list[torch.Tensor]],
    inputs: Sequence[Any],
    references: Sequence[torch.Tensor] | None,
    device: Device,
) -> list[torch.Tensor]:
    if references is None and (step := next(filter(_draws_from_the_generator, fusion.steps()), None)):
        raise RuntimeError(f"validate() needs reference_outputs, since {step.results[0].name} is random")
    inputs = flattened(inputs)
    writes = {fusion.inputs().index(output.written_to): output.value for output in fusion.results if output.written_to}
    originals = _with_copies(inputs, writes)
    results = execute(inputs)
    if references is not None and len(references) != len(results):
        raise AssertionError(f"Expected {len(results)} reference outputs for validation, but got {len(references)}")

    def run_op_by_op(runner: Runner, given: list[Any]) -> list[torch.Tensor]:
        """The results, and then the inputs that were written."""
        copies = _with_copies(given, writes)
        with meshfuse.disabled():
            return runner.run(copies, device) + [copies[place] for place in writes]

    errors = _RoundingErrors()
    runner = Runner(fusion, errors.observe)
    unfused = run_op_by_op(runner, originals)
    values, ours = [*fusion.returned(), *writes.values()], [*results, *(inputs[place] for place in writes)]
    compared = list(zip(values, ours, unfused if references is None else references))
    mismatches = [_mismatch(value.name, result, other, errors.tolerance(value)) for value, result, other in compared]

    # A fixed tolerance is too tight where large terms cancel. Only float64 can tell that from a wrong result.
    if _on_any_rank(any(mismatches), runner) and float64.can_compute(fusion):
        bounds = float64.bounds(fusion, originals, unfused, run_op_by_op)
        for place, (value, result, reference) in enumerate(compared):
            candidates = [result] if references is None else [result, reference]
            if all(bounds[place].admits(each, errors.tolerance(value)) for each in candidates):
                mismatches[place] = None
    if mismatch := next(filter(None, mismatches), None):
        raise mismatch
    return results


def _with_copies(inputs: list[Any], places: Any) -> list[Any]:
    return [x.clone() if place in places and torch.is_tensor(x) else x for place, x in enumerate(inputs)]


def _on_any_rank(is_true: bool, runner: Runner) -> bool:
    """All ranks must run a definition with a mesh, or none."""
    if not runner.layouts:
        return is_true
    answers = [False] * dist.get_world_size()
    dist.all_gather_object(answers, is_true)
    return any(answers)


def _draws_from_the_generator(step: Step) -> bool:
    return step.name in ("uniform", "normal") and step.keywords["rng_seed"] is None


class _RoundingErrors:
    """For each value, the coarsest float and the longest sum that it has been through."""

    def __init__(self) -> None:
        self._rounding: dict[Val, float] = {}
        self._terms: dict[Val, int] = {}

    def observe(self, step: Step, arguments: Sequence[Any]) -> Any:
        computed = step.compute(*arguments)
        terms = math.prod(int(arguments[0].size(dim)) for dim in step.summed)
        for result in step.results:
            self._terms[result] = max([terms, *(self._terms.get(x, 1) for x in step.inputs())])
            self._rounding[result] = max([_rounding(result), *(self._rounding.get(x, 0) for x in step.inputs())])
        return computed

    def tolerance(self, value: Val) -> float:
        rounding = self._rounding.get(value, 0)
        in_sums = min(rounding / _SINGLE_SLACK, torch.finfo(torch.float32).eps)
        return rounding + in_sums * self._terms.get(value, 1)


def _rounding(value: Val) -> float:
    if not (value.torch_dtype.is_floating_point or value.torch_dtype.is_complex):
        return 0
    return torch.finfo(value.torch_dtype).eps * (_SINGLE_SLACK if value.torch_dtype.itemsize >= 4 else _NARROW_SLACK)


def _mismatch(name: str, result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> AssertionError | None:
    if result.dtype.is_floating_point and result.dtype.itemsize == 1:  # which torch compares only bit for bit
        result, reference = result.float(), reference.float()
    tolerance = tolerance if result.is_floating_point() or result.is_complex() else 0
    try:
        torch.testing.assert_close(
            result,
            reference,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            check_device=False,
            check_dtype=False,
            msg=lambda details: f"Mismatch in reference and fusion output {name}. {details}",
        )
    except AssertionError as mismatch:
        return mismatch
    return None
