"""`print_kernel`, which nvFuser answers without inputs. Our kernels depend on sizes, so some are made up."""

from typing import Any

import torch

from meshfuse.nvfuser.axes import Kind
from meshfuse.nvfuser.dtypes import converted
from meshfuse.nvfuser.enums import IdMappingMode
from meshfuse.nvfuser.executor import kernel_sources
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.inputs import memory_order
from meshfuse.nvfuser.placement import layouts_of
from meshfuse.nvfuser.runner import Runner
from meshfuse.nvfuser.scheduling import checks, requests
from meshfuse.nvfuser.scheduling.extents import extents_of, launch_extents
from meshfuse.nvfuser.scheduling.idm import IdModel
from meshfuse.nvfuser.scheduling.steering import Steering
from meshfuse.nvfuser.values import TensorView

_MADE_UP_BITS = 18  # the input with the most axes gets about 2**18 elements


def kernels_for_made_up_inputs(fusion: Fusion) -> str:
    checks.require_compilable(fusion)
    inputs, runner = _made_up_inputs(fusion), Runner(fusion, copies_views=True)
    try:
        launch = launch_extents(fusion, extents_of(fusion, runner.shapes(inputs)))
    except RuntimeError as error:
        raise RuntimeError(
            "print_kernel() found no sizes that fit this definition. Call `fd.cuda_code_for(inputs)` instead."
        ) from error
    heuristic = fusion.heuristic
    launch |= heuristic.lparams.extents() if heuristic else {}
    with Steering(requests.wanted_shape(fusion, launch, heuristic)).applied():
        return kernel_sources(runner.explain(inputs))


def _made_up_inputs(fusion: Fusion) -> list[Any]:
    tensors = [x for x in fusion.inputs() if isinstance(x, TensorView)]
    sets = IdModel(fusion).maybe_build_graph(IdMappingMode.exact).disjoint_val_sets()
    known = {sets.representative(axis): size for x in tensors for axis, size in zip(x.axes, fusion.examples.get(x, ()))}
    known |= {
        sets.representative(axis): axis.size for x in fusion.tensors() for axis in x.axes if axis.size is not None
    }
    usual = 2 ** max(_MADE_UP_BITS // max([1, *(x.ndim for x in tensors)]), 1)
    layouts = layouts_of(fusion)

    def made_up(tensor: TensorView) -> torch.Tensor:
        keywords, shape = fusion.parameters[tensor], [known.get(sets.representative(x), usual) for x in tensor.axes]
        stored = [1 if axis.kind is Kind.EXPANDED else size for axis, size in zip(tensor.axes, shape)]
        order = memory_order(keywords["stride_order"]) if "stride_order" in keywords else range(tensor.ndim)
        device = "cuda" if torch.cuda.is_available() and not keywords["is_cpu"] else "cpu"
        whole = torch.empty_permuted(stored, list(order), dtype=tensor.torch_dtype, device=device).expand(shape)
        return layouts[tensor].shard_of(whole, 0) if tensor in layouts else whole

    return [made_up(x) if isinstance(x, TensorView) else converted(1, x.torch_dtype) for x in fusion.inputs()]
