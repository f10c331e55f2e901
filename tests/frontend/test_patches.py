"""Each of the attributes of torch that we replace still has an effect, and is put back."""

import contextlib
import functools

import pytest
import torch
from through_dynamo import check_calls, compiled, reports
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._subclasses.functional_tensor import FunctionalTensorMode

import meshfuse
from meshfuse.frontend.calling import warm_start
from meshfuse.frontend.jit import frames
from meshfuse.frontend.tracing import patches


def _overlapping_result(x):
    return (x * 2).unfold(0, 3, 1)


def _write_through_windows(x):
    y = x * 2
    y.unfold(0, 2, 3).mul_(3)
    return y


@torch.library.custom_op("meshfuse_tests::negate", mutates_args=("x",))
def negate(x: torch.Tensor) -> None:
    x.neg_()


def _leaf():
    return torch.randn(5, requires_grad=True)


def _change_a_float():
    x = torch.randn(5)
    with reports() as found:
        ours = compiled(lambda x, scale: torch.add(x, x, alpha=scale))
        for scale in (0.5, 0.25, 0.75):
            torch.testing.assert_close(ours(x, scale), x + x * scale)
    assert len(found) == 2  # with the first value, and with any


def _use_a_cache():
    made = []

    @functools.lru_cache
    def table(length):
        made.append(length)
        return torch.ones(length)

    compiled = meshfuse.jit(lambda x: x + table(5))
    compiled(_leaf()), compiled(_leaf())
    assert made == [5]


def _change_a_class():
    class Schedule:
        step, scales = 0, []

    def function(x):
        Schedule.step += 1
        Schedule.scales.append(Schedule.step)
        return x * Schedule.scales[-1]

    ours = meshfuse.jit(function)
    assert [ours(torch.ones(())).item() for _ in range(3)] == Schedule.scales == [1, 2, 3]


def _read_globals_of_a_script():
    script = {"__name__": "math", "pi": 3}
    exec("def times_pi(x): return x * pi", script)
    ours = meshfuse.jit(script["times_pi"])
    for script["pi"] in (3, 4):
        assert ours(torch.ones(())) == script["pi"]


def _select_and_merge():
    def function(x, mask):
        return x[0].masked_select(mask) * 2, x.unique_consecutive(dim=-1) + 1

    args = torch.tensor([[1, 1, 2], [3, 3, 4]]), torch.ones(2, 3, dtype=torch.bool)
    torch.testing.assert_close(meshfuse.jit(function)(*args), function(*args))


# Whether this release of torch does without a patch.
IS_NEEDLESS = {
    "_globals_are_the_functions_own": torch.__version__ >= "2.14",
    "_class_attributes_are_followed": torch.__version__ >= "2.12",
    "_dense_tangents": torch.__version__ < "2.12",
}
NEEDED_BY = {
    "_dense_tangents": lambda: check_calls("cpu", _overlapping_result, (_leaf(),)),
    "_faithful_functionalization": lambda: check_calls("cpu", _write_through_windows, (_leaf(),)),
    "_floats_stay_numbers": _change_a_float,
    "_views_keep_their_offsets": lambda: check_calls("cpu", lambda x: negate(x[1:3]), (torch.randn(6)[1:],)),
    "_caches_are_used": _use_a_cache,
    "_class_attributes_are_followed": _change_a_class,
    "_globals_are_the_functions_own": _read_globals_of_a_script,
    "_sizes_from_data": _select_and_merge,
    "scalar_indices_stay_unread": lambda: meshfuse.explain(lambda x: x[x.argmax()] * 2, torch.randn(5)),
}


@pytest.mark.parametrize("patch", NEEDED_BY)
def test_a_program_is_right_with_the_patch_and_wrong_without(patch, monkeypatch):
    monkeypatch.setattr(warm_start, "graph_key", lambda *_: None)
    NEEDED_BY[patch]()
    if IS_NEEDLESS.get(patch):
        return
    monkeypatch.setattr(frames if hasattr(frames, patch) else patches, patch, contextlib.nullcontext)
    with pytest.raises((AssertionError, IndexError, RuntimeError, meshfuse.MeshfuseError)):
        NEEDED_BY[patch]()


def test_nothing_stays_patched():
    def attributes():
        return vars(MemoryFormatMeta)["from_tensor"], vars(FunctionalTensorMode)["__torch_dispatch__"]

    before = attributes()
    check_calls("cpu", _write_through_windows, (torch.randn(5),))
    assert attributes() == before
