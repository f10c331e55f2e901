"""Any placements must give the single-device results and gradients.

Ranks are threads that interpret their graphs, so this can try more cases and larger meshes than processes could.
"""

import functools
import os
import queue
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sharded_programs import PROGRAMS, example, global_graphs
from sharding.one_process import mesh_for, perform, piece_of, sharding_for

from meshfuse.frontend.aten import annotations
from meshfuse.graph.combiners import SUM
from meshfuse.graph.interpret import interpret
from meshfuse.graph.verify import verify
from meshfuse.sharding.joint import Constraints, join
from meshfuse.sharding.partition import partition
from meshfuse.sharding.propagate import propagate

CASES = int(os.environ.get("SHARDING_CASES", "3"))  # for each program
# The first of each list has all the ranks.
MESHES = [
    [((2,), (0, 1))],
    [((3,), (2, 0, 1))],
    [((2, 2), (0, 1, 2, 3))],
    [((3, 2), (0, 1, 2, 3, 4, 5))],
    [((2, 1, 2), (0, 2, 1, 3))],
    [((2, 2), (0, 1, 2, 3)), ((2,), (3, 1)), ((1,), (2,)), ((3,), (0, 1, 2))],
]


def random_location(generator, meshes, tensor, may_be_partial):
    shape, ranks = generator.choice(meshes)
    choices = [None, *range(tensor.dim()), *range(tensor.dim())] + [SUM] * (
        may_be_partial and tensor.is_floating_point()
    )
    return shape, ranks, [generator.choice(choices) for _ in shape], tensor.shape


def run_rank(rank, mail, joint, meshes, located, asked, arguments, tangents, expected):
    everyone = mesh_for(rank, *meshes[0])
    placed, annotated = ({n: sharding_for(rank, *each) for n, each in enumerate(side)} for side in (located, asked))
    constraints = Constraints(everyone, everyone, placed, annotated)
    plan = propagate(joint, constraints)
    graphs = partition(joint, plan, constraints, rank)
    communicate = functools.partial(perform, mail)

    pieces = [piece_of(argument.detach(), placed[n], rank) for n, argument in enumerate(arguments)]
    outputs = interpret(verify(graphs.forward), pieces, communicate)
    results, gradients = expected
    for number, result in enumerate(results):
        torch.testing.assert_close(outputs[number], piece_of(result.detach(), plan.forward.outputs[number], rank))
    if graphs.backward:
        incoming = [piece_of(tangent, plan.forward.outputs[number], rank) for number, tangent in tangents.items()]
        actual = interpret(verify(graphs.backward), outputs[len(results) :] + incoming, communicate)
        for number, gradient in gradients.items():
            torch.testing.assert_close(actual[number], piece_of(gradient, placed[number].reduced(), rank))


def check_random_placements(function, arguments, seeds):
    results = function(*arguments)
    tangents = {n: torch.randn(r.shape, dtype=r.dtype) for n, r in enumerate(results) if r.requires_grad}
    wanting = [n for n, argument in enumerate(arguments) if argument.requires_grad and tangents]
    roots, leaves = [results[n] for n in tangents], [arguments[n] for n in wanting]
    found = torch.autograd.grad(roots, leaves, list(tangents.values()), allow_unused=True) if tangents else ()
    expected = results, {n: gradient for n, gradient in zip(wanting, found) if gradient is not None}

    def joint_graph(placed):
        def annotated(*args):
            return [annotations.shard(x, n) if n < placed else x for n, x in enumerate(function(*args))]

        forward, backward, convention = global_graphs(annotated, arguments)
        return join(forward, backward, convention.results, convention.saved_sizes, convention.differentiable)

    joints = joint_graph(placed=0), joint_graph(placed=1)
    for seed in seeds:
        generator = random.Random(seed)
        meshes = MESHES[seed % len(MESHES)]
        located = [random_location(generator, meshes, argument, may_be_partial=True) for argument in arguments]
        asked = [random_location(generator, meshes, results[0], may_be_partial=False)]
        ranks = meshes[0][1]
        mail = {(sender, receiver): queue.SimpleQueue() for sender in ranks for receiver in ranks}
        case = mail, generator.choice(joints), meshes, located, asked, arguments, tangents, expected
        with ThreadPoolExecutor(len(ranks)) as threads:
            errors = [future.exception() for future in [threads.submit(run_rank, rank, *case) for rank in ranks]]
        for error in sorted(filter(None, errors), key=lambda error: isinstance(error, queue.Empty)):
            error.add_note(f"with seed {seed}: arguments at {located}, and perhaps the first result at {asked}")
            raise error
        assert all(box.empty() for box in mail.values())


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_placements_give_the_same_numbers(name):
    first = list(PROGRAMS).index(name) * 1000
    check_random_placements(*example(name), range(first, first + CASES))
