"""Decides where every value of a joint graph lives, from the few placements that the user gave."""

from meshfuse.graph.factors import Operation
from meshfuse.graph.ir import Compound, Graph, Input, Node
from meshfuse.sharding.experts import find_experts
from meshfuse.sharding.joint import Annotation, Constraints, JointGraph, Saved, argument_behind, is_copy, returned
from meshfuse.sharding.placement import Ragged, Sharding
from meshfuse.sharding.plan import Phase, Plan, Step, common_share
from meshfuse.sharding.pull import Wants, pull
from meshfuse.sharding.push import Push
from meshfuse.sharding.stages import assign_stages
from meshfuse.sharding.stripes import find_stripes, unstriped


def propagate(joint: JointGraph, constraints: Constraints) -> Plan:
    experts, stages = find_experts(joint, constraints), assign_stages(joint, constraints)
    plan = _Propagation(joint, constraints, Plan(experts=experts, stages=stages)).run()
    if striped := find_stripes(plan):
        return _Propagation(joint, constraints, Plan(experts=experts, stages=stages, striped=striped)).run()
    return plan


class _Propagation:
    def __init__(self, joint: JointGraph, constraints: Constraints, plan: Plan) -> None:
        self.joint, self.constraints, self.plan = joint, constraints, plan
        self.annotated: dict[int, Node] = {}  # the input of each annotation
        self.used_in_forward: Wants = {}

    def run(self) -> Plan:
        plan, forward, backward = self.plan, self.joint.forward, self.joint.backward
        updates = [(update.value, self._argument(update.target)) for update in forward.updates]
        self._push(forward, plan.forward, dict(updates))
        results = returned(forward.outputs)
        plan.forward.outputs = {number: self._result(node) for number, node in results.items()}
        wanted = updates + [(node, plan.forward.outputs[number]) for number, node in results.items()]
        self.used_in_forward = pull(plan.forward.steps, plan, wanted)
        if backward is None:
            return plan

        gradients, arguments = returned(backward.outputs), forward.inputs
        plan.backward.outputs = {number: self._argument(arguments[number]).reduced() for number in gradients}
        pinned = [(node, plan.backward.outputs[number]) for number, node in gradients.items()]
        self._push(backward, plan.backward, dict(pinned))
        # Once more over both, since only now is it known in which form the backward wants what is saved.
        steps, boundary = plan.forward.steps + plan.backward.steps, len(plan.forward.steps)
        pull(steps, plan, wanted + pinned)
        plan.forward.steps, plan.backward.steps = steps[:boundary], steps[boundary:]
        return plan

    def _push(self, graph: Graph, phase: Phase, pinned: dict[Node, Sharding]) -> None:
        push = Push(graph, self.plan, self.constraints, pinned)
        joint = self.joint
        for operation in joint.forward_operations if graph is joint.forward else joint.backward_operations:
            phase.steps.append(self.plan.record(self._given_step(operation) or push.step_for(operation)))
            self._note_if_fully_sharded(operation.node)
            self._note_if_striped(operation.node)

    def _note_if_striped(self, node: Node) -> None:
        """The backward uses a saved sequence, and the gradient of a result, as the forward had them."""
        plan = self.plan
        if isinstance(node.op, Saved) and node.inputs[0] in plan.striped:
            plan.striped[node] = plan.striped[node.inputs[0]]
        elif node in self.joint.tangents and plan.striped:
            made_in = plan.made_in[returned(self.joint.forward.outputs)[self.joint.tangents[node]]].reduced()
            if unstriped(made_in, plan.striped, node) == plan.made_in[node]:
                plan.striped[node] = made_in

    def _note_if_fully_sharded(self, node: Node) -> None:
        """A cast of such an argument is one too, so that under autocast the narrow copy is what travels."""
        gathered, made_in = self.plan.gathered, self.plan.made_in
        if isinstance(node.op, Input) and node not in self.joint.tangents:
            if node.op.position in self.constraints.gathered:
                gathered[node] = self.constraints.gathered[node.op.position]
        elif is_copy(node) and node.inputs[0] in gathered and made_in[node] == made_in[node.inputs[0]]:
            gathered[node] = gathered[node.inputs[0]]

    def _given_step(self, operation: Operation) -> Step | None:
        """For an op whose placement is not open to choice."""
        node, tangents = operation.node, self.joint.tangents
        match operation.op:
            case _ if node in self.plan.experts.splits:
                routing, split = self.plan.experts.splits[node]
                return Step.replicated(operation, routing.mesh).but(routing.axis, split)
            case Input() if node in tangents:
                return Step.placed(operation, self.plan.forward.outputs[tangents[node]].reduced())
            case Input():
                return Step.placed(operation, self._argument(node))
            case Annotation(number, is_gradient=True) if number in self.annotated:
                return Step.placed(operation, self.plan.made_in[self.annotated[number]].reduced())
            case Annotation(number, is_gradient):
                self.annotated.setdefault(number, node.inputs[0])
                asked = self.constraints.annotations[number]
                return Step.placed(operation, asked.reduced() if is_gradient else asked)
            case Saved():
                return Step.placed(operation, self._saved(node.inputs[0]))
            case Compound(mutates=True) if operation.operands and operation.operands[0].type:
                # It writes to the piece that is there, so all else must follow that.
                written = self.plan.made_in[operation.operands[0]]
                return Step.following(operation, written)
        return None

    def _argument(self, node: Node) -> Sharding:
        assert isinstance(node.op, Input)
        return self.constraints.arguments.get(node.op.position, Sharding.replicated(self.constraints.everyone))

    def _result(self, node: Node) -> Sharding:
        sharding = self.plan.made_in[node]
        if isinstance(node.op, Annotation):
            return sharding
        if sharding.mesh == self.constraints.everyone and sharding.is_replicated:
            return Sharding.replicated(self.constraints.default_mesh)
        if any(isinstance(share, Ragged) for share in sharding.shares):
            return Sharding.replicated(sharding.mesh)
        return unstriped(sharding.reduced(), self.plan.striped, node).expressible(node.shape)

    def _saved(self, node: Node) -> Sharding:
        """An activation is saved in the fullest form that the forward made anyway.

        An argument is kept as it came, so a weight that was gathered is freed, and gathered again in the backward.
        """
        saved = self.plan.made_in[node]
        uses = [use.reduced() for use in self.used_in_forward.get(node, []) if use.mesh == saved.mesh]
        if not uses or (argument_behind(node) and not saved.is_partial):
            return saved.reduced()
        if saved.is_partial:
            return Sharding(saved.mesh, tuple(common_share(uses, axis) for axis in saved.mesh.axes))
        for axis in saved.mesh.axes:
            if any(use.shares[axis] is None for use in uses):
                saved = saved.but(axis, None)
        return saved
