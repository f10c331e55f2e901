"""Inlining: a tensor shares its outer loops with the tensors that read it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from meshfuse.nvfuser import arguments
from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.enums import ParallelType
from meshfuse.nvfuser.scheduling.idm import permissive_sets

if TYPE_CHECKING:
    from meshfuse.nvfuser.fusion import Fusion
    from meshfuse.nvfuser.values import TensorView

_NEVER_SHARED = (ParallelType.vectorize, ParallelType.tma, ParallelType.mma)


def loop_count(function: str, tensor: TensorView, pos: int) -> int:
    """A position lies between loops, so -1 is after the last."""
    return arguments.axis(function, tensor.name, pos, tensor.num_dims() + 1)


def inline_tensor(tensor: TensorView, pos: int, best_effort: bool) -> None:
    _Inliner(tensor.fusion).inline(tensor, loop_count("inline_at", tensor, pos), best_effort)


def inline_most(fusion: Fusion, tensors: Iterable[TensorView]) -> None:
    inliner = _Inliner(fusion)
    for tensor in tensors:
        inliner.inline(tensor, tensor.num_dims(), best_effort=True)


def inline_like(reference: TensorView, pos: int, best_effort: bool, tensors: Iterable[TensorView]) -> None:
    """Each tensor shares those of its outer loops that are among the reference's first `pos`."""
    inliner, loops = _Inliner(reference.fusion), reference.domains.loop[: loop_count("inline_at", reference, pos)]
    for tensor in tensors:
        inliner.inline(tensor, len(inliner.places_among(tensor.domains.loop, loops)), best_effort)


class _Inliner:
    def __init__(self, fusion: Fusion) -> None:
        fusion.begin_hand_scheduling()
        self._sets, self._consumers = permissive_sets(fusion), fusion.consumers()

    def inline(self, tensor: TensorView, count: int, best_effort: bool) -> None:
        if tensor.made_by is None or tensor not in self._consumers:
            return
        loop, most = tensor.domains.loop, self._most(tensor, best_effort)
        count = min(count, most) if best_effort else count
        while count and loop[count - 1].is_broadcast():  # nothing is gained by repeating the work along it
            count -= 1
        if count > most:
            raise RuntimeError(f"Invalid inline position for {tensor!r}: {count}. Maximum allowed value: {most}")
        tensor.domains.inlined = max(tensor.domains.inlined, count)
        for domains in (consumer.domains for consumer in self._consumers[tensor] if count):
            shared = self.places_among(loop[:count], domains.loop)[-1] + 1
            domains.shared_with_producers = max(domains.shared_with_producers, shared)

    def _most(self, tensor: TensorView, best_effort: bool) -> int:
        loop = tensor.domains.loop
        barriers = (*_NEVER_SHARED, ParallelType.unroll) if best_effort else _NEVER_SHARED
        own = [place for place, axis in enumerate(loop) if axis.is_reduction() or axis.parallel_type in barriers]
        matched = [len(self._places_in_consumer(tensor, consumer)) for consumer in self._consumers[tensor]]
        return min([len(loop), *own, *matched])

    def _places_in_consumer(self, tensor: TensorView, consumer: TensorView) -> list[int]:
        """A loop of the consumer may be passed over only if the tensor has no such loop at all."""
        loop, theirs = tensor.domains.loop, consumer.domains.loop
        places = self.places_among(loop, theirs)
        for count, place in enumerate(places):
            passed = theirs[places[count - 1] + 1 if count else 0 : place]
            is_out_of_order = any(self._sets.strict_are_mapped(axis, other) for axis in loop for other in passed)
            if is_out_of_order or theirs[place].parallel_type in _NEVER_SHARED:
                return places[:count]
        return places

    def places_among(self, loops: Sequence[IterDomain], others: Sequence[IterDomain]) -> list[int]:
        """Where each loop is among the others, for as long as they come in the same order."""
        places: list[int] = []
        for axis in loops:
            later = range(places[-1] + 1 if places else 0, len(others))
            place = next((place for place in later if self._sets.strict_are_mapped(axis, others[place])), None)
            if place is None:
                break
            places.append(place)
        return places
