"""The card: its memory, its clock, and what it has been asked to do."""

import collections
import contextlib
import dataclasses
import threading
import weakref

import torch

GIB = 2**30
CONTEXT = GIB // 2  # the driver's own
_BLOCK = 512  # torch's allocator rounds every size up to this


@dataclasses.dataclass(eq=False)
class Pool:
    """The memory of some graphs. It keeps the most that a capture has taken, until the last graph is gone."""

    allocated: int = 0
    reserved: int = 0


@dataclasses.dataclass(eq=False)
class Card:
    gib: float = 12
    has_bfloat16: bool = True
    taken: int = 0
    """The bytes that other programs hold."""
    hides_taken: bool = False
    """As under Windows' driver model, where CUDA does not see them, and pages instead of failing."""
    launch_seconds: float = 1e-4
    kernel_seconds: float = 2e-5
    """An operator takes the longer of the two, and in a replay only its kernel's time."""

    def __post_init__(self):
        self.capacity, self.fraction = int(self.gib * GIB), 1.0
        self.allocated = self.peak = 0
        self.seconds = 0.0
        self.counts = collections.Counter()
        """Of allocations, captures, replays, waits for the device, and attention with and without a mask."""
        self.capture = None
        """The graph that is being captured."""
        self._pools, self._storages = weakref.WeakValueDictionary(), weakref.WeakSet()
        self._counting = threading.RLock()

    @property
    def reserved(self):
        return self.allocated + sum(pool.reserved for pool in self._pools.values())

    @property
    def free(self):
        """What the driver would say."""
        return self.capacity - CONTEXT - self.taken - self.reserved

    @property
    def seems_free(self):
        """What CUDA says."""
        return self.free + (self.taken if self.hides_taken else 0)

    def pool(self, handle):
        return self._pools.setdefault(handle, Pool())

    def allocate(self, storage):
        """Count a storage until it is freed, unless it is counted already."""
        if storage in self._storages:
            return
        size, pool = -(-storage.nbytes() // _BLOCK) * _BLOCK, self.capture and self.capture.pool
        with self._counting:
            more = max(0, pool.allocated + size - pool.reserved) if pool else size
            if more and more > min(self.seems_free, self.fraction * self.capacity - self.reserved):
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            if pool:
                pool.reserved += more
            (pool or self).allocated += size
            self.peak = max(self.peak, self.reserved)
        self.counts["allocations"] += 1
        self._storages.add(storage)
        weakref.finalize(storage, self._release, pool or self, size).atexit = False

    def _release(self, owner, size):
        with self._counting:
            owner.allocated -= size

    def launch(self):
        self.seconds += max(self.launch_seconds, self.kernel_seconds)

    def wait(self, why):
        """The host waits for the device, which no capture allows."""
        if self.capture:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({why})")
        self.counts["waits"] += 1

    @contextlib.contextmanager
    def capturing(self, graph):
        self.capture = graph
        try:
            yield
        finally:
            self.capture = None
