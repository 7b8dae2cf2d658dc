// Writes a step's keys and values to a slot.

#include "cache.cuh"

// Heads are read four values at a time, so the last four are filled up with zeros.
DEVICE void write_head(uint8 *head, int type, const float *values, int size, const Rope &rope,
                       int position) {
    for (int index = threadIdx.x; index < 4 * divide_up(size, 4); index += blockDim.x) {
        const float value = index < size ? rope.rotated(values, index, position) : 0;
        write_value(head, type, size, index, value);
    }
}

// The grid is rows by heads. Rope is applied to the keys.
KERNEL(256)
store(const Row *rows, const float *keys, int key_stride, int key_size, const float *values,
      int value_stride, int value_size, SLOT_PARAMETERS, const float *frequencies, int pairs,
      int is_adjacent, float magnitude) {
    const int row = blockIdx.x;
    const int head = blockIdx.y;
    const int position = rows[row].position;
    const Slot slot = SLOT;
    uint8 *entry = slot.entry(rows, row, position);
    write_head(entry + slot.key_offset(head), key_type,
               row_of(keys, key_stride, row) + head * key_size, key_size,
               {frequencies, pairs, is_adjacent, magnitude}, position);
    if (values) {
        write_head(entry + slot.value_offset(head), value_type,
                   row_of(values, value_stride, row) + head * value_size, value_size, {}, position);
    }
}
