import pytest
import torch
from harness import compilations
from torch.utils._pytree import tree_leaves

from meshfuse.nvfuser import DataType, FusionCache, FusionDefinition
from meshfuse.nvfuser.pytorch_utils import python_scalar_to_nvfuser_dtype


@pytest.fixture(autouse=True)
def fresh_state():
    FusionCache.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.device(request.param):
        return torch.empty(0).device


def _define(function, *inputs):
    with FusionDefinition() as fd:
        values = [
            fd.from_pytorch(x) if torch.is_tensor(x) else fd.define_scalar(python_scalar_to_nvfuser_dtype(x))
            for x in inputs
        ]
        for output in tree_leaves(function(fd.ops, *values)):
            fd.add_output(output)
    assert _reprinted(fd).fusion == fd.fusion
    return fd


def _reprinted(fd):
    namespace = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), namespace)
    with FusionDefinition() as again:
        namespace["nvfuser_fusion"](again)
    return again


@pytest.fixture
def reprinted():
    """The definition that another's `repr` makes."""
    return _reprinted


@pytest.fixture
def define():
    """A definition with these inputs, whose outputs are those of `function(fd.ops, *values)`. Its repr is checked."""
    return _define


@pytest.fixture
def traces():
    """Grows by one each time that `jit` compiles a graph."""
    with compilations() as made:
        yield made


@pytest.fixture
def check(traces):
    """Runs `{label: (definition, reference)}` as one fusion, and compares each with PyTorch.

    `through_pytorch` names the ATen ops that need not be generated, and None allows any.
    """

    def check(cases, *inputs, through_pytorch=(), **tolerances):
        fd = _define(lambda ops, *values: [ours(ops, *values) for ours, _ in cases.values()], *inputs)
        results = iter(zip(fd.execute(inputs), fd.fusion.outputs(), strict=True))
        for label, (_, reference) in cases.items():
            for expected in tree_leaves(reference(*inputs)):
                result, declared = next(results)
                message = lambda details, label=label: f"{label}: {details}"  # noqa: E731
                torch.testing.assert_close(result, expected, equal_nan=True, msg=message, **tolerances)
                assert (declared.torch_dtype, declared.ndim) == (result.dtype, result.dim()), label
                assert all(axis.size in (None, size) for axis, size in zip(declared.axes, result.shape)), label
        assert next(results, None) is None
        if through_pytorch is not None:
            fallbacks = traces[-1].forward.report().fallbacks
            assert {name.split(".")[1] for name in fallbacks} <= set(through_pytorch)

    return check
