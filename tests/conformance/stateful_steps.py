"""The Python state of a stateful program, and the statements that use it. To add a kind, add a step to `STEPS`.

Each value is a matrix of six columns, so any step can follow any other.
"""

from dataclasses import dataclass

# For each place: how the program names a variable there, and how its caller does.
_PLACES = {
    "global": ("{}", "{}"),
    "closure": ("{}", "cells['{}'].cell_contents"),
    "module": ("self.{}", "model.{}"),
    "submodule": ("self.inner.{}", "model.inner.{}"),
    "object": ("holder.{}", "holder.{}"),
    "class": ("Holder.{}", "Holder.{}"),
    "inherited": ("holder.{}", "Holder.{}"),
    "dict": ("table['{}']", "table['{}']"),
    "dict in a module": ("self.table['{}']", "model.table['{}']"),
    "list": ("{}[0]", "{}[0]"),
}
FLOATS = ("0.1", "0.25", "0.3", "0.5", "0.75", "1.0", "1.5", "2.0", "3.0")
_VALUES = {
    "float": FLOATS,
    "int": ("0", "1", "2", "3", "5"),
    "flag": ("True", "False"),
    "text": ("'tanh'", "'none'"),
    "function": ("torch.sin", "F.silu", "torch.nn.Tanh().forward", "lambda x: x * 2"),
    "tensor": ("row()", "row()", "row()"),
    "hidden": ("None", "None", "row()"),
    "parameter": ("torch.nn.Parameter(row())",),
    "list": ("[]", "[0.5]", "[1.5, row()]"),
    "dict": ("{}", "{'a': 0.5}", "{'b': row(), 'a': 2.0}"),
}
# What a caller can do to a variable, besides assigning to it.
_CHANGES = {
    "tensor": ("{}.add_(1)", "{}.data = row()"),
    "parameter": ("{}.data.mul_(2)", "{}.data = row()", "{}.requires_grad_(False)"),
    "list": ("{}.append(0.25)", "{}.clear()", "{}.reverse()"),
    "dict": ("{}['a'] = 0.75", "{}['c'] = row()", "{}.pop('a', None)"),
}

_USES_OF_A_FLOAT = (
    *("{x} * {s}", "{x} + {s}", "{s} - {x}", "{x} / {s}", "{x} * ({s} * 2 + 1)", "{x} * math.sqrt({s})"),
    *("torch.add({x}, x, alpha={s})", "torch.lerp({x}, x.cos(), {s})", "torch.addcmul({x}, x, x, value={s})"),
    *("{x}.masked_fill(x > 0, {s})", "torch.where(x > {s}, {x}, -{s})", "{x} + torch.full_like(x, {s})"),
    *("{x} * torch.tensor({s}, dtype=x.dtype)", "{x}.sin() if {s} > 0.6 else {x}.cos()"),
    # Most of these bake their number into the kernel.
    *("F.leaky_relu({x}, {s})", "F.elu({x}, {s})", "F.softplus({x}, {s})", "F.hardtanh({x}, -{s}, {s})"),
    *("{x}.clamp(max={s})", "{x}.clamp(-{s}, {s})", "({x}.tanh() + 2).pow({s})", "{s} ** {x}.tanh()"),
    *("F.layer_norm({x}, (6,), eps={s})", "F.rms_norm({x}, (6,), eps={s})", "F.group_norm({x}, 2, eps={s})"),
    *("F.normalize({x}, eps={s} * 2)", "F.pad({x}[:, 1:], (0, 1), value={s})", "({x} / {s}).softmax(-1)"),
    *("F.smooth_l1_loss({x}, x.cos(), reduction='none', beta={s})", "torch.addmm({x}, x, x[:1].T * x[:1], beta={s})"),
)
_USES = {
    "float": _USES_OF_A_FLOAT,
    "int": ("{x} * {s}", "{x}.roll({s}, 1)", "{x} + x[:, {s} % 6, None]", "{x} + 1 if {s} % 2 else -{x}"),
    "flag": ("{x}.sin() if {s} else {x} * 2", "{x} + {s}"),
    "text": ("F.gelu({x}, approximate={s})", "{x} * 2 if {s} == 'none' else {x} + 1"),
    "function": ("{s}({x})",),
    "tensor": ("{x} + {s}", "{x} * {s}.cos()"),
    "hidden": ("{x} + 1 if {s} is None else {x} + {s}",),
    "parameter": ("{x} * {s}", "{x} + {s}", "F.layer_norm({x}, (6,), {s}, eps=0.5)"),
    "list": ("{x} + sum({s})", "{x} * (len({s}) + 1)", "{x} * ({s}[-1] if {s} else 2)"),
    "dict": ("{x} * {s}.get('a', 3)", "{x} + sum({s}.values())", "{x} + 1 if 'b' in {s} else -{x}"),
}
_WRITES = {
    "float": ("{s} *= 0.75", "{s} = {s} + 0.25", "{s} = f0"),
    "int": ("{s} += 1", "{s} += x.shape[0]"),
    "flag": ("{s} = not {s}",),
    "tensor": ("{s} = {row}", "{s}.add_({row})", "{s}.data = {row}", "{s}.data.copy_({row})", "{s}[1:] = {row}[:5]"),
    "hidden": ("{s} = {row}", "{s} = {row} if {s} is None else {s} * 0.5 + {row}"),
    "parameter": ("{s}.data.clamp_(-0.5, 0.5)", "{s}.data = {s}.data * 0.5 + {row}", "{s}.data -= 0.25 * {row}"),
    "list": ("{s}.append({row})", "{s}.append(f0)", "{s}[:] = [*{s}[-1:], {row}]", "{s} = [{row}]"),
    "dict": ("{s}['b'] = {row}", "{s}['n'] = {s}.get('n', 0) + 1", "{s}.setdefault('c', {row})", "{s}.pop('a', None)"),
}


