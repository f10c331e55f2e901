"""The statements that random programs are made of. To teach the generator an op, add a step to `STEPS`.

A step spells sizes as `x.shape[d]` where it can, so that the program still makes sense for other extents.
"""

import math
import warnings
from dataclasses import dataclass

import torch
from conformance.irregular_steps import IRREGULAR_STEPS
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard

import meshfuse

_MOST_ELEMENTS = 1_000_000
_DTYPES = ("float32", "float32", "bfloat16", "float16", "float64", "int64", "int32", "int8", "bool")


@dataclass(frozen=True)
class Value:
    name: str
    example: torch.Tensor
    family: str  # values of one family may share memory
    is_writable: bool  # False where two elements may share an address
    is_looked_up: bool = False  # a view of `x[i]` for a 0-dim tensor i, which `jit` would return as a copy

    def __str__(self):
        return self.name

    @property
    def result(self):
        return f"{self.name}.clone(memory_format=torch.contiguous_format)" if self.is_looked_up else self.name

    @property
    def shape(self):
        return self.example.shape

    @property
    def rank(self):
        return self.example.dim()


def placements_along(dim):
    return [Replicate() if dim is None else Shard(dim)]


class Draft:
    """A program being drawn. Each line runs at once in eager, which gives its shape or rejects it."""

    def __init__(self, draw, inputs):
        self.draw = draw
        self.lines = []
        self.values = [Value(f"x{n}", x, f"x{n}", 0 not in x.stride()) for n, x in enumerate(inputs)]
        self.used = {value.name for value in self.values}
        self._names = self.global_names() | {value.name: value.example for value in self.values}

    @staticmethod
    def global_names(mesh=None):
        def shard(x, dim):
            return meshfuse.shard(x, mesh, placements_along(dim)) if mesh else x

        return {"torch": torch, "F": torch.nn.functional, "stream": meshfuse.stream, "shard": shard}

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def dim(self, x):
        return self.integer(0, x.rank - 1)

    def dims(self, x):
        return sorted(self.draw(st.permutations(range(x.rank)))[: self.integer(1, x.rank)])

    def pick(self, suits=lambda value: True):
        """A value that suits, and more likely a recent one, or else None."""
        suitable = [value for value in reversed(self.values) if suits(value)]
        return self.choose(suitable[0], *suitable[:3], *suitable) if suitable else None

    def with_dims(self, rank=1):
        return self.pick(lambda value: value.rank >= rank)

    def run(self, line):
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(line, self._names)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return False
        self.lines.append(line)
        self.used.update(compile(line.split(" = ")[-1], "", "exec").co_names)
        return True

    def assign(self, expression):
        name = f"v{len(self.lines)}"
        return name if self.run(f"{name} = {expression}") else None

    def define(self, expression, view_of=None, overlaps=False, is_looked_up=False):
        name = self.assign(expression)
        if name and self._names[name].numel() <= _MOST_ELEMENTS:
            is_writable = not overlaps and (view_of is None or view_of.is_writable)
            family = view_of.family if view_of else name
            is_looked_up |= view_of is not None and view_of.is_looked_up
            self.values.append(Value(name, self._names[name], family, is_writable, is_looked_up))


def _broadcast_shape(x, y):
    pairs = list(zip(reversed(x.shape), reversed(y.shape)))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return (
        *x.shape[: -len(pairs) or None],
        *y.shape[: -len(pairs) or None],
        *(b if a == 1 else a for a, b in pairs[::-1]),
    )


def _partner(draft, x):
    """Something that broadcasts with x."""

    def broadcasts(y):
        shape = _broadcast_shape(x, y)
        return shape is not None and math.prod(shape) <= _MOST_ELEMENTS

    return draft.pick(lambda y: y is not x and broadcasts(y)) or x


