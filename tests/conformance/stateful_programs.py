"""Random programs that read and write Python state, each with a caller that changes that state between calls.

A program has one or two *runs*. Each starts from new state and a reset Dynamo, so the second finds only the disk cache.
"""

import random
from dataclasses import dataclass

from conformance.stateful_steps import FLOATS, STEPS, StatefulDraft

_SOURCE = """\
import math
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

generator = torch.Generator().manual_seed(0)
def matrix(rows): return torch.randn(rows, 6, generator=generator, dtype=torch.{dtype}).requires_grad_({trains})
def row(): return matrix(1)[0].detach().clone()

def enclosing({enclosed}):
    def program(self, x, f0, f1):
        {body}
    return program

program = enclosing()
cells = dict(zip(program.__code__.co_freevars, program.__closure__ or ()))
class Holder: pass
class Model(torch.nn.Module): forward = program
holder, table, model = Holder(), {{}}, Model()
model.inner, model.table = torch.nn.Module(), {{}}
{lists}
compiled = compiler({callee})
"""


@dataclass(frozen=True)
class Call:
    changes: tuple  # the caller's statements before it
    expression: str


@dataclass(frozen=True)
class StatefulProgram:
    source: str  # needs a `compiler`
    state: tuple  # expressions for all that a call may change
    runs: tuple  # the calls of each

    def __str__(self):
        lines = [self.source]
        for number, calls in enumerate(self.runs):
            lines += [f"# run {number}", *(line for call in calls for line in (*call.changes, call.expression))]
        return "\n".join(lines)


def draw_stateful_programs(seed, count):
    return [_program(random.Random(f"{seed} {number}")) for number in range(count)]


def _program(rng):
    draft = StatefulDraft(rng)
    for _ in range(rng.randint(1, 3)):
        rng.choice(STEPS)(draft)
    is_module, has_two_runs = rng.random() < 0.5, rng.random() < 0.3
    first = _run(draft, is_module, calls=rng.randint(2, 3) if has_two_runs else rng.randint(3, 4))
    runs = [first]
    if has_two_runs:  # with the same first call or not, and then other floats
        runs.append(_run(draft, is_module, calls=len(first), first=rng.choice((first[0], first[0], None))))
    state = [name for variable in draft.variables for name in _names_of(variable)]
    # torch.compile itself marks a module, whatever the backend.
    owners = "holder", "Holder", "model", "model.inner"
    attributes = [f"sorted(vars({name}).keys() - {{'_is_torch_compile'}})" for name in owners]
    return StatefulProgram(_source(draft, is_module), (*state, *attributes), tuple(runs))


def _names_of(variable):
    """A write to an inherited attribute goes to the instance."""
    return (variable.outside, variable.inside) if variable.place == "inherited" else (variable.outside,)


def _source(draft, is_module):
    def names_in(place):
        return [variable.name for variable in draft.variables if variable.place == place]

    declarations = [f"global {name}" for name in names_in("global")]
    declarations += [f"nonlocal {name}" for name in names_in("closure")]
    has_a_checkpoint = any("checkpoint" in line for line in draft.lines)
    return _SOURCE.format(
        dtype=draft.rng.choice(("float32", "float32", "float64")),
        trains=draft.rng.random() < (0.8 if has_a_checkpoint else 0.2),
        enclosed=", ".join(f"{name}=None" for name in names_in("closure")),
        body="\n        ".join([*declarations, *draft.lines, f"return [{', '.join(draft.values)}]"]),
        lists="\n".join(f"{name} = [None]" for name in names_in("list")),
        callee="model" if is_module else "program",
    )


def _run(draft, is_module, calls, first=None):
    rng = draft.rng
    row_counts = (3, 4, 5) if rng.random() < 0.08 else (4,)  # symbolic sizes are slow to trace

    def call(changes):
        arguments = f"x, {rng.choice(FLOATS)}, {rng.choice(FLOATS)}"
        changes = (*changes, f"x = matrix({rng.choice(row_counts)})")
        return Call(changes, f"compiled({arguments})" if is_module else f"compiled(model, {arguments})")

    def is_changed(variable):
        return rng.random() < (0.2 if variable.is_written else 0.7)

    made = [first or call(variable.assignment(rng) for variable in draft.variables)]
    while len(made) < calls:
        made.append(call(variable.change(rng) for variable in draft.variables if is_changed(variable)))
    return tuple(made)
