"""Telling all ranks of a program a few integers, outside the program itself."""

import torch

from meshfuse.collectives.channel import channel_for
from meshfuse.collectives.presence import departures
from meshfuse.errors import CollectiveError
from meshfuse.graph.collectives import Collective, Team
from meshfuse.sharding.placement import Mesh


class Exchange:
    """An all-gather over a whole mesh."""

    def __init__(self, mesh: Mesh, rank: int, device: torch.device) -> None:
        self.rank, self.device, self._ranks = rank, device, mesh.ranks
        self.has_peers = rank in mesh.ranks and len(mesh.ranks) > 1
        teams = [team for team in mesh.teams if team.size > 1]
        self._steps = [(team.size, channel_for(Collective("all_gather", team))) for team in teams]
        # The union of several meshes has no process group.
        self._peers = () if teams else tuple(peer for peer in mesh.ranks if peer != rank)
        transfer = Collective("all_gather", Team(mesh.ranks, rank), receivers=self._peers, senders=self._peers)
        self._transfer = channel_for(transfer)

    def gather(self, row: torch.Tensor) -> torch.Tensor:
        """Every rank's row, in no particular order."""
        try:
            return self._gather(row)
        except CollectiveError:
            raise
        except RuntimeError as error:  # Gloo's, which names no rank
            reasons = [f"rank {rank} {reason}" for rank, reason in departures(self._ranks).items()]
            cause = "; ".join(reasons) or "not every rank of the mesh has made it"
            raise CollectiveError(f"rank {self.rank} cannot make this call: {cause}") from error

    def _gather(self, row: torch.Tensor) -> torch.Tensor:
        if self._peers:
            received = [torch.empty_like(row) for _ in self._peers]
            self._transfer.run(*received, *[row] * len(self._peers))
            return torch.stack([row, *received])
        rows, count = row, 1
        for size, channel in self._steps:
            count *= size
            gathered = row.new_empty(count, len(row))
            channel.run(gathered, rows)
            rows = gathered
        return rows
