"""The pytest plugin that hands a multi-rank test to the ranks, and judges what they report.

Under plain pytest one controller owns every rank. Under torchrun or mpirun each launched pytest is the controller of
one. Either way outcomes travel through a store, so that all controllers reach the same verdict.
"""

import dataclasses
import functools
import json
import multiprocessing.connection
import os
import socket
import tempfile
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from meshfuse.collectives.launch import find_job
from ranks.worker import Outcome, Worker
from ranks.world import needs_of

# After one rank has failed, the others get this long to report before they count as stuck.
GRACE_SECONDS = 3


class Controller:
    def __init__(self):
        self._job = find_job(os.environ)
        self._folder = tempfile.TemporaryDirectory(prefix="meshfuse-ranks-")
        self._workers = {}
        self._tests_run = 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        multi_rank = [item for item in items if needs_of(item)]
        if self._job:
            config.hook.pytest_deselected(items=[item for item in items if not needs_of(item)])
            items[:] = multi_rank
        for item in multi_rank:
            item.fixturenames = []  # they are set up on the ranks
        self._pytest_arguments = [
            *(f"--rootdir={config.rootpath}", f"--config-file={config.inipath}"),
            *("--capture=no", "--runxfail", "--tb=short", "-qq", "-p", "no:cacheprovider"),
            "--continue-on-collection-errors",
            *sorted({str(item.path) for item in multi_rank}),
        ]

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        needs = needs_of(pyfuncitem)
        if needs is None:
            return None
        if reason := self._unmet(needs):
            pytest.skip(reason)
        outcomes = self._run(pyfuncitem, needs)
        for rank, outcome in sorted(outcomes.items()):
            pyfuncitem.add_report_section("call", f"log of rank {rank}", outcome.log)
        _judge(outcomes, needs)
        return True

    def pytest_unconfigure(self):
        self._stop_workers()
        self._folder.cleanup()

    @functools.cached_property
    def _store(self):
        if self._job is None:
            return dist.FileStore(f"{self._folder.name}/store")
        store, _, _ = next(dist.rendezvous(self._job.url, self._job.rank, self._job.size))
        store.set(f"host/{self._job.rank}", socket.gethostname())
        return store

    def _unmet(self, needs):
        machines = 1
        if self._job:
            if needs.size > self._job.size:
                return f"needs {needs.size} ranks, and {self._job.launcher} started {self._job.size}"
            machines = len({self._store.get(f"host/{rank}") for rank in range(needs.size)})
        if machines < needs.least_machines:
            return f"needs at least {needs.least_machines} machines, and has {machines}"
        if machines > (needs.most_machines or machines):
            return f"needs at most {needs.most_machines} machines, and has {machines}"
        return None

    def _worker(self, rank):
        if rank in self._workers and not self._workers[rank].is_alive():
            self._workers.pop(rank).stop()
        if rank not in self._workers:
            if isinstance(self._store, dist.FileStore):
                open_store = functools.partial(dist.FileStore, self._store.path)
            else:
                open_store = functools.partial(dist.TCPStore, self._store.host, self._store.port)
            local_rank = self._job.local_rank if self._job else rank
            log_path = Path(self._folder.name) / f"rank{rank}.log"
            self._workers[rank] = Worker(rank, local_rank, open_store, self._pytest_arguments, log_path)
        return self._workers[rank]

    def _stop_workers(self):
        while self._workers:
            self._workers.popitem()[1].stop()

    def _run(self, item, needs):
        self._tests_run += 1
        prefix = f"test{self._tests_run}"
        ours = [rank for rank in range(needs.size) if self._job is None or rank == self._job.rank]
        running = {rank: self._worker(rank) for rank in ours}
        for worker in running.values():
            worker.start_test(item.nodeid, prefix)
        try:
            outcomes = _collect(running, dist.PrefixStore(f"{prefix}-outcomes", self._store), needs)
        except BaseException:
            self._stop_workers()
            raise
        # A failure can leave anything behind: a stuck thread, a broken CUDA context.
        if any(outcome.status in ("failed", "stuck") for outcome in outcomes.values()):
            self._stop_workers()
        return outcomes


def _collect(running, store, needs):
    """Post the outcomes of the `running` workers, and return those of all ranks."""
    outcomes = {}
    deadline = time.monotonic() + needs.seconds
    while len(outcomes) < needs.size:
        ready = multiprocessing.connection.wait([worker.connection for worker in running.values()], timeout=0.02)
        for rank, worker in list(running.items()):
            if worker.connection in ready or time.monotonic() > deadline:
                outcome = worker.outcome() if worker.connection in ready else worker.give_up()
                store.set(str(rank), json.dumps(dataclasses.asdict(outcome)))
                del running[rank]
        for rank in range(needs.size):
            if rank not in outcomes and store.check([str(rank)]):
                outcomes[rank] = Outcome(**json.loads(store.get(str(rank))))
                if not _as_expected(rank, outcomes[rank], needs):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if time.monotonic() > deadline + needs.seconds:
            pytest.exit(f"the pytest of ranks {sorted(set(range(needs.size)) - set(outcomes))} is gone")
    return outcomes


def _as_expected(rank, outcome, needs):
    return outcome.status == ("died" if rank == needs.killed_rank else "passed")


def _judge(outcomes, needs):
    """The earliest surprise decides, since the later ones are usually its echoes."""
    surprises = [(rank, outcome) for rank, outcome in outcomes.items() if not _as_expected(rank, outcome, needs)]
    if not surprises:
        return
    surprises.sort(key=lambda surprise: surprise[1].time)
    _, first = surprises[0]
    if first.status == "skipped":
        pytest.skip(first.detail)
    accounts = [f"rank {rank} of {needs.size} {outcome.status}:\n{outcome.detail}" for rank, outcome in surprises]
    pytest.fail("\n\n".join(accounts), pytrace=False)
