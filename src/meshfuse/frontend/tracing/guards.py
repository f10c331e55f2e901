"""Adding to the conditions under which Dynamo reuses the frame that it is compiling.

Dynamo leaves out some checks for speed, and some because Inductor makes them as it runs. A kernel that is given a
tensor of another layout reads the wrong memory, so we put them back.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, GlobalStateSource, GradSource, TensorProperty, TensorPropertySource
from torch._guards import Guard, TracingContext

_DEPEND_ON_OFFSET = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
_BACKWARD_HOOKS = ("._backward_hooks", "._backward_pre_hooks")
# Until then, a parameter is not looked at again while its module's dictionary is unchanged.
_TRUSTS_PARAMETERS = torch.__version__ < "2.13"


def recompile_unless(condition: Callable[[], bool]) -> None:
    """Reuse the frame only while `condition()` holds."""
    name = f"meshfuse_condition_{id(condition)}"

    def install(builder: Any, guard: Any) -> None:
        code = [f"{name}()"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars={name: condition})

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


def tighten_guards(module: fx.GraphModule) -> None:
    """Check all that the programs compiled from `module` assume of their arguments, and that no hook was added."""
    if context := TracingContext.try_get():
        guards = context.guards_context.dynamo_guards
        for guard in list(_missing_guards(module, list(guards))):
            guards.add(guard)


def _missing_guards(module: fx.GraphModule, guards: list[Guard]) -> Iterator[Guard]:
    sources = getattr(module, "_param_name_to_source", {})
    tensors = [sources[name] for name in module.state_dict() if name in sources]  # held, and known by identity
    yield from (source.make_guard(GuardBuilder.TENSOR_MATCH) for source in tensors if _is_guardable(source))
    reads_offsets = any(map(_depends_on_offset, _all_nodes(module)))
    # Without gradients a module ignores its backward hooks, and a model has hundreds of those dictionaries to check.
    switches_mode = any(getattr(node.target, "__name__", "") == "_set_grad_enabled" for node in _all_nodes(module))
    records_gradients = torch.is_grad_enabled() or switches_mode
    for guard in guards:
        source, kind = guard.originating_source, guard.create_fn_name()
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT" or ("._global_" in source.name and source.name.endswith("_hooks")):
            if records_gradients or not source.name.endswith(_BACKWARD_HOOKS):
                yield source.make_guard(GuardBuilder.SEQUENCE_LENGTH)
        elif kind == "NOT_NONE_MATCH" and isinstance(source, GradSource):  # an optimizer's gradient
            yield source.make_guard(GuardBuilder.TENSOR_MATCH)
        elif kind == "TENSOR_MATCH":
            tensors.append(source)
    for source in filter(_is_guardable, tensors):
        if reads_offsets:
            yield TensorPropertySource(source, TensorProperty.STORAGE_OFFSET).make_guard(GuardBuilder.EQUALS_MATCH)
        if _TRUSTS_PARAMETERS and not source.name.startswith(("L['args']", "L['kwargs']")):
            # A guard on any of its attributes ends the trust.
            yield AttrSource(source, "requires_grad").make_guard(GuardBuilder.EQUALS_MATCH)


def _is_guardable(source: Any) -> bool:
    return source.guard_source.name != "CONSTANT"


def _all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes)


def _depends_on_offset(node: fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return node.op.startswith("call") and name.partition(".")[0] in _DEPEND_ON_OFFSET
