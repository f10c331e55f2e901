"""LLVM IR text to machine code in this process."""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import torch

from meshfuse.support import cache
from meshfuse.support.concurrency import fork_safe_lock
from meshfuse.targets.cpu.machine import Processor, host_processor

# llvmlite's objects are not safe to share between threads.
_llvm_lock = fork_safe_lock()


@dataclass(frozen=True)
class NativeModule:
    """Loaded machine code, which lives as long as this object."""

    _engine: llvm.ExecutionEngine

    def address(self, function: str) -> int:
        with _llvm_lock:
            return self._engine.get_function_address(function)


def load_module(source: str, processor: Processor | None = None) -> NativeModule:
    """Compile `source`, or fetch it from the cache, and link it against the C library and torch's OpenMP."""
    processor = processor or host_processor()
    target = f"{processor.name} {processor.features} llvm {llvm.llvm_version_info}"
    binary = cache.fetch_or_build(source, target, lambda: _compile(source, processor))
    with _llvm_lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(processor))
        engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        engine.finalize_object()
    return NativeModule(engine)


@functools.cache
def torch_library() -> ctypes.CDLL:
    """torch's CPU library: looking a symbol up in it also searches the OpenMP runtime that it loaded."""
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))


@functools.cache
def link_symbol(name: str) -> bool:
    """Let generated code call the function that torch's CPU library calls by this name. False if there is none.

    The process's own symbols come first, as they do for torch, so a preloaded OpenMP runtime is the one that is used.
    """
    function = getattr(ctypes.CDLL(None), name, None) or getattr(torch_library(), name, None)
    if function is not None:
        with _llvm_lock:
            llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return function is not None


def _target_machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(cpu=processor.name, features=processor.features, opt=2, jit=True)


def _compile(source: str, processor: Processor) -> bytes:
    with _llvm_lock:
        machine = _target_machine(processor)
        module = llvm.parse_assembly(source)
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        # The source is already vectorised and unrolled, so a few clean-up passes do what -O2 would, sooner.
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)
