"""The part of `FusionDefinition` that records a fusion, and runs nothing."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from meshfuse.nvfuser import inputs as defining
from meshfuse.nvfuser import ops
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.fusion import Fusion, being_defined
from meshfuse.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from meshfuse.nvfuser.registry import OPS
from meshfuse.nvfuser.values import Scalar, TensorView

UNDEFINED = "Fusion does not exist! Use `with FusionDefinition() as fd: ...` to define a fusion."


class Recorder:
    ops = ops

    _fusion: Fusion | None = None

    def __enter__(self) -> Self:
        self._fusion = Fusion()
        self._token = being_defined.set(self._fusion)
        return self

    def __exit__(self, *_: Any) -> None:
        being_defined.reset(self._token)
        del self._token

    @property
    def fusion(self) -> Fusion:
        if self._fusion is None:
            raise NotImplementedError(UNDEFINED)
        return self._fusion

    define_tensor = staticmethod(defining.define_tensor)
    define_scalar = define_constant = staticmethod(defining.define_scalar)
    define_vector = staticmethod(defining.define_vector)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_pytorch() takes a torch.Tensor, not a {type(tensor).__name__}")
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=torch_dtype_to_nvfuser_dtype(tensor.dtype),
            static_sizes=static_sizes,
            is_cpu=tensor.is_cpu and tensor.dim() == 0,
        )

    def add_output(
        self, output: TensorView, alias_input: Any = None, stride_order: Sequence[int] | None = None
    ) -> None:
        """With `alias_input`, the output is written to that input and not returned."""
        if isinstance(alias_input, list | tuple):
            alias_input, stride_order = None, alias_input
        if stride_order and not isinstance(output, Scalar):
            output = OPS["stride_order"](output, stride_order)
        self.fusion.add_output(output, alias_input)


def defined_by(source: str, data_types: Any = DataType) -> Fusion:
    """Runs what `repr` printed, with `data_types` for its `DataType`."""
    namespace: dict[str, Any] = {"FusionDefinition": Recorder, "DataType": data_types}
    exec(source, namespace)
    with Recorder() as definition:
        namespace["nvfuser_fusion"](definition)
    return definition.fusion
