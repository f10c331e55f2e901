"""Assigns each op to a stage of a pipeline, so that the fewest bytes pass between stages.

The *stages* are the meshes of the arguments and annotations, if they share no rank. An op that uses a weight runs where
that weight is. The ops in between, such as a norm or a residual sum, are divided by a minimum cut of the forward and
the backward together. A choice op by op would send a residual back to the stage that it came from.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import networkx

from meshfuse.graph.factors import Operation, operations
from meshfuse.graph.ir import Input, Node
from meshfuse.sharding.costs import size_in_bytes
from meshfuse.sharding.joint import Annotation, Constraints, JointGraph, argument_behind, returned
from meshfuse.sharding.placement import Mesh

_EARLIER, _LATER = "earlier", "later"


def assign_stages(joint: JointGraph, constraints: Constraints) -> dict[Node, Mesh]:
    """By each op's node. An op of which every rank has the operands is left out."""
    placed = (*constraints.arguments.values(), *constraints.annotations.values())
    meshes = {sharding.mesh for sharding in placed} - {constraints.everyone}
    if len(meshes) < 2 or any(set(a.ranks) & set(b.ranks) for a, b in itertools.combinations(meshes, 2)):
        return {}
    return _Stages(joint, constraints, meshes).divided()


class _Stages:
    def __init__(self, joint: JointGraph, constraints: Constraints, meshes: set[Mesh]) -> None:
        self.constraints, self.meshes = constraints, meshes
        self.stage_of: dict[Node, Mesh] = {}
        self.free: list[Node] = []  # ops with no stage yet
        self.maker: dict[Node, Node] = {}  # of each value that only one stage has
        self.users: dict[Node, list[Node]] = defaultdict(list)
        results = returned(joint.forward.outputs)
        self.result_of = {tangent: results[number] for tangent, number in joint.tangents.items()}
        for graph in filter(None, (joint.forward, joint.backward)):
            for operation in operations(graph):
                self._add(operation)
        gradients = returned(joint.backward.outputs) if joint.backward else {}
        ends = [(node, joint.forward.inputs[number]) for number, node in gradients.items()]
        for value, argument in ends + [(update.value, update.target) for update in joint.forward.updates]:
            if value in self.maker and argument in self.maker:
                self.users[value].append(argument)

    def _add(self, operation: Operation) -> None:
        node = operation.node
        operands = [self.result_of[node]] if node in self.result_of else operation.operands
        on_stages = [operand for operand in operands if operand in self.maker]
        mesh = self._given_mesh(operation)
        if mesh in self.meshes:
            self.stage_of[node] = mesh
        elif mesh is None and on_stages:
            self.free.append(node)
        else:
            return
        self.maker.update(dict.fromkeys(operation.results, node))
        for operand in on_stages:
            self.users[operand].append(node)

    def _given_mesh(self, operation: Operation) -> Mesh | None:
        match operation.op:
            case Input(position=position) if operation.node not in self.result_of:
                given = self.constraints.arguments.get(position)
                return given.mesh if given else self.constraints.everyone
            case Annotation(number, is_gradient=False):
                return self.constraints.annotations[number].mesh
        weights = [x for x in operation.operands if argument_behind(x) and self.maker.get(x) in self.stage_of]
        return self.stage_of[self.maker[max(weights, key=size_in_bytes)]] if weights else None

    def divided(self) -> dict[Node, Mesh]:
        """One stage after another is cut off from all that follow it."""
        used = [mesh for node, mesh in self.stage_of.items() if not argument_behind(node)]
        *earlier, last = dict.fromkeys([*used, *self.stage_of.values()] or [self.constraints.everyone])
        for mesh in earlier:
            network = networkx.DiGraph()
            network.add_nodes_from((_EARLIER, _LATER))
            network.add_edges_from(self._edges(mesh, done=earlier[: earlier.index(mesh)]))
            _, (before, _) = networkx.minimum_cut(network, _EARLIER, _LATER)
            self.stage_of |= {node: mesh for node in self.free if node in before}
            self.free = [node for node in self.free if node not in before]
        return self.stage_of | dict.fromkeys(self.free, last)

    def _edges(self, mesh: Mesh, done: list[Mesh]) -> Iterator[tuple[object, object, dict[str, int]]]:
        """A value costs its bytes once if the ops that make and use it are on both sides. Other edges have no limit."""

        def side(op: Node) -> object:
            if op not in self.stage_of:
                return op
            return _EARLIER if self.stage_of[op] == mesh or self.stage_of[op] in done else _LATER

        for value, users in self.users.items():
            ops = dict.fromkeys(map(side, (self.maker[value], *users)))
            if value.type and len(ops) > 1:
                yield (value, "in"), (value, "out"), {"capacity": size_in_bytes(value) + 1}
                for op in ops:
                    yield op, (value, "in"), {}
                    yield (value, "out"), op, {}
