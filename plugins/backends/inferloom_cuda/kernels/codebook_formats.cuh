// The IQ1, IQ2 and IQ3 formats, whose blocks hold indices into a codebook of runs of int8 weights.

#include "block_formats.cuh"

template <int BLOCK_BYTES> struct CodebookBlock : Block<8, BLOCK_BYTES> {
    static constexpr bool HAS_CODEBOOK = true;
};

// A group is made of four runs of eight weights.
struct Runs {
    Group &group;
    const uint8 *codebook;

    DEVICE void set(int run, uint32 index) const {
        const uint2 entry = load<uint2>(codebook + 8 * index);
        group.codes[2 * run] = entry.x;
        group.codes[2 * run + 1] = entry.y;
    }

    // The entries of the IQ3 types are half as long.
    DEVICE void set(int run, uint32 first, uint32 second) const {
        group.codes[2 * run] = load<uint32>(codebook + 4 * first);
        group.codes[2 * run + 1] = load<uint32>(codebook + 4 * second);
    }

    // Negates the weights whose bit is set. None is zero, so no byte carries into the next.
    DEVICE void apply_signs(int run, uint32 signs) const {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32 ones = spread_bits(signs >> 4 * i);
            group.codes[2 * run + i] = (group.codes[2 * run + i] ^ ones * 0xff) + ones;
        }
    }

    // The eighth sign makes the count of minus signs even.
    DEVICE void apply_seven_signs(int run, uint32 bits) const {
        apply_signs(run, (bits & 127) | __popc(bits & 127) << 7);
    }
};

DEVICE uint32 byte_of(uint2 words, int i) {
    return (i < 4 ? words.x : words.y) >> i % 4 * 8 & 255;
}

// A stored scale `n` stands for 2n + 1 units.
DEVICE float odd_scale(float unit, uint32 n) {
    return unit * (2 * n + 1);
}

DEVICE void set_two_scales(Group &group, float unit, uint32 both) {
    group.scales[0] = odd_scale(unit, both & 15);
    group.scales[1] = odd_scale(unit, both >> 4);
}

struct IQ1_S : CodebookBlock<50> {
    static DEVICE void unpack(Runs runs, const uint8 *body, const uint8 *remainder, int index) {
        const uint32 low = load<uint32>(body + 4 * index);
        const uint32 high = load<uint16>(body + 32 + 2 * index);
#pragma unroll
        for (int run = 0; run < 4; run++) {
            runs.set(run, (low >> 8 * run & 255) | (high >> 3 * run & 7) << 8);
        }
        const float scale = odd_scale(half_at(remainder), high >> 12 & 7);
        runs.group.set_scale(scale, (high >> 15 ? -scale : scale) / 8);
    }
};

struct IQ1_M : CodebookBlock<56> {
    static DEVICE void unpack(Runs runs, const uint8 *body, const uint8 *remainder, int index) {
        Group &group = runs.group;
        const uint32 low = load<uint32>(body + 4 * index);
        const uint32 high = load<uint16>(body + 32 + 2 * index);
#pragma unroll
        for (int run = 0; run < 4; run++) {
            runs.set(run, (low >> 8 * run & 255) | (high >> 4 * run & 7) << 8);
        }
        // Each run is moved up or down by an eighth, but a group has only two offsets. So the codes
        // count eighths: the offset moves all down by one, and some are raised by two.
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32 raise = high >> i / 2 * 4 & 8 ? 0 : 2 * EACH_BYTE;
            group.codes[i] = (group.codes[i] << 3 & 0xf8 * EACH_BYTE) | raise;
        }
        // The block's float16 is spread over the top four bits of its four words of scales.
        const uint2 words = load<uint2>(remainder);
        const float unit = half_to_float(uint16((words.x >> 12 & 15) | (words.x >> 24 & 0xf0) |
                                                (words.y >> 4 & 0xf00) | (words.y >> 16 & 0xf000)));
        const uint32 scales =
            (index < 4 ? words.x : words.y) >> (index / 2 % 2 * 16 + index % 2 * 6);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            group.scales[half] = odd_scale(unit / 8, scales >> 3 * half & 7);
            group.offsets[half] = -group.scales[half];
        }
    }
};

struct IQ2_XXS : CodebookBlock<66> {
    static DEVICE void unpack(Runs runs, const uint8 *body, const uint8 *remainder, int index) {
        const uint2 words = load<uint2>(body + 8 * index);
#pragma unroll
        for (int run = 0; run < 4; run++) {
            runs.set(run, byte_of(words, run));
            runs.apply_seven_signs(run, words.y >> 7 * run);
        }
        runs.group.set_scale(odd_scale(half_at(remainder) / 8, words.y >> 28), 0);
    }
};

struct IQ2_XS : CodebookBlock<74> {
    static DEVICE void unpack(Runs runs, const uint8 *body, const uint8 *remainder, int index) {
        const uint2 words = load<uint2>(body + 8 * index);
#pragma unroll
        for (int run = 0; run < 4; run++) {
            const uint32 bits = (run < 2 ? words.x : words.y) >> run % 2 * 16;
            runs.set(run, bits & 511);
            runs.apply_seven_signs(run, bits >> 9);
        }
        set_two_scales(runs.group, half_at(remainder) / 8, remainder[2 + index]);
    }
};

struct IQ2_S : CodebookBlock<82> {
    static DEVICE void unpack(Runs runs, const uint8 *body, const uint8 *remainder, int index) {
        const uint32 low = load<uint32>(body + 4 * index);
        const uint32 signs = load<uint32>(body + 32 + 4 * index);
        const uint32 high = body[64 + index];
#pragma unroll
        for (int run = 0; run < 4; run++) {
            runs.set(run, (low >> 8 * run & 255) | (high >> 2 * run & 3) << 8);
            runs.apply_signs(run, signs >> 8 * run);
        }
        set_two_scales(runs.group, half_at(remainder) / 8, body[72 + index]);
    }
};

struct IQ3_XXS : CodebookBlock<98> {
    static DEVICE void unpack(Runs runs, const uint8 *body, const uint8 *remainder, int index) {
        const uint2 indices = load<uint2>(body + 8 * index);
        const uint32 word = load<uint32>(body + 64 + 4 * index);
#pragma unroll
        for (int run = 0; run < 4; run++) {
            runs.set(run, byte_of(indices, 2 * run), byte_of(indices, 2 * run + 1));
            runs.apply_seven_signs(run, word >> 7 * run);
        }
        runs.group.set_scale(odd_scale(half_at(remainder) / 4, word >> 28), 0);
    }
};

struct IQ3_S : CodebookBlock<110> {
    static DEVICE void unpack(Runs runs, const uint8 *body, const uint8 *remainder, int index) {
        const uint2 low = load<uint2>(body + 8 * index);
        const uint32 high = body[64 + index];
        // The body ends before the signs of the last two groups.
        const uint32 signs =
            two_shorts_at(index < 6 ? body + 72 + 4 * index : remainder + 2 + 4 * (index - 6));
#pragma unroll
        for (int run = 0; run < 4; run++) {
            runs.set(run, byte_of(low, 2 * run) | (high >> 2 * run & 1) << 8,
                     byte_of(low, 2 * run + 1) | (high >> 2 * run & 2) << 7);
            runs.apply_signs(run, signs >> 8 * run);
        }
        const uint32 scale = remainder[10 + index / 2] >> index % 2 * 4 & 15;
        runs.group.set_scale(odd_scale(half_at(remainder), scale), 0);
    }
};
