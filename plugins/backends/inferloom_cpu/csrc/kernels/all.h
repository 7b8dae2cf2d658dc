/* Compiles every kernel over the vector layer of the file that includes this one. */
#pragma once

#include "arithmetic.h"
#include "rows.h"
#include "tiles.h"
#include "unpack.h"
#include "unpack_grids.h"
#include "panels.h"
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

const Kernels KERNELS = {
    .name = KERNELS_NAME,
    .group_rows = GROUP_ROWS,
    .byte_bias = BYTE_BIAS,
    .multiply = multiply_groups,
    .quantize = quantize_row,
    .read_row = read_row,
    .store = store_token,
    .attend = attend,
    .finish_attention = finish_attention,
    .scan = scan_strip,
    .convolve = convolve,
    .normalize = normalize,
    .activate = activate,
    .add_rows = add_rows,
    .multiply_rows = multiply_rows,
    .mix = mix,
    .rotate = rotate,
    .argmax = argmax,
    .log_sum_exp = log_sum_exp,
    .peak_loop = peak_loop,
};
