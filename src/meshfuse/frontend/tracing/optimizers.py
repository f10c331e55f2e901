"""Tracing torch.optim into the graph that holds `backward()`.

PyTorch breaks the graph around `zero_grad` and `step`, and has Dynamo read the real parameters' gradients, which do not
exist yet. Here an optimizer is an ordinary object, whose methods are followed like any others.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.adam import adam
from torch.optim.optimizer import _get_value

from meshfuse.frontend.torch_internals import alias_of, plainly
from meshfuse.frontend.tracing.backward import backward_calls, follow, refuse


def variable_for(optimizer: Optimizer, frame: Any, source: Any, **options: Any) -> Any:
    """Where the frame is the optimizer's own, the step is in pieces, and Dynamo's way serves."""
    if frame.f_locals.get("self") is optimizer:
        return OptimizerVariable(optimizer, source=source, **options)
    ordinary = UserDefinedObjectVariable(optimizer, source=source.base)  # an optimizer's source has weaker guards
    return InstructionTranslator.current_tx().output.side_effects.track_object_existing(optimizer, ordinary)


class OptimizerCalls:
    """The calls of one frame that are not traced as Dynamo would."""

    def __init__(self) -> None:
        self._entered: list[tuple[Any, Any, Any]] = []  # a running group's items, its key `capturable`, and the value
        self._stepped: set[tuple[Any, int]] = set()  # a graph, and the identity of a group that it updates
        self._new_state: list[tuple[Optimizer, torch.Tensor]] = []

    @contextlib.contextmanager
    def keeping_new_state(self, will_run: bool) -> Iterator[None]:
        """Trace within this. The state that was made for a step goes again unless the step is to run."""
        is_kept = False
        try:
            yield
            is_kept = will_run
        finally:
            for optimizer, parameter in () if is_kept else self._new_state:
                optimizer.state.pop(parameter, None)

    def trace(self, tracer: Any, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of the call, or None to leave it to Dynamo."""
        function, owner = _function_and_owner(callee)
        if function is None:
            return None
        if function in _WITHOUT_READING and owner is not None:
            return follow(tracer, _WITHOUT_READING[function], [owner, *args], kwargs)
        if function is adam and _can_be_plain(tracer, args[0], kwargs):
            no = ConstantVariable.create(False)
            return follow(tracer, inspect.unwrap(adam), args, kwargs | {"capturable": no, "foreach": no})
        if function is _get_value and tracer.f_code.co_name == "_single_tensor_adam":
            return follow(tracer, _as_double, args, kwargs)
        if not backward_calls(tracer.output.graph):
            return None
        if function is torch._dynamo.graph_break and tracer.f_code.co_name == "_use_grad":
            return self._leave_groups()
        if function.__name__ == "_init_group" and isinstance(getattr(owner, "value", None), Optimizer):
            init_group = inspect.unwrap(function)  # torch wraps it, so that it is not traced
            self._enter_group(tracer, owner, init_group, args[0].realize())
            return follow(tracer, init_group, [owner, *args], kwargs)
        if scheduled := _optimizer_behind(tracer, function):
            return follow(tracer, _scheduled_step, [scheduled, *args], kwargs)
        return None

    def _enter_group(self, tracer: Any, optimizer: Any, init_group: Callable[..., Any], group: Any) -> None:
        real = next((each for each in optimizer.value.param_groups if _variable_of(tracer, each) is group), None)
        if real is None or (tracer.output.graph, id(real)) in self._stepped:
            refuse("the optimizer takes a second step")
        self._stepped.add((tracer.output.graph, id(real)))
        if optimizer.value.state not in tracer.output.side_effects:
            self._prepare_state(tracer, optimizer.value, init_group)
        if "capturable" in real:  # its code then keeps the count of steps in tensors
            items = group.items
            key = next(key for key in items if key.vt.as_python_constant() == "capturable")
            self._entered.append((items, key, items[key]))
            items[key] = ConstantVariable.create(True)

    def _prepare_state(self, tracer: Any, optimizer: Optimizer, init_group: Callable[..., Any]) -> None:
        """For all groups at once, since it must not change after Dynamo has looked at it."""
        for group in optimizer.param_groups:
            trained = [parameter for parameter in group["params"] if _has_gradient(tracer, parameter)]
            self._new_state += [(optimizer, parameter) for parameter in trained if not optimizer.state.get(parameter)]
            _make_state(optimizer, init_group, group, trained)

    def _leave_groups(self) -> Any:
        while self._entered:
            items, key, capturable = self._entered.pop()
            items[key] = capturable
        return ConstantVariable.create(None)


