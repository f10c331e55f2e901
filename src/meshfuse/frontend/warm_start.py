"""Skipping AOTAutograd and our own passes for a graph that an earlier process compiled.

AOTAutograd's cache knows what identifies a Dynamo graph, and how to rebuild its wrappers. We add what identifies us
to its key, and keep its entries beside our kernels, where they get a checksum and count towards the size limit.
"""

import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from meshfuse import cache
from meshfuse.frontend import aot
from meshfuse.frontend.compiled_graph import Runner
from meshfuse.frontend.dump import dump_root
from meshfuse.frontend.torch_internals import (
    BypassAOTAutogradCache,
    OutputCode,
    SerializableAOTDispatchCompiler,
    aot_cache_kept_in,
    compile_lock,
    outside_tracing,
)
from meshfuse.targets.cpu.native import host_processor

# One key may have several entries, each valid for other ranges of its symbolic sizes.
_ENTRIES_PER_KEY = 8


def load_or_compile(module: fx.GraphModule, inputs: Sequence[Any], settings: aot.Settings) -> aot.Compilation:
    compiler = aot.Compiler(settings)
    if dump_root():  # a dump shows the stages, so they must run
        return compiler.compile(module, inputs)

    def cacheable(callback: Callable[..., Runner]) -> SerializableAOTDispatchCompiler:
        def compile_graph(graph: fx.GraphModule, args: Sequence[Any]) -> _Code:
            return _Code(callback(graph, args), compiler, is_portable=not _calls_triton(graph))

        return SerializableAOTDispatchCompiler(_Code, compile_graph)

    store = _Store(_identity(module, inputs, settings), compiler)
    with compile_lock, aot_cache_kept_in(store.candidates, store.write):
        return compiler.compile(module, inputs, cacheable)


def _calls_triton(module: fx.GraphModule) -> bool:
    """A graph names a user's Triton kernel by its place in a table of this process."""
    return any("triton_kernel_wrapper" in str(node.target) for node in module.graph.nodes)


class _Code(OutputCode):
    """One compiled graph, in the form that AOTAutograd's cache saves."""

    def __init__(self, run: Runner, compiler: aot.Compiler, is_portable: bool) -> None:
        super().__init__()
        self._boxed_call = True
        self._time_taken_ns = 0  # torch 2.11 does arithmetic on it
        self._run: Runner | None = run
        self.compiler: aot.Compiler | None = compiler
        self._is_backward = compiler.backward is not None
        self._is_portable = is_portable
        self._pickled = b""

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self._run(inputs)  # type: ignore[misc, arg-type]

    def prepare_for_serialization(self) -> None:
        """Called on a copy. The program stays as bytes, since loading it builds kernels and guards may yet fail."""
        compiler = self.compiler
        assert compiler is not None
        if not self._is_portable or (compiler.backward and compiler.backward.has_failed):
            raise BypassAOTAutogradCache("another process could not run this graph")
        saved = compiler.backward if self._is_backward else (compiler.forward, compiler.convention)
        try:
            with outside_tracing():
                self._pickled = pickle.dumps(saved)
        except (pickle.PicklingError, TypeError, AttributeError) as error:  # it holds an object of the user's
            raise BypassAOTAutogradCache(str(error)) from error
        self._run = self.compiler = None

    def post_compile(self, *_inductor_details: Any) -> None:
        """Called on an entry that has been chosen."""
        assert self.compiler is not None
        with outside_tracing():
            loaded = pickle.loads(self._pickled)
        if self._is_backward:
            self.compiler.backward = loaded
            self._run = aot.backward_entry(loaded)
        else:
            self.compiler.forward, self.compiler.convention = loaded
            self._run = loaded[0].run
        self._pickled = b""

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """There is no Triton here."""


class _Absent(Exception):
    """The cache has no such entry."""


class _Store:
    """Stands in for the folder and the remote service that AOTAutograd's cache would use."""

    def __init__(self, identity: str, compiler: aot.Compiler) -> None:
        self._identity = identity
        self._compiler = compiler

    def candidates(self, key: str) -> Iterator[tuple[Any, bytes]]:
        def absent() -> bytes:
            raise _Absent

        for slot in range(_ENTRIES_PER_KEY):
            try:
                content = self._fetch_or_build(key, slot, absent)
            except _Absent:
                return
            entry = pickle.loads(content)
            for half in filter(None, (entry.compiled_fw, entry.compiled_bw)):
                half.result.compiler = self._compiler
            yield entry, content

    def write(self, key: str, content: bytes) -> None:
        for slot in range(_ENTRIES_PER_KEY):
            if self._fetch_or_build(key, slot, lambda: content) == content:
                return

    def _fetch_or_build(self, key: str, slot: int, build: Callable[[], bytes]) -> bytes:
        return cache.fetch_or_build(f"graph {key} {slot}", self._identity, build)


def _identity(module: fx.GraphModule, inputs: Sequence[Any], settings: aot.Settings) -> str:
    """All that our programs depend on and AOTAutograd's key leaves out."""
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    gpus = {value.device.index for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
    properties = [torch.cuda.get_device_properties(index) for index in sorted(gpus)]
    return repr(
        (
            _source_digest(),
            settings,
            host_processor(),
            torch.get_num_threads(),
            [(gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count) for gpu in properties],
            [node.stack_trace for node in module.graph.nodes],  # errors quote the user's lines
        )
    )


@functools.cache
def _source_digest() -> str:
    package = Path(cache.__file__).parent
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()