def _filler(draft, x):
    """An expression that broadcasts to the shape of x, and shares no memory with it."""
    y = draft.pick(lambda y: _broadcast_shape(x, y) == tuple(x.shape))
    forms = [f"{y}.clone()", f"{y}.flip({draft.dims(y) if y.rank else []})", f"({y} * {y})"]
    return draft.choose(*forms, *([y.name] * 3 if y.family != x.family else [])) + f".to({x}.dtype)"


def unary(draft):
    x = draft.pick()
    forms = ("-{x}", "{x}.abs()", "{x}.relu()", "{x} * 2", "{x} + 1", "3 - {x}", "{x} % 3", "{x} // 2", "{x} > 0")
    draft.define(draft.choose(*forms, "{x}.clamp(-2, 3)", "{x}.clone()", "{x}.sign()", "{x}.tril()").format(x=x))


def cast(draft):
    x, dtype = draft.pick(), draft.choose(*_DTYPES)
    # A float that an integer type cannot hold has no defined value in it.
    source = f"{x}.clamp(-99, 99)" if x.example.is_floating_point() and dtype.startswith("int") else x
    draft.define(f"{source}.to(torch.{dtype}, copy=True)")


def binary(draft):
    x = draft.pick()
    forms = ("{x} + {y}", "{x} + {y}", "{x} - {y}", "{x} * {y}", "torch.maximum({x}, {y})", "{x} <= {y}")
    draft.define(draft.choose(*forms, "torch.where({x} > 0, {x}, {y})").format(x=x, y=_partner(draft, x)))


def reduction(draft):
    if x := draft.with_dims():
        dims, keepdim = draft.dims(x), draft.choose(True, False)
        # Eager's sum of 16-bit floats rounds once for each thread.
        widened = ", dtype=torch.float32" if x.example.dtype in (torch.bfloat16, torch.float16) else ""
        over_any = [f"{x}.{name}({dims}, {keepdim})" for name in ("amax", "amin", "any", "all")]
        over_one = [f"{x}.{name}({dims[0]}, {keepdim})" for name in ("argmax", "argmin")]
        sums = [f"{x}.sum({dims}, {keepdim}{widened})"] * 6
        draft.define(draft.choose(*sums, *over_any, *over_one, f"{x}.max({dims[0]}, {keepdim})[1]", f"{x}.argmax()"))


def normalisation(draft):
    """The shape of softmax and the norms: a reduction that is broadcast back over its operand."""
    if x := draft.with_dims():
        draft.define(f"{x} - {x}.{draft.choose('amax', 'amin')}({draft.dims(x)}, True)")


def _subscript(draft, x):
    def entry(dim):
        half = f"{x}.shape[{dim}] // 2"
        return draft.choose(":", ":", "1:", ":-1", "::2", "1::3", f":{half}", f"{half}:", "2:5", "-3:", "0", "-1")

    return ", ".join(entry(dim) for dim in range(x.rank))


def slicing(draft):
    if x := draft.with_dims():
        draft.define(f"{x}[{_subscript(draft, x)}]", view_of=x)


def rearrangement(draft):
    if x := draft.with_dims():
        dim, other = draft.dim(x), draft.dim(x)
        forms = (
            f"{x}.permute({draft.draw(st.permutations(range(x.rank)))})",
            f"{x}.transpose({dim}, -1)",
            f"{x}.unsqueeze({dim})",
            f"{x}.squeeze({dim})",
            f"{x}.diagonal({draft.integer(-1, 1)}, {dim}, {other})",
            f"{x}.chunk({draft.integer(2, 3)}, {dim})[-1]",
            f"{x}.contiguous()",
        )
        draft.define(draft.choose(*forms), view_of=x)


