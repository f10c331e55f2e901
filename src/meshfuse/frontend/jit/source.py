"""Writing one Python function. Values reach it by reference, so nothing of the user's is ever parsed as code."""

from collections.abc import Callable
from typing import Any

MISS = object()


class Source:
    """The body of `def entry(args, kwargs)`, which returns `MISS` unless all that it requires holds."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"MISS": MISS}
        self._lines: list[str] = []
        self._names: dict[int, str] = {}
        self._variables = 0

    def refer_to(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"constant{len(self._names)}")
        self.namespace[name] = value
        return name

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return MISS")

    def require_of_sizes(self, condition: str) -> None:
        """Sizes that the trace never saw may make it divide by zero, or take a logarithm of that."""
        self._lines += [
            "try:",
            f"    if not ({condition}): return MISS",
            "except (ArithmeticError, ValueError): return MISS",
        ]

    def assign(self, expression: str) -> str:
        (name,) = self._new_variables(1)
        self._lines.append(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        names = self._new_variables(count)
        self._lines.append(f"[{', '.join(names)}] = {expression}")
        return names

    def finish(self, result: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        text = "\n    ".join(["def entry(args, kwargs):", *self._lines, f"return {result}"])
        exec(compile(text, "<meshfuse.jit>", "exec"), self.namespace)
        return self.namespace.pop("entry")

    def _new_variables(self, count: int) -> list[str]:
        first, self._variables = self._variables, self._variables + count
        return [f"value{number}" for number in range(first, self._variables)]
