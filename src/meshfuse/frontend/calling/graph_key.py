"""The key of a Dynamo graph in the disk cache: all that its compiled programs depend on.

A graph that calls code from outside torch, such as a custom op, has no key, since that code may be edited.
"""

import enum
import functools
import hashlib
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten import annotations
from meshfuse.frontend.calling.code_facts import callee_facts, digest
from meshfuse.frontend.calling.compiler import Settings
from meshfuse.frontend.lines import origin_in
from meshfuse.frontend.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    is_static_input,
    storage_id,
    tracing_state,
)
from meshfuse.support import cache
from meshfuse.targets import generates_for
from meshfuse.targets.cpu.machine import host_processor

_LITERALS = (
    *(bool, int, float, complex, str, types.NoneType, types.EllipsisType, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, fx.Node),
)
_LIBRARIES = ("torch", "_operator", "math", "builtins")
_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_NAMESPACES = ("aten", "prims")
# These hold nothing but their subgraphs.
_HIGHER_ORDER_OPS = (
    "autograd_function_apply",
    "tag_activation_checkpoint",
    "cond",
    "while_loop",
    "scan",
    "associative_scan",
)


def graph_key(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> str | None:
    if not can_be_keyed(module):
        return None
    process, callees = process_facts(settings), callee_facts(_callees_of(module))
    if process is None or callees is None:
        return None
    facts = [
        (process, device_facts(devices_of(module)), callees),
        [graph.code for graph in module.modules()],
        # Errors quote the user's lines.
        [(origin_in(node.stack_trace or ""), node.meta.get("custom")) for node in nodes_of(module)],
        list(_input_facts(module, inputs)),
    ]
    return digest(facts).hex()


def can_be_keyed(module: fx.GraphModule) -> bool:
    return all(isinstance(graph, fx.GraphModule) and _calls_only_torch(graph) for graph in module.modules())


def process_facts(settings: Settings) -> tuple[Any, ...] | None:
    """What every compilation depends on. None if the user's own code has a say in that."""
    state = tracing_state()
    if state is None:
        return None
    versions = _source_digest(), torch.__version__, torch.version.git_version
    return versions, settings, state, host_processor(), torch.get_num_threads()


def nodes_of(module: fx.GraphModule) -> list[fx.Node]:
    return [node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]


def _callees_of(module: fx.GraphModule) -> list[Any]:
    """The functions that it calls, and the methods of Tensor."""
    functions = [node.target for node in nodes_of(module) if node.op == "call_function"]
    methods = [getattr(torch.Tensor, str(node.target), None) for node in nodes_of(module) if node.op == "call_method"]
    return list(dict.fromkeys(functions + methods))


def devices_of(module: fx.GraphModule) -> set[torch.device]:
    return {x.device for node in nodes_of(module) if isinstance(x := node.meta.get("example_value"), torch.Tensor)}


def device_facts(devices: Iterable[torch.device]) -> list[str]:
    return sorted(map(_facts_of_device, devices))


def symbolic_inputs(module: fx.GraphModule) -> list[torch.SymInt | torch.SymFloat]:
    """The numbers that may differ between calls of the graph.

    A float comes as a tensor, which is read where it is first needed: that may be in the body of a checkpoint.
    """
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    reads = [node for graph in graphs for node in graph.find_nodes(op="call_method", target="item")]
    values = [node.meta.get("example_value") for node in (*module.graph.find_nodes(op="placeholder"), *reads)]
    return [x for x in values if isinstance(x, torch.SymInt | torch.SymFloat) and x.node.has_hint()]


def _calls_only_torch(module: fx.GraphModule) -> bool:
    if "_checkpoint_context_fn" in module.meta:
        return False
    arguments: list[Any] = []
    for node in module.graph.nodes:
        if node.op == "call_module" or (node.op == "call_function" and not _is_torchs_own(node.target)):
            return False
        fx.node.map_aggregate((node.args, node.kwargs), arguments.append)
    return all(isinstance(argument, _LITERALS) for argument in arguments)


def _is_torchs_own(target: Any) -> bool:
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).partition(".")[0] in _NAMESPACES or target in (annotations.shard, annotations.result)
    if isinstance(target, HigherOrderOperator):
        return target.name() in _HIGHER_ORDER_OPS
    if isinstance(target, types.FunctionType):
        # One that is made as Dynamo runs, such as a hook's trampoline, may hold anything.
        is_made_by_dynamo = target.__closure__ is not None and "/_dynamo/" in target.__code__.co_filename
        return target.__code__.co_filename.startswith(_LIBRARY_FOLDERS) and not is_made_by_dynamo
    is_native = isinstance(target, types.BuiltinFunctionType | type)
    return is_native and (target.__module__ or "").partition(".")[0] in (*_LIBRARIES, "meshfuse")


def _input_facts(module: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    held = inputs[: len(inputs) - len(placeholders)]
    yield [is_static_input(node) for node in placeholders]
    for x in [*held, *(node.meta["example_value"] for node in placeholders)]:
        if isinstance(x, torch.Tensor):
            yield x.dtype, x.device, x.layout, x.shape, x.requires_grad, x.is_leaf, x.is_conj(), x.is_neg()
            yield (x.stride(), x.storage_offset()) if x.layout == torch.strided else None
        else:
            yield x
    yield [x.node.shape_env.bound_sympy(x.node.expr) for x in symbolic_inputs(module)]
    storages: dict[int, int] = {}
    tensors = [x for x in inputs if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    yield [(storages.setdefault(storage_id(x), len(storages)), x.is_inference()) for x in tensors]


def _facts_of_device(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    return repr((device, generates_for(device), gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count))


@functools.cache
def _source_digest() -> str:
    package = Path(cache.__file__).parents[1]
    contents = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            contents.update(path.read_bytes())
    return contents.hexdigest()
