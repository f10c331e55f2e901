"""Telling all ranks of a program a few integers, outside the program itself."""

import array
import itertools
import operator
from typing import Any, NoReturn

import torch

from meshfuse.collectives.channel import RepeatedGather, channel_for
from meshfuse.collectives.presence import departures
from meshfuse.errors import CollectiveError
from meshfuse.frontend.torch_internals import outside_tracing
from meshfuse.graph.ops.collective import Collective, Team
from meshfuse.sharding.placement import Mesh


class Exchange:
    """An all-gather over a whole mesh, one axis after another."""

    def __init__(self, mesh: Mesh, rank: int, device: torch.device) -> None:
        self.rank, self.device, self._mesh = rank, device, mesh
        self.is_on_gpu = device.type == "cuda"
        self.has_peers = rank in mesh.ranks and len(mesh.ranks) > 1
        teams = [team for team in mesh.teams if team.size > 1]
        self._channels = [channel_for(Collective("all_gather", team)) for team in teams]
        # The union of several meshes has no process group.
        self._peers = () if teams else tuple(peer for peer in mesh.ranks if peer != rank)
        transfer = Collective("all_gather", Team(mesh.ranks, rank), receivers=self._peers, senders=self._peers)
        self._transfer = channel_for(transfer)
        # How many rows this rank holds after each axis.
        self._counts = list(itertools.accumulate((team.size for team in teams), operator.mul))
        self._numbers = [array.array("q", [0] * count) for count in (1, *self._counts)]
        with outside_tracing(), torch.inference_mode(False):  # later calls write them, in any mode
            stages = [torch.frombuffer(numbers, dtype=torch.int64) for numbers in self._numbers]
        self._number_gathers = list(map(RepeatedGather, teams, stages[1:], stages))

    def __reduce__(self) -> tuple[Any, ...]:
        return Exchange, (self._mesh, self.rank, self.device)

    def gather(self, row: torch.Tensor) -> torch.Tensor:
        """Every rank's row, in no particular order."""
        try:
            return self._gather(row)
        except RuntimeError as error:
            self._raise_named(error)

    def is_same_everywhere(self, number: int) -> bool:
        """For ranks on the CPU. It is part of every call, so on one mesh it makes no tensor."""
        if self._peers:
            return bool((self.gather(torch.tensor([number], device="cpu")) == number).all())
        self._numbers[0][0] = number
        try:
            for gather in self._number_gathers:
                gather.repeat()
        except RuntimeError as error:
            self._raise_named(error)
        return self._numbers[-1].count(number) == self._counts[-1]

    def _gather(self, row: torch.Tensor) -> torch.Tensor:
        if self._peers:
            received = [torch.empty_like(row) for _ in self._peers]
            self._transfer.run(*received, *[row] * len(self._peers))
            return torch.stack([row, *received])
        rows = row
        for count, channel in zip(self._counts, self._channels):
            gathered = row.new_empty(count, len(row))
            channel.run(gathered, rows)
            rows = gathered
        return rows

    def _raise_named(self, error: RuntimeError) -> NoReturn:
        """Our transports name the rank at fault, and Gloo does not."""
        if isinstance(error, CollectiveError):
            raise error
        reasons = [f"rank {rank} {reason}" for rank, reason in departures(self._mesh.ranks).items()]
        cause = "; ".join(reasons) or "not every rank of the mesh has made it"
        raise CollectiveError(f"rank {self.rank} cannot make this call: {cause}") from error
