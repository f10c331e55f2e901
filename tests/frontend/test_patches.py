"""Each of the attributes of torch that we replace still has an effect, and is put back."""

import contextlib
from unittest import mock

import pytest
import torch
from through_dynamo import check_calls
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._subclasses.functional_tensor import FunctionalTensorMode

from meshfuse.frontend import patches


def _overlapping_result(x):
    return (x * 2).expand(4, 5)


def _write_through_windows(x):
    y = x * 2
    y.unfold(0, 2, 3).mul_(3)
    return y


NEEDED_BY = {"_dense_tangents": _overlapping_result, "_faithful_functionalization": _write_through_windows}


@pytest.mark.parametrize("patch", NEEDED_BY)
def test_a_program_is_right_with_the_patch_and_wrong_without(patch):
    arguments = (torch.randn(5, requires_grad=True),)
    check_calls("cpu", NEEDED_BY[patch], arguments)
    with mock.patch.object(patches, patch, contextlib.nullcontext), pytest.raises((AssertionError, RuntimeError)):
        check_calls("cpu", NEEDED_BY[patch], arguments)


def test_nothing_stays_patched():
    def attributes():
        return vars(MemoryFormatMeta)["from_tensor"], vars(FunctionalTensorMode)["__torch_dispatch__"]

    before = attributes()
    check_calls("cpu", _write_through_windows, (torch.randn(5),))
    assert attributes() == before
