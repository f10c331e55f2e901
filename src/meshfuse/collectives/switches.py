"""NCCL's variables that turn a transport off, read as NCCL reads them. Each function returns the reason, or None."""

import ctypes
import os
from pathlib import Path

_strtoll = ctypes.CFUNCTYPE(ctypes.c_longlong, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int)(
    ("strtoll", ctypes.CDLL(None))
)


def shm_is_off() -> str | None:
    return _disabled_by("NCCL_SHM_DISABLE")


def p2p_is_off() -> str | None:
    level = _setting("NCCL_P2P_LEVEL")
    is_local = level == "LOC" or (level[:1].isdigit() and _number(level) == 0)
    return _disabled_by("NCCL_P2P_DISABLE") or (f"NCCL_P2P_LEVEL is {level}" if is_local else None)


def _disabled_by(variable: str) -> str | None:
    return f"{variable} is set" if _number(_setting(variable)) == 1 else None


def _number(text: str) -> int:
    return _strtoll(os.fsencode(text), None, 0)


def _setting(variable: str) -> str:
    """From the environment, or else from the first line of NCCL's files that gives it."""
    if variable in os.environ:
        return os.environ[variable]
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        try:
            lines = Path(file).read_text(errors="replace").splitlines()
        except OSError:
            continue
        for line in lines:
            if line.startswith(f"{variable}="):
                return line.partition("=")[2]
    return ""