def reshape(draft):
    if x := draft.with_dims():
        dim = draft.dim(x)
        factor = draft.choose(*[n for n in (2, 3, 4, 5, 8, 16) if x.shape[dim] % n == 0] or [1])
        forms = (
            f"{x}.flatten({max(dim - 1, 0)}, {dim})",
            f"{x}.flatten()",
            f"{x}.unflatten({dim}, ({factor}, -1))",
            f"{x}.unflatten({dim}, (-1, {factor}))",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.reshape(-1, {x}.shape[{dim}])",
        )
        draft.define(draft.choose(*forms), view_of=x)


def overlapping_view(draft):
    if x := draft.with_dims():
        window = f"{x}.unfold({draft.dim(x)}, {draft.integer(1, 4)}, {draft.integer(1, 3)})"
        repeated = f"{x}.expand({draft.integer(2, 3)}, *{x}.shape).movedim(0, {draft.integer(0, x.rank)})"
        draft.define(draft.choose(window, repeated), view_of=x, overlaps=True)


def movement(draft):
    if x := draft.with_dims():
        dim = draft.dim(x)
        forms = (
            f"{x}.flip({draft.dims(x)})",
            f"{x}.roll({draft.integer(-3, 3)}, {dim})",
            f"{x}.repeat({[2 if d == dim else 1 for d in range(x.rank)]})",
            f"{x}.repeat_interleave(2, {dim})",
        )
        draft.define(draft.choose(*forms))


def concatenation(draft):
    if x := draft.with_dims():
        dim = draft.dim(x)

        def fits(y):
            return y.rank == x.rank and all(a == b or d == dim for d, (a, b) in enumerate(zip(x.shape, y.shape)))

        pieces = [x.name, *(draft.pick(fits).name for _ in range(draft.choose(1, 1, 1, 2, 2, 3, 17)))]
        draft.define(f"torch.{draft.choose('cat', 'cat', 'cat', 'stack')}([{', '.join(pieces)}], {dim})")


def padding(draft):
    if x := draft.with_dims():
        widths = [draft.choose(0, 1, 2, 5, -1) for _ in range(2 * draft.integer(1, x.rank))]
        draft.define(f"F.pad({x}, {widths}, value={draft.integer(0, 1)})")


def _distinct_indices(draft, x, dim):
    """A 1-D tensor of different positions along a dim of x, which the compiler cannot know."""
    count = draft.choose(f"{x}.shape[{dim}]", f"({x}.shape[{dim}] + 1) // 2", "1")
    shift = f"({draft.pick()} > 0).sum()"
    return f"(torch.arange({count}, device={x}.device) + {shift}) % {x}.shape[{dim}]"


def lookup(draft):
    if x := draft.with_dims():
        dim, y = draft.dim(x), draft.pick()
        if x.example.numel() * y.example.numel() > _MOST_ELEMENTS * x.shape[dim]:
            draft.define(f"{x}.index_select({dim}, {_distinct_indices(draft, x, dim)})")
            return
        subscripted = f"{x}[{':, ' * dim}{y}.long() % {x}.shape[{dim}] - {draft.integer(0, 1)}]"
        if y.rank == 0:
            draft.define(subscripted, view_of=x, is_looked_up=True)
            return
        forms = (
            subscripted,
            f"{x}.index_select({dim}, {y}.long().flatten() % {x}.shape[{dim}])",
            f"{x}.gather({dim}, {x}.long() % {x}.shape[{dim}])",
        )
        draft.define(draft.choose(*forms))


def _writable(draft):
    return draft.pick(lambda value: value.is_writable)


def update(draft):
    if x := _writable(draft):
        y = _filler(draft, x)
        forms = (
            f"add_({y})",
            f"add_({y})",
            f"copy_({y})",
            "mul_(2)",
            "neg_()",
            "fill_(1)",
            f"masked_fill_({y} > 0, 1)",
        )
        draft.run(f"{x}.{draft.choose(*forms)}")


def update_slice(draft):
    if (x := _writable(draft)) and x.rank:
        at = _subscript(draft, x)
        source = draft.choose(f"{_filler(draft, x)}.expand_as({x})[{at}]", f"{x}[{at}].flip(-1)", "1")
        draft.run(f"{x}[{at}] {draft.choose('=', '=', '+=')} {source}")


