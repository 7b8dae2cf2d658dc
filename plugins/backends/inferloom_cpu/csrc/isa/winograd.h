/* Winograd's inner product (1968), which trades a multiplication for two additions:

       a x + b y = (a + y)(b + x) - a b - x y

   The last two terms belong to the weights alone and to the activations alone, so each is worked
   out once. AMD's Zen has four pipes that add bytes and two that multiply them, and it is fastest
   with three of a run's four pairs of quads taken this way. On Intel's, the same two pipes do both.

   A weight plus an activation has to fit a byte, so this is for weights of up to 5 bits, and costs
   the activations up to a fifth of a bit. */
#pragma once

/* Quad `i` is paired with quad `i + HALF_QUADS`. */
enum { HALF_QUADS = QUADS / 2, PLAIN_PAIR = 1 };

INLINE bool can_pair(Type type) {
    return !is_always_unpacked(type) && FORMATS[type].width == NARROW &&
           FORMATS[type].sub_block_size == RUN;
}

/* The middle of the weights' integers, which lie from 0 to twice this. */
INLINE int middle_of(Type type) {
    return FORMATS[type].center ? FORMATS[type].center : 8;
}

INLINE int paired_limit(Type type) {
    return 128 - middle_of(type) - (FORMATS[type].codebook != NULL);
}

/* The activations' term. Such a type has one sub-block, so the second initial sum is free. */
INLINE void prepare_for_pairs(Type type, QuantizedRun *run) {
    const int8_t *x = run->values, *y = x + RUN / 2;
    int32_t sum = 0;
    ROLLED
    for (int i = 0; i < RUN / 2; i++) {
        const int16_t is_paired = i / 4 != PLAIN_PAIR;
        const int16_t shift = (int16_t)(is_paired * middle_of(type) - center_of(type));
        sum += (int16_t)(shift - is_paired * (y[i] + 128)) * x[i] + shift * y[i];
    }
    run->initial_sums[1] = sum;
}

/* The instruction takes its first factor as unsigned, so `a` is raised by 128. */
INLINE void pair_up(Type type, PanelRun *run, Ints row_terms[GROUP_VECTORS]) {
    const Ints lowering = _mm512_set1_epi8((char)-middle_of(type));
    const Ints raising = _mm512_set1_epi8((char)(128 - middle_of(type)));
    UNROLL
    for (int v = 0; v < GROUP_VECTORS; v++) {
        Ints products = splat_int(0);
        UNROLL
        for (int pair = 0; pair < HALF_QUADS; pair++) {
            if (pair == PLAIN_PAIR)
                continue;
            Ints *a = &run->quads[pair][v], *b = &run->quads[pair + HALF_QUADS][v];
            *a = _mm512_add_epi8(*a, raising);
            *b = _mm512_add_epi8(*b, lowering);
            products = _mm512_dpbusd_epi32(products, *a, *b);
        }
        row_terms[v] = _mm512_sub_epi32(splat_int(0), products);
    }
}

INLINE void paired_sums(Type type, Ints sums[QUANTIZED_TOKENS][GROUP_VECTORS], const PanelRun *run,
                        const Ints row_terms[GROUP_VECTORS], int sub_block, const uint8_t *input,
                        size_t input_bytes) {
    UNROLL
    for (int i = 0; i < QUANTIZED_TOKENS * GROUP_VECTORS; i++) {
        const int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
        sums[t][v] =
            add_ints(row_terms[v], splat_int(run_of(input, input_bytes, t)->initial_sums[1]));
    }
    UNROLL
    for (int pair = 0; pair < HALF_QUADS; pair++) {
        Ints a[GROUP_VECTORS], b[GROUP_VECTORS];
        UNROLL
        for (int v = 0; v < GROUP_VECTORS; v++) {
            a[v] = in_order(run->quads[pair][v]);
            b[v] = in_order(run->quads[pair + HALF_QUADS][v]);
        }
        UNROLL
        for (int i = 0; i < QUANTIZED_TOKENS * GROUP_VECTORS; i++) {
            const int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
            const int8_t *values = run_of(input, input_bytes, t)->values;
            const Ints x = splat_word(values + 4 * pair),
                       y = splat_word(values + 4 * pair + RUN / 2);
            sums[t][v] = in_order(
                pair == PLAIN_PAIR
                    ? _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sums[t][v], a[v], x), b[v], y)
                    : _mm512_dpbusd_epi32(sums[t][v], _mm512_add_epi8(a[v], y),
                                          _mm512_add_epi8(b[v], x)));
        }
    }
}
