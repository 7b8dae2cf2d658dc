// GGUF's block formats, unpacked in registers 32 weights at a time.
//
// Most blocks are no multiple of 16 bytes, so the upload cuts each in two: a body, which is such a
// multiple, and the remaining bytes. A row has all its bodies and then all its remainders, so that
// threads read the bodies with coalesced, aligned 16-byte loads.

#include "common.cuh"

constexpr uint32 EACH_BYTE = 0x01010101;

// Weight `i` is `scales[i / 16] * (int8 code i) + offsets[i / 16]`.
struct Group {
    uint32 codes[8];
    float scales[2];
    float offsets[2];

    DEVICE void set_scale(float scale, float offset) {
        scales[0] = scales[1] = scale;
        offsets[0] = offsets[1] = offset;
    }

    // Takes `width` bits at `shift` from each of 16 bytes, and puts them at bit `place` of the
    // codes of one half.
    DEVICE void add_half(int half, const uint8 *bytes, int width, int shift, int place) {
        const uint4 loaded = load<uint4>(bytes);
        const uint32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            codes[4 * half + i] |= (words[i] >> shift & ((1 << width) - 1) * EACH_BYTE) << place;
        }
    }

    // The K-quants keep their codes in runs of 32 bytes, filled one bit plane at a time.
    DEVICE void add_plane(const uint8 *runs, int plane, int width, int place = 0) {
        const uint8 *run = runs + plane * width / 8 * 32;
        add_half(0, run, width, plane * width % 8, place);
        add_half(1, run + 16, width, plane * width % 8, place);
    }

    DEVICE void add_nibbles(const uint8 *bytes) {
        add_half(0, bytes, 4, 0, 0);
        add_half(1, bytes, 4, 4, 0);
    }

    DEVICE void add_fifth_bits(uint32 bits) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            // The product spreads four bits over four bytes.
            codes[i] |= ((bits >> 4 * i & 15) * 0x00204081 & EACH_BYTE) << 4;
        }
    }

    // Replaces each code by one of the sixteen levels of the IQ4 types, from -127 to 113.
    DEVICE void look_up_levels() {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32 selector = __byte_perm(codes[i] | codes[i] >> 4, 0, 0x0020) & 0x7777;
            const uint32 lower = __byte_perm(0xbfad9881, 0xf6eaddcf, selector);
            const uint32 upper = __byte_perm(0x26190d01, 0x71594535, selector);
            const uint32 is_upper = (codes[i] >> 3 & EACH_BYTE) * 0xff;
            codes[i] = (upper & is_upper) | (lower & ~is_upper);
        }
    }
};

DEVICE float half_at(const uint8 *bytes) {
    return half_to_float(load<uint16>(bytes));
}

template <int GROUP_COUNT, int BLOCK_BYTES> struct Block {
    static constexpr int GROUPS = GROUP_COUNT;
    static constexpr int BODY_BYTES = BLOCK_BYTES / 16 * 16;
    static constexpr int REMAINDER_BYTES = BLOCK_BYTES % 16;
};

// Each `unpack` fills a zeroed `group` with group number `index` of a block.

struct Q4_0 : Block<1, 18> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int) {
        group.add_nibbles(body);
        group.set_scale(half_at(remainder), -8 * half_at(remainder));
    }
};

struct Q4_1 : Block<1, 20> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int) {
        group.add_nibbles(body);
        group.set_scale(half_at(remainder), half_at(remainder + 2));
    }
};

struct Q5_0 : Block<1, 22> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int) {
        group.add_nibbles(body);
        group.add_fifth_bits(load<uint16>(remainder + 2) | uint32(load<uint16>(remainder + 4))
                                                               << 16);
        group.set_scale(half_at(remainder), -16 * half_at(remainder));
    }
};

struct Q5_1 : Block<1, 24> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int) {
        group.add_nibbles(body);
        group.add_fifth_bits(load<uint32>(remainder + 4));
        group.set_scale(half_at(remainder), half_at(remainder + 2));
    }
};

struct Q8_0 : Block<1, 34> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int) {
        group.add_plane(body, 0, 8);
        group.set_scale(half_at(remainder), 0);
    }
};

struct Q2_K : Block<8, 84> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
        group.add_plane(body + 16, index, 2);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int both = body[2 * index + half];
            group.scales[half] = half_at(remainder) * (both & 15);
            group.offsets[half] = -half_at(remainder + 2) * (both >> 4);
        }
    }
};

struct Q3_K : Block<8, 110> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
        group.add_plane(body + 32, index, 2);
        group.add_plane(body, index, 1, 2);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int i = 2 * index + half;
            const int low = remainder[i % 8] >> i / 8 * 4 & 15;
            const int high = remainder[8 + i % 4] >> i / 4 * 2 & 3;
            group.scales[half] = half_at(remainder + 12) * (low + 16 * high - 32);
            group.offsets[half] = -4 * group.scales[half];
        }
    }
};

// Q4_K and Q5_K open with two float16 factors, then eight scales and eight minimums of six bits.
DEVICE void set_six_bit_scale(Group &group, const uint8 *body, int index) {
    const uint4 header = load<uint4>(body);
    const int shift = index % 4 * 8;
    uint32 scale = header.y >> shift & 63;
    uint32 minimum = header.z >> shift & 63;
    if (index >= 4) {
        scale = (header.w >> shift & 15) | (header.y >> (shift + 6) & 3) << 4;
        minimum = (header.w >> (shift + 4) & 15) | (header.z >> (shift + 6) & 3) << 4;
    }
    group.set_scale(half_to_float(uint16(header.x)) * scale,
                    -half_to_float(uint16(header.x >> 16)) * minimum);
}

struct Q4_K : Block<8, 144> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *, int index) {
        group.add_plane(body + 16, index, 4);
        set_six_bit_scale(group, body, index);
    }
};

struct Q5_K : Block<8, 176> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *, int index) {
        group.add_plane(body + 48, index, 4);
        group.add_plane(body + 16, index, 1, 4);
        set_six_bit_scale(group, body, index);
    }
};

struct Q6_K : Block<8, 210> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
        // The low bits lie in runs of 64 bytes.
        group.add_plane(body + index / 4 * 64 + index % 2 * 32, index / 2 % 2, 4);
        group.add_plane(body + 128, index, 2, 4);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            group.scales[half] = half_at(remainder) * load<int8>(body + 192 + 2 * index + half);
            group.offsets[half] = -32 * group.scales[half];
        }
    }
};

struct IQ4_NL : Block<1, 18> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int) {
        group.add_nibbles(body);
        group.look_up_levels();
        group.set_scale(half_at(remainder), 0);
    }
};

struct IQ4_XS : Block<8, 136> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
        group.add_nibbles(body + 16 * index);
        group.look_up_levels();
        const int low = load<uint32>(remainder + 4) >> 4 * index & 15;
        const int high = load<uint16>(remainder + 2) >> 2 * index & 3;
        group.set_scale(half_at(remainder) * (low + 16 * high - 32), 0);
    }
};
