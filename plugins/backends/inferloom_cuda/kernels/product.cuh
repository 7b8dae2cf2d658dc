// A matrix product with all that is fused into it: an RMS norm of its input before, and a bias, an
// activation, a gate and a residual after. _products.py describes it, for each of the kernels.
//
// A pair is a token and one of its `used` experts, numbered `token * used + slot`. Without experts
// it is just a token. Twins are two rows of weights whose sums are finished together: neighbours,
// or with a gate the same row of both matrices.

#include "activation.cuh"

constexpr int NO_ACTIVATION = -1;

struct Octet {
    float values[8];
};

// Columns past `count` read as zeros.
DEVICE Octet load_octet(const float *row, int first, int count) {
#ifndef ROWS_HAVE_WHOLE_OCTETS
    if (first + 8 > count || reinterpret_cast<int64>(row) % sizeof(float4) != 0) {
        Octet octet;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            octet.values[i] = first + i < count ? row[first + i] : 0;
        }
        return octet;
    }
#endif
    const float4 zeros = {};
    const float4 a = first < count ? load<float4>(row + first) : zeros;
    const float4 b = first < count ? load<float4>(row + first + 4) : zeros;
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

// Compared as integers a NaN is the greatest, so it reaches the scale and is not lost.
DEVICE int largest_size(const Octet &octet, int largest) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        largest = max(largest, __float_as_int(octet.values[i]) & 0x7fffffff);
    }
    return largest;
}

// Inputs become float16 scaled so that the largest is this. Unscaled, T5's would overflow.
[[maybe_unused]] constexpr float LARGEST_HALF = 16384;
[[maybe_unused]] constexpr float LEAST_SIZE = 1e-30f;

DEVICE uint4 scaled_halves(const Octet &octet, float factor) {
    const float *x = octet.values;
    return make_uint4(
        two_halves(x[0] * factor, x[1] * factor), two_halves(x[2] * factor, x[3] * factor),
        two_halves(x[4] * factor, x[5] * factor), two_halves(x[6] * factor, x[7] * factor));
}

// A matrix, or the experts' one after another. Each expert may have a scale.
struct Projection {
    const uint8 *weights;
    const float *biases;
    const float *scales;

    DEVICE float finished(float sum, int expert, int rows, int row) const {
        return sum * (scales ? scales[expert] : 1) +
               (biases ? row_of(biases, rows, expert)[row] : 0);
    }
};

struct Product {
    Projection first;
    Projection up; // with a gate, which is then `first`
    const uint8 *codebook;
    int row_bytes;
    int rows;
    int columns;

    View x;
    int slot_stride; // unless all of a token's experts read the same columns
    const float *norm_weights;
    float epsilon;

    View ids;
    int used;
    int pair_count;
    const int *sorted_pairs; // in tiles of one expert each, filled up with -1

    int activation;
    View residual;
    View out;

    // -1 if there is none.
    DEVICE int pair_at(int place) const {
        return sorted_pairs ? sorted_pairs[place] : place < pair_count ? place : -1;
    }

    DEVICE int expert_of(int pair) const {
        return ids.first ? int(ids.row(pair / used)[pair % used]) : 0;
    }

    DEVICE const float *input_of(int pair) const {
        return x.row(pair / used) + pair % used * slot_stride;
    }

    // Only the norm's weights are applied. Its factor needs the `squares` of the whole row, and so
    // is applied to the sums.
    DEVICE Octet inputs(const float *input, int first_column, float &squares) const {
        Octet octet = load_octet(input, first_column, columns);
        if (norm_weights) {
            const Octet weights = load_octet(norm_weights, first_column, columns);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                squares += octet.values[i] * octet.values[i];
                octet.values[i] *= weights.values[i];
            }
        }
        return octet;
    }

    DEVICE float norm_factor(float squares) const {
        return norm_weights ? 1 / sqrtf(squares / columns + epsilon) : 1;
    }

    DEVICE int twin_count() const {
        return up.weights ? rows : divide_up(rows, 2);
    }

    // `side` is 0 or 1. A row past the end is the last again.
    DEVICE const uint8 *weight_row(int expert, int twin, int side) const {
        const int row = min(up.weights ? twin : 2 * twin + side, rows - 1);
        return row_of(up.weights && side ? up.weights : first.weights, row_bytes,
                      expert * rows + row);
    }

    DEVICE void finish(int pair, int expert, int twin, float first_sum, float second_sum) const {
        if (up.weights) {
            const float gate = activated(first.finished(first_sum, expert, rows, twin), activation);
            write(pair, twin, gate * up.finished(second_sum, expert, rows, twin));
            return;
        }
#pragma unroll 1
        for (int row = 2 * twin; row < min(2 * twin + 2, rows); row++) {
            const float sum = first.finished(row % 2 ? second_sum : first_sum, expert, rows, row);
            write(pair, row, activation == NO_ACTIVATION ? sum : activated(sum, activation));
        }
    }

    DEVICE void write(int pair, int row, float value) const {
        out.row(pair / used)[pair % used * rows + row] =
            value + (residual.first ? residual.row(pair)[row] : 0);
    }
};
