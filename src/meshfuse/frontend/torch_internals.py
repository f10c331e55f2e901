"""Every private name that we take from torch, so that a new release of it breaks one file."""

from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes, suggest_memory_format
from torch.utils._sympy.functions import CleanDiv, FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "ELEMENTWISE_TYPE_PROMOTION_KIND",
    "CleanDiv",
    "FloorDiv",
    "HigherOrderOperator",
    "Max",
    "Min",
    "Mod",
    "OpOverload",
    "PythonMod",
    "PythonPrinter",
    "core_aten_decompositions",
    "elementwise_dtypes",
    "get_decompositions",
    "suggest_memory_format",
]
