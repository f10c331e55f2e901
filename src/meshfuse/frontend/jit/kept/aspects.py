"""What each kind of Dynamo's guards looks at. A guard that is built again takes its expectation from what is there."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._dynamo.source import NNModuleSource, is_from_unspecialized_param_buffer_source
from torch._guards import Guard, Source
from torch.distributed.tensor import DTensor

from meshfuse.frontend.jit.kept.descriptions import Descriptions
from meshfuse.frontend.jit.kept.sizes import SizesSeen
from meshfuse.frontend.jit.kept.watching import NotKept
from meshfuse.frontend.mesh.fully_sharded import gathered_axes
from meshfuse.frontend.tracing.backward import _has_hooks_on_accumulator

_KINDS = {
    "tensor": "TENSOR_MATCH",
    "value": "BOOL_MATCH NONE_MATCH EQUALS_MATCH CONSTANT_MATCH CONSTANT_SUBCLASS_MATCH ID_MATCH NN_MODULE "
    "FUNCTION_MATCH CLASS_MATCH MODULE_MATCH CLOSURE_MATCH BUILTIN_MATCH DISPATCH_KEY_SET_MATCH "
    "OPAQUE_OBJ_GUARD_FN_MATCH",
    "length": "SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT",
    "keys": "DICT_KEYS_MATCH MAPPING_KEYS_CHECK ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH",
    "items": "DICT_VERSION",
    "attribute": "HASATTR",
    "placements": "DTENSOR_SPEC_MATCH",
    # These look at the type, or hold their own expectation.
    "outline": "TYPE_MATCH FAKE_SCRIPT_TYPE_MATCH NOT_NONE_MATCH WEAKREF_ALIVE DUPLICATE_INPUT FAKE_TENSOR_MATCH "
    "NO_TANGENT_MATCH NOT_PRESENT_IN_GENERIC_DICT DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS",
}
_ASPECTS = {kind: aspect for aspect, kinds in _KINDS.items() for kind in kinds.split()}
# The key of an entry covers what these look at.
_PROCESS_GUARDS = frozenset(
    (
        *("GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "FSDP_TRAINING_STATE", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"),
        *("DEFAULT_DEVICE", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FX_ANNOTATION"),
    )
)
_ADDRESS_MARK = "_dynamo_static_input_type"


@dataclass(frozen=True)
class Aspect:
    """One of the methods of `Inspector`, with its arguments."""

    name: str
    arguments: tuple[Any, ...] = ()


OUTLINE = Aspect("outline")


def is_of_the_process(guard: Guard) -> bool:
    return guard.create_fn_name() in _PROCESS_GUARDS


def looked_at_by(guard: Guard) -> tuple[Source, Aspect]:
    source: Any = guard.originating_source
    name = _ASPECTS.get(guard.create_fn_name())
    if name is None:
        raise NotKept(f"it has a guard of the kind {guard.create_fn_name()}")
    if name != "attribute":
        return source, Aspect(name)
    if isinstance(guard.create_fn, functools.partial):
        return source, Aspect(name, (guard.create_fn.keywords["attr"],))
    # In torch 2.11 the guard is on the attribute, and not on its owner.
    attribute: Any = source.base if isinstance(source, NNModuleSource) else source
    return attribute.base, Aspect(name, (attribute.member,))


@dataclass(frozen=True)
class Strictness:
    all_sizes: bool  # symbolic ones too: ranks compare programs, which depend on the sizes that they were traced with
    accumulation: bool  # how each leaf would get its gradient, which decides whether `backward()` stays in the graph


class Inspector:
    """Describes one aspect of a value that a frame reads from a source."""

    def __init__(self, descriptions: Descriptions, sizes: SizesSeen, strictness: Strictness) -> None:
        self._descriptions, self._sizes, self._strictness = descriptions, sizes, strictness

    def describe(self, aspect: Aspect, source: Source, value: Any) -> Any:
        return getattr(self, aspect.name)(source, value, *aspect.arguments)

    def outline(self, source: Source, value: Any) -> Any:
        if type(value) in (int, float) and self._sizes.has_changed(source.name, value):
            return type(value).__name__, value if self._strictness.all_sizes else None
        return self._descriptions.outline(value)

    def value(self, source: Source, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.tensor(source, value)
        return self._descriptions.whole(value)

    def length(self, source: Source, value: Any) -> Any:
        return len(value)

    def keys(self, source: Source, value: Any) -> Any:
        keys = dict.keys(value) if isinstance(value, dict) else value.keys()
        return [*map(self._descriptions.key, keys)], [*map(self._descriptions.key, value)]

    def items(self, source: Source, value: Any) -> Any:
        return self.keys(source, value), [*map(self._descriptions.held, value.values())]

    def attribute(self, source: Source, value: Any, name: str) -> Any:
        return hasattr(value, name)

    def placements(self, source: Source, spec: Any) -> Any:
        return self._descriptions.whole((spec.mesh, spec.placements))

    def tensor(self, source: Source, x: torch.Tensor) -> Any:
        """Never its elements."""
        if type(x) not in (torch.Tensor, nn.Parameter, DTensor) or x.layout != torch.strided or x.is_nested:
            raise NotKept("it reads a tensor that is sparse, nested or of a subclass")
        facts = [self._descriptions.outline(x), x.dtype, x.device, x.requires_grad, x.is_leaf]
        facts += [torch._C._dispatch_keys(x).raw_repr(), self._layout(source, x), self._marks(source, x)]
        if isinstance(x, DTensor):
            facts += [self.placements(source, x._spec), gathered_axes(x)]
        if self._strictness.accumulation and x.requires_grad and x.is_leaf:
            facts += [_has_hooks_on_accumulator(x), getattr(x, "grad_dtype", None)]
        return facts

    def _layout(self, source: Source, x: torch.Tensor) -> Any:
        sizes = self._sizes.fixed_sizes(source.name, x.shape)
        for dim in getattr(x, "_dynamo_dynamic_indices", ()):
            sizes[dim] = None
        if None in sizes and not self._strictness.all_sizes:
            return sizes  # the guard holds what is fixed of the strides
        return sizes, x.shape, x.stride()

    def _marks(self, source: Source, x: torch.Tensor) -> Any:
        """Its attributes' names, and what the user has told Dynamo about it."""
        attributes = dict(vars(x))
        if isinstance(x, nn.Parameter) or is_from_unspecialized_param_buffer_source(source):
            attributes.pop(_ADDRESS_MARK, None)  # tracing sets it
        return sorted((name, repr(each) if name.startswith("_dynamo") else "") for name, each in attributes.items())
