"""Sharing one executor among equal definitions."""

import functools
import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from meshfuse.nvfuser import printing
from meshfuse.nvfuser.executor import FusionExecutorCache
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.recorder import defined_by

_MAX_FUSIONS = 16384


class LRUCache:
    def __init__(self, max_fusions: int = _MAX_FUSIONS) -> None:
        if max_fusions < 1:
            raise RuntimeError(f"max_fusions must be at least 1, but it is {max_fusions}")
        self._max_fusions = max_fusions
        self._executors: OrderedDict[str, FusionExecutorCache] = OrderedDict()  # the most recently used last
        self._hits: Counter[str] = Counter()
        self._lookups = self._compiled = 0
        self._lock = threading.Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        return self._executor_for(fusion, printing.fingerprint(fusion))

    def _executor_for(self, fusion: Fusion, key: str) -> FusionExecutorCache:
        with self._lock:
            if key in self._executors:
                self._executors.move_to_end(key)
                self._hits[key] += 1
            else:
                self._executors[key] = FusionExecutorCache(fusion, fusion_id=self._compiled)
                self._compiled += 1
            if len(self._executors) > self._max_fusions:
                del self._hits[self._executors.popitem(last=False)[0]]
            self._lookups += 1
            fusion.is_closed = True
            return self._executors[key]

    def num_fusions(self) -> int:
        return len(self._executors)

    def stats(self) -> str:
        lines = [f"Max Fusions Allowed: {self._max_fusions}"]
        if not self._executors:
            return f"{lines[0]}\nThe fusion cache is empty.\n"
        hits = self._lookups - self._compiled
        lines += [
            f"Total Fusions in Cache: {len(self._executors)}",
            f"Total Unique Fusions Compiled: {self._compiled}",
            "Cache Hits by LRU ordering:",
            *(f"\t{place} -> {self._hits[key]} hits" for place, key in enumerate(reversed(self._executors))),
            f"Cache Lookups: {self._lookups}",
            f"Cache Hits: {hits}",
            f"Hit Rate: {100 * hits / self._lookups:g}%",
        ]
        return "\n".join(lines) + "\n"


class LruFusionCache:
    """A decorator for a function that returns a FusionDefinition."""

    def __init__(self, max_fusions: int = _MAX_FUSIONS) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, create_fusion_definition: Callable[..., Any]) -> Any:
        @functools.wraps(create_fusion_definition)
        def create(*args: Any, **kwargs: Any) -> Any:
            definition = create_fusion_definition(*args, **kwargs)
            if not hasattr(definition, "fec"):
                definition.fec = self.cache.cache_compile(definition.fusion)
            return definition

        vars(create).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return create


class FusionCache(LRUCache):
    """The cache of every definition that is not given another."""

    _shared: ClassVar["FusionCache | None"] = None

    @classmethod
    def get(cls, max_fusions: int = _MAX_FUSIONS, *_: Any, **__: Any) -> "FusionCache":
        if cls._shared is None:
            cls._shared = cls(max_fusions)
        return cls._shared

    @classmethod
    def reset(cls, *_: Any, **__: Any) -> None:
        cls._shared = None

    def executor_with_id(self, fusion_id: int) -> FusionExecutorCache:
        for executor in self._executors.values():
            if executor.fusion_id == fusion_id:
                return executor
        raise RuntimeError(f"Invalid fusion id: the FusionCache holds no fusion {fusion_id}")

    def serialize(self, filename: str | Path) -> None:
        """Writes the definitions. Their kernels are in meshfuse's own cache on disk."""
        sources = [printing.source(executor.fusion()) for executor in self._executors.values()]
        Path(filename).write_text(json.dumps(sources))

    def deserialize(self, filename: str | Path) -> None:
        """The file is Python, and is run."""
        seen = set()
        for source in json.loads(Path(filename).read_text()):
            fusion = defined_by(source)
            key = printing.fingerprint(fusion)
            # Two in a file may differ only in annotations that have no effect, and each must still get its id.
            self._executor_for(fusion, source if key in seen else key)
            seen.add(key)


def enable_automatic_serialization() -> None:
    """Kernels are always kept on disk."""


def disable_automatic_serialization() -> None:
    """Definitions are never kept on disk unasked."""
