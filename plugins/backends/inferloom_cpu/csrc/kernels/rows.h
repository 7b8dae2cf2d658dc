/* Ops on one row. Whole rows are padded; heads within a row are not. */
#pragma once

/* The sum of (x - shift), or of its squares. */
INLINE float shifted_sum(const float *x, int size, float shift, bool squared) {
    Floats sums[2] = {splat(0), splat(0)};
    int i = 0;
    for (; i + 2 * LANES <= size; i += 2 * LANES) {
        for (int v = 0; v < 2; v++) {
            Floats term = subtract(load(x + i + v * LANES), splat(shift));
            sums[v] = squared ? multiply_add(term, term, sums[v]) : add(term, sums[v]);
        }
    }
    float sum = lane_sum(add(sums[0], sums[1]));
    for (; i < size; i++)
        sum += squared ? (x[i] - shift) * (x[i] - shift) : x[i] - shift;
    return sum;
}

static void normalize(float *restrict out, const float *x, int size, bool centered, float eps,
                      const float *weight, const float *bias) {
    float mean = centered ? shifted_sum(x, size, 0, false) / (float)size : 0;
    float factor = 1 / sqrtf(shifted_sum(x, size, mean, true) / (float)size + eps);
    for (int i = 0; i < size; i++)
        out[i] = (x[i] - mean) * factor * weight[i];
    for (int i = 0; bias && i < size; i++)
        out[i] += bias[i];
}

static void activate(Activation kind, float *out, const float *row, int width) {
#define MAP(expression)                                                                            \
    for (int i = 0; i < width; i += LANES) {                                                       \
        Floats x = load(row + i);                                                                  \
        store(out + i, expression);                                                                \
    }                                                                                              \
    break
    switch (kind) {
    case SILU:
        MAP(silu(x));
    case RELU:
        MAP(larger(splat(0), x));
    case TANH:
        MAP(hyperbolic_tangent(x));
    case GELU_ERF:
        MAP(gelu_erf(x));
    case SIGMOID:
        MAP(sigmoid(x));
    case SOFTPLUS:
        MAP(softplus(x));
    case EXP:
        MAP(exponential_of_any(x));
    default:
        MAP(gelu_tanh(x));
    }
#undef MAP
}

static void add_rows(float *out, const float *a, const float *b, int width) {
    for (int i = 0; i < width; i += LANES)
        store(out + i, add(load(a + i), load(b + i)));
}

static void multiply_rows(float *out, const float *a, const float *b, int width) {
    for (int i = 0; i < width; i += LANES)
        store(out + i, multiply(load(a + i), load(b + i)));
}

static void mix(float *restrict out, const float *x, int width, const float *weights, int parts) {
    memset(out, 0, width * sizeof(float));
    for (int part = 0; part < parts; part++, x += width)
        for (int i = 0; i < width; i++)
            out[i] += x[i] * weights[part];
}

INLINE void rotate_pairs(float *restrict out, const float *x, const float *cos_sin, int pairs,
                         int stride, int gap) {
    for (int i = 0; i < pairs; i++) {
        float first = x[i * stride], second = x[i * stride + gap];
        float cosine = cos_sin[i], sine = cos_sin[pairs + i];
        out[i * stride] = first * cosine - second * sine;
        out[i * stride + gap] = first * sine + second * cosine;
    }
}

/* `cos_sin` has the cosines, then the sines. */
static void rotate(float *out, const float *x, const float *cos_sin, int pairs, bool adjacent) {
    if (adjacent)
        rotate_pairs(out, x, cos_sin, pairs, 2, 1);
    else
        rotate_pairs(out, x, cos_sin, pairs, 1, pairs);
}

/* Finds the chunk with the highest value by vectors, then searches that chunk one by one. */
static int argmax(const float *x, int width) {
    enum { CHUNK = 32 * LANES };
    int chunked = width - width % CHUNK, best = 0;
    float highest = -INFINITY;
    Ints magnitudes = splat_int(0);
    for (int first = 0; first < chunked; first += CHUNK) {
        Floats most = splat(-INFINITY);
        for (int i = first; i < first + CHUNK; i += LANES) {
            most = larger(most, load(x + i));
            magnitudes = larger_magnitude(magnitudes, load(x + i));
        }
        float found = lane_max(most);
        if (found > highest) {
            highest = found;
            best = first;
        }
    }
    if (lane_max_int(magnitudes) > INFINITY_BITS)
        return -1;
    while (chunked && x[best] != highest)
        best++;
    for (int i = chunked; i < width; i++) {
        if (isnan(x[i]))
            return -1;
        if (x[i] > x[best])
            best = i;
    }
    return best;
}

/* The logarithm of the sum of e^(x - highest). */
static float log_sum_exp(const float *x, int width, float highest) {
    enum { CHUNK = 16 * LANES };
    double total = 0;
    int i = 0;
    while (i + CHUNK <= width) {
        Floats sums = splat(0);
        for (int end = i + CHUNK; i < end; i += LANES)
            sums = add(sums, exponential(subtract(load(x + i), splat(highest))));
        total += lane_sum(sums);
    }
    for (; i < width; i++)
        total += expf(x[i] - highest);
    return (float)log(total);
}
