"""Chooses the roots: the nodes that are computed once. Every other node is computed again wherever it is used.

A root need not reach memory. If all its users end up in its own kernel, its store is dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from meshfuse.graph.combiners import Dot, SoftAverage
from meshfuse.graph.ir import (
    ALONG_A_DIM,
    Cat,
    Full,
    Gather,
    Graph,
    InMemory,
    Node,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    Sort,
    View,
)
from meshfuse.graph.layout import MAX_INDEX_GROWTH, index_growth
from meshfuse.graph.symbolic import Axis, hint, leaves_of, product

# These bound the work of lowering one root, and so keep compile time linear in the size of the graph.
MAX_DEPTH = 48
MAX_SHARED_SIZE = 64
MAX_SIZE = 256

MAX_REPEATED_COST = 60  # instructions that are cheaper to repeat in a few kernels than to store
MAX_BROADCAST_COST = 16  # instructions that are cheap enough to repeat for each element they are broadcast to
_VECTOR = 8  # elements, for which a value that is the same along a row is computed once


@dataclass(frozen=True)
class _Inlined:
    """What it takes to compute a node from the roots before it."""

    reads: dict[Node, float] = field(default_factory=dict)  # bytes of each root, at most its size
    costs: dict[int, int] = field(default_factory=dict)  # of each node, once for each index that it is computed at
    depth: int = 1
    has_gather: bool = False
    index_growth: int = 1  # how many copies of the node's own index the address of a read may hold

    @property
    def size(self) -> int:
        return len(self.costs)

    @property
    def cost(self) -> int:
        return sum(self.costs.values())


def _bytes(node: Node) -> int:
    return hint(node.numel) * node.dtype.itemsize


def _spread(node: Node, operand: Node) -> float:
    """How many times `node` uses each element that it takes from `operand`."""
    if isinstance(node.op, View):
        moving = {leaf for entry in node.op.index for leaf in leaves_of(entry) if isinstance(leaf, Axis)}
        return hint(node.numel) / max(hint(product(axis.extent for axis in moving)), 1)
    return hint(node.numel) / max(hint(operand.numel), 1) if isinstance(node.op, Gather) else 1


def _is_overlapping(view: Node) -> bool:
    (source,) = view.inputs
    return hint(view.numel) >= 2 * _spread(view, source) * hint(source.numel) > 0


def _displaces(user: Node) -> bool:
    """Whether it has the elements of an operand at other positions than their own, as a slice or a pad does."""
    return _padded_by(user) is not None or (user.is_view and hint(user.numel) < hint(user.inputs[0].numel))


def _repeats_along_rows(view: Node) -> bool:
    (source, *_), is_a_broadcast = view.inputs, isinstance(view.op, View) and len(view.shape) > 1
    return is_a_broadcast and source.shape == (*view.shape[:-1], 1)


def _is_read_once(view: Node, users: Sequence[Node]) -> bool:
    """Whether it spreads weights or values over the rows of a product, whose schedule computes each just once."""
    return view.is_view and all(
        isinstance(user.op, Reduce) and isinstance(user.op.combiner, Dot | SoftAverage) and view is user.inputs[1]
        for user in users
    )


def _before_widening(node: Node) -> Node:
    """The same value in fewer bytes, if that is computed too."""
    source = node.inputs[0].base if node.widens else node
    return source if source.inputs and source.numel == node.numel else node


def _padded_by(node: Node) -> Node | None:
    """What it puts a constant border around, if that is all it does."""
    pieces = [piece for piece in node.inputs if not isinstance(piece.op, Full)]
    return pieces[0] if isinstance(node.op, Cat | Scatter) and len(pieces) == 1 else None


def _before_padding(node: Node) -> Node:
    """What a constant border was put around, if that is computed too. Its rows are the ones likely to be aligned."""
    inside = _padded_by(node)
    if inside is None or inside.is_view or not inside.inputs or isinstance(inside.op, InMemory | ALONG_A_DIM):
        return node
    return _before_padding(inside)


def choose_roots(graph: Graph) -> set[Node]:
    uses = _Uses(graph)
    roots: set[Node] = set()
    inlined: dict[Node, _Inlined] = {}
    for node in graph.nodes:
        if node.type is None:
            continue
        if not isinstance(node.op, InMemory | ALONG_A_DIM):
            inlined[node] = _combine(node, [inlined[operand] for operand in node.inputs], uses.time[node])
            if node.is_view or not node.inputs or not _is_worth_a_root(node, inlined[node], uses):
                continue
        root = node if node in uses.leaves_device else _before_widening(_before_padding(node))
        roots.add(root)
        inlined[root] = inlined[node] = _Inlined({root: _bytes(root)})
    return roots


class _Uses:
    """How each node is used, looking through views."""

    def __init__(self, graph: Graph) -> None:
        self.time = {node: time for time, node in enumerate(graph.nodes)}
        self.last: dict[Node, int] = dict(self.time)
        self.count: dict[Node, int] = dict.fromkeys(graph.nodes, 0)
        self.spread: dict[Node, float] = dict.fromkeys(graph.nodes, 1)
        self.overlapped: set[Node] = set()  # by windows, which take each element several times
        self.displaced: set[Node] = set()  # by a user that could not share the kernel of a root
        self.spread_over_rows: set[Node] = set()  # and not just along the last dim
        self.leaves_device: set[Node] = set()
        self.only_in: dict[Node, tuple[Node, ...]] = {}  # the one key or scanned state that it is computed for
        users = graph.users()
        for node in reversed(graph.nodes):
            for user in users[node] if node.type else ():
                self.count[node] += self.count[user] if user.is_view else 1
                last = self.last[user] if user.is_view or user.widens else self.time[user]
                self.last[node] = max(self.last[node], last)
                is_spread = user.type and node is user.inputs[0] and not _is_read_once(user, users[user])
                spread = _spread(user, node) if is_spread else 1
                self.spread[node] = max(self.spread[node], spread * (self.spread[user] if user.is_view else 1))
                if (spread > 1 and not _repeats_along_rows(user)) or (user.is_view and user in self.spread_over_rows):
                    self.spread_over_rows.add(node)
                if user.is_view and (user in self.overlapped or _is_overlapping(user)):
                    self.overlapped.add(node)
                if _displaces(user) or ((user.is_view or user.widens) and user in self.displaced):
                    self.displaced.add(node)
                if user.type and (user.device != node.device or user in self.leaves_device):
                    self.leaves_device.add(node)
            self._note_only_use(node, users[node])

    def _note_only_use(self, node: Node, users: Sequence[Node]) -> None:
        def goal(user: Node) -> tuple[Node, ...] | None:
            if isinstance(user.op, Scan | Sort):
                return user.inputs
            return self.only_in.get(user) if isinstance(user.op, Pointwise) else None

        goals = {goal(user) for user in users}
        if len(goals) == 1 and (only := goals.pop()):
            self.only_in[node] = only


def _combine(node: Node, operands: list[_Inlined], number: int) -> _Inlined:
    reads: dict[Node, float] = {}
    for operand, summary in zip(node.inputs, operands):
        fraction = min(hint(node.numel) / max(hint(operand.numel), 1), 1)
        for root, size in summary.reads.items():
            reads[root] = max(reads.get(root, 0), size * fraction)
    costs: dict[int, int] = {}
    if isinstance(node.op, Pointwise):
        for summary in operands:
            costs |= summary.costs
        costs[number] = node.op.primitive.cost
    else:  # it reads each operand at an index of its own
        for position, summary in enumerate(operands):
            costs |= {hash((number, position, member)): cost for member, cost in summary.costs.items()}
        if isinstance(node.op, Cat | Scatter | Gather):
            costs[number] = len(operands)
    return _Inlined(
        reads,
        costs,
        1 + max((summary.depth for summary in operands), default=0),
        isinstance(node.op, Gather) or any(summary.has_gather for summary in operands),
        index_growth(node) * max((summary.index_growth for summary in operands), default=1),
    )


def _is_worth_a_root(node: Node, summary: _Inlined, uses: _Uses) -> bool:
    if summary.depth > MAX_DEPTH or summary.size > MAX_SIZE or summary.index_growth >= MAX_INDEX_GROWTH:
        return True
    if summary.has_gather and node in uses.leaves_device:
        return True
    is_shared, is_broadcast = uses.count[node] > 1 and node not in uses.only_in, uses.spread[node] >= 2
    if is_shared and summary.size > MAX_SHARED_SIZE:
        return True
    if is_broadcast and any(isinstance(root.op, Reduce) for root in summary.reads):
        return True  # the kernel of the reduction can finish it
    if node.numel == 1:
        return False
    is_once_a_vector = (
        node not in uses.overlapped and node not in uses.spread_over_rows and uses.spread[node] >= _VECTOR
    )
    most_cost = MAX_BROADCAST_COST * (_VECTOR // 2 if is_once_a_vector else 1)
    if (is_broadcast or node in uses.overlapped) and summary.cost > most_cost:
        return True
    # What is used again afterwards is likely to be read anyway, by the kernels that would compute this node again.
    extra_bytes = sum(size for root, size in summary.reads.items() if uses.last[root] <= uses.time[node])
    is_better_repeated = node in uses.displaced and summary.cost <= MAX_BROADCAST_COST  # its root would be stored
    saves_traffic = extra_bytes >= 2 * _bytes(node) and not is_better_repeated
    saves_traffic |= sum(summary.reads.values()) >= 3 * _bytes(node)
    return is_shared and (summary.cost > MAX_REPEATED_COST or saves_traffic)
