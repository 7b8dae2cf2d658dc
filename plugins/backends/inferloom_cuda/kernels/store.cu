// Writes a step's keys and values to a slot.

#include "cache.cuh"

// The grid is rows by heads.
KERNEL(256) store(const Row *rows, Slot slot, NewEntries entries) {
    entries.store(slot, rows, blockIdx.x, blockIdx.y);
}
