import math

import pytest
import torch
import torch.nn.functional as F
from harness import generating_for

import meshfuse
from meshfuse.nvfuser import DataType, FusionDefinition
from meshfuse.nvfuser.ops import philox

COUNT = 1 << 16


def distributions(dtype, is_seeded):
    with FusionDefinition() as fd:
        like = fd.define_tensor([-1], dtype=dtype)
        state = dict(zip(("rng_seed", "rng_offset"), fd.define_vector(2))) if is_seeded else {}
        fd.add_output(fd.ops.uniform(-1.5, 3.5, shape=like.shape(), dtype=dtype, **state))
        fd.add_output(fd.ops.normal(2.0, 3.0, [COUNT], dtype=dtype, **state))
        fd.add_output(fd.ops.rand_like(like, **state))
        fd.add_output(fd.ops.randn_like(like, **state))
    return fd


@pytest.mark.parametrize("is_seeded", [False, True])
@pytest.mark.parametrize(
    ("data_type", "dtype"),
    [(DataType.BFloat16, torch.bfloat16), (DataType.Float, torch.float32), (DataType.Double, torch.float64)],
)
def test_distributions(device, reprinted, data_type, dtype, is_seeded):
    fd, like = distributions(data_type, is_seeded), torch.empty(COUNT, dtype=dtype, device=device)

    def draw(seed):
        torch.manual_seed(0 if is_seeded else seed)
        return fd.execute([like, seed, 0] if is_seeded else [like])

    results = draw(1)
    moments = [(1, 5 / math.sqrt(12)), (2, 3), (0.5, 1 / math.sqrt(12)), (0, 1)]
    for result, (mean, deviation) in zip(results, moments, strict=True):
        assert result.dtype == dtype
        assert abs(result.double().mean() - mean) < 5 * deviation / math.sqrt(COUNT) + 2 * torch.finfo(dtype).eps
        assert abs(result.double().std() / deviation - 1) < 0.02
    assert results[0].min() >= -1.5 and results[0].max() < 3.5 and results[2].min() >= 0 and results[2].max() < 1
    assert all(map(torch.equal, draw(1), results)) and not any(map(torch.equal, draw(2), results))
    assert reprinted(fd).fusion == fd.fusion
    fallbacks = fd.explain([like, 1, 0] if is_seeded else [like]).fallbacks
    assert set(fallbacks) == ({"meshfuse.key_on_cpu.default"} if is_seeded and device.type == "cpu" else set())


def test_a_seed_and_an_offset_alone_decide_the_numbers(device):
    with FusionDefinition() as fd:
        seed, offset = fd.define_vector(2)
        fd.add_output(fd.ops.uniform(0.0, 1.0, [3, 333], rng_seed=seed, rng_offset=offset))
    (first,), (second,) = fd.execute([7, 0], device=device), fd.execute([7, 1], device=device)
    assert not torch.isin(first, second).sum() > 3
    with meshfuse.disabled():
        assert torch.equal(fd.execute([7, 0], device=device)[0], first)


@pytest.mark.parametrize("seed", [7, 2**63 - 5])
def test_a_seed_and_an_offset_replay_the_draws_after_manual_seed(device, seed):
    def draws(is_seeded):
        with FusionDefinition() as fd:
            given = fd.define_vector(2) if is_seeded else None
            for count, op in enumerate((fd.ops.uniform, fd.ops.normal)):
                state = {"rng_seed": given[0], "rng_offset": fd.ops.add(given[1], count)} if given else {}
                fd.add_output(op(0.5, 2.0, [5, 9], **state))
        return fd

    free, seeded = draws(is_seeded=False), draws(is_seeded=True)
    torch.manual_seed(seed)
    for offset in (0, 2, 4):  # each draw takes one
        assert all(map(torch.equal, free.execute([], device=device), seeded.execute([seed, offset], device=device)))


def test_the_key_on_cuda_is_the_first_two_words_of_philox():
    """Against the known answer of Philox4x32-10 for a zero key and counter, from its authors' test vectors."""
    seeds, offsets = torch.tensor([0, 2**63 - 5]), torch.tensor([0, 2**40])
    with generating_for("shim"):
        keys = meshfuse.jit(philox.key_on_cuda)(seeds, offsets)
    assert keys[0] == 0x6627E8D5_E169C58D - 2**63 and torch.equal(keys, philox.key_on_cuda(seeds, offsets))


