"""Python's operators on values, which the older `nvfuser` module had. `==` stays identity, so that `in` works."""

from typing import Any

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.registry import OPS
from meshfuse.nvfuser.values import TensorView, Val

_ONE_WAY = {"abs": "abs", "neg": "neg", "invert": "bitwise_not", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge"}
_BOTH_WAYS = {
    **{name: name for name in ("add", "sub", "mul", "truediv", "mod", "pow", "matmul")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


def _add_operator(method: str, op: str, is_reflected: bool) -> None:
    def apply(*operands: Any) -> Val:
        return OPS[op](*(reversed(operands) if is_reflected else operands))

    setattr(Val, f"__r{method}__" if is_reflected else f"__{method}__", apply)


for _method, _op in (_ONE_WAY | _BOTH_WAYS).items():
    _add_operator(_method, _op, is_reflected=False)
for _method, _op in _BOTH_WAYS.items():
    _add_operator(_method, _op, is_reflected=True)


def _subscript(tensor: TensorView, key: Any) -> TensorView:
    entries = list(key) if isinstance(key, tuple) else [key]
    if len(entries) > tensor.ndim:
        raise RuntimeError(f"{len(entries)} subscripts are too many for {tensor.name}, which has {tensor.ndim} axes")
    ranges = [entry if isinstance(entry, slice) else slice(None) for entry in entries]
    ranges += [slice(None)] * (tensor.ndim - len(ranges))
    starts = [_bound(tensor, dim, 0 if part.start is None else part.start) for dim, part in enumerate(ranges)]
    ends = [_bound(tensor, dim, part.stop) for dim, part in enumerate(ranges)]
    result = OPS["slice"](tensor, starts, ends, [1 if part.step is None else part.step for part in ranges])
    for dim in reversed(range(len(entries))):
        if not isinstance(entries[dim], slice):
            result = OPS["select"](result, entries[dim], dim)
    return result


def _bound(tensor: TensorView, dim: int, bound: Any) -> Any:
    if bound is None:
        return tensor.size(dim)
    if isinstance(bound, Val) or arguments.integer("slice", "a bound", bound) >= 0:
        return bound
    return OPS["maximum"](OPS["add"](tensor.size(dim), bound), 0)


setattr(TensorView, "__getitem__", _subscript)  # noqa: B010
setattr(TensorView, "__iter__", None)  # noqa: B010 (or Python would iterate by subscripting, without end)
