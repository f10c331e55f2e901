"""The `meshfuse` logger, set up from the same words as NCCL's."""

import logging
import os
import re
import socket

import torch.distributed as dist

from meshfuse.support.version import VERSION

logger = logging.getLogger("meshfuse")

TRACE = logging.DEBUG
_VERSION_LEVEL = logging.WARNING + 5
# Each word shows all that the ones before it do. As in NCCL, ABORT is chattier than INFO.
_LEVELS = {
    "NONE": logging.CRITICAL + 1,
    "VERSION": _VERSION_LEVEL,
    "WARN": logging.WARNING,
    "INFO": logging.INFO,
    "ABORT": logging.INFO - 5,
    "TRACE": TRACE,
}
_LEVEL_WORDS = {level: word for word, level in _LEVELS.items()}


class _RankFormatter(logging.Formatter):
    """Starts every line with the rank, so that the ranks' interleaved output can be pulled apart."""

    joining_rank: int | None = None

    def format(self, record: logging.LogRecord) -> str:
        rank = dist.get_rank() if dist.is_initialized() else self.joining_rank
        level = _LEVEL_WORDS.get(record.levelno, record.levelname)
        prefix = f"[rank {os.environ.get('RANK', 0) if rank is None else rank}] meshfuse {level} "
        return "\n".join(prefix + line for line in super().format(record).splitlines())


_formatter = _RankFormatter()


def configure() -> None:
    """Read the environment. Handlers that the application added stay."""
    for handler in list(logger.handlers):
        if handler.formatter is _formatter:
            logger.removeHandler(handler)
            handler.close()

    complaints = []
    handler = logging.StreamHandler()
    if pattern := os.environ.get("MESHFUSE_DEBUG_FILE"):
        try:
            # Appending keeps every rank's lines when the name has no %p.
            handler = logging.FileHandler(_expand(pattern), encoding="utf-8")
        except OSError as error:
            complaints.append(f"cannot open MESHFUSE_DEBUG_FILE, so this log goes to stderr: {error}")
    handler.setFormatter(_formatter)
    logger.addHandler(handler)
    logger.propagate = False

    variable = "MESHFUSE_DEBUG" if os.environ.get("MESHFUSE_DEBUG") else "NCCL_DEBUG"
    word = os.environ.get(variable, "")
    if word and word.upper() not in _LEVELS:
        complaints.append(f"{variable}={word!r} is not one of {', '.join(_LEVELS)}; showing errors only")

    logger.setLevel(logging.WARNING)
    for complaint in complaints:
        logger.warning("%s", complaint)
    logger.setLevel(_LEVELS.get(word.upper(), logging.ERROR))


def announce(rank: int) -> None:
    """This process is joining a job as `rank`, which torch.distributed cannot tell us until it has joined."""
    _formatter.joining_rank = rank
    logger.log(_VERSION_LEVEL, "%s on %s, process %d", VERSION, socket.gethostname(), os.getpid())


def _expand(pattern: str) -> str:
    fields = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid()), "%%": "%"}
    return re.sub("%[hp%]", lambda match: fields[match.group()], pattern)


configure()
