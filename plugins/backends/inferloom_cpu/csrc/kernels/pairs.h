/* Some processors multiply a panel faster two quads at a time. The integers that come out are the
   same. An instruction set that has such a way defines PAIRED_KERNELS and these functions. */
#pragma once

#ifdef PAIRED_KERNELS

INLINE bool can_pair(Type type);

/* The largest size of an activation. */
INLINE int paired_limit(Type type);

/* Adds to a quantized run whatever `paired_sums` needs of it. */
INLINE void prepare_for_pairs(Type type, QuantizedRun *run);

/* Rearranges a panel's run, and may leave a number for each row in `row_terms`. */
INLINE void pair_up(Type type, PanelRun *run, Ints row_terms[GROUP_VECTORS]);

/* The products of a sub-block of such a run with a whole tile of tokens. */
INLINE void paired_sums(Type type, Ints sums[QUANTIZED_TOKENS][GROUP_VECTORS], const PanelRun *run,
                        const Ints row_terms[GROUP_VECTORS], int sub_block, const uint8_t *input,
                        size_t input_bytes);

#else

#define can_pair(type) false
#define paired_limit(type) 127
#define prepare_for_pairs(...) (void)0
#define pair_up(...) (void)0
#define paired_sums(...) (void)0

#endif

INLINE const QuantizedRun *run_of(const uint8_t *input, size_t input_bytes, int token) {
    return (const QuantizedRun *)(input + token * input_bytes);
}
