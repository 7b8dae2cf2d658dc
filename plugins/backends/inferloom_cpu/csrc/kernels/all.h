/* Compiles every kernel over the vector layer of the file that includes this one. */
#pragma once

#include "arithmetic.h"
#include "rows.h"
#include "tiles.h"
#include "unpack.h"
#include "unpack_grids.h"
#include "panels.h"
#include "pairs.h"
#include "quantize.h"
#include "linear.h"
#include "integer_cache.h"
#include "cache.h"
#include "scores.h"
#include "integer_scores.h"
#include "span_products.h"
#include "attention.h"
#include "recurrence.h"
#include "peak.h"

#define DEFINE_KERNELS(table, title, is_paired)                                                    \
    static void multiply_##is_paired(const Product *product, int first, int end, void *panel) {    \
        multiply_groups(product, first, end, panel, is_paired);                                    \
    }                                                                                              \
    static void quantize_##is_paired(Type type, QuantizedRun *runs, const float *x, int width) {   \
        quantize_row(type, runs, x, width, is_paired);                                             \
    }                                                                                              \
    const Kernels table = {                                                                        \
        .name = title,                                                                             \
        .multiply = multiply_##is_paired,                                                          \
        .quantize = quantize_##is_paired,                                                          \
        .group_rows = GROUP_ROWS,                                                                  \
        .byte_bias = BYTE_BIAS,                                                                    \
        .read_row = read_row,                                                                      \
        .store = store_token,                                                                      \
        .attend = attend,                                                                          \
        .finish_attention = finish_attention,                                                      \
        .scan = scan_strip,                                                                        \
        .convolve = convolve,                                                                      \
        .normalize = normalize,                                                                    \
        .activate = activate,                                                                      \
        .add_rows = add_rows,                                                                      \
        .multiply_rows = multiply_rows,                                                            \
        .mix = mix,                                                                                \
        .rotate = rotate,                                                                          \
        .argmax = argmax,                                                                          \
        .log_sum_exp = log_sum_exp,                                                                \
        .peak_loop = peak_loop,                                                                    \
    };

#ifdef KERNELS
DEFINE_KERNELS(KERNELS, KERNELS_NAME, false)
#endif
#ifdef PAIRED_KERNELS
DEFINE_KERNELS(PAIRED_KERNELS, PAIRED_KERNELS_NAME, true)
#endif
