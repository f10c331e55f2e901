"""The private names of torch that running a program needs. Those that tracing needs are in the front end.

Each takes a fraction of the time of its public form, or has none. Importing this does not import Dynamo.
"""

from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

# These skip the dispatcher.
empty_cpu = _guards._empty_strided_cpu
empty_cuda = _guards._empty_strided_cuda
reinterpret_tensor = _guards._reinterpret_tensor

# A CPU build of torch has neither.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

keeps_autograd_graph = torch._C._autograd._get_current_graph_task_keep_graph

frame_evaluation = torch._C._dynamo.eval_frame
record_op = torch._C._profiler._RecordFunctionFast
without_dispatch_modes = torch._C._DisableTorchDispatch
without_function_modes = torch._C.DisableTorchFunction

default_store = torch.distributed.distributed_c10d._get_default_store
spin_gpu = torch.cuda._sleep  # for a number of cycles


def count_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def _are_at(tensors: list[Any], addresses: list[int | None], positions: list[int]) -> bool:
    return all(tensors[position].data_ptr() == addresses[position] for position in positions)


#: Whether the tensors at some positions of a list have these addresses. A CUDA build answers in one call.
are_at = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", _are_at)
