import pytest
import torch
import torch.nn.functional as F
from harness import GPU, check

pytestmark = pytest.mark.usefixtures("library_products")


def signs(*shape):
    """Sparse enough that every sum is exact in bfloat16, so that eager may use its faster float64 matmul."""
    generator = torch.Generator().manual_seed(sum(shape))
    return (
        torch.randint(-1, 2, shape, generator=generator) * (torch.rand(shape, generator=generator) < 0.1)
    ).bfloat16()


@pytest.mark.parametrize("target", ["shim", GPU])
@pytest.mark.parametrize("k, n", [(1024, 1001), (1003, 1001)])
def test_a_misaligned_linear_is_padded_in_all_three_products(target, k, n):
    def function(x, weight, bias, scale):
        y = F.linear(x, weight, bias)
        gradient = y.sign() * scale
        return y, gradient @ weight, gradient.T @ x

    report = check(target, function, signs(1100, k), signs(n, k), signs(n), signs(n), exact=True, in_float64=True)
    calls = [line for line in report.host_program.splitlines() if "mm(" in line]
    assert len(calls) == 3
    assert not any("1001" in call or "1003" in call for call in calls)


@pytest.mark.parametrize("target", ["shim", GPU])
@pytest.mark.parametrize("tokens, first", [(600, "input"), (2600, "weight")])
def test_the_gradients_of_a_padded_linear_come_in_the_order_that_needs_least_memory(target, tokens, first):
    def backward(gradient, x, weight, tied):
        of_weight, of_input = gradient.T @ x, gradient @ weight
        return of_input, of_weight + tied

    arguments = signs(tokens, 2001), signs(tokens, 1024), signs(2001, 1024), signs(2001, 1024)
    report = check(target, backward, *arguments, exact=True, in_float64=True)
    products = ["weight" if "arg1" in line else "input" for line in report.host_program.splitlines() if "mm(" in line]
    assert len(products) == 2 and products[0] == first


@pytest.mark.parametrize("target", ["cpu", "shim"])
def test_a_small_matmul_is_left_alone(target):
    assert check(target, torch.mm, signs(70, 41), signs(41, 67), exact=True).kernels == []
