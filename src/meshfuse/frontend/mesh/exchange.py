"""Telling all ranks of a program a few integers, outside the program itself."""

import array
import functools
import itertools
import operator
from collections.abc import Sequence

import torch

from meshfuse.collectives.channel import channel_for
from meshfuse.collectives.presence import departures
from meshfuse.errors import CollectiveError
from meshfuse.graph.collectives import Collective, Team
from meshfuse.sharding.placement import Mesh


class Exchange:
    """An all-gather over a whole mesh, one axis after another."""

    def __init__(self, mesh: Mesh, rank: int, device: torch.device) -> None:
        self.rank, self.device, self._ranks = rank, device, mesh.ranks
        self.is_on_gpu = device.type == "cuda"
        self.has_peers = rank in mesh.ranks and len(mesh.ranks) > 1
        teams = [team for team in mesh.teams if team.size > 1]
        self._channels = [channel_for(Collective("all_gather", team)) for team in teams]
        # The union of several meshes has no process group.
        self._peers = () if teams else tuple(peer for peer in mesh.ranks if peer != rank)
        transfer = Collective("all_gather", Team(mesh.ranks, rank), receivers=self._peers, senders=self._peers)
        self._transfer = channel_for(transfer)
        # How many rows this rank holds after each step.
        sizes = [team.size for team in teams] or [len(mesh.ranks)]
        self._counts = list(itertools.accumulate(sizes, operator.mul))

    def gather(self, row: torch.Tensor) -> torch.Tensor:
        """Every rank's row, in no particular order."""
        stages = [row, *(row.new_empty(count, len(row)) for count in self._counts)]
        self._fill(stages)
        return stages[-1]

    def is_same_everywhere(self, number: int) -> bool:
        """For ranks on the CPU. It is part of every call, so it makes no tensor."""
        own, gathered, stages = self._number_buffers
        own[0] = number
        self._fill(stages)
        return gathered.count(number) == len(gathered)

    @functools.cached_property
    def _number_buffers(self) -> tuple["array.array[int]", "array.array[int]", list[torch.Tensor]]:
        """This rank's number, every rank's, and the stages from one to the other, over the same memory."""
        buffers = [array.array("q", [0] * count) for count in (1, *self._counts)]
        with torch.inference_mode(False):  # later calls write them, in any mode
            stages = [torch.frombuffer(buffer, dtype=torch.int64).view(-1, 1) for buffer in buffers]
        return buffers[0], buffers[-1], stages

    def _fill(self, stages: Sequence[torch.Tensor]) -> None:
        """Gathers each stage into the next. The first holds this rank's row."""
        try:
            if self._peers:
                row, (own, *received) = stages[0].view(-1), stages[-1].unbind()
                own.copy_(row)
                self._transfer.run(*received, *[row] * len(self._peers))
            for channel, sent, gathered in zip(self._channels, stages, stages[1:]):
                channel.run(gathered, sent)
        except CollectiveError:
            raise
        except RuntimeError as error:  # Gloo's, which names no rank
            reasons = [f"rank {rank} {reason}" for rank, reason in departures(self._ranks).items()]
            cause = "; ".join(reasons) or "not every rank of the mesh has made it"
            raise CollectiveError(f"rank {self.rank} cannot make this call: {cause}") from error
