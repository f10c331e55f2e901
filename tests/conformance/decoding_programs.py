"""Random programs around products with few rows and attention for few queries, and their check against eager."""

import random
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from conformance.differential import COMPILERS
from conformance.guarded import GuardedMemory, Placement
from harness import device_of, generating_for

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class DecodingProgram:
    arguments: tuple  # an expression for each, which may use `rows` and `tokens`
    lines: tuple
    results: tuple
    dtype: torch.dtype
    calls: tuple  # (rows, tokens) for each; all but the first run with symbolic sizes
    placement: Placement

    def source(self):
        parameters = ", ".join(f"a{number}" for number in range(len(self.arguments)))
        return "\n    ".join([f"def program({parameters}):", *self.lines, f"return [{', '.join(self.results)}]"])

    def function(self):
        names = {"torch": torch, "F": F}
        exec(self.source(), names)
        return names["program"]

    def inputs(self, rows, tokens):
        generator = torch.Generator().manual_seed(0)

        def normal(*shape, scale=1.0):
            return (torch.randn(shape, generator=generator) * scale).to(self.dtype)

        def whole(low, high, *shape, dtype=torch.int64):
            return torch.randint(low, high, shape, generator=generator).to(dtype)

        names = {"torch": torch, "normal": normal, "whole": whole, "rows": rows, "tokens": tokens}
        return [eval(argument, names) for argument in self.arguments]

    def __str__(self):
        described = [f"# a{number} = {argument}" for number, argument in enumerate(self.arguments)]
        return "\n".join([f"# {self.dtype}, calls {self.calls}, {self.placement.value}", *described, self.source()])


class _Draft:
    def __init__(self, generator):
        self.choose, self.chance = (lambda *options: generator.choice(options)), (lambda p: generator.random() < p)
        self.arguments, self.lines, self.results = [], [], []

    def argument(self, expression):
        self.arguments.append(expression)
        return f"a{len(self.arguments) - 1}"

    def line(self, expression):
        """Now and then a value is also returned, which keeps it from being fused away."""
        self.lines.append(f"v{len(self.lines)} = {expression}")
        name = f"v{len(self.lines) - 1}"
        self.results += [name] * self.chance(0.06)
        return name

    def width(self):
        return self.choose(32, 48, 64, 72, 96, 100, 128, 131, 192, 256, 384, 520, 1024)


