"""The index simplifier and its proofs, against plain integers at every point."""

import itertools
import operator
import pickle
import random

import pytest

from meshfuse.graph.symbolic import (
    Axis,
    Symbol,
    bounds,
    evaluate,
    exact_quotient,
    flatten,
    is_nonnegative,
    larger,
    recombine,
    smaller,
    substitute,
    unflatten,
)

M, N = Symbol("m", minimum=1), Symbol("n", minimum=2)
I, J, K = Axis("i", 6), Axis("j", 4), Axis("k", N)  # noqa: E741
POINTS = [
    {M: m, N: n, I: i, J: j, K: k}
    for m, n, i, j in itertools.product((1, 2, 5), (2, 3), range(6), range(4))
    for k in range(n)
]
DIVISORS = (2, 3, 4, 6, 8, 12, N, 2 * N, 4 * N, M, M * N, N + 1)


def at_each_point(size):
    """Through its printed form, which is Python: that checks the printer, and takes no help from the simplifier."""
    function = eval(f"lambda m, n, i, j, k: {size}")
    return [function(*point.values()) for point in POINTS]


def _combined(operation, left, right):
    return operation(left[0], right[0]), list(map(operation, left[1], right[1]))


def random_index(rng, depth):
    """A simplified expression, and the values that it should have."""

    def one_of(*sizes):
        size = rng.choice(sizes)
        return size, at_each_point(size)

    if depth == 0:
        return one_of(I, J, K, I * 4 + J, J * N + K, 5 - I, M, N, rng.randint(-7, 7))
    inner = random_index(rng, depth - 1)
    operation = rng.choice((operator.add, operator.sub, operator.mul, *[operator.floordiv, operator.mod] * 2))
    if operation in (operator.add, operator.sub):
        return _combined(operation, inner, random_index(rng, rng.randrange(depth)))
    return _combined(operation, inner, one_of(*DIVISORS))


@pytest.mark.parametrize("seed", range(4))
def test_simplified_indices_keep_their_values_and_stay_in_their_bounds(seed):
    rng = random.Random(seed)
    for _ in range(400):
        index, values = random_index(rng, rng.randint(1, 4))
        assert at_each_point(index) == values, index
        assert at_each_point(recombine(index)) == values, index
        assert evaluate(index, POINTS[-1].get) == values[-1], index
        assert pickle.loads(pickle.dumps(index)) == index
        low, high = bounds(index)
        assert low is None or all(map(operator.le, at_each_point(low), values)), index
        assert high is None or all(map(operator.ge, at_each_point(high), values)), index
        assert not is_nonnegative(index) or min(values) >= 0, index


def test_substitution_simplifies_soundly():
    rng = random.Random(0)
    for _ in range(300):
        index, _ = random_index(rng, 3)
        replacement = rng.choice((5 - I, J + 1, I // 2 * 2, (I + K) % 6))
        expected = at_each_point(f"(lambda i: {index})({replacement})")
        assert at_each_point(substitute(index, {I: replacement})) == expected, index


def test_smaller_larger_and_exact_quotients():
    sizes = (1, 2, 3, M, N, N - 2, M + N, M * N, 2 * N, N // 2, M * N + N, N * N - 1, smaller(M, N), larger(M - 3, 0))
    for a, b in itertools.product(sizes, repeat=2):
        assert at_each_point(smaller(a, b)) == at_each_point(f"min({a}, {b})")
        assert at_each_point(larger(a, b)) == at_each_point(f"max({a}, {b})")
        assert exact_quotient(a * b, b) == a
        if (quotient := exact_quotient(a, b)) is not None:
            assert quotient * b == a


@pytest.mark.parametrize("extents", [(2, 3, 4), (N, 4, 3), (4, N, M), (M, N + 1)], ids=str)
def test_a_reshape_and_its_inverse_leave_no_division(extents):
    index = tuple(Axis(f"a{dim}", extent) for dim, extent in enumerate(extents))
    assert unflatten(flatten(index, extents), extents) == index
    flat = Axis("flat", flatten([extent - 1 for extent in extents], extents) + 1)
    assert flatten(unflatten(flat, extents), extents) == flat
