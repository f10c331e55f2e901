"""Answering to nvFuser's module names. Nothing does so until `install` is called."""

import importlib
import sys

_PACKAGE = "meshfuse.nvfuser"
_SUBMODULES = {
    **{name: f"{_PACKAGE}.{name}" for name in ("multidevice", "nvf_cutlass", "ops", "pytorch_utils", "schedule")},
    **{name: f"{_PACKAGE}.{name}" for name in ("contrib", "contrib.nn", "contrib.nn.normalization")},
    "idm": f"{_PACKAGE}.scheduling.idm",
    **dict.fromkeys(("nvfuser_version", "nvfuser_direct_version"), f"{_PACKAGE}.versions"),
    **dict.fromkeys(("_C", "_C_DIRECT"), _PACKAGE),
}


def install() -> None:
    """From now on `import nvfuser` and `import nvfuser_direct` give this package, even if nvFuser is installed."""
    package = importlib.import_module(_PACKAGE)
    submodules = {name: importlib.import_module(path) for name, path in _SUBMODULES.items()}
    vars(package).update({name: module for name, module in submodules.items() if "." not in name})
    for alias in ("nvfuser", "nvfuser_direct"):
        sys.modules[alias] = package
        sys.modules.update({f"{alias}.{name}": module for name, module in submodules.items()})
