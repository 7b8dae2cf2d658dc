// The part of CUDA C++ that the kernels use, for a host compiler.

#include "machine.hpp"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define threadIdx (thread_index())
#define blockIdx (block_index())
#define blockDim (block_size())
#define gridDim (grid_size())
#define __syncthreads() wait_at_barrier(__LINE__)

struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) int4 {
    int x, y, z, w;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(8) uint2 {
    unsigned x, y;
};

extern "C" {
float expf(float), logf(float), log1pf(float), tanhf(float), erff(float), sqrtf(float);
void sincosf(float, float *, float *);
int abs(int);
}

inline float4 make_float4(float x, float y, float z, float w) {
    return {x, y, z, w};
}

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
    return {x, y, z, w};
}

inline int min(int a, int b) {
    return a < b ? a : b;
}

inline int max(int a, int b) {
    return a > b ? a : b;
}

inline float max(float a, float b) {
    return a > b || b != b ? a : b; // a NaN loses
}

inline float __uint_as_float(unsigned bits) {
    return __builtin_bit_cast(float, bits);
}

inline float __int_as_float(int bits) {
    return __builtin_bit_cast(float, bits);
}

inline int __float_as_int(float value) {
    return __builtin_bit_cast(int, value);
}

inline int __float2int_rn(float value) {
    return value != value ? 0 : int(__builtin_rintf(value));
}

inline float __fmul_rn(float a, float b) {
    return a * b;
}

inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) {
        sum += static_cast<signed char>(a >> shift) * static_cast<signed char>(b >> shift);
    }
    return sum;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) {
        result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    }
    return result;
}

template <typename T> T __shfl_xor_sync(unsigned lanes, T value, int distance) {
    return __builtin_bit_cast(T, shuffle(lanes, __builtin_bit_cast(unsigned, value), distance));
}

inline float __expf(float x) {
    return expf(x);
}

// Blocks run one at a time, so memory needs no ordering.
inline void __threadfence() {
}

template <typename T> T __ldcg(const T *address) {
    return *address;
}

inline unsigned atomicInc(unsigned *counter, unsigned most) {
    const unsigned old = *counter;
    *counter = old >= most ? 0 : old + 1;
    return old;
}

// The inline PTX of instructions.cuh, where machine.hpp does not declare it as it is.

inline void prefetch(const void *) {
}

inline void multiply_fragments(float4 &sums, uint4 a, uint2 b) {
    multiply_in_warp(&sums.x, &a.x, &b.x);
}

inline uint4 load_fragments(const uint4 *row, bool is_transposed = false) {
    uint4 words;
    load_in_warp(&words.x, row, is_transposed);
    return words;
}

inline uint4 load_transposed_fragments(const uint4 *row) {
    return load_fragments(row, true);
}

// What follows lets Python read a kernel's parameters, and the machine call it.

extern "C" char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

// NumPy's name for what a parameter must be given.
template <typename T> constexpr char TYPE_CODE = __is_class(T) ? 'V' : '?';
template <typename T> constexpr char TYPE_CODE<T *> = 'L';
template <> constexpr char TYPE_CODE<int> = 'i';
template <> constexpr char TYPE_CODE<float> = 'f';

template <auto kernel> struct Caller;

template <typename... Parameters, void (*kernel)(Parameters...)> struct Caller<kernel> {
    static constexpr char types[] = {TYPE_CODE<Parameters>..., 0};
    static constexpr int sizes[] = {sizeof(Parameters)...};

    static constexpr int offset_of(int index) {
        return index ? offset_of(index - 1) + (sizes[index - 1] + 7) / 8 * 8 : 0;
    }

    template <int index> struct Offset {
        static constexpr int BYTES = offset_of(index);
    };

    template <int... indices> __attribute__((no_sanitize("thread"))) static void call(char *slots) {
        if constexpr (sizeof...(indices) < sizeof...(Parameters)) {
            call<indices..., sizeof...(indices)>(slots);
        } else {
            kernel(*reinterpret_cast<Parameters *>(slots + Offset<indices>::BYTES)...);
        }
    }
};

#define DESCRIBE(kernel, max_threads, ...)                                                         \
    extern "C" const Kernel about_##kernel = {Caller<kernel>::call<>, Caller<kernel>::types,       \
                                              Caller<kernel>::sizes,  max_threads,                 \
                                              __start_shared_memory,  __stop_shared_memory};
