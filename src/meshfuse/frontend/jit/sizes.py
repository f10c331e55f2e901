"""Which sizes and strides have changed between calls, and the fake tensors that stand in for a call's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from meshfuse.frontend.jit.inputs import Input
from meshfuse.frontend.torch_internals import FakeTensorMode, ShapeEnv, new_size_symbol, with_history

Extent = int | torch.SymInt


@dataclass(frozen=True)
class Pattern:
    """A tensor's sizes and strides, with None for those that have changed."""

    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]


class History:
    """The shapes in which one function has seen each of its inputs."""

    def __init__(self) -> None:
        self._patterns: dict[tuple[str, int], Pattern] = {}

    def observe(self, given: Input) -> Pattern:
        key = given.label, given.tensor.dim()
        shape, strides = tuple(given.tensor.shape), given.tensor.stride()
        before = self._patterns.get(key, Pattern(shape, strides))
        self._patterns[key] = Pattern(_in_common(before.shape, shape), _in_common(before.strides, strides))
        return self._patterns[key]


def _in_common(before: Sequence[int | None], now: Sequence[int]) -> tuple[int | None, ...]:
    return tuple(new if old == new else None for old, new in zip(before, now))


class StandIns:
    """A fake tensor for each input, and the symbols in their sizes. A graph takes the symbols, then the tensors."""

    def __init__(self, inputs: Sequence[Input], history: History, exact: bool) -> None:
        """Exact ones have their inputs' offsets and share memory as those do, but have no symbolic sizes."""
        self.are_exact = exact
        self.shape_env = ShapeEnv()
        self.fake_mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        self.symbols: list[torch.SymInt] = []
        self.symbol_expressions: list[str] = []  # that read their values, in the generated code
        self.derived: list[tuple[str, torch.SymInt]] = []  # strides that follow from the symbols
        self.patterns: list[Pattern] = []  # with None for what is symbolic
        self.tensors: list[torch.Tensor] = []
        for given in inputs:
            fake: torch.Tensor
            if exact:
                fake = self.fake_mode.from_tensor(given.tensor, static_shapes=True)
            else:
                fake = self._stand_in(given, history.observe(given))
            self.tensors.append(fake)
            self.patterns.append(Pattern(_static_parts(fake.shape), _static_parts(fake.stride())))

    def _stand_in(self, given: Input, seen: Pattern) -> torch.Tensor:
        real = given.tensor
        sharded = given.location.sharded_dims if given.location else []  # each rank's share of these is in the program
        shape = [
            size
            if seen.shape[dim] is not None or dim in sharded
            else self._symbol(size, f"{given.variable}.size({dim})")
            for dim, size in enumerate(real.shape)
        ]
        strides = self._strides(given, shape, seen)
        with self.fake_mode, torch.inference_mode(real.is_inference()):
            fake = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            return like_in_autograd(fake, real)

    def _strides(self, given: Input, shape: list[Extent], seen: Pattern) -> list[Extent]:
        """A stride that steps over a whole inner dimension is written as that product, which keeps tensors dense."""
        real = given.tensor
        strides: list[Extent] = list(real.stride())
        products: dict[int, Extent] = {}
        for dim in sorted(range(real.dim()), key=lambda dim: (real.stride(dim), -dim)):
            stride, expression = real.stride(dim), f"{given.variable}.stride({dim})"
            if stride > 1 and stride in products:
                strides[dim] = product = products[stride]
                if isinstance(product, torch.SymInt):
                    self.derived.append((expression, product))
            elif seen.strides[dim] is None:
                strides[dim] = self._symbol(stride, expression)
            products[stride * real.size(dim)] = strides[dim] * shape[dim]
        return strides

    def _symbol(self, value: int, expression: str) -> Extent:
        if value < 2:  # these broadcast, and make any layout contiguous, so torch traces them apart
            return value
        self.symbols.append(new_size_symbol(self.shape_env, value))
        self.symbol_expressions.append(expression)
        return self.symbols[-1]


def like_in_autograd(fake: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    if not real.requires_grad:
        return fake
    fake.requires_grad_()
    with torch.enable_grad():
        return fake if real.is_leaf else with_history(fake)


def _static_parts(extents: Sequence[Extent]) -> tuple[int | None, ...]:
    return tuple(extent if isinstance(extent, int) else None for extent in extents)