def _function_and_owner(callee: Any) -> tuple[Any, Any]:
    """The Python function that Dynamo's variable stands for, and its `self`."""
    known = vars(callee.realize())
    if "im_func" in known:  # in torch 2.16, a method holds its function's variable
        known = vars(known["im_func"].realize()) | {"obj": known["im_self"]}
    function = known.get("fn") or known.get("wrapper_obj") or known.get("value")
    if not inspect.isfunction(function):
        return None, None
    owner = known.get("obj")
    return function, owner and owner.realize()


def _optimizer_behind(tracer: Any, function: Any) -> Any:
    """A learning-rate schedule replaces its optimizer's `step` by a wrapper, which Dynamo does not follow."""
    if not (hasattr(function, "_wrapped_by_lr_sched") and function.__code__.co_filename == lr_scheduler.__file__):
        return None
    optimizer = inspect.getclosurevars(function).nonlocals["opt_ref"]()
    return _variable_of(tracer, optimizer) if function.__wrapped__ is type(optimizer).step else None


def _scheduled_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer._opt_called = True
    return type(optimizer).step(optimizer, *args, **kwargs)


def _can_be_plain(tracer: Any, parameters: Any, options: dict[str, Any]) -> bool:
    """Whether to trace the form of Adam that has eager's numbers.

    The one for `capturable` corrects the bias in float32, and makes NaN of a zero gradient when the rate is zero.
    """
    given = {name: options[name].as_python_constant() for name in options.keys() & {"fused", "foreach"}}
    if given.get("fused"):
        return False
    is_on_cpu = all(parameter.device.type == "cpu" for parameter in parameters.items)
    return bool(backward_calls(tracer.output.graph)) or (is_on_cpu and not given.get("foreach"))


def _as_double(count: Any) -> Any:
    return count.double() if isinstance(count, torch.Tensor) else count


def _variable_of(tracer: Any, real: Any) -> Any:
    return tracer.output.side_effects.id_to_variable.get(id(real))


def _has_gradient(tracer: Any, parameter: torch.Tensor) -> bool:
    """At this point of the trace."""
    effects, variable = tracer.output.side_effects, _variable_of(tracer, parameter)
    if variable is not None and effects.has_pending_mutation_of_attr(variable, "grad"):
        return not isinstance(effects.load_attr(variable, "grad"), ConstantVariable)
    return parameter.grad is not None


def _make_state(
    optimizer: Optimizer, init_group: Callable[..., Any], group: dict[str, Any], trained: list[torch.Tensor]
) -> None:
    """Make what the first step would, so that one trace serves all steps, and the state is placed as eager's is."""
    if not init_group.__module__.startswith("torch.optim."):
        return
    fresh = [parameter for parameter in trained if not optimizer.state.get(parameter)]
    lists: list[list[Any]] = [[] for _ in range(init_group.__code__.co_argcount - 2)]
    with plainly(), torch.no_grad():
        gradients = [parameter.grad for parameter in fresh]
        try:
            for parameter in fresh:
                parameter.grad = alias_of(parameter)  # only its shape and its placement are used
            init_group(optimizer, group | {"params": fresh}, *lists)
        finally:
            for parameter, gradient in zip(fresh, gradients):
                parameter.grad = gradient
        for parameter in trained:
            _settle(optimizer.state.get(parameter, {}), parameter.device if "capturable" in group else None)


def _settle(state: dict[str, Any], device: torch.device | None) -> None:
    """Move a parameter's state to the device, and let CUDA graphs update it where it is."""
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            # On a rank outside its mesh, a DTensor is on the CPU, and stays there whatever `to` is given.
            if device and value.device != device and not isinstance(value, DTensor):
                state[name] = value.to(device)
            torch._dynamo.mark_static_address(state[name], guard=False)


def _zero_grad_of_optimizer(optimizer: Optimizer, set_to_none: bool = True) -> None:
    for group in optimizer.param_groups:
        _zero_gradients(group["params"], set_to_none)


def _zero_grad_of_module(module: nn.Module, set_to_none: bool = True) -> None:
    _zero_gradients(module.parameters(), set_to_none)


def _zero_gradients(parameters: Any, set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            if parameter.grad.requires_grad:
                parameter.grad.detach_()
            parameter.grad.zero_()


# The originals look at each gradient that they drop, so the first step, which has none, would get a trace of its own.
_WITHOUT_READING: dict[Any, Any] = {
    Optimizer.zero_grad: _zero_grad_of_optimizer,
    nn.Module.zero_grad: _zero_grad_of_module,
}
