"""Calling a compiled program directly, for inputs that are laid out exactly as in an earlier call.

A model under Thunder is dozens of small definitions, and `jit` takes longer to find each one's program than the program
takes to launch its kernels. A definition never changes and reads nothing but its inputs, so one check of those and of
torch's global settings is enough. A call that fails the check goes through `jit`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from meshfuse.frontend.switch import is_disabled
from meshfuse.frontend.torch_internals import (
    are_function_modes_active,
    check_of_settings,
    check_of_tensors,
    is_any_autocast_enabled,
    is_intercepted,
)
from meshfuse.frontend.tracing.dynamo import untraced
from meshfuse.runtime.profiling import ProgramCall, program_calls

_MOST_SHORTCUTS = 4  # a call with other inputs is checked against each, in vain


class _Shortcut(NamedTuple):
    device: Any  # as `execute` was given it
    tensors_fit: Callable[..., bool]
    settings_fit: Callable[[], bool]
    program: Callable[[list[Any]], list[torch.Tensor]]
    places: list[int]  # of the program's arguments, among the inputs


class Shortcuts:
    """For one definition, which has no mesh and writes to no input."""

    def __init__(self) -> None:
        self._known: list[_Shortcut] = []

    def run(self, inputs: list[Any], device: Any) -> list[torch.Tensor] | None:
        """None if no shortcut fits."""
        if torch.compiler.is_dynamo_compiling() or is_disabled() or is_intercepted() or are_function_modes_active():
            return None
        for known_device, tensors_fit, settings_fit, program, places in self._known:
            if known_device == device and tensors_fit(*inputs) and settings_fit():
                return program([inputs[place] for place in places])
        return None

    def learning_from(self, call: Callable[[], Sequence[Any]], inputs: list[Any], device: Any) -> Sequence[Any]:
        """Makes a call through `jit`, and notes a shortcut if all that it did was to run one program."""
        if len(self._known) == _MOST_SHORTCUTS or torch.compiler.is_dynamo_compiling():
            return call()
        calls: list[ProgramCall] = []
        token = program_calls.set(calls)
        try:
            results = call()
        finally:
            program_calls.reset(token)
        if len(calls) == 1 and _is_ordinary(inputs, device) and _are_same(calls[0].results, results, inputs):
            places = {id(tensor): place for place, tensor in enumerate(inputs)}
            # With a tensor that is passed twice, or a size among the arguments, the program is not for these alone.
            if len(places) == len(inputs) and all(id(argument) in places for argument in calls[0].arguments):
                order = [places[id(argument)] for argument in calls[0].arguments]
                program = untraced(calls[0].program)
                self._known.append(_Shortcut(device, check_of_tensors(inputs), check_of_settings(), program, order))
        return results


def _is_ordinary(inputs: list[Any], device: Any) -> bool:
    """Whether nothing but the checks of a shortcut had a say in which program ran, and how."""
    if is_any_autocast_enabled() or are_function_modes_active() or not all(map(torch.is_tensor, inputs)):
        return False
    if device is None:  # then a tensor must tell it, or else it is whichever GPU is current
        return any(tensor.dim() and tensor.numel() for tensor in inputs)  # the others may stand for scalars
    return isinstance(device, int) or torch.device(device) != torch.device("cuda")


def _are_same(programs: Sequence[Any], returned: Sequence[Any], inputs: list[Any]) -> bool:
    """`jit` makes a view of an input again for autograd's sake. The program's own view of that memory does as well."""

    def identity(tensor: torch.Tensor) -> Any:
        if any(tensor is given for given in inputs):
            return id(tensor)
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()

    return all(map(torch.is_tensor, programs)) and [*map(identity, programs)] == [*map(identity, returned)]
