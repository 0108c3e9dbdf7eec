"""What one worker has in its slots, and what its loader should do next."""

from collections import deque
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

FREE = -1


class Job(NamedTuple):
    layer: int  # Counted among the layers that have experts.
    slot: int
    expert: int  # FREE: give the slot's memory back.


class Holdings:
    """An expert that is no longer used stays until the second `tidy`, or until its slot is needed.
    If its new owner is lost before then, nothing has to be loaded."""

    def __init__(self, layers: int, experts: int, share: Iterable[int], capacity: int) -> None:
        """At first, each layer has its `share` in its first slots."""
        self.experts = experts
        self.capacity = capacity
        self.slots = [[*share] for _ in range(layers)]  # The expert in each.
        self.wanted: Sequence[Set[int]] = [set(slots) for slots in self.slots]
        self.refusal = ""  # Why nothing can be loaded.
        self.changed = False  # Whether the slots differ from those in the last proposal.
        self.is_busy = False  # With a job.
        self._loads = deque[tuple[int, int]]()  # Layers and experts.
        self._unused: list[tuple[int, int]] = []  # Layers and slots.
        self._long_unused: set[tuple[int, int]] = set()  # Ever since the last `tidy`.
        self._to_release: set[tuple[int, int]] = set()

    @property
    def held(self) -> int:
        return sum(len(slots) - slots.count(FREE) for slots in self.slots)

    @property
    def lacking(self) -> int:
        """How many experts it is to serve and does not hold."""
        pairs = zip(self.wanted, self.slots, strict=True)
        return sum(len(wanted - set(slots)) for wanted, slots in pairs)

    @property
    def has_job(self) -> bool:
        return bool(self._loads or self._to_release)

    @property
    def has_unused(self) -> bool:
        return bool(self._unused)

    def pause(self) -> None:
        """A proposal offers every expert that is held, so none may go until its round has ended."""
        self._loads.clear()
        self._unused.clear()

    def resume(self, in_use: Sequence[Set[int]]) -> None:
        """No step may be using any other experts than `in_use`."""
        self.pause()
        for layer, (slots, wanted) in enumerate(zip(self.slots, self.wanted, strict=True)):
            loads = [] if self.refusal else sorted(wanted - set(slots))
            kept = {FREE, *wanted, *in_use[layer]}
            unused = [(layer, slot) for slot, expert in enumerate(slots) if expert not in kept]
            free = self.capacity - len(slots) + slots.count(FREE)
            if free <= len(loads) and self.capacity < self.experts:
                self._evict(unused)
            else:
                self._unused += unused
            self._loads.extend((layer, expert) for expert in loads)
        self._long_unused.intersection_update(self._unused)

    def tidy(self) -> None:
        self._evict(slot for slot in self._unused if slot in self._long_unused)
        self._unused = [slot for slot in self._unused if slot not in self._long_unused]
        self._long_unused = set(self._unused)

    def take_job(self) -> Job | None:
        """Jobs run one at a time, and each ends with `end_job`."""
        self.is_busy = True
        while self._loads:
            layer, expert = self._loads.popleft()
            slots = self.slots[layer]
            if FREE not in slots and len(slots) < self.capacity:
                slots.append(FREE)
            if expert not in slots and FREE in slots:
                slot = slots.index(FREE)
                self._to_release.discard((layer, slot))
                return Job(layer, slot, expert)
        if self._to_release:
            return Job(*self._to_release.pop(), FREE)
        self.is_busy = False
        return None

    def end_job(self, job: Job, refusal: str = "") -> None:
        self.is_busy = False
        if refusal:
            self.refuse(refusal)
        elif job.expert != FREE:
            self.slots[job.layer][job.slot] = job.expert
            self.changed = True

    def refuse(self, cause: str) -> None:
        self.refusal = cause
        self._loads.clear()

    def _evict(self, slots: Iterable[tuple[int, int]]) -> None:
        for layer, slot in slots:
            self.slots[layer][slot] = FREE
            self._to_release.add((layer, slot))
            self.changed = True
