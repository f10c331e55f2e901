import pytest
import torch
import torch.nn.functional as F
from harness import check, generating_for, on_devices, on_targets
from ops.tables import FLOAT8, check_table, over_dtypes, sample

import meshfuse

READS = (
    *("F.embedding(grid, x[0])", "x.index_select(1, row)", "x.index_select(2, row.int())", "x[0].gather(1, grid)"),
    *("x[row - 3]", "x[:, grid]", "x[row, :, row]", "x[:, grid, row]", "x[0, :3].take_along_dim(grid, 1)"),
)
WRITES = (
    *("x.index_put((row,), x[:4] )", "x.index_copy(1, row, x[:, 1:5])", "x.index_fill(2, row, 1)"),
    *("x[0].scatter(1, row.expand(3, 4), x[1])", "x[0].scatter(0, grid, 1)"),
)


@on_targets
@over_dtypes(torch.float32, torch.bfloat16, torch.int64, torch.bool, FLOAT8[0])
def test_reads_and_writes_through_indices(target, dtype):
    indices = {"row": torch.tensor([4, 0, 2, 1]), "grid": sample(3, 4, dtype=torch.int64) % 5}
    table = READS + WRITES if target != "shim" else READS[::4] + WRITES[:1]
    check_table(target, table, x=sample(5, 6, 24, dtype=dtype), **indices)


@on_targets
@pytest.mark.parametrize("value", [1, torch.tensor(2.0)], ids=["number", "tensor"])
@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::2, 1:], lambda x: x[:, None, :4]], ids=["transposed", "gaps", "unit dim"]
)
def test_filling_by_index_keeps_any_layout(target, view, value):
    arguments = view(sample(6, 8)), torch.tensor([2, -1]), value
    check(target, lambda x, index, value: x.index_fill(0, index, value), *arguments, exact=True)
    report = check(target, lambda x, index, value: x.index_fill_(0, index, value), *arguments, exact=True)
    assert len(report.kernels) == 1 and "empty" not in report.host_program


@on_devices
def test_an_embedding_fuses_with_what_follows(target):
    def embed(tokens, words, places):
        return F.layer_norm(F.embedding(tokens, words) + places, (32,))

    report = check(target, embed, torch.tensor([[3, 0, 9], [9, 9, 1]]), sample(10, 32), sample(3, 32))
    assert len(report.kernels) == 1


@pytest.mark.parametrize("target", ["cpu", "shim"])
@pytest.mark.parametrize(
    ("access", "bad"),
    [
        (lambda x, index: x[index], (5, -6, 2**32)),
        (lambda x, index: F.embedding(index, x), (5, -1)),
        (lambda x, index: x.index_put((index,), x[0]), (5, -6)),
    ],
    ids=["index", "embedding", "index_put"],
)
def test_a_bad_index_raises(target, access, bad):
    with generating_for(target):
        compiled = meshfuse.jit(access)
        for index in bad:
            with pytest.raises(IndexError if target == "cpu" else RuntimeError, match="out of"):
                compiled(sample(5, 8), torch.tensor([0, index, 1]))
