"""The op by which a decomposition makes the checks on values that eager's kernel makes."""

import torch

from meshfuse.frontend.aten.rules import Site, lowers
from meshfuse.graph.builder import Tensor
from meshfuse.graph.ir import Check

_library = torch.library.Library("meshfuse", "FRAGMENT")
_library.define("checked(Tensor x, Tensor is_valid, str message) -> Tensor")

#: `x`, or an error wherever the element of `is_valid` that belongs to one of its own is false.
checked = torch.ops.meshfuse.checked.default


def _check_and_copy(x: torch.Tensor, is_valid: torch.Tensor, message: str) -> torch.Tensor:
    torch._assert_async(is_valid.all(), message)
    return x.clone()


_library.impl("checked", _check_and_copy, "CompositeExplicitAutograd")
torch.library.register_fake(checked, lambda x, *_: torch.empty_like(x), lib=_library)


@lowers(checked)
def lower_checked(site: Site, x: Tensor, is_valid: Tensor, message: str) -> Tensor:
    return site.builder.tensor(Check(message), [x, is_valid.expand(x.shape)], x.type)
