"""Gives each weight and each tensor of the arena a slot of its own, between forbidden pages."""

from mmap import PAGESIZE

from support import forbid_page

from tilewright import arith
from tilewright.program import storage, weights
from tilewright.runtime import system

_SLOT = 8 << 20


def fence_every_buffer(patch, at_end):
    """For models that are compiled and run while `patch` lasts. Each buffer touches one side."""
    allocate, place = system.allocate, weights.Weights._place

    def start(slot, nbytes):
        return (slot + 1) * _SLOT - nbytes if at_end else slot * _SLOT + PAGESIZE

    def plan_arena(lifetimes):
        starts = [start(slot, life.nbytes) for slot, life in enumerate(lifetimes)]
        return starts, len(starts) * _SLOT + PAGESIZE

    def place_weight(self, content):
        self._nbytes = start(len(self._starts), arith.estimate(weights._type_of(content).nbytes))
        placed = place(self, content)
        self._nbytes = len(self._starts) * _SLOT + PAGESIZE
        return placed

    def allocate_slots(nbytes):
        block = allocate(nbytes)
        for offset in range(0, nbytes, _SLOT) if nbytes > _SLOT else ():
            forbid_page(block.ctypes.data + offset)
        return block

    patch.setattr(storage, "plan_arena", plan_arena)
    patch.setattr(weights.Weights, "_place", place_weight)
    patch.setattr(system, "allocate", allocate_slots)
    patch.setattr(system, "_prefer_huge_pages", lambda region: None)
