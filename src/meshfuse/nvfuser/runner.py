"""Running a definition: `jit` over the interpreter, and the little that must happen around each call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import meshfuse
from meshfuse.frontend.torch_internals import set_grad_enabled
from meshfuse.nvfuser import shards
from meshfuse.nvfuser.binding import Binding
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.interpreter import Evaluator, Interpreter
from meshfuse.nvfuser.placement import Spread, layouts_of
from meshfuse.nvfuser.repro import Example, example_of, made_from
from meshfuse.nvfuser.shortcuts import Shortcuts
from meshfuse.nvfuser.values import TensorView
from meshfuse.report import Report

Device = torch.device | str | int | None

_META = torch.device("meta")


@dataclass(frozen=True)
class _Program:
    interpreter: Interpreter
    run: Callable[..., tuple[Any, ...]]
    meshes: dict[Any, Any]
    wrappers: list[tuple[int, shards.Wrapper]]  # by the position of their input
    group: Any  # the default process group that the meshes belong to


class Runner:
    def __init__(self, fusion: Fusion, evaluate: Evaluator | None = None, copies_views: bool = False) -> None:
        """The last two are the interpreter's."""
        self.layouts = layouts_of(fusion)
        self.binding = Binding(fusion)
        self._fusion = fusion
        self._interpreter = functools.partial(
            Interpreter, fusion, self.binding, self.layouts, evaluate=evaluate, copies_views=copies_views
        )
        self._programs: dict[str | None, _Program] = {}  # by the device type of their meshes
        is_plain = not self.layouts and not any(output.written_to for output in fusion.results)
        self._shortcuts = Shortcuts() if is_plain else None
        self._returned = [*map(fusion.returned_as, fusion.returned())]
        self._result_layouts = [*map(self.layouts.get, self._returned)]
        self._last_shardings: list[tuple[Any, Any, Sequence[int], Spread | None]] = []
        self._last_compiled: tuple[list[Example], torch.device | None] | None = None

    def fusion(self) -> Fusion:
        return self._fusion

    def run(self, inputs: Iterable[Any], device: Device = None) -> list[torch.Tensor]:
        was_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)  # nvFuser knows nothing of autograd
        try:
            packed = self.binding.pack(inputs)
            if self._shortcuts is not None and (results := self._shortcuts.run(packed, device)) is not None:
                return results
            return self._run_by_jit(inputs, packed, device)
        finally:
            set_grad_enabled(was_enabled)

    def _run_by_jit(self, inputs: Iterable[Any], packed: list[Any], device: Device) -> list[torch.Tensor]:
        program, chosen = self._prepare(packed, device)
        passes = program.interpreter.passes
        results: Sequence[Any]
        if self._shortcuts is None:
            results = program.run(chosen, *packed)
        else:
            results = self._shortcuts.learning_from(lambda: program.run(chosen, *packed), packed, device)
        if program.interpreter.passes != passes:
            self._last_compiled = [*map(example_of, inputs)], chosen
        return self._to_local(results, program.interpreter) if self.layouts else list(results)

    def _chosen(self, device: Device) -> torch.device | None:
        return self.binding.default_device() if device is None else _as_device(device)

    def _prepare(self, packed: list[Any], device: Device) -> tuple[_Program, torch.device | None]:
        """Turns the shards in `packed` into DTensors."""
        chosen = self._chosen(device)
        if not self.layouts:
            return self._programs.get(None) or self._new_program(None), chosen

        device_type = self.binding.device_type(packed) if chosen is None else chosen.type
        program = self._programs.get(device_type)
        if program is None or program.group is not dist.group.WORLD:
            program = self._new_program(device_type)
        for place, wrapper in program.wrappers:
            packed[place] = wrapper.wrap(packed[place])
        return program, chosen

    def _new_program(self, device_type: str | None) -> _Program:
        meshes, group = {}, None
        if device_type is not None:
            meshes = shards.torch_meshes.of((layout.mesh for layout in self.layouts.values()), device_type)
            group = dist.group.WORLD
        wrappers = [
            (place, shards.Wrapper(layout, meshes[layout.mesh], functools.partial(self.binding.require_tensor, x)))
            for place, x in enumerate(self.binding.parameters)
            if isinstance(x, TensorView) and (layout := self.layouts.get(x))
        ]
        interpreter = self._interpreter(meshes)
        run = meshfuse.jit(interpreter.as_one_op())
        self._programs[device_type] = _Program(interpreter, run, meshes, wrappers, group)
        return self._programs[device_type]

    def _to_local(self, results: Sequence[Any], interpreter: Interpreter) -> list[torch.Tensor]:
        spreads = [
            layout or interpreter.spread_of(output, result)
            for output, layout, result in zip(self._returned, self._result_layouts, results)
        ]
        self._last_shardings = [(x.device_mesh, x.placements, x.shape, spread) for x, spread in zip(results, spreads)]
        return [*map(shards.to_local, results, spreads)]

    def get_output_shardings(self) -> list[shards.Sharding]:
        """Those of the last execution. A definition with no mesh has none."""
        return [shards.Sharding(*sharding) for sharding in self._last_shardings]

    def shapes(self, inputs: Iterable[Any], device: Device = None) -> dict[TensorView, Sequence[int]]:
        """The global shape of every tensor. Nothing is computed."""
        packed = self.binding.pack(inputs)
        program, _ = self._prepare(packed, device)
        stand_ins = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_META) if torch.is_tensor(x) else x
            for x in packed
        ]
        return self._interpreter(program.meshes).shapes(_META, stand_ins)

    def explain(self, inputs: Iterable[Any], device: Device = None) -> Report:
        with torch.no_grad():
            packed = self.binding.pack(inputs)
            program, chosen = self._prepare(packed, device)
            return meshfuse.explain(self._interpreter(program.meshes).as_one_op(), chosen, *packed)

    def last_compiled(self) -> tuple[list[Any], Device]:
        """Inputs like the last that needed compiling, and their device."""
        if self._last_compiled is None:
            raise RuntimeError("Fusion has not been executed!")
        examples, device = self._last_compiled
        return [*map(made_from, examples)], device

    def is_compiled(self, inputs: Iterable[Any], device: Device = None) -> bool:
        """Whether the definition has run on these inputs' device."""
        wanted = self.binding.device_of(self.binding.pack(inputs), self._chosen(device))
        return any(wanted in program.interpreter.devices_seen for program in self._programs.values())


def _as_device(device: torch.device | str | int) -> torch.device:
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return chosen