def update_at_indices(draft):
    if (x := _writable(draft)) and x.rank:
        dim = draft.dim(x)
        if indices := draft.assign(_distinct_indices(draft, x, dim)):
            source = f"{_filler(draft, x)}.expand_as({x}).narrow({dim}, 0, {indices}.shape[0])"
            forms = (
                f"{x}.index_copy_({dim}, {indices}, {source})",
                f"{x}[{':, ' * dim}{indices}] = {source}",
                f"{x}[{':, ' * dim}{indices}] += {source}",
                f"{x}.index_fill_({dim}, {indices}, 1)",
            )
            draft.run(draft.choose(*forms))


def library_call(draft):
    """Calls into PyTorch cut kernels, and have to be handed their operands as eager lays them out."""
    if x := draft.pick(lambda value: value.rank and not value.example.is_floating_point()):
        draft.define(draft.choose(f"{x}.gcd({x}.flip(-1) + 1)", f"{x}.mode({draft.dim(x)}).values"))


def streaming(draft):
    """The result of an annotation is cloned, since it may not be written to."""
    if x := draft.with_dims():
        draft.define(f"stream({x}, {draft.dim(x)}, {draft.choose(2, 2, 3, 4, 7)}).clone()")


def sharding(draft):
    if x := draft.with_dims():
        draft.define(f"shard({x}, {draft.choose(*range(x.rank), None)}).clone()")


def _with_large_terms(draft, x, dim):
    """Float32 values that mostly cancel along a dim, which is sharded. A rank's share of their sum fits no 16 bits."""
    small = draft.assign(f"{x}.float().clamp(-2, 2)")
    scale = draft.choose(*(scale for scale in (16_001, 1025, 257, 1) if scale * x.example.numel() < 2**22))
    return draft.assign(f"shard(({small} - {small}.flip({dim})) * {scale} + {small}, {dim})")


def narrowed_sum(draft):
    """A sum over the ranks that becomes a 16-bit float, which may round only once."""
    if x := draft.with_dims():
        dim, dtype = draft.dim(x), f"torch.{draft.choose('float16', 'bfloat16')}"
        terms = _with_large_terms(draft, x, dim)
        rows = f"{terms}.movedim({dim}, -1).contiguous()"
        forms = (
            f"{terms}.sum({dim}).to({dtype})",
            f"{terms}.sum({dim}).to({dtype}) + ({terms} + 1).sum({dim}).to({dtype})",
            f"{rows}.to({dtype}).sum(-1)",
            f"{rows}.half() @ {terms}.new_ones({terms}.shape[{dim}], 2).half()",
        )
        draft.define(draft.choose(*forms))


def finish_with_rounding(draft):
    """The name of a result that is not exact, or None."""
    if not (x := draft.with_dims()):
        return None
    dims = draft.dims(x)
    forms = (
        f"softmax({dims[0]})",
        f"log_softmax({dims[-1]})",
        f"logsumexp({dims})",
        f"mean({dims})",
        f"var({dims}, correction=0)",
    )
    wide = f"{x}.float().clamp(-9, 9)"
    return draft.assign(
        draft.choose(*(f"{wide}.{form}" for form in forms), f"F.layer_norm({wide}, {x}.shape[-1:], eps=1)")
    )


STEPS = (
    *(unary, cast, binary, binary, binary, reduction, reduction, normalisation),
    *(slicing, slicing, rearrangement, reshape, reshape, overlapping_view, movement, concatenation, padding, lookup),
    *(update, update, update_slice, update_at_indices, library_call, streaming),
    *IRREGULAR_STEPS,
)
STEPS_ON_A_MESH = (*STEPS, sharding, sharding, narrowed_sum, narrowed_sum, narrowed_sum)
