"""The memory behind the caches that a rank's layers and drafter declare."""

import sys
from itertools import chain

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, KvCache
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.proto.control_pb2 import Limits
from paceline.worker.config.caches import CachePlan, CacheSpec, HiddenSpec, KvSpec, StateSpec


class KvPool:
    """Its slots' spare blocks come after the router's. A window's blocks have their own tables."""

    cache: KvCache

    def __init__(self, spec: KvSpec, is_window: bool) -> None:
        self.spec, self.is_window = spec, is_window

    def allocate(self, backend: Backend, blocks: int, slots: int) -> None:
        spec = self.spec
        blocks += slots * spec.spare_blocks
        self.cache = backend.new_kv_cache(blocks, spec.kv_heads, spec.head_size, spec.value_size)


class HiddenPool:
    """Its last row takes the padding."""

    states: Tensor

    def __init__(self, spec: HiddenSpec) -> None:
        self.spec = spec

    def allocate(self, backend: Backend, blocks: int, slots: int) -> None:
        shape = blocks * BLOCK_ROWS + 1, self.spec.size
        self.states = torch.empty(shape, dtype=torch.float16, device=backend.device)


class Caches:
    """One model's. The main pool of blocks has no memory until `allocate`; all else has.

    A layer that asks a second time, as the shadow's do, gets the same.
    """

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self._backend, self._limits = backend, limits
        self._specs: list[CacheSpec] = []
        self._pools: list[KvPool | HiddenPool] = []
        self._kv: dict[str, KvPool] = {}
        self._states: dict[str, list[Tensor]] = {}
        self._drafters: Caches | None = None
        self.blocks, self.window_blocks = 0, limits.window_blocks
        self._state_slots = limits.home_slots or limits.max_num_seqs

    def for_drafter(self) -> "Caches":
        """They lie in the same blocks as ours, and have no snapshots."""
        limits = Limits(max_num_seqs=self._limits.max_num_seqs, max_drafts=self._limits.max_drafts)
        self._drafters = Caches(self._backend, limits)
        return self._drafters

    def kv(self, spec: KvSpec, layer: str) -> KvPool:
        if layer not in self._kv:
            self._specs.append(spec)
            pool = self._kv[layer] = KvPool(spec, bool(spec.window and self.window_blocks))
            if pool.is_window:
                pool.allocate(self._backend, self.window_blocks, 0)
            else:
                self._pools.append(pool)
        return self._kv[layer]

    def hidden(self, spec: HiddenSpec) -> HiddenPool:
        self._specs.append(spec)
        self._pools.append(pool := HiddenPool(spec))
        return pool

    def state(self, spec: StateSpec, layer: str) -> list[Tensor]:
        """A tensor of each of its shapes, with an entry for each slot and then each snapshot."""
        if layer not in self._states:
            entries, device = self._state_slots + self._limits.snapshots, self._backend.device
            shapes = spec.shapes(self._limits.max_drafts)
            self._specs.append(spec)
            self._states[layer] = [torch.empty(entries, *each, device=device) for each in shapes]
        return self._states[layer]

    @property
    def most_pending_rows(self) -> int:
        """That a slot may have run since its state was saved, as the rings hold no more."""
        return self._limits.max_drafts + 1 if self._states else sys.maxsize

    @property
    def plan(self) -> CachePlan:
        return CachePlan(tuple(self._specs), self._drafters.plan.target if self._drafters else ())

    def allocate(self, blocks: int) -> None:
        """What the blocks held before is lost."""
        self.blocks = blocks
        for pool in self._pools:
            pool.allocate(self._backend, blocks, self._limits.max_num_seqs)
        if self._drafters:
            self._drafters.allocate(blocks)

    def entry(self, slot: int) -> int:
        """Where the state of a slot of this home lies."""
        return slot // self._limits.ranks if self._limits.home_slots else slot

    def take_snapshot(self, slot: int, snapshot: int) -> None:
        self._copy_state(self.entry(slot), self._state_slots + snapshot)

    def restore(self, slot: int, snapshot: int) -> None:
        self._copy_state(self._state_slots + snapshot, self.entry(slot))

    def _copy_state(self, source: int, target: int) -> None:
        for pool in chain(*self._states.values()):
            pool[target].copy_(pool[source])
