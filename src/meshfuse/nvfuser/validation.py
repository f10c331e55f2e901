"""`validate`: comparing a definition's results with references, or with PyTorch running it op by op."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import meshfuse
from meshfuse.nvfuser.binding import flattened
from meshfuse.nvfuser.executor import Device, FusionExecutorCache
from meshfuse.nvfuser.fusion import Fusion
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
    written = [place for place, x in enumerate(fusion.inputs()) if any(out.written_to is x for out in fusion.results)]
    copies = [x.clone() if place in written and torch.is_tensor(x) else x for place, x in enumerate(inputs)]
    results = execute(inputs)

    errors = _RoundingErrors()
    with meshfuse.disabled():
        unfused = FusionExecutorCache(fusion, observer=errors.observe).execute(copies, device)
    if references is not None and len(references) != len(results):
        raise AssertionError(f"Expected {len(results)} reference outputs for validation, but got {len(references)}")
    pairs = list(zip(fusion.returned(), results, unfused if references is None else references))
    if references is None:
        writes = {output.written_to: output.value for output in fusion.results}
        pairs += [(writes[fusion.inputs()[place]], inputs[place], copies[place]) for place in written]  # type: ignore[index]
    for value, result, reference in pairs:
        _require_close(value.name, result, reference, errors.tolerance(value))
    return results


def _draws_from_the_generator(step: Step) -> bool:
    return step.name in ("uniform", "normal") and step.keywords["rng_seed"] is None


class _RoundingErrors:
    """For each value, the coarsest float and the longest sum that it has been through."""

    def __init__(self) -> None:
        self._rounding: dict[Val, float] = {}
        self._terms: dict[Val, int] = {}

    def observe(self, step: Step, arguments: Sequence[Any]) -> None:
        terms = math.prod(int(arguments[0].size(dim)) for dim in step.summed)
        for result in step.results:
            self._terms[result] = max([terms, *(self._terms.get(x, 1) for x in step.inputs())])
            self._rounding[result] = max([_rounding(result), *(self._rounding.get(x, 0) for x in step.inputs())])

    def tolerance(self, value: Val) -> float:
        rounding = self._rounding.get(value, 0)
        in_sums = min(rounding / _SINGLE_SLACK, torch.finfo(torch.float32).eps)
        return rounding + in_sums * self._terms.get(value, 1)


def _rounding(value: Val) -> float:
    if not (value.torch_dtype.is_floating_point or value.torch_dtype.is_complex):
        return 0
    return torch.finfo(value.torch_dtype).eps * (_SINGLE_SLACK if value.torch_dtype.itemsize >= 4 else _NARROW_SLACK)


def _require_close(name: str, result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> None:
    if result.dtype.is_floating_point and result.dtype.itemsize == 1:  # which torch compares only bit for bit
        result, reference = result.float(), reference.float()
    tolerance = tolerance if result.is_floating_point() or result.is_complex() else 0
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
