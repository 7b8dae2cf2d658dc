// What comes before and after cuBLAS in a product.

#include "product.cuh"

// In the order of _cublas.py.
enum InputType { AS_F32, AS_F16, AS_BF16 };

DEVICE uint32 float_to_bfloat(float value) {
    const uint32 bits = __float_as_int(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; // ties go to even
}

// A block takes one token. `factors` get what its sums are to be multiplied by.
KERNEL(1024)
convert_inputs(Product product, int type, uint4 *out, int octet_count, float *factors) {
    __shared__ int partial_sizes[WARP];
    __shared__ float partial_sums[WARP];
    const float *input = product.input_of(blockIdx.x);
    float squares = 0;
    int size = __float_as_int(LEAST_SIZE);
    for (int octet = threadIdx.x; octet < octet_count; octet += blockDim.x) {
        size = largest_size(product.inputs(input, 8 * octet, squares), size);
    }
    const float largest = __int_as_float(block_reduce<Maximum>(size, 0, partial_sizes));
    const float factor = product.norm_factor(block_reduce<Sum>(squares, 0.0f, partial_sums));
    if (threadIdx.x == 0) {
        factors[blockIdx.x] = type == AS_F16 ? factor * (largest / LARGEST_HALF) : factor;
    }

    uint4 *words = row_of(out, type == AS_F32 ? 2 * octet_count : octet_count, blockIdx.x);
    for (int octet = threadIdx.x; octet < octet_count; octet += blockDim.x) {
        const Octet inputs = product.inputs(input, 8 * octet, squares);
        const float *x = inputs.values;
        if (type == AS_F16) {
            words[octet] = scaled_halves(inputs, LARGEST_HALF / largest);
        } else if (type == AS_BF16) {
            const auto two = [&](int i) {
                return float_to_bfloat(x[i]) | float_to_bfloat(x[i + 1]) << 16;
            };
            words[octet] = make_uint4(two(0), two(2), two(4), two(6));
        } else {
            reinterpret_cast<float4 *>(words)[2 * octet] = make_float4(x[0], x[1], x[2], x[3]);
            reinterpret_cast<float4 *>(words)[2 * octet + 1] = make_float4(x[4], x[5], x[6], x[7]);
        }
    }
}

// cuBLAS has left its sums in the product's `out`, and with a gate those of `up` in `up_sums`.
KERNEL(256) finish_product(int twins, Product product, const float *factors, View up_sums) {
    const auto [token, twin] = element_of_thread(twins);
    if (twin >= twins) {
        return;
    }
    const float *sums = product.out.row(token);
    const float first = sums[up_sums.first ? twin : 2 * twin];
    const float second =
        up_sums.first ? up_sums.row(token)[twin] : sums[min(2 * twin + 1, product.rows - 1)];
    product.finish(token, 0, twin, first * factors[token], second * factors[token]);
}
