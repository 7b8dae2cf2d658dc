// The activation functions.

#include "common.cuh"

// In the order of `ops.ActivationKind`.
enum Activation { SILU, RELU, TANH, GELU_ERF, GELU_TANH, SIGMOID, SOFTPLUS, EXP };

DEVICE float activated(float x, int kind) {
    switch (kind) {
    case SILU:
        return x / (1 + expf(-x));
    case RELU:
        return x < 0 ? 0 : x;
    case TANH:
        return tanhf(x);
    case SIGMOID:
        return 1 / (1 + expf(-x));
    case SOFTPLUS:
        return x > 20 ? x : log1pf(expf(x));
    case EXP:
        return expf(x);
    case GELU_ERF:
        return x / 2 * (1 + erff(x * 0.70710678f));
    default:
        return x / 2 * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    }
}
