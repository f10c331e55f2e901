"""The pointwise primitives. All that the compiler knows about one stands in its entry here.

A primitive's operands share one dtype, except for the condition of `where`. In a template, {0}, {1} and {2} are the
operands. CUDA templates use {f} for the suffix of float32 functions; LLVM templates use {T} for the operands' type
and {S} for the suffix of intrinsics. Targets compute on 16-bit floats by widening, unless `packed` has a better way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

PRIMITIVES: dict[str, "Primitive"] = {}
INSTRUCTIONS_PER_BYTE = 7  # that run while memory moves a byte, on an H200; more where memory is slower


@dataclass(frozen=True)
class ByKind:
    """Templates for floats, signed integers, and unsigned integers or bools."""

    real: str | None = None
    signed: str | None = None
    unsigned: str | None = None

    def for_dtype(self, dtype: torch.dtype) -> str | None:
        if dtype.is_floating_point:
            return self.real
        return self.signed if dtype.is_signed else self.unsigned or self.signed


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    name: str
    reference: Callable[..., torch.Tensor] | None  # the same in eager PyTorch
    cuda: str | ByKind | None = None
    llvm: str | ByKind | None = None
    packed: str | None = None  # CUDA, on two 16-bit floats in one word; {t} is their type
    libm: str | None = None  # its name in the C library, and so in SLEEF and in CUDA
    aten: str | None = None  # an ATen op that is this primitive in float32 or wider, and nothing more
    cost: int = 1  # about how many instructions it takes
    compares: bool = False

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Primitive:
    return PRIMITIVES[name]


def _instruction(real: str | None, signed: str | None = None, unsigned: str | None = None) -> ByKind:
    return ByKind(*(name and name + " {T} {0}, {1}" for name in (real, signed, unsigned)))


def _intrinsic(name: str, arity: int = 1) -> str:
    return "call {T} @llvm." + name + ".{S}(" + ", ".join("{T} {" + str(i) + "}" for i in range(arity)) + ")"


def _maths(name: str, cost: int, libm: str | None = None) -> Primitive:
    return Primitive(name, getattr(torch, name), libm=libm or name, aten=name, cost=cost)


def _wrapping(operator: str) -> ByKind:
    """Signed overflow is undefined in C++, and wraps in eager."""
    return ByKind("{0} " + operator + " {1}", "as_unsigned({0}) " + operator + " as_unsigned({1})")


# These three take their result's dtype from the node, and each target spells them out itself.
copy = Primitive("copy", torch.clone, cost=0)
cast = Primitive("cast", torch.Tensor.to)
bitcast = Primitive("bitcast", torch.Tensor.view, cost=0)

add = Primitive("add", torch.add, _wrapping("+"), _instruction("fadd", "add"), packed="add_{t}x2({0}, {1})")
sub = Primitive("sub", torch.sub, _wrapping("-"), _instruction("fsub", "sub"), packed="sub_{t}x2({0}, {1})")
mul = Primitive("mul", torch.mul, _wrapping("*"), _instruction("fmul", "mul"), packed="mul_{t}x2({0}, {1})")
fma = Primitive("fma", lambda a, b, c: torch.addcmul(c, a, b), "fma{f}({0}, {1}, {2})", _intrinsic("fmuladd", 3))
neg = Primitive(
    "neg",
    torch.neg,
    ByKind("-{0}", "0 - as_unsigned({0})"),
    ByKind("fneg {T} {0}", "sub {T} zeroinitializer, {0}"),
    packed="{0} ^ 0x80008000u",
)
fabs = Primitive("fabs", torch.abs, "fabs{f}({0})", _intrinsic("fabs"), packed="{0} & 0x7fff7fffu")
copysign = Primitive("copysign", torch.copysign, "copysign{f}({0}, {1})", _intrinsic("copysign", 2), aten="copysign")

# On integers these two round toward zero, and the divisor is neither 0 nor -1.
div = Primitive(
    "div",
    lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "{0} / {1}",
    _instruction("fdiv", "sdiv", "udiv"),
    cost=8,
)
rem = Primitive("rem", torch.fmod, ByKind(signed="{0} % {1}"), _instruction(None, "srem", "urem"), libm="fmod", cost=20)

# A NaN in either operand is the result.
maximum = Primitive(
    "maximum",
    torch.maximum,
    "maximum({0}, {1})",
    ByKind(None, _intrinsic("smax", 2), _intrinsic("umax", 2)),
    packed="maximum_{t}x2({0}, {1})",
)
minimum = Primitive(
    "minimum",
    torch.minimum,
    "minimum({0}, {1})",
    ByKind(None, _intrinsic("smin", 2), _intrinsic("umin", 2)),
    packed="minimum_{t}x2({0}, {1})",
)

eq = Primitive("eq", torch.eq, "{0} == {1}", _instruction("fcmp oeq", "icmp eq"), compares=True)
ne = Primitive("ne", torch.ne, "{0} != {1}", _instruction("fcmp une", "icmp ne"), compares=True)
lt = Primitive("lt", torch.lt, "{0} < {1}", _instruction("fcmp olt", "icmp slt", "icmp ult"), compares=True)
le = Primitive("le", torch.le, "{0} <= {1}", _instruction("fcmp ole", "icmp sle", "icmp ule"), compares=True)
where = Primitive("where", torch.where, "{0} ? {1} : {2}", "select {C} {0}, {T} {1}, {T} {2}")

bit_and = Primitive("and", torch.bitwise_and, "{0} & {1}", _instruction(None, "and"))
bit_or = Primitive("or", torch.bitwise_or, "{0} | {1}", _instruction(None, "or"))
bit_xor = Primitive("xor", torch.bitwise_xor, "{0} ^ {1}", _instruction(None, "xor"))
# The amount is less than the width.
shift_left = Primitive("shl", torch.bitwise_left_shift, "as_unsigned({0}) << {1}", _instruction(None, "shl"))
shift_right = Primitive("shr", torch.bitwise_right_shift, "{0} >> {1}", _instruction(None, "ashr", "lshr"))

floor = Primitive("floor", torch.floor, "floor{f}({0})", _intrinsic("floor"))
ceil = Primitive("ceil", torch.ceil, "ceil{f}({0})", _intrinsic("ceil"))
trunc = Primitive("trunc", torch.trunc, "trunc{f}({0})", _intrinsic("trunc"))
round_even = Primitive("round", torch.round, "rint{f}({0})", _intrinsic("roundeven"))
sqrt = Primitive("sqrt", torch.sqrt, "sqrt{f}({0})", _intrinsic("sqrt"), aten="sqrt", cost=8)
rsqrt = Primitive("rsqrt", torch.rsqrt, "rsqrt{f}({0})", aten="rsqrt", cost=6)

# Hardware approximations in float32, where a target has them: good to about 2**-21, flushing tiny values to zero.
rough_exp = Primitive("rough_exp", torch.exp, "rough_exp({0})", cost=10)
rough_reciprocal = Primitive("rough_reciprocal", torch.reciprocal, "rough_reciprocal({0})", cost=4)
# Of a float32 that is at least 1, which needs none of the branches of a division.
reciprocal_from_one = Primitive("reciprocal_from_one", torch.reciprocal, "reciprocal_from_one({0})", cost=6)

exp = _maths("exp", 10)
exp2 = _maths("exp2", 10)
expm1 = _maths("expm1", 25)
log = _maths("log", 20)
log2 = _maths("log2", 25)
log10 = _maths("log10", 25)
log1p = _maths("log1p", 25)
tanh = _maths("tanh", 20)
erf = _maths("erf", 25)
erfc = Primitive("erfc", torch.erfc, libm="erfc", cost=45)
sin = _maths("sin", 30)
cos = _maths("cos", 30)
tan = _maths("tan", 40)
asin = _maths("asin", 30)
acos = _maths("acos", 30)
atan = _maths("atan", 30)
sinh = _maths("sinh", 30)
cosh = _maths("cosh", 30)
asinh = _maths("asinh", 45)
acosh = _maths("acosh", 45)
atanh = _maths("atanh", 45)
lgamma = Primitive("lgamma", torch.lgamma, libm="lgamma", cost=100)
atan2 = _maths("atan2", 45)
hypot = _maths("hypot", 25)
nextafter = Primitive("nextafter", torch.nextafter, libm="nextafter", cost=15)
power = Primitive("pow", torch.pow, libm="pow", cost=60)


def _philox_reference(seed: torch.Tensor, counter: torch.Tensor, word: torch.Tensor) -> torch.Tensor:
    low = 0xFFFFFFFF
    keys = [seed & low, (seed >> 32) & low]
    state = [counter & low, (counter >> 32) & low, torch.zeros_like(counter), torch.zeros_like(counter)]
    for _ in range(PHILOX_ROUNDS):
        first, second = state[0] * PHILOX_MULTIPLIERS[0], state[2] * PHILOX_MULTIPLIERS[1]
        state = [(second >> 32) ^ state[1] ^ keys[0], second, (first >> 32) ^ state[3] ^ keys[1], first]
        state = [value & low for value in state]
        keys = [(key + step) & low for key, step in zip(keys, PHILOX_KEY_STEPS)]
    return torch.stack(state).gather(0, word[None])[0]


# Philox4x32-10 (Salmon et al., 2011), on int64: 32 random bits, from one of the four words for (seed, counter).
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
philox = Primitive("philox", _philox_reference, "philox({0}, {1}, {2})", cost=30)
