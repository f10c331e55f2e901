import logging
import os
import socket

import pytest

from meshfuse.support import log
from meshfuse.support.version import VERSION


@pytest.fixture
def logged(capsys):
    """Logs once at each level under the given environment, and returns the lines on stderr."""

    def logged(**environment):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("MESHFUSE_DEBUG", "NCCL_DEBUG", "MESHFUSE_DEBUG_FILE"):
                patch.delenv(name, raising=False)
            for name, value in environment.items():
                patch.setenv(name, value)
            log.configure()
        log.logger.error("error")
        log.announce(3)
        log.logger.warning("warning")
        log.logger.info("info")
        log.logger.log(log.TRACE, "trace")
        return capsys.readouterr().err.splitlines()

    yield logged
    with capsys.disabled():
        log.configure()


def levels(lines):
    return [line.split()[3] for line in lines]


@pytest.mark.parametrize("variable", ["MESHFUSE_DEBUG", "NCCL_DEBUG"])
@pytest.mark.parametrize(
    ("word", "shown"), [("none", 0), ("", 1), ("Version", 2), ("WARN", 3), ("iNfO", 4), ("abort", 4), ("TRACE", 5)]
)
def test_each_word_shows_one_level_more(logged, variable, word, shown):
    assert levels(logged(**{variable: word})) == ["ERROR", "VERSION", "WARN", "INFO", "TRACE"][:shown]


def test_our_variable_wins(logged):
    assert logged(MESHFUSE_DEBUG="NONE", NCCL_DEBUG="TRACE") == []


def test_an_unknown_word_warns_once_and_shows_errors(logged):
    lines = logged(NCCL_DEBUG="3")
    assert levels(lines) == ["WARN", "ERROR"]
    assert "NCCL_DEBUG='3' is not one of NONE, VERSION" in lines[0]


def test_every_line_has_the_rank(logged, capsys):
    assert logged(MESHFUSE_DEBUG="VERSION")[1].startswith(f"[rank 3] meshfuse VERSION {VERSION}")
    logging.getLogger("meshfuse.part").error("one\ntwo")
    assert capsys.readouterr().err == "[rank 3] meshfuse ERROR one\n[rank 3] meshfuse ERROR two\n"


def test_a_file_for_each_process(logged, tmp_path):
    assert logged(MESHFUSE_DEBUG="WARN", MESHFUSE_DEBUG_FILE=f"{tmp_path}/%h.%p.%%p") == []
    path = tmp_path / f"{socket.gethostname().split('.')[0]}.{os.getpid()}.%p"
    assert levels(path.read_text().splitlines()) == ["ERROR", "VERSION", "WARN"]


def test_a_file_that_cannot_be_opened_loses_nothing(logged, tmp_path):
    lines = logged(MESHFUSE_DEBUG_FILE=f"{tmp_path}/missing/log")
    assert levels(lines) == ["WARN", "ERROR"]
    assert "missing/log" in lines[0]
