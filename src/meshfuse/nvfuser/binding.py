"""Matching the inputs of `execute` to those of a definition.

`pack` runs in every call and does as little as it can. `unpack` runs while `jit` traces, so its checks cost nothing
later: inputs that would fail them do not fit the trace either.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from meshfuse.nvfuser.dtypes import NUMBER_DTYPES, Number, category, converted, cpp_name
from meshfuse.nvfuser.fusion import Fusion, as_number
from meshfuse.nvfuser.scalars import Operand
from meshfuse.nvfuser.values import Scalar, TensorView, Val

_CPU = torch.device("cpu")
_SEQUENCES = frozenset((list, tuple, torch.Size))


class Binding:
    def __init__(self, fusion: Fusion) -> None:
        self.parameters = fusion.inputs()
        self.numbers = _needed_as_numbers(fusion)
        self._scalars = [
            _ScalarInput(place, x, x in self.numbers)
            for place, x in enumerate(self.parameters)
            if isinstance(x, Scalar)
        ]
        self._has_tensors = len(self._scalars) < len(self.parameters)

    def pack(self, inputs: Iterable[Any]) -> list[Any]:
        """The arguments for `jit`, which takes Python numbers for constants. So scalars travel as tensors."""
        packed = list(inputs)
        if not _SEQUENCES.isdisjoint(map(type, packed)):
            packed = flattened(packed)
        if len(packed) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise RuntimeError(f"Expected {len(self.parameters)} inputs ({names}), but got {len(packed)}")
        for scalar in self._scalars:
            packed[scalar.place] = scalar.pack(packed[scalar.place])
        return packed

    def default_device(self) -> torch.device | None:
        """None if the inputs will tell."""
        if self._has_tensors:
            return None
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else _CPU

    def device_type(self, packed: Sequence[Any]) -> str:
        """A quick look, which leaves the checks to `device_of`."""
        for given in packed:
            if not getattr(given, "is_cpu", True):
                return given.device.type
        return "cpu"

    def device_of(self, packed: Sequence[Any], chosen: torch.device | None) -> torch.device:
        tensors = {x: given for x, given in zip(self.parameters, packed) if x.is_tensor() and torch.is_tensor(given)}
        device = chosen or next((given.device for given in tensors.values() if not given.is_cpu), _CPU)
        for parameter, given in tensors.items():
            if given.device != device and not (given.is_cpu and given.dim() == 0):
                raise RuntimeError(
                    f"Expected {self._label(parameter)} to be on {device}, but it is on {given.device}: "
                    "inputs must be on the same device, except CPU tensors of rank 0"
                )
        return device

    def unpack(self, parameter: Val, given: Any, device: torch.device) -> Operand:
        if isinstance(parameter, TensorView):
            self.require_tensor(parameter, given)
            self._require_extents(parameter, given.shape)
        elif parameter in self.numbers:
            return given.size(0) if isinstance(given, torch.Tensor) else given
        # A copy that is fused away, leaving the host's value as an argument of the kernel.
        return given if given.device == device else torch.empty((), dtype=given.dtype).copy_(given)

    def require_tensor(self, parameter: TensorView, given: Any) -> None:
        expected = f"Expected {self._label(parameter)}"
        if not isinstance(given, torch.Tensor):
            found = type(given).__name__ if as_number(given) is None else f"scalar {given}"
            raise RuntimeError(f"{expected} to be an at::Tensor but got {found}")
        if given.dtype != parameter.torch_dtype:
            raise RuntimeError(
                f"{expected} to be bound to a tensor of dtype {cpp_name(parameter.torch_dtype)}, "
                f"but got a tensor of dtype {cpp_name(given.dtype)}"
            )
        if given.dim() != parameter.ndim:
            raise RuntimeError(
                f"{expected} to be bound to a tensor of rank {parameter.ndim}, but got a tensor of rank {given.dim()}"
            )

    def _require_extents(self, parameter: TensorView, shape: Sequence[int]) -> None:
        for dim, (axis, extent) in enumerate(zip(parameter.axes, shape)):
            if axis.size is not None and extent != axis.size:
                raise RuntimeError(
                    f"Expected {self._label(parameter)} to have extent {axis.size} on axis {dim}, but got "
                    f"{'shards that add up to ' if parameter.mesh else ''}shape {[*map(int, shape)]}"
                )

    def _label(self, parameter: Val) -> str:
        return f"input {self.parameters.index(parameter)}, {parameter.name},"


class _ScalarInput:
    def __init__(self, place: int, scalar: Scalar, is_number: bool) -> None:
        self.place = place
        self._scalar = scalar
        self._is_number = is_number
        self._dtype = scalar.torch_dtype
        self._types = {kind for kind, dtype in NUMBER_DTYPES.items() if category(dtype) <= category(self._dtype)}
        self._latest: tuple[Any, Any] = (self, None)  # a value as it was given, and packed; most never change

    def pack(self, given: Any) -> Any:
        latest, packed = self._latest
        if given is not latest:
            packed = self._packed(given if type(given) in self._types else self._checked(given))
            self._latest = given, packed
        return packed

    def _packed(self, number: Number) -> Any:
        if not self._is_number:
            return torch.scalar_tensor(number, dtype=self._dtype, device=_CPU)
        number = converted(number, self._dtype)
        if type(number) is int and number > 1:  # as the size of an empty tensor, which turns symbolic if it changes
            return torch.empty((number, 0), device=_CPU)
        return number

    def _checked(self, given: Any) -> Number:
        label = f"input {self.place}, {self._scalar.name},"
        if (number := as_number(given)) is None:
            is_tensor = isinstance(given, torch.Tensor)
            found = f"{cpp_name(given.dtype)} tensor of rank {given.dim()}" if is_tensor else type(given).__name__
            raise RuntimeError(f"Expected {label} to be a scalar but got {found}")
        if type(number) not in self._types:
            text = f"({number.real:g},{number.imag:g})" if isinstance(number, complex) else number
            raise RuntimeError(
                f"Scalar value {text} is not compatible with the expected data type: {cpp_name(self._dtype)}. "
                f"It was given for {label[:-1]}."
            )
        return number


def flattened(inputs: Iterable[Any]) -> list[Any]:
    return [value for item in inputs for value in (item if isinstance(item, list | tuple) else [item])]


def _needed_as_numbers(fusion: Fusion) -> set[Val]:
    """The scalars that decide sizes and the like, and those they are computed from."""
    needed: set[Val] = set()
    for step in reversed(fusion.steps()):
        needed.update(scalar for scalar in step.numbers if scalar is not None)
        if step.results[0] in needed:
            needed.update(operand for operand in step.inputs() if operand.is_scalar())
    return needed
