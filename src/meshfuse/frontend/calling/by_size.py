"""Runs a graph by the program that suits a call's sizes.

A product is generated for a few rows, and goes to the library for many. When a symbolic size crosses such a limit, the
same graph is compiled once more. Nothing is traced again, and no guard is added.
"""

import functools
from collections.abc import Callable
from typing import Any

from meshfuse.graph.ir import Graph, Output
from meshfuse.passes.limits import Limits
from meshfuse.pipeline import compile_graph
from meshfuse.program import Program
from meshfuse.targets import installed_target

_MOST_REMEMBERED_SIZES = 128


class BySize:
    def __init__(self, graph: Graph, limits: Limits, first: Program, compile_for: Callable[[Limits], Program]) -> None:
        self._graph, self._symbols, self._compile_for = graph, limits.symbols, compile_for
        self._programs = [(limits, first)]
        self._sizes_of = compile_graph(Graph(tuple(graph.inputs), tuple(map(Output, self._symbols))), installed_target)
        self._program_for = functools.lru_cache(_MOST_REMEMBERED_SIZES)(self._find)

    def __call__(self, args: list[Any]) -> list[Any]:
        return self._program_for(*self._sizes_of.run([*args])).run(args)

    def _find(self, *sizes: int) -> Program:
        values = dict(zip(self._symbols, sizes))
        for limits, program in self._programs:
            if limits.hold_for(values):
                return program
        limits = Limits(self._graph, values)
        program = self._compile_for(limits)
        self._programs.append((limits, program))
        return program
