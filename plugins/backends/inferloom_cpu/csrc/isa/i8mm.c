/* NEON with the 8-bit matrix extension. One `smmla` multiplies two quads of two tokens by those of
   two rows, which is twice the work of a dot product. The results are those of neon.c. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"

#ifdef ARCH_I8MM
#include <arm_neon.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod,i8mm"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("arch=armv8.2-a+dotprod+i8mm")
#endif

#define PAIRED_KERNELS i8mm_kernels
#define PAIRED_KERNELS_NAME "i8mm"

#include "neon.h"

#include "../kernels/all.h"

INLINE bool can_pair(Type type) {
    return is_quantized(type) && !is_always_unpacked(type);
}

INLINE int paired_limit(Type type) {
    return 127;
}

INLINE void prepare_for_pairs(Type type, QuantizedRun *run) {
}

/* Two neighbouring quads of four rows become both quads of two rows, and those of the other two. */
INLINE void pair_up(Type type, PanelRun *run, Ints row_terms[GROUP_VECTORS]) {
    UNROLL
    for (int i = 0; i < QUADS / 2 * GROUP_VECTORS; i++) {
        const int quad = i / GROUP_VECTORS * 2, v = i % GROUP_VECTORS;
        const Ints first = run->quads[quad][v], second = run->quads[quad + 1][v];
        run->quads[quad][v] = vzip1q_s32(first, second);
        run->quads[quad + 1][v] = vzip2q_s32(first, second);
    }
}

INLINE void paired_sums(Type type, Ints sums[QUANTIZED_TOKENS][GROUP_VECTORS], const PanelRun *run,
                        const Ints row_terms[GROUP_VECTORS], int sub_block, const uint8_t *input,
                        size_t input_bytes) {
    const int quads = FORMATS[type].sub_block_size / 4;
    UNROLL
    for (int t = 0; t < QUANTIZED_TOKENS; t += 2) {
        const QuantizedRun *x = run_of(input, input_bytes, t),
                           *y = run_of(input, input_bytes, t + 1);
        Ints initial = splat_int(0);
        if (center_of(type))
            initial = vcombine_s32(vdup_n_s32(x->initial_sums[sub_block]),
                                   vdup_n_s32(y->initial_sums[sub_block]));
        UNROLL
        for (int v = 0; v < GROUP_VECTORS; v++) {
            /* Each has two rows of the first token, then the same rows of the second. */
            Ints squares[2] = {initial, initial};
            UNROLL
            for (int quad = sub_block * quads; quad < (sub_block + 1) * quads; quad += 2) {
                int8x16_t both =
                    vcombine_s8(vld1_s8(x->values + 4 * quad), vld1_s8(y->values + 4 * quad));
                UNROLL
                for (int half = 0; half < 2; half++)
                    squares[half] = vmmlaq_s32(squares[half], both,
                                               vreinterpretq_s8_s32(run->quads[quad + half][v]));
            }
            sums[t][v] = vcombine_s32(vget_low_s32(squares[0]), vget_low_s32(squares[1]));
            sums[t + 1][v] = vcombine_s32(vget_high_s32(squares[0]), vget_high_s32(squares[1]));
        }
    }
}

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