def attention_and_gradients(ops, q, k, v, grad, dropout, is_causal, scale):
    result, rows, seed, offset = ops.sdpfa_fwd(q, k, v, dropout_p=dropout, is_causal=is_causal, scale=scale)
    return result, rows, *ops.sdpfa_bwd(grad, q, k, v, result, rows, dropout, is_causal, seed, offset, scale)


@pytest.mark.parametrize(
    ("dtype", "batch", "features", "keys", "is_causal"),
    [
        (torch.bfloat16, (2,), (16, 16), 6, True),
        (torch.float16, (2, 2), (6, 6), 9, False),
        (torch.float32, (2,), (8, 8), 9, True),
        (torch.float64, (2,), (8, 4), 6, True),
    ],
)
def test_attention(define, device, dtype, batch, features, keys, is_causal):
    def heads(tokens, width):
        return torch.randn(*batch, tokens, 3, width, dtype=dtype, device=device).transpose(-2, -3)

    q, k, v, grad = heads(6, features[0]), heads(keys, features[0]), heads(keys, features[1]), heads(6, features[1])
    inputs = [q, k, v, grad, 0.0, is_causal, 0.3]
    results = define(attention_and_gradients, *inputs).execute(inputs)

    exact = [x.double().requires_grad_() for x in (q, k, v)]
    scores = exact[0] @ exact[1].mT * 0.3
    scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool() & is_causal, -math.inf)
    result = scores.softmax(-1) @ exact[2]
    expected = [result, scores.logsumexp(-1), *torch.autograd.grad(result, exact, grad.double())]
    tolerance = 16 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=tolerance, atol=tolerance)
    assert [x.dtype for x in results] == [dtype, torch.promote_types(dtype, torch.float32), dtype, dtype, dtype]
    assert [gradient.stride() for gradient in results[2:]] == [x.stride() for x in (q, k, v)]
    assert results[0].stride() == q.stride() or features[0] != features[1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_backward_of_attention_drops_what_the_forward_did(define, device, dtype):
    q, k = torch.randn(2, 2, 2, 16, 16, dtype=dtype, device=device)
    identity = torch.eye(16, dtype=dtype, device=device).expand(2, 2, 16, 16).contiguous()
    inputs = [q, k, identity, identity.clone(), 0.25, False, 0.1]
    dropped, _, _, _, grad_v = define(attention_and_gradients, *inputs).execute(inputs)
    weights = (q.double() @ k.double().mT * 0.1).softmax(-1)
    assert 0.18 < (dropped == 0).double().mean() < 0.32
    torch.testing.assert_close(dropped, torch.where(dropped == 0, 0, weights / 0.75).to(dtype), rtol=4e-3, atol=0)
    torch.testing.assert_close(grad_v, dropped.mT, rtol=4e-3, atol=0)


def test_attention_with_a_bias_and_a_mask(check, device):
    q, k, v = torch.randn(3, 2, 3, 2, 5, 4, device=device)
    bias, mask = torch.randn(2, 1, 2, 5, 5, device=device), torch.rand(2, 3, 1, 1, 5, device=device) > 0.3
    mask[0, 0] = False
    cases = {
        "masked": (
            lambda ops, q, k, v, bias, mask: ops.sdpfa_fwd(q, k, v, bias=bias, mask=mask)[0],
            lambda *_: F.scaled_dot_product_attention(q, k, v, bias.masked_fill(~mask, -math.inf)),
        )
    }
    check(cases, q, k, v, bias, mask)


def test_attention_takes_its_options_in_their_older_positions(define):
    q = torch.randn(1, 2, 3, 8)
    older = define(lambda ops, q: ops.sdpfa_fwd(q, q, q, 0.1, True, scale=0.5)[0], q)
    newer = define(lambda ops, q: ops.sdpfa_fwd(q, q, q, None, None, 0.1, True, 0.5)[0], q)
    assert older.fusion == newer.fusion
