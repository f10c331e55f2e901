"""What eager refuses for its values, we refuse. On the CPU only, since a failed check leaves a GPU unusable."""

import math

import pytest
import torch
import torch.nn.functional as F
from through_dynamo import check_calls, compiled, reports
from torch import tensor

X = torch.linspace(0.1, 0.9, 12).view(3, 4)

# Each with a good and a bad argument.
CASES = {
    "bce input": (lambda p: F.binary_cross_entropy(p, X[0, :2]), [0.0, 1.0], [0.5, 1.5]),
    "bce input of NaN": (lambda p: F.binary_cross_entropy(p, X[0, :2]), [0.0, 1.0], [0.5, math.nan]),
    "bce target": (lambda y: F.binary_cross_entropy(X[0, :2], y), [0.0, 1.0], [0.0, 255.0]),
    "bernoulli": (lambda p: torch.bernoulli(p), [0.0, 1.0], [0.5, 1.5]),
    "index_copy": (lambda i: X.index_copy(0, i, X[:1]), [2], [-1]),
    "index_fill": (lambda i: X.index_fill(0, i, 1), [-3], [3]),
    "one_hot above": (lambda i: F.one_hot(i, 4), [0, 3], [0, 4]),
    "one_hot below": (lambda i: F.one_hot(i, num_classes=4), [0, 3], [0, -1]),
    "cross_entropy": (lambda i: F.cross_entropy(X, i), [0, 3, -100], [0, -1, 1]),
    "multi_margin_loss": (lambda i: F.multi_margin_loss(X, i), [0, 3, 1], [0, -1, 1]),
    "multilabel_margin_loss": (lambda i: F.multilabel_margin_loss(X[0], i), [3, 0, -1, 1], [3, -2, -1, 1]),
    "take": (lambda i: X.take(i), [-12, 11], [0, 12]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_is_refused(name):
    function, good, bad = CASES[name]
    ours = compiled(function)
    with reports() as found:
        torch.testing.assert_close(ours(tensor(good)), function(tensor(good)))
    assert found[0].fallbacks == []
    for run in (function, ours):
        with pytest.raises((RuntimeError, IndexError)):
            run(tensor(bad))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_labels_after_the_first_minus_one_do_not_count(reduction):
    labels = tensor([[3, 0, -1, 1], [2, 2, 1, 0], [-1, 0, 1, 2]])
    check_calls("cpu", lambda x: F.multilabel_margin_loss(x, labels, reduction=reduction), (X.sin().requires_grad_(),))


def test_a_checked_loss_has_a_gradient():
    p = X.clone().requires_grad_()
    losses = [
        run(p, X.flip(0)) for run in (compiled(lambda p, y: F.binary_cross_entropy(p, y)), F.binary_cross_entropy)
    ]
    torch.testing.assert_close(*(torch.autograd.grad(loss, p) for loss in losses))
