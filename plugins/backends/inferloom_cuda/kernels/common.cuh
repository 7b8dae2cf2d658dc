// What all kernels share. Nothing comes from the toolkit's headers.
//
// A matrix of activations is passed as a pointer and a stride, both multiples of 16 bytes.
// A struct that is passed by value has its members in the order in which Python lists them.
// Rows and tokens are only ever counted along the grid's x, since y and z stop at 65,535.

typedef signed char int8;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef long long int64;

// Takes the most threads in a block and, optionally, the blocks that a multiprocessor should hold.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
[[maybe_unused]] constexpr uint32 ALL_LANES = 0xffffffff;

// A sequence's lists of pages. Those of its state are the one to read and the one to write.
enum Table { FULL_PAGES, WINDOW_PAGES, SOURCE_PAGES, STATE_PAGES, TABLE_COUNT };

// One row of a step, laid out as in _inputs.py.
struct Row {
    uint8 *const *tables[TABLE_COUNT];
    int token;
    int position;
    int segment;
    int source_length;
    int rows_before; // of the same sequence, in this step
    int rows_after;
};

#ifdef __CUDACC__
DEVICE float half_to_float(uint16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE uint16 float_to_half(float value) {
    uint16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

DEVICE uint32 two_halves(float low, float high) {
    return float_to_half(low) | uint32(float_to_half(high)) << 16;
}

// The seven bits of an E4M3 float below its sign. Moved into a float16 they mean 256 times less.
DEVICE float e4m3_magnitude(uint32 code) {
    return half_to_float(uint16((code & 127) << 7)) * 256;
}

DEVICE float minus_infinity() {
    return __uint_as_float(0xff800000);
}

// `address` must be aligned for a T.
template <typename T> DEVICE T load(const void *address) {
    return *static_cast<const T *>(address);
}

template <typename T> DEVICE T *row_of(T *matrix, int stride, int row) {
    return matrix + int64(row) * stride;
}

// A matrix of activations as a member of a struct. It may be absent.
struct View {
    float *first;
    int stride;

    DEVICE float *row(int index) const {
        return row_of(first, stride, index);
    }
};

DEVICE int divide_up(int count, int size) {
    return (count + size - 1) / size;
}

struct Sum {
    template <typename T> DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Maximum {
    template <typename T> DEVICE T operator()(T a, T b) const {
        return max(a, b);
    }
};

struct Minimum {
    template <typename T> DEVICE T operator()(T a, T b) const {
        return min(a, b);
    }
};

// Reduces each run of LANES lanes, and gives all of them the result.
template <typename Combine, int LANES = WARP, typename T> DEVICE T warp_reduce(T value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = Combine()(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Gives every thread of the block the result. `shared` has a place for each warp.
template <typename Combine, typename T> DEVICE T block_reduce(T value, T neutral, T *shared) {
    const int lane = threadIdx.x % WARP;
    value = warp_reduce<Combine>(value);
    if (lane == 0) {
        shared[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    value = lane < blockDim.x / WARP ? shared[lane] : neutral;
    __syncthreads();
    return warp_reduce<Combine>(value);
}

// In an element-wise kernel each row gets as many whole blocks as it takes to cover it.
struct Element {
    int row;
    int column;
};

DEVICE Element element_of_thread(int width) {
    const int blocks_per_row = divide_up(width, blockDim.x);
    return {int(blockIdx.x / blocks_per_row),
            int(blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x)};
}
