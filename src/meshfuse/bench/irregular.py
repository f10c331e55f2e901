"""`meshfuse bench irregular`: scans, selection, scatters and windows, measured as in `kernels.py`."""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuse.bench import kernels
from meshfuse.bench.workloads import Inputs, Workload, widened

_WORDS = 128_256


def running_mean(x: Tensor) -> Tensor:
    return (widened(x).cumsum(-1) / torch.arange(1, x.shape[-1] + 1, device=x.device)).type_as(x)


def worst_drawdown(returns: Tensor) -> Tensor:
    wealth = widened(returns).cumsum(0)
    return (wealth.cummax(0).values - wealth).amax(0)


def choose_experts(logits: Tensor, bias: Tensor) -> Tensor:
    best = (widened(logits).sigmoid() + bias).topk(6).values
    return best / best.sum(-1, keepdim=True)


def likely_words(logits: Tensor) -> Tensor:
    """Top-k, then top-p. The draw is left out, so that the result can be compared."""
    chances = (widened(logits) / 0.7).topk(40).values.softmax(-1)
    return chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)


def trimmed_mean(x: Tensor) -> Tensor:
    return widened(x.sort().values[:, 25:-25]).mean(-1)


def embed(table: Tensor, words: Tensor) -> Tensor:
    return F.embedding(words, table) * math.sqrt(table.shape[1])


def edge_softmax(scores: Tensor, nodes: Tensor, targets: Tensor) -> Tensor:
    """Over the edges that lead to each node of a graph."""
    scores, empty = widened(scores), torch.zeros_like(widened(nodes))
    largest = empty.scatter_reduce(0, targets[:, None].expand_as(scores), scores, "amax", include_self=False)
    weights = (scores - largest[targets]).exp()
    return weights / empty.index_add(0, targets, weights)[targets]


def neighbour_sum(nodes: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return widened(nodes).index_add(0, targets, widened(nodes[sources])).relu().type_as(nodes)


def pick(logits: Tensor, places: Tensor) -> Tensor:
    return logits.gather(1, places).tanh()


def relu_then_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x.relu(), 2)


def merge_levels(coarse: Tensor, fine: Tensor) -> Tensor:
    return (F.interpolate(coarse, fine.shape[2:], mode="bilinear") + fine).relu()


def short_convolution(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
    return F.conv1d(F.pad(x, (2, 0)), weight, groups=x.shape[1]) * gate


def _zipf(make: Inputs, count: int, words: int) -> Tensor:
    """As in text: the nth most frequent word comes in proportion to 1 / n."""
    return (make.batch(words) ** torch.rand(make.batch(count), device=make.device)).long() - 1


def _edges(make: Inputs) -> Tensor:
    return make.labels(2_000_000, make.batch(200_000))


WORKLOADS = {
    "running_mean": Workload(running_mean, lambda make: (make.batched(8192, 8192),)),
    "worst_drawdown": Workload(worst_drawdown, lambda make: (make.fixed(2520, make.batch(16384)),)),
    "choose_experts": Workload(choose_experts, lambda make: (make.batched(262144, 160), make.fixed(160))),
    "likely_words": Workload(likely_words, lambda make: (make.batched(64, _WORDS),)),
    "trimmed_mean": Workload(trimmed_mean, lambda make: (make.batched(65536, 500),)),
    "embed_train": Workload(
        embed, lambda make: (make.batched(50_000, 1024), _zipf(make, 65536, 50_000)), is_training=True
    ),
    "edge_softmax": Workload(
        edge_softmax, lambda make: (make.batched(2_000_000, 8), make.batched(200_000, 8), _edges(make))
    ),
    "neighbour_sum": Workload(neighbour_sum, lambda make: (make.batched(200_000, 64), _edges(make), _edges(make))),
    "pick_train": Workload(
        pick,
        lambda make: (make.batched(4096, 8192), torch.randint(8192, (make.batch(4096), 256), device=make.device)),
        is_training=True,
    ),
    "relu_then_pool_train": Workload(relu_then_pool, lambda make: (make.batched(64, 128, 112, 112),), is_training=True),
    "merge_levels_train": Workload(
        merge_levels,
        lambda make: (make.channels_last(32, 256, 50, 50), make.channels_last(32, 256, 100, 100)),
        is_training=True,
    ),
    "short_convolution_train": Workload(
        short_convolution,
        lambda make: (make.batched(16, 1024, 4096), make.fixed(1024, 1, 3), make.batched(16, 1024, 4096)),
        is_training=True,
    ),
}

add_arguments = kernels.add_arguments


def run(options: argparse.Namespace) -> int:
    return kernels.run(options, "irregular", WORKLOADS)
