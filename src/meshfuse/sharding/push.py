"""Propagation forwards: each op is split as its operands already are, and a conflict goes to the fewest bytes."""

from collections.abc import Iterator

import torch

from meshfuse.graph.combiners import Combiner
from meshfuse.graph.factors import Cut, Operation, Share, Split, operation_of
from meshfuse.graph.ir import Compound, Gather, Graph, Node, Reduce
from meshfuse.sharding.costs import axis_cost, cost
from meshfuse.sharding.joint import Annotation, Constraints, argument_behind, returned
from meshfuse.sharding.linearity import rounds_terms, split_on_terms
from meshfuse.sharding.placement import Mesh, Ragged, Sharding
from meshfuse.sharding.plan import Plan, Step
from meshfuse.sharding.wide_terms import has_wide_terms

# How many ops past a conflict are searched for a placement that the user has asked for.
_LOOKAHEAD = 16


class Push:
    """Chooses a step for each op of one graph, in order."""

    def __init__(self, graph: Graph, plan: Plan, constraints: Constraints, pinned: dict[Node, Sharding]) -> None:
        """`pinned` says where some of the graph's outputs must end up."""
        self._plan, self._constraints, self._pinned = plan, constraints, pinned
        self._users: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node in graph.nodes:
            for operand in dict.fromkeys(node.inputs):
                self._users.setdefault(operand, []).append(node)
        self._leaving = {*returned(graph.outputs).values(), *(update.value for update in graph.updates)}
        self._gathered: set[tuple[Node, Mesh, int]] = set()  # already paid for
        self._products: set[Node] = set()  # whose terms are those of bfloat16 products, which alone may be rounded

    def step_for(self, operation: Operation) -> Step:
        step = Step.replicated(operation, self._mesh_for(operation))
        for axis in step.mesh.axes:
            options = list(dict.fromkeys(self._options(step, axis)))
            if len(options) > 1:
                options = [min(options, key=lambda split: self._price(step, axis, split))]
            step = step.but(axis, options[0] if options else None)
            self._note_gathers(step, axis)
        self._note_products(step)
        return step

    def _mesh_for(self, operation: Operation) -> Mesh:
        if operation.node in self._plan.stages:
            return self._plan.stages[operation.node]
        shardings = [(node, self._plan.made_in[node]) for node in operation.operands if node.type]
        meshes = list(dict.fromkeys(sharding.mesh for _, sharding in shardings))
        if len(meshes) < 2:
            return meshes[0] if meshes else self._constraints.everyone
        if (destination := self._destination(operation)) in meshes:
            return destination  # a weight's gradient is made where the weight is

        def bytes_moved(mesh: Mesh) -> tuple[float, float, int]:
            """Activations go to the weights, whatever their size: a stage of a pipeline is where its weights are."""
            moved = [
                (node, cost(node, sharding, Sharding.replicated(mesh)))
                for node, sharding in shardings
                if sharding.mesh != mesh
            ]
            of_arguments = sum(size for node, size in moved if argument_behind(node))
            return of_arguments, sum(size for _, size in moved), len(mesh.ranks)

        return min(meshes, key=bytes_moved)

    def _destination(self, operation: Operation) -> Mesh | None:
        """The mesh that the op's result must end up on, if it goes straight there."""
        for node in operation.results[:1]:
            for _ in range(_LOOKAHEAD):
                if node in self._pinned:
                    return self._pinned[node].mesh
                if (user := self._next_in_line(node)) is None:
                    break
                node = user
        return None

    def _next_in_line(self, node: Node) -> Node | None:
        """Its only user, unless that will make a choice of its own."""
        users = self._users[node]
        return users[0] if len(users) == 1 and not isinstance(users[0].op, Compound | Annotation) else None

    def _shares(self, step: Step, axis: int) -> list[Share]:
        """What the operands are now. One from another mesh can arrive in any form, but a like stage keeps its cut."""
        shardings = (self._offered(node, step.operation) for node in step.operation.operands)
        is_staged = step.operation.node in self._plan.stages

        def share_of(sharding: Sharding) -> Share:
            if sharding.mesh == step.mesh:
                return None if isinstance(sharding.shares[axis], Ragged) else sharding.shares[axis]
            return sharding.reduced().shares[axis] if is_staged and sharding.mesh.shape == step.mesh.shape else None

        return [*map(share_of, shardings)]

    def _offered(self, node: Node, user: Operation) -> Sharding:
        """A fully sharded value is gathered, except for work on each element alone, such as an optimizer's."""
        if node in self._plan.striped:
            return self._plan.striped[node]
        is_a_use = user.node.is_view or isinstance(user.op, Compound | Gather)
        return self._plan.gathered[node] if is_a_use and node in self._plan.gathered else self._plan.made_in[node]

    def _options(self, step: Step, axis: int) -> Iterator[Split]:
        operation, shares = step.operation, self._shares(step, axis)
        for number, (node, share) in enumerate(zip(operation.operands, shares)):
            split = None
            if isinstance(share, Cut):
                split = operation.split_from_operand(number, share)
            elif isinstance(share, Combiner) and self._may_stay_partial(node) and set(shares) <= {share, None}:
                # Reducing as late as possible lets sums meet. Where none did, `pull` moves the reduction back.
                split = split_on_terms(operation, share) if self._may_run_on_terms(operation, share) else None
            if split and step.allows(axis, split, self._offered(node, operation)):
                yield split

    def _may_stay_partial(self, node: Node) -> bool:
        has_one_use = len(self._users[node]) == 1 and node not in self._leaving
        return has_one_use and not has_wide_terms(node, self._plan.made_in[node])

    def _may_run_on_terms(self, operation: Operation, combiner: Combiner) -> bool:
        if isinstance(operation.op, Compound):
            return False
        return not rounds_terms(operation.node, combiner) or self._takes_only_products(operation)

    def _takes_only_products(self, operation: Operation) -> bool:
        terms = [node for node in operation.operands if self._plan.made_in[node].is_partial]
        return bool(terms) and self._products.issuperset(terms)

    def _note_products(self, step: Step) -> None:
        operation = step.operation
        if isinstance(operation.op, Compound):
            self._products.update(node for node in operation.results if node.type and node.dtype == torch.bfloat16)
        elif self._takes_only_products(operation) and not isinstance(operation.op, Reduce | Gather):
            self._products.add(operation.node)

    def _price(self, step: Step, axis: int, split: Split) -> float:
        operation, ranks = step.operation, step.mesh.shape[axis]
        operands = sum(
            axis_cost(node, have, want, ranks)
            for node, have, want in zip(operation.operands, self._shares(step, axis), split.operands)
            if (node.base, step.mesh, axis) not in self._gathered
        )
        results = zip(operation.results, split.results)
        return operands + sum(self._onward_cost(node, share, step.mesh, axis) for node, share in results)

    def _onward_cost(self, node: Node, share: Share, mesh: Mesh, axis: int) -> float:
        """Of bringing a result to the placement that lies ahead of it. If none is near, terms must still be reduced."""
        if node.type is None:
            return 0.0
        ranks = mesh.shape[axis]
        ahead, carried = node, share
        for _ in range(_LOOKAHEAD):
            wanted, user = self._wanted(ahead), self._next_in_line(ahead)
            if wanted and wanted.mesh == mesh:
                return axis_cost(ahead, carried, wanted.shares[axis], ranks)
            if user is None:
                break
            if isinstance(carried, Cut):
                split = operation_of(user).split_from_operand(user.inputs.index(ahead), carried)
                if split is None:
                    return axis_cost(ahead, carried, None, ranks)
                carried = split.results[0]
            ahead = user
        return axis_cost(node, share, None, ranks) if isinstance(share, Combiner) else 0.0

    def _wanted(self, node: Node) -> Sharding | None:
        for user in self._users[node]:
            if isinstance(user.op, Annotation) and not user.op.is_gradient:
                return self._constraints.annotations[user.op.number]
        return self._pinned.get(node)

    def _note_gathers(self, step: Step, axis: int) -> None:
        operation, split = step.operation, step.splits[axis]
        for number, (node, share) in enumerate(zip(operation.operands, self._shares(step, axis))):
            if not isinstance(share, Cut) or (split and split.operands[number]):
                continue
            self._gathered.add((node.base, step.mesh, axis))
            if split is None:
                what = f"no sharding rule for dim {share.dim} as it is cut" if operation.factors else "no sharding rule"
                self._plan.reasons.setdefault(node.base, f"{operation.node.origin.op} has {what}")
