// GGUF's block formats, unpacked in registers 32 weights at a time.
//
// Most blocks are no multiple of 16 bytes, so the upload cuts each in two: a body, which is such a
// multiple, and the remaining bytes. A row has all its bodies and then all its remainders, so that
// threads read the bodies with coalesced, aligned 16-byte loads.

#include "common.cuh"

constexpr uint32 EACH_BYTE = 0x01010101;

// Gives each of the four lowest bits a byte of its own.
DEVICE uint32 spread_bits(uint32 bits) {
    return (bits & 15) * 0x00204081 & EACH_BYTE;
}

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

    // Puts bit `i` at bit `place` of code `i`.
    DEVICE void add_bits(uint32 bits, int place) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            codes[i] |= spread_bits(bits >> 4 * i) << place;
        }
    }

    // Replaces each code by one of sixteen int8 levels.
    DEVICE void look_up(uint4 levels) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32 selector = __byte_perm(codes[i] | codes[i] >> 4, 0, 0x0020) & 0x7777;
            const uint32 lower = __byte_perm(levels.x, levels.y, selector);
            const uint32 upper = __byte_perm(levels.z, levels.w, selector);
            const uint32 is_upper = (codes[i] >> 3 & EACH_BYTE) * 0xff;
            codes[i] = (upper & is_upper) | (lower & ~is_upper);
        }
    }

    // From -127 to 113.
    DEVICE void look_up_iq4_levels() {
        look_up(make_uint4(0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535));
    }

    // Twice the values of the 4-bit float E2M1, which makes them whole numbers.
    DEVICE void look_up_doubled_e2m1() {
        look_up(make_uint4(0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc));
    }
};

DEVICE float half_at(const uint8 *bytes) {
    return half_to_float(load<uint16>(bytes));
}

// A word that is aligned only to two bytes.
DEVICE uint32 two_shorts_at(const uint8 *bytes) {
    return load<uint16>(bytes) | uint32(load<uint16>(bytes + 2)) << 16;
}

template <int GROUP_COUNT, int BLOCK_BYTES> struct Block {
    static constexpr int GROUPS = GROUP_COUNT;
    static constexpr int BODY_BYTES = BLOCK_BYTES / 16 * 16;
    static constexpr int REMAINDER_BYTES = BLOCK_BYTES % 16;
    static constexpr bool HAS_CODEBOOK = false;
};

// Each `unpack` fills a zeroed `group` with group number `index` of a block.

struct Q1_0 : Block<4, 18> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
        group.add_bits(load<uint32>(body + 4 * index), 1);
        group.set_scale(half_at(remainder), -half_at(remainder));
    }
};

struct Q2_0 : Block<2, 18> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
        const uint2 words = load<uint2>(body + 8 * index);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32 four = (i < 4 ? words.x : words.y) >> i % 4 * 8 & 255;
            group.codes[i] = (four | four << 6 | four << 12 | four << 18) & 3 * EACH_BYTE;
        }
        group.set_scale(half_at(remainder), -half_at(remainder));
    }
};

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
        group.add_bits(two_shorts_at(remainder + 2), 4);
        group.set_scale(half_at(remainder), -16 * half_at(remainder));
    }
};

struct Q5_1 : Block<1, 24> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int) {
        group.add_nibbles(body);
        group.add_bits(load<uint32>(remainder + 4), 4);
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
        group.look_up_iq4_levels();
        group.set_scale(half_at(remainder), 0);
    }
};

struct IQ4_XS : Block<8, 136> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
        group.add_nibbles(body + 16 * index);
        group.look_up_iq4_levels();
        const int low = load<uint32>(remainder + 4) >> 4 * index & 15;
        const int high = load<uint16>(remainder + 2) >> 2 * index & 3;
        group.set_scale(half_at(remainder) * (low + 16 * high - 32), 0);
    }
};

// Each byte of TQ1_0 is a fraction of 256, whose first digits in base 3 are codes. This takes the
// same digit from four bytes.
DEVICE uint32 ternary_digits(uint32 bytes, int digit) {
    constexpr uint32 EVEN_BYTES = 0x00ff00ff;
    const uint32 power_of_three = 0x511b090301 >> 8 * digit & 255;
    const uint32 even = (bytes & EVEN_BYTES) * power_of_three & EVEN_BYTES;
    const uint32 odd = (bytes >> 8 & EVEN_BYTES) * power_of_three & EVEN_BYTES;
    return (even * 3 >> 8 & EVEN_BYTES) | (odd * 3 & ~EVEN_BYTES);
}

struct TQ1_0 : Block<8, 54> {
    // The block has five digits of 32 bytes, five of the next 16, and four of the last 4.
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int digit = index < 5 ? index : 2 * (index - 5) + half;
            group.add_half(half, body + (index < 5 ? 16 * half : 32), 8, 0, 0);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32 &codes = group.codes[4 * half + i];
                codes = digit < 5 ? ternary_digits(codes, digit)
                                  : ternary_digits(two_shorts_at(remainder), i);
            }
        }
        group.set_scale(half_at(remainder + 4), -half_at(remainder + 4));
    }
};

struct TQ2_0 : Block<8, 66> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
        group.add_plane(body, index, 2);
        group.set_scale(half_at(remainder), -half_at(remainder));
    }
};

struct MXFP4 : Block<1, 17> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int) {
        group.add_nibbles(body);
        group.look_up_doubled_e2m1();
        // 2 to the power of `exponent - 128`, of which the two lowest are subnormal.
        const uint32 exponent = remainder[0];
        const uint32 bits = exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23;
        group.set_scale(__uint_as_float(bits), 0);
    }
};

struct NVFP4 : Block<2, 36> {
    static DEVICE void unpack(Group &group, const uint8 *body, const uint8 *remainder, int index) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint2 words = load<uint2>(body + 16 * index + 8 * half);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                group.codes[4 * half + i] =
                    (i % 2 ? words.y : words.x) >> i / 2 * 4 & 15 * EACH_BYTE;
            }
            // ggml takes the code of NaN for zero.
            const uint32 scale = remainder[2 * index + half];
            group.scales[half] = scale == 127 ? 0 : e4m3_magnitude(scale) / 2;
        }
        group.look_up_doubled_e2m1();
    }
};
