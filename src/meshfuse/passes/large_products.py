"""Finds the matmuls that a target could generate as large products. Fusion makes the choice."""

from meshfuse.graph.ir import Graph, Node
from meshfuse.graph.ops.collective import collective_of
from meshfuse.graph.symbolic import hint
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.lower_products import can_lower
from meshfuse.passes.limits import Limits
from meshfuse.targets.plan import Plan
from meshfuse.targets.target import ProductCosts, Targets

_SHORT_SIDE = 512  # up to which a symbolic extent keeps the library, since one choice must serve all larger sizes


class Candidates:
    def __init__(self, graph: Graph, targets: Targets, limits: Limits) -> None:
        self.targets, self.limits = targets, limits
        #: Of each call that could be generated.
        self.results: dict[Node, Node] = {}
        # Our blocks expect an SM each. A collective that runs beside them takes some, and would make them wait.
        if any(collective and not collective.is_fused for collective in map(collective_of, graph.nodes)):
            return
        calls = {node for node in graph.nodes if can_lower(node) and self._is_large(node)}
        self.results = {node.inputs[0]: node for node in graph.nodes if node.inputs and node.inputs[0] in calls}

    def _is_large(self, call: Node) -> bool:
        target = self.targets(call.inputs[0].device)
        if target is None or target.product_costs is None:
            return False
        symbolic = (extent for x in call.inputs for extent in x.shape[-2:] if not isinstance(extent, int))
        return not any(self.limits.allow(extent, _SHORT_SIDE) for extent in symbolic)

    def costs_for(self, call: Node) -> ProductCosts:
        target = self.targets(call.inputs[0].device)
        assert target and target.product_costs
        return target.product_costs

    def plan_for(self, kernel: Kernel) -> Plan:
        """With the sizes of the call that is being compiled for."""
        return Plan({symbol.name: self.limits.values.get(symbol, hint(symbol)) for symbol in kernel.symbols})
