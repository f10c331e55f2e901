"""Moves a write to a view into the tensor that it is a view of, where it can happen in place.

`x.view(-1, 64)[rows] = v` arrives as a scatter into a view of x, whose result is viewed back and copied over x.
Taken as it stands, that moves all of x twice to change a few rows.
"""

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.ir import Graph, Node, Reshape, Scatter, Store, View, position, positions
from meshfuse.graph.layout import dense_strides, index_in_input, layout_of
from meshfuse.passes.simplify import scatter_into_view


def scatter_into_bases(graph: Graph) -> Graph:
    routes = _find_routes(graph)
    if not routes:
        return graph

    def move(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
        if node.is_view:  # made again, so that it cancels against a route
            return _viewed_as(Tensor(builder, inputs[0]), node).node
        merged = scatter_into_view(builder, node, *inputs) if _is_plain_scatter(node) else None
        if node not in routes:
            return merged
        return _moved(builder, merged or builder.add(node.op, inputs, node.type), routes[node])

    return rewrite(graph, move)


def _is_plain_scatter(node: Node) -> bool:
    return isinstance(node.op, Scatter) and len(node.inputs) == 2


def _find_routes(graph: Graph) -> dict[Node, list[Node]]:
    """The scatters and stores to move. A route is the views that lead from the shape written back to the node's."""
    versions = {update.target for update in graph.updates}
    for node in graph.nodes:
        if (node.is_view or isinstance(node.op, Scatter | Store)) and versions.intersection(node.inputs[:1]):
            versions.add(node)
    unvisited = versions - {result.base for result in graph.results}

    def blank(like: Node) -> Tensor:
        return Builder().tensor(Store(dense_strides(like.shape)), [], like.tensor_type)

    routes: dict[Node, list[Node]] = {}
    pending = [(update.value, blank(update.value)) for update in graph.updates]
    for node, shown in pending:
        if node not in unvisited or node.numel == 0:
            continue
        unvisited.remove(node)
        if node.is_view and (inverse := _inverse(node)):
            pending.append((node.inputs[0], _viewed_as(shown, inverse)))
        elif isinstance(node.op, Scatter | Store):
            if shown.node.is_view:
                routes[node] = _views_from_base(shown.node)
            pending.append((node.inputs[0], shown))
            if _is_plain_scatter(node):
                pending.append((node.inputs[1], blank(node.inputs[1])))
    return routes


def _moved(builder: Builder, node: Node, route: list[Node]) -> Node:
    """The same value, as a view of a scatter or store that has the shape which `route` starts from."""
    base = _walked_back(Tensor(builder, node.inputs[0]), route)
    if isinstance(node.op, Scatter):
        index = node.op.index
        for view in reversed(route):
            index = index_in_input(view, index)
        operands = [base.node, *node.inputs[1:]]
        result = Tensor(builder, builder.add(Scatter(index, node.op.wraps), operands, base.type))
    elif layout := layout_of(_walked_back(Tensor(builder, node), route).node):
        assert isinstance(node.op, Store)
        result = base.stored(layout.strides, node.op.distinct)  # its readers find each element where they did
    else:
        return node
    for view in route:
        result = _viewed_as(result, view)
    return result.node


def _walked_back(tensor: Tensor, route: list[Node]) -> Tensor:
    for view in reversed(route):
        inverse = _inverse(view)
        assert inverse
        tensor = _viewed_as(tensor, inverse)
    return tensor


def _inverse(view: Node) -> Node | None:
    """The view that undoes a reshape or a permutation."""
    source = view.inputs[0]
    if not isinstance(view.op, View):
        return Node(Reshape(), (view,), source.type, view.origin)
    if view.numel != source.numel or set(view.op.index) - {0} != set(positions(view.shape)) - {0}:
        return None
    index = [0 if at == 0 else position(view.op.index.index(at), source.shape) for at in positions(view.shape)]
    return Node(View(tuple(index)), (view,), source.type, view.origin)


def _viewed_as(tensor: Tensor, view: Node) -> Tensor:
    return tensor.view(view.shape, view.op.index) if isinstance(view.op, View) else tensor.reshape(view.shape)


def _views_from_base(view: Node) -> list[Node]:
    return [*_views_from_base(view.inputs[0]), view] if view.is_view else []
