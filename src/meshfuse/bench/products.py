"""`meshfuse bench products`: large matmuls with the ops around them, measured as in `kernels.py`.

Arithmetic bounds these, not memory, so compare their times and ignore the floor.
"""

import argparse
import itertools

import torch.nn.functional as F
from torch import Tensor

from meshfuse.bench import kernels
from meshfuse.bench.workloads import Inputs, Workload, widened

_SWEPT_EXTENTS = (64, 321, 1024, 4000, 16384)


def squared_relu(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight).relu().square()


def modulated(x: Tensor, weight: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
    """As in a diffusion transformer: each image gates its own tokens."""
    return residual + gate[:, None] * F.linear(x, weight)


def best_match(queries: Tensor, documents: Tensor) -> Tensor:
    return (queries @ documents.T).amax(1)


def capped_scores(queries: Tensor, keys: Tensor) -> Tensor:
    return 30 * (queries @ keys.mT / 30).tanh()


def geglu_mlp(x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.linear(x, gate_and_up).chunk(2, -1)
    return F.linear(F.gelu(gate, approximate="tanh") * up, down)


def quick_gelu_mlp(x: Tensor, up: Tensor, bias: Tensor, down: Tensor) -> Tensor:
    hidden = F.linear(x, up, bias)
    return x + F.linear(hidden * (1.702 * hidden).sigmoid(), down)


def smoothed_loss(x: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(widened(F.linear(x, head)), labels, label_smoothing=0.1)


def _weight(make: Inputs, outputs: int, inputs: int) -> Tensor:
    return make.fixed(outputs, inputs) / inputs**0.5


WORKLOADS = {
    "squared_relu": Workload(squared_relu, lambda make: (make.batched(16384, 1024), _weight(make, 4096, 1024))),
    "modulated": Workload(
        modulated,
        lambda make: (
            *(make.batched(64, 256, 1152), _weight(make, 1152, 1152)),
            *(make.batched(64, 1152), make.batched(64, 256, 1152)),
        ),
    ),
    "best_match": Workload(best_match, lambda make: (make.batched(4096, 384), make.batched(60000, 384))),
    "capped_scores": Workload(capped_scores, lambda make: (make.batched(96, 1024, 128), make.batched(96, 1024, 128))),
    "geglu_mlp_train": Workload(
        geglu_mlp,
        lambda make: (make.batched(16384, 1024), _weight(make, 5632, 1024), _weight(make, 1024, 2816)),
        is_training=True,
    ),
    "quick_gelu_mlp_train": Workload(
        quick_gelu_mlp,
        lambda make: (make.batched(19712, 512), _weight(make, 2048, 512), make.fixed(2048), _weight(make, 512, 2048)),
        is_training=True,
    ),
    "smoothed_loss_train": Workload(
        smoothed_loss,
        lambda make: (make.batched(8192, 1024), _weight(make, 30522, 1024), make.labels(8192, 30522)),
        is_training=True,
    ),
}


def _plain(rows: int, columns: int, depth: int) -> Workload:
    return Workload(F.linear, lambda make: (make.batched(rows, depth), _weight(make, columns, depth)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kernels.add_arguments(parser)
    parser.add_argument("--sweep", action="store_true", help="time a lone matmul at many sizes instead")


def run(options: argparse.Namespace) -> int:
    swept = {"x".join(map(str, sizes)): _plain(*sizes) for sizes in itertools.product(_SWEPT_EXTENTS, repeat=3)}
    return kernels.run(options, "products", swept if options.sweep else WORKLOADS)
