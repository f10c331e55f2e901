"""Small programs that between them use every factor rule, and a way to get their global graphs."""

import torch
import torch.nn.functional as F

from meshfuse.frontend.aten import annotations, to_graph
from meshfuse.frontend.tracing import aot
from meshfuse.passes.simplify import simplify


def indices(*shape, below):
    return lambda: torch.randint(below, shape)


def distinct(*shape):
    """Each row is a permutation, so that no two writes meet."""
    return lambda: torch.rand(shape).argsort(-1)


def attention(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, None if mask is None else mask.detach(), **options)


def whole_numbers(*shape):
    """Small enough for their products to be exact in bfloat16."""
    return lambda: torch.randint(-1, 2, shape).bfloat16()


def grouped_matmuls(matrix, batch):
    ends = torch.tensor([8, 16], dtype=torch.int32)
    pairs = (matrix, batch), (batch, matrix), (matrix, matrix + 1)
    return *(torch._grouped_mm(*pair, ends) for pair in pairs), torch._grouped_mm(batch, batch + 1)


def rotate(x):
    left, right = x.chunk(2, -1)
    return torch.cat([-right, left], -1)


# An argument is the shape of a random float64 tensor that requires grad, or a function that makes one.
PROGRAMS = {
    "broadcasts": (lambda a, b, c: torch.where(a > b, a * c, b.exp()), (4, 6), (6,), (4, 1)),
    "transposed_sum": (lambda x: x + x.T, (6, 6)),
    "reductions": (lambda x: (x.sum(0), x.amax(1), x.amin((0, 2)), (x > 1).any(1), x.mean()), (4, 6, 5)),
    "product": (lambda x: x.detach().prod(1), (4, 6)),
    "arg_reductions": (lambda x: (x.argmax(1), x.min(0).values), (5, 6)),
    "norms": (lambda x, w, b: F.layer_norm(x, (6,), w, b).softmax(1) + F.rms_norm(x, (6,), w), (2, 4, 6), (6,), (6,)),
    "reshapes": (lambda x: x.reshape(24, 5).sin().reshape(2, 12, 5).cos().reshape(8, 15) * 2, (4, 6, 5)),
    "views": (lambda x: (x.permute(2, 0, 1)[1:, :, ::2] * 2, x.flip(1) + x[0], x.diagonal(0, 0, 2)), (4, 6, 4)),
    "cat_and_pad": (lambda x, y: F.pad(torch.cat([rotate(x), y]), (1, 2)), (4, 3, 6), (2, 3, 6)),
    "iota": (lambda x: x.tril() + torch.arange(6), (4, 6)),
    "integer_division": (lambda a, b: a // (b + 1), indices(4, 6, below=50), indices(4, 6, below=5)),
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=2), (7, 6), indices(4, 3, below=7)),
    "embedding_by_frequency": (lambda w, i: F.embedding(i, w, scale_grad_by_freq=True), (6, 4), indices(4, 2, below=6)),
    "gather": (lambda x, i: x.gather(1, i), (4, 7), indices(4, 6, below=7)),
    "index": (lambda x, i: (x[:, i - 3], x[i, i]), (6, 6, 4), indices(4, below=6)),
    "scatter": (lambda x, i, v: x.scatter(1, i, v), (4, 6), distinct(4, 6), (4, 6)),
    "cross_entropy": (F.cross_entropy, (6, 10), indices(6, below=10)),
    "dot_and_mv": (lambda a, v: torch.dot(v, v) + a @ v, (4, 6), (6,)),
    "linear": (F.linear, (2, 4, 6), (5, 6), (5,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), (4, 1), (4, 6), (6, 8)),
    "baddbmm": (torch.baddbmm, (4, 6), (2, 4, 5), (2, 5, 6)),
    "sum_of_products": (lambda x, a, b: x + (a @ b - 2 * (a @ b.cos())).T, (5, 4), (4, 6), (6, 5)),
    "grouped_matmuls": (grouped_matmuls, whole_numbers(16, 16), whole_numbers(2, 16, 16)),
    "attention": (attention, (2, 6, 5, 8), (2, 6, 3, 8), (2, 6, 3, 8), (2, 1, 5, 3)),
    "grouped_attention": (lambda *xs: attention(*xs, enable_gqa=True), (3, 8, 4, 8), (3, 4, 4, 8), (3, 4, 4, 8)),
    "convolution": (F.conv2d, (3, 4, 5, 5), (6, 4, 3, 3), (6,)),
    "transposed_convolution": (F.conv_transpose1d, (2, 4, 5), (4, 6, 3), (6,)),
    "grouped_convolution": (lambda x, w: F.conv1d(x, w, groups=2), (4, 4, 6), (6, 2, 3)),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, training=True), (4, 6, 3), (6,)),
    "pooling": (lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(x, 2), 2, 1), 2), (2, 4, 8, 8)),
    "scans": (lambda x: (x.cumsum(0), x.detach().cumprod(1), x.detach().logcumsumexp(-1)), (4, 6, 2)),
    "sorting": (lambda x: (*x.sort(1), *x.sort(dim=0, stable=True), *x.topk(2)), (4, 6, 3)),
    "long_sorting": (lambda x: (*x.sort(1), *x.sort(dim=1, stable=True), *x.topk(1025)), (2, 8200)),
    "scatter_reduce": (lambda x, i: x.detach().scatter_reduce(1, i, x.detach().cos(), "amax"), (4, 6), distinct(4, 6)),
    "pointwise_calls": (lambda x, y: torch.igamma(x.detach().abs(), y.detach().abs()) + x.digamma(), (4, 6), (6,)),
}


def example(name):
    """The function, which returns a list, and its arguments."""
    function, *specifications = PROGRAMS[name]
    torch.manual_seed(0)
    arguments = [
        each() if callable(each) else torch.randn(each, dtype=torch.float64, requires_grad=True)
        for each in specifications
    ]

    def listed(*args):
        results = function(*args)
        return list(results) if isinstance(results, tuple) else [results]

    return listed, arguments


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = lambda *args: [annotations.result(each) for each in function(*args)]


def global_graphs(function, arguments):
    """The forward, the backward or None, and their convention."""
    aten = aot.trace_to_aten(_Module(function), arguments)
    forward, backward = (module and simplify(to_graph(module)) for module in (aten.forward, aten.backward))
    return forward, backward, aten.convention