@dataclass(frozen=True)
class Variable:
    name: str
    kind: str
    place: str
    is_written: bool  # by the program

    @property
    def inside(self):
        return _PLACES[self.place][0].format(self.name)

    @property
    def outside(self):
        return _PLACES[self.place][1].format(self.name)

    def assignment(self, rng):
        return f"{self.outside} = {rng.choice(_VALUES[self.kind])}"

    def change(self, rng):
        """A statement for the caller to run between two calls."""
        if self.kind in _CHANGES and rng.random() < 0.7:
            return rng.choice(_CHANGES[self.kind]).format(self.outside)
        return self.assignment(rng)


class StatefulDraft:
    """A program being drawn. It takes a matrix `x`, and the floats `f0` and `f1`."""

    def __init__(self, rng):
        self.rng = rng
        self.lines, self.variables, self.values = [], [], []

    def variable(self, is_written):
        """One that is there already, or a new one."""
        suitable = [variable for variable in self.variables if variable.is_written == is_written]
        if suitable and self.rng.random() < 0.3:
            return self.rng.choice(suitable)
        kind = self.rng.choice([*(_WRITES if is_written else _USES), "float"])
        # An instance would see its class's function as a method.
        place = self.rng.choice([place for place in _PLACES if (kind, place) != ("function", "inherited")])
        self.variables.append(Variable(f"s{len(self.variables)}", kind, place, is_written))
        return self.variables[-1]

    def operand(self):
        """With `x` added, no element lies on a kink, where rounding would decide the gradient."""
        return f"({self.values[-1]} + x)" if self.values else "x"

    def use_of(self, variable, operand):
        return self.rng.choice(_USES[variable.kind]).format(x=operand, s=variable.inside)

    def use_of_a_float(self, operand, name):
        return self.rng.choice(_USES_OF_A_FLOAT).format(x=operand, s=name)

    def define(self, expression):
        self.values.append(f"v{len(self.values)}")
        self.lines.append(f"{self.values[-1]} = {expression}")


def read(draft):
    draft.define(draft.use_of(draft.variable(is_written=False), draft.operand()))


def write(draft):
    """The variable is read too, before the write or after it."""
    variable, is_read_first = draft.variable(is_written=True), draft.rng.random() < 0.5
    if is_read_first:
        draft.define(draft.use_of(variable, draft.operand()))
    row = f"{draft.operand()}.detach().mean(0).tanh()"
    draft.lines.append(draft.rng.choice(_WRITES[variable.kind]).format(s=variable.inside, row=row))
    if not is_read_first:
        draft.define(draft.use_of(variable, draft.operand()))


def float_argument(draft):
    draft.define(draft.use_of_a_float(draft.operand(), draft.rng.choice(("f0", "f1"))))


def checkpointed(draft):
    """The part reads nothing that the program writes, since eager's backward would run it on the new value."""
    with_state = draft.use_of(draft.variable(is_written=False), "y")
    body = draft.rng.choice((with_state, draft.use_of_a_float("y", "f"), draft.use_of_a_float(f"({with_state})", "f1")))
    draft.define(f"checkpoint(lambda y, f: ({body}).sin(), {draft.operand()}, f0, use_reentrant=False)")


STEPS = (read, read, write, write, float_argument, float_argument, checkpointed)
