// The KV cache: its layout, and how it is written and read, for heads of HEAD_SIZE values.
//
// A token's entry is its key heads and then its value heads, each padded to 16 bytes. A q8_0 head
// is its codes and then a float16 scale for every 32.

#include "int8_rows.cuh"
#include "rope.cuh"

constexpr int PAGE_SIZE = WARP;
constexpr int QUADS = (HEAD_SIZE + 3) / 4;

enum CacheType { CACHE_F32, CACHE_F16, CACHE_Q8_0 };

// Entries lie at `offset` in their pages. For uncached attention they lie in `scratch` instead, one
// for each row of the step.
struct Slot {
    uint8 *scratch;
    int offset;
    int kv_heads;
    int key_bytes;
    int value_bytes;

    DEVICE int entry_bytes() const {
        return kv_heads * (key_bytes + value_bytes);
    }

    // `first_row` is the row of the step that has the sequence's position 0.
    DEVICE uint8 *entry(uint8 *const *pages, int first_row, int position) const {
        if (scratch) {
            return row_of(scratch, entry_bytes(), first_row + position);
        }
        return pages[position / PAGE_SIZE] + offset + position % PAGE_SIZE * entry_bytes();
    }

    DEVICE int key_offset(int head) const {
        return head * key_bytes;
    }

    DEVICE int value_offset(int head) const {
        return kv_heads * key_bytes + head * value_bytes;
    }
};

DEVICE void write_value(uint8 *head, int type, int index, float value) {
    if (type == CACHE_F32) {
        reinterpret_cast<float *>(head)[index] = value;
    } else if (type == CACHE_F16) {
        reinterpret_cast<uint16 *>(head)[index] = float_to_half(value);
    } else {
        const Code quantized = quantize_across_warp(value);
        head[index] = uint8(quantized.code);
        if (index % GROUP == 0) {
            uint16 *scales = reinterpret_cast<uint16 *>(head + HEAD_SIZE);
            scales[index / GROUP] = float_to_half(quantized.scale);
        }
    }
}

template <int TYPE> DEVICE float4 read_quad(const uint8 *head, int quad) {
    if (TYPE == CACHE_F32) {
        return load<float4>(head + 16 * quad);
    }
    if (TYPE == CACHE_F16) {
        const uint2 bits = load<uint2>(head + 8 * quad);
        return make_float4(half_to_float(uint16(bits.x)), half_to_float(uint16(bits.x >> 16)),
                           half_to_float(uint16(bits.y)), half_to_float(uint16(bits.y >> 16)));
    }
    const uint32 codes = load<uint32>(head + 4 * quad);
    const float scale = half_to_float(load<uint16>(head + HEAD_SIZE + 4 * quad / GROUP * 2));
    return make_float4(scale * int8(codes), scale * int8(codes >> 8), scale * int8(codes >> 16),
                       scale * int8(codes >> 24));
}

// The grid is rows by heads, and a thread takes one key and one value. Rope is applied to the keys.
KERNEL(256)
store(const Row *rows, const float *keys, int key_stride, const float *values, int value_stride,
      uint8 *scratch, int offset, int kv_heads, int key_bytes, int value_bytes, int key_type,
      int value_type, const float *frequencies, int pairs, int is_adjacent, float magnitude) {
    const int index = threadIdx.x;
    if (index >= 4 * QUADS) {
        return;
    }
    const Row &row = rows[blockIdx.x];
    const int head = blockIdx.y;
    float key = 0;
    float value = 0;
    if (index < HEAD_SIZE) {
        const Rope rope = {frequencies, pairs, is_adjacent, magnitude};
        const float *key_head = row_of(keys, key_stride, blockIdx.x) + head * HEAD_SIZE;
        key = rope.rotated(key_head, index, row.position);
        value = row_of(values, value_stride, blockIdx.x)[head * HEAD_SIZE + index];
    }
    const Slot slot = {scratch, offset, kv_heads, key_bytes, value_bytes};
    uint8 *entry = slot.entry(row.pages, int(blockIdx.x) - row.position, row.position);
    write_value(entry + slot.key_offset(head), key_type, index, key);
    write_value(entry + slot.value_offset(head), value_type, index, value);
}
