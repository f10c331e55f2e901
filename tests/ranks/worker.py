"""A rank: a process with its own pytest, which runs one test at a time on request."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from _pytest.runner import runtestprotocol

from ranks.world import SEAT, Seat, isolated

# Ranks are forked from a process that has done the slow imports, so replacing one takes a fraction of a second.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["pytest", "meshfuse.frontend.jit", "torch.distributed.tensor.debug"])


@dataclass(frozen=True)
class Outcome:
    status: str  # passed, failed, skipped, died or stuck
    detail: str
    time: float
    log: str = ""


class Worker:
    """The controller's handle on a rank."""

    def __init__(self, rank, local_rank, open_store, pytest_arguments, log_path):
        log_path.write_text("")
        self._log = log_path.open(errors="replace")
        self.connection, theirs = _processes.Pipe()
        server = _Server(theirs, rank, local_rank, open_store)
        self._process = _processes.Process(target=_main, args=(server, pytest_arguments, log_path, dict(os.environ)))
        self._process.start()
        theirs.close()

    def is_alive(self):
        return self._process.is_alive()

    def start_test(self, node_id, store_prefix):
        self.connection.send((node_id, store_prefix))

    def outcome(self):
        try:
            status, detail, when = self.connection.recv()
        except (EOFError, ConnectionResetError):
            # A peer may report the death before we see it, and the earliest outcome is shown as the cause.
            status, when = "died", 0.0
            self._process.join()
            detail = f"exit code {self._process.exitcode}"
        return Outcome(status, detail, when, self._log.read())

    def give_up(self):
        """Kill a rank that is still in the test, after it has written its stacks to its log."""
        if self.is_alive():
            os.kill(self._process.pid, signal.SIGUSR1)
            time.sleep(0.2)
        outcome = Outcome("stuck", "it was still running and was killed", time.time(), self._log.read())
        self.stop()
        return outcome

    def stop(self):
        self._process.kill()
        self._process.join()
        self.connection.close()
        self._log.close()


def is_rank(config):
    return any(isinstance(plugin, _Server) for plugin in config.pluginmanager.get_plugins())


class _Server:
    """The plugin that replaces pytest's loop over all tests with a loop over requests."""

    def __init__(self, connection, rank, local_rank, open_store):
        self._connection = connection
        self._rank = rank
        self._local_rank = local_rank
        self._open_store = open_store

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        store = self._open_store()
        while True:
            node_id, store_prefix = self._connection.recv()
            item = items[node_id]
            item.stash[SEAT] = Seat(self._rank, self._local_rank, dist.PrefixStore(store_prefix, store))
            with isolated():
                reports = runtestprotocol(item, log=False)
            self._connection.send(_summary(reports))


def _summary(reports):
    for report in reports:
        if report.failed:
            return "failed", report.longreprtext, report.stop
        if report.skipped:
            _, _, reason = report.longrepr
            return "skipped", reason.removeprefix("Skipped: "), report.stop
    return "passed", "", time.time()


def _main(server, pytest_arguments, log_path, environment):
    os.environ.clear()
    os.environ.update(environment)
    # A file, unlike pytest's capture, survives a crash.
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
        stream.reconfigure(line_buffering=True)
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a run in the background inherits it as ignored
    torch.set_num_threads(1)
    pytest.main(pytest_arguments, plugins=[server])
