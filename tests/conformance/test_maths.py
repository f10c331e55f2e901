import pytest
import torch
from conformance.maths import ACTIVATIONS, DTYPES, measure
from harness import on_every_processor


def _bound(name, dtype, eagers_error):
    if name == "sqrt":
        return 0.5
    if dtype != torch.float32:
        return max(1, eagers_error)
    return max(4, 2 * eagers_error) if name in ACTIVATIONS else 4


@on_every_processor
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_function_is_within_its_bound(target, dtype):
    errors = measure(target, dtype)
    assert {name: (ours, eagers) for name, (ours, eagers) in errors.items() if ours > _bound(name, dtype, eagers)} == {}