def _weight(draft, x, columns, depth):
    """An expression for a matrix of (columns, depth), whose elements are about depth ** -0.5."""
    size = depth**-0.5
    group = draft.choose(*(size for size in (8, 16, 32, 64, 128, depth) if depth % size == 0))
    formats = ["plain"] * 3 + ["transposed", "sliced", "int8", "int8 transposed", "joined"]
    match draft.choose(*formats, *["nibbles", "halves", "words"] * (group % 8 == 0)):
        case "plain":
            return draft.argument(f"normal({columns}, {depth}, scale={size})")
        case "transposed":
            return draft.argument(f"normal({depth}, {columns}, scale={size})") + ".T"
        case "sliced":
            start = draft.choose(1, 2, 8)
            return draft.argument(f"normal({columns}, {depth + start}, scale={size})") + f"[:, {start}:]"
        case "joined":
            parts = (
                draft.argument(f"normal({n}, {depth}, scale={size})") for n in (columns // 2, columns - columns // 2)
            )
            return f"torch.cat([{', '.join(parts)}])"
        case "int8":
            codes = draft.argument(f"whole(-128, 128, {columns}, {depth}, dtype=torch.int8)") + f".to({x}.dtype) / 16"
        case "int8 transposed":
            codes = draft.argument(f"whole(-128, 128, {depth}, {columns}, dtype=torch.int8)") + f".T.to({x}.dtype) / 16"
        case "words":
            words = draft.argument(f"whole(-2**31, 2**31, {columns}, {depth // 8}, 1, dtype=torch.int32)")
            shifts = f"torch.arange(0, 32, 4, device={x}.device, dtype=torch.int32)"
            codes = f"((({words} >> {shifts}) & 15) - 8).to({x}.dtype)"
        case packing:
            packed = draft.argument(f"whole(0, 256, {columns}, {depth // group}, {group // 2}, dtype=torch.uint8)")
            join = "stack" if packing == "nibbles" else "cat"
            codes = f"torch.{join}(({packed} & 15, {packed} >> 4), -1).to({x}.dtype) - 8"
    scale = draft.argument(f"normal({columns}, {depth // group}, 1, scale={size / 4})")
    return f"(({codes}).reshape({columns}, -1, {group}) * {scale}).flatten(1)"


def _linear(draft, x, columns, depth):
    bias = f", {draft.argument(f'normal({columns})')}" if draft.chance(0.3) else ""
    return draft.line(f"F.linear({x}, {_weight(draft, x, columns, depth)}{bias})")


def _prologue(draft, x, width):
    gain = draft.argument(f"normal({width})")
    forms = [
        f"{x} * {gain}",
        f"F.rms_norm({x}, [{width}], {gain}, 1e-5)",
        f"F.layer_norm({x}, [{width}], {gain}, {gain})",
        f"({x} + {gain}).softmax(-1) * 8",
        f"({x} * {gain}).flip(-1)",
        f"({x} * {gain}).roll(1, 0)",
        f"F.layer_norm({x}.view(-1, {width // 4}), [{width // 4}]).view_as({x}) + {gain}"
        if width % 4 == 0
        else gain + f" - {x}",
    ]
    return draft.line(draft.choose(*forms))


def _mlp(draft, x, width):
    normed, hidden = _prologue(draft, x, width), draft.width()
    match draft.choose("plain", "gated", "halves", "pairs", "shifted"):
        case "plain":
            inner = f"F.gelu({_linear(draft, normed, hidden, width)})"
        case "gated":
            inner = f"F.silu({_linear(draft, normed, hidden, width)}) * {_linear(draft, normed, hidden, width)}"
        case "halves":
            inner = f"F.glu({_linear(draft, normed, 2 * hidden, width)})"
        case "pairs":
            both = _linear(draft, normed, 2 * hidden, width)
            inner = f"{both}[:, 0::2].tanh() * {both}[:, 1::2]"
        case "shifted":
            both = _linear(draft, normed, hidden + 1, width)
            inner = f"{both}[:, 1:] - {both}[:, :-1]"
    down = _linear(draft, draft.line(inner), width, hidden)
    return draft.line(f"{x}.add_({down})" if draft.chance(0.2) and x not in draft.results else f"{x} + {down}")


def _experts(draft, x, width):
    count, columns = draft.choose(3, 8), draft.width()
    weights = draft.argument(f"normal({count}, {columns}, {width}, scale={width**-0.5})")
    chosen = draft.argument(f"whole(0, {count}, rows, 2)")
    mixed = draft.line(f"torch.einsum('tk,tenk->ten', {x}, {weights}[{chosen}]).relu().mean(1)")
    return _linear(draft, mixed, width, columns)


def _rotated(draft, x, size):
    if not draft.chance(0.6):
        return x
    turned = size if draft.chance(0.7) else size // 4 * 2
    cos, sin = (draft.argument(f"normal({turned}, scale=0.7)") for _ in range(2))
    half = f"torch.cat((-{x}[..., {turned // 2}:{turned}], {x}[..., :{turned // 2}]), -1)"
    return draft.line(f"torch.cat(({x}[..., :{turned}] * {cos} + {half} * {sin}, {x}[..., {turned}:]), -1)")


def _cached(draft, new, groups, size, position, kind):
    """The keys or the values of every token, with the new ones among them."""
    if kind == "joined":
        return draft.line(f"torch.cat(({draft.argument(f'normal(rows, {groups}, tokens - 1, {size})')}, {new}), 2)")
    if kind == "paged":
        pages, table = draft.argument(f"normal(11, {groups}, {size})"), draft.argument("whole(0, 11, rows, tokens)")
        return draft.line(f"{pages}[{table}].transpose(1, 2) + {new}")
    cache = draft.choose(
        f"normal(rows, {groups}, tokens, {size})", f"normal(rows, tokens, {groups}, {size}).transpose(1, 2)"
    )
    return draft.line(f"{draft.argument(cache)}.index_copy_(2, {position}, {new})")


def _attention(draft, x, width):
    groups, share, size = draft.choose(1, 2, 3), draft.choose(1, 2, 4, 7), draft.choose(8, 16, 36, 64, 80, 128)
    normed, widths = _prologue(draft, x, width), [groups * share * size, groups * size, groups * size]
    if draft.chance(0.4):
        whole = _linear(draft, normed, sum(widths), width)
        parts = [f"{whole}.split({widths}, -1)[{number}]" for number in range(3)]
    else:
        parts = [_linear(draft, normed, each, width) for each in widths]
    query, key, value = (draft.line(f"{part}.unflatten(-1, (-1, 1, {size}))") for part in parts)
    query, key = _rotated(draft, query, size), _rotated(draft, key, size)
    position, kind = draft.argument("whole(0, tokens, 1)"), draft.choose("static", "static", "joined", "paged")
    keys, values = (_cached(draft, new, groups, size, position, kind) for new in (key, value))
    keys, values = (draft.line(f"{each}.repeat_interleave({share}, 1)") for each in (keys, values))
    order = f"torch.arange({keys}.shape[2], device={x}.device).view(1, 1, 1, -1)"
    visible = draft.choose(
        f"({order} <= {position})",
        f"(({order} - {position}).abs() < 20)",
        f"(({draft.argument('whole(0, 3, rows, 1, 1, tokens)')} > 0) | ({order} == {position}))",
    )
    additive = f"torch.where({visible}, 0.0, {draft.choose('-torch.inf', '-65504.0', '-1e4')}).to({x}.dtype)"
    if draft.chance(0.5):
        attended = (
            f"F.scaled_dot_product_attention({query}, {keys}, {values}, {draft.choose(visible, additive, 'None')})"
        )
    else:
        scores = draft.line(f"{query} @ {keys}.mT * {size**-0.5}")
        scores = draft.line(f"({scores} / 5).tanh() * 5") if draft.chance(0.3) else scores
        masked = draft.choose(f"{scores} + {additive}", f"{scores}.masked_fill(~{visible}, -torch.inf)", scores)
        attended = f"{draft.line(f'({masked}).softmax(-1)')} @ {values}"
    return draft.line(f"{x} + {_linear(draft, draft.line(f'({attended}).flatten(1)'), width, widths[0])}")


def draw_decoding_programs(seed, count, call_counts=(1,) * 5 + (3,)):
    generator, programs = random.Random(seed), []
    for _ in range(count):
        draft = _Draft(generator)
        width = draft.width()
        x = draft.argument(f"normal(rows, {width})")
        for _ in range(draft.choose(1, 1, 2)):
            x = draft.choose(_mlp, _mlp, _attention, _attention, _attention, _experts)(draft, x, width)
        calls = tuple(
            (draft.choose(1, 1, 2, 3, 5, 8, 13, 16, 30, 70), draft.choose(3, 17, 64, 100, 300, 700))
            for _ in range(draft.choose(*call_counts))
        )
        calls = tuple((rows, min(tokens, 2100 // rows)) for rows, tokens in calls)
        dtype, placement = draft.choose(*_DTYPES), draft.choose(*Placement)
        results = tuple(dict.fromkeys([*draft.results, x]))
        programs.append(DecodingProgram(tuple(draft.arguments), tuple(draft.lines), results, dtype, calls, placement))
    return programs


def check_decoding_program(program, target, compiler="jit"):
    """Results and updated arguments must be about as near to float64's as eager's are. Returns the number of calls."""
    device, memory = device_of(target), GuardedMemory(program.placement)
    with warnings.catch_warnings(action="ignore"), generating_for(target), memory.serving_programs():
        function = program.function()
        compiled = COMPILERS[compiler](function)
        for rows, tokens in program.calls:
            ours, eagers, wide = ([x.to(device) for x in program.inputs(rows, tokens)] for _ in range(3))
            ours = [memory.copy_of(x) for x in ours] if device == "cpu" else ours
            wide = [x.double() if x.is_floating_point() else x for x in wide]
            outcomes = [
                [*run(*inputs), *inputs] for run, inputs in ((compiled, ours), (function, eagers), (function, wide))
            ]
            for number, (our, eager, precise) in enumerate(zip(*outcomes, strict=True)):
                _assert_as_accurate(our, eager, precise, f"tensor {number} at {rows} rows and {tokens} tokens")
            memory.assert_intact()
            memory.release()
    return len(program.calls)


def _assert_as_accurate(ours, eagers, precise, name):
    assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype), name
    if torch.equal(ours, eagers):
        return
    our_error, eagers_error = ((x.double() - precise).abs().max() for x in (ours, eagers))
    one_rounding = torch.finfo(ours.dtype).eps * precise.abs().max()
    assert our_error <= 3 * eagers_error + 2 * one_rounding, (
        f"{name} is off by {our_error}, and eager by {eagers_error}"
    )
