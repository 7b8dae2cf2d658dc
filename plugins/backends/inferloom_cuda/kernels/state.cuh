// Where an op's recurrent state lies.
//
// A sequence may read and write the same page. So one thread does both for any given value, and it
// belongs to the sequence's first row in the step.

#include "common.cuh"

struct State {
    const float *before; // null stands for zeros
    float *after;        // null if nothing is kept
};

// `offset` is negative if the sequence is whole.
DEVICE State state_of(const Row &first_row, int offset) {
    if (offset < 0) {
        return {nullptr, nullptr};
    }
    uint8 *const *pages = first_row.tables[STATE_PAGES];
    return {first_row.position ? reinterpret_cast<const float *>(pages[0] + offset) : nullptr,
            reinterpret_cast<float *>(pages[1] + offset)};
}
