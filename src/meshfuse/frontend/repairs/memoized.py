"""Tracing a call of a user's `functools.lru_cache` function.

The cached value becomes an input of the trace, which each call fetches through the cache. If the key is not made of
constants, the call runs in Python.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch._dynamo.exc import unimplemented
from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
from torch._dynamo.variables import VariableTracker


def is_users(function: Any) -> bool:
    return hasattr(function, "cache_info") and (function.__module__ or "").partition(".")[0] != "torch"


def trace_call(tracer: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> VariableTracker:
    """The arguments and the result are Dynamo's variables."""
    if not all(argument.is_python_constant() for argument in (*args, *kwargs.values())):
        explanation = f"the key of the cached function `{function.__name__}` is not a constant"
        unimplemented(gb_type="Call of a cached function", context="", explanation=explanation, hints=[])
    keywords = {name: argument.as_python_constant() for name, argument in kwargs.items()}
    fetch = functools.partial(function, *(argument.as_python_constant() for argument in args), **keywords)
    source = CallFunctionNoArgsSource(GlobalSource(tracer.output.install_global("___cached", fetch)))
    return VariableTracker.build(tracer, fetch(), source)
