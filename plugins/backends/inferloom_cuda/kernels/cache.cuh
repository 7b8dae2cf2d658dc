// The KV cache's layout.
//
// A token's entry is its key heads and then its value heads, each padded to 16 bytes. A q8_0 head
// is its codes and then a float16 scale for every 32. So is a q4_0 head, whose neighbouring
// codes share a byte. Latent attention has no value heads.

#include "rope.cuh"

constexpr int PAGE_SIZE = WARP;
constexpr int GROUP = 32;

enum CacheType { CACHE_F32, CACHE_F16, CACHE_Q8_0, CACHE_Q4_0 };

// Entries lie at `offset` in the pages of a row's `table`. For uncached attention they lie in
// `scratch` instead, one for each row of the step.
struct Slot {
    uint8 *scratch;
    int table;
    int offset;
    int kv_heads;
    int key_bytes;
    int value_bytes;
    int key_type;
    int value_type;

    DEVICE int entry_bytes() const {
        return kv_heads * (key_bytes + value_bytes);
    }

    // The entry at `position` of the sequence that has the step's `row`.
    DEVICE uint8 *entry(const Row *rows, int row, int position) const {
        if (scratch) {
            return row_of(scratch, entry_bytes(), row - rows[row].position + position);
        }
        uint8 *page = rows[row].tables[table][position / PAGE_SIZE];
        return page + offset + position % PAGE_SIZE * entry_bytes();
    }

    DEVICE int key_offset(int head) const {
        return head * key_bytes;
    }

    DEVICE int value_offset(int head) const {
        return kv_heads * key_bytes + head * value_bytes;
    }
};

struct Code {
    int code;
    float scale;
};

// Each lane passes one value of a group.
DEVICE Code byte_across_warp(float value) {
    // Compared as integers a NaN is the greatest, so it reaches the scale and is not lost.
    const int largest = warp_reduce<Maximum>(__float_as_int(value) & 0x7fffffff);
    const float scale = __int_as_float(largest) / 127;
    return {scale > 0 ? __float2int_rn(value / scale) : 0, scale};
}

// As in llama.cpp's Q4_0, the value of the largest size becomes -8.
DEVICE Code nibble_across_warp(float value) {
    const int largest = warp_reduce<Maximum>(__float_as_int(value) & 0x7fffffff);
    const bool is_positive = warp_reduce<Maximum>(__float_as_int(value)) == largest;
    const float scale = __int_as_float(largest) / (is_positive ? -8 : 8);
    const int code = scale != 0 ? __float2int_rn(value / scale) : 0;
    return {code > 7 ? 7 : code, scale};
}

// For q8_0 and q4_0, whole warps must call it, on consecutive values of the head's `size`.
DEVICE void write_value(uint8 *head, int type, int size, int index, float value) {
    if (type == CACHE_F32) {
        reinterpret_cast<float *>(head)[index] = value;
    } else if (type == CACHE_F16) {
        reinterpret_cast<uint16 *>(head)[index] = float_to_half(value);
    } else {
        const bool has_nibbles = type == CACHE_Q4_0;
        const Code quantized = has_nibbles ? nibble_across_warp(value) : byte_across_warp(value);
        if (has_nibbles) {
            const int next = __shfl_xor_sync(ALL_LANES, quantized.code, 1);
            if (index % 2 == 0) {
                head[index / 2] = uint8((quantized.code & 15) | (next & 15) << 4);
            }
        } else {
            head[index] = uint8(quantized.code);
        }
        if (index % GROUP == 0) {
            uint16 *scales = reinterpret_cast<uint16 *>(head + (has_nibbles ? size / 2 : size));
            scales[index / GROUP] = float_to_half(quantized.scale);
        }
    }
}

// Heads are read four values at a time, so the last four are filled up with zeros.
DEVICE void write_head(uint8 *head, int type, const float *values, int size, const Rope &rope,
                       int position) {
    for (int index = threadIdx.x; index < 4 * divide_up(size, 4); index += blockDim.x) {
        const float value = index < size ? rope.rotated(values, index, position) : 0;
        write_value(head, type, size, index, value);
    }
}

// A step's keys and values, which have yet to be stored. The rope is that of the keys.
struct NewEntries {
    View keys;
    int key_size;
    View values;
    int value_size;
    Rope rope;

    // The whole block must call it.
    DEVICE void store(const Slot &slot, const Row *rows, int row, int head) const {
        const int position = rows[row].position;
        uint8 *entry = slot.entry(rows, row, position);
        write_head(entry + slot.key_offset(head), slot.key_type, keys.row(row) + head * key_size,
                   key_size, rope, position);
        if (values.first) {
            write_head(entry + slot.value_offset(head), slot.value_type,
                       values.row(row) + head * value_size, value_size, {}, position);
        }
    }
};

template <int TYPE> DEVICE float4 read_quad(const uint8 *head, int size, int quad) {
    if (TYPE == CACHE_F32) {
        return load<float4>(head + 16 * quad);
    }
    if (TYPE == CACHE_F16) {
        const uint2 bits = load<uint2>(head + 8 * quad);
        return make_float4(half_to_float(uint16(bits.x)), half_to_float(uint16(bits.x >> 16)),
                           half_to_float(uint16(bits.y)), half_to_float(uint16(bits.y >> 16)));
    }
    if (TYPE == CACHE_Q4_0) {
        // Each code is taken at the top of a byte, where it has its sign and is 16 times as large.
        const uint32 nibbles = load<uint16>(head + 2 * quad);
        const float unit = half_to_float(load<uint16>(head + size / 2 + 4 * quad / GROUP * 2)) / 16;
        return make_float4(unit * int8(nibbles << 4), unit * int8(nibbles & 0xf0),
                           unit * int8(nibbles >> 4 & 0xf0), unit * int8(nibbles >> 8 & 0xf0));
    }
    const uint32 codes = load<uint32>(head + 4 * quad);
    const float scale = half_to_float(load<uint16>(head + size + 4 * quad / GROUP * 2));
    return make_float4(scale * int8(codes), scale * int8(codes >> 8), scale * int8(codes >> 16),
                       scale * int8(codes >> 24));
}
