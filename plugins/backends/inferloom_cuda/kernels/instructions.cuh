// Inline PTX. Lane `4g + t` of a warp is thread `t` of group `g`, as in NVIDIA's manual.

#include "common.cuh"

#ifdef __CUDACC__
// Two float16 to a word.
DEVICE uint32 multiply_add_halves(uint32 a, uint32 b, uint32 c) {
    uint32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Adds the product of a 16x16 and a 16x8 matrix of float16 to 16x8 sums. A lane has:
//   a: columns 2t and 2t + 1 of row g and of row g + 8, and then the same 8 columns on
//   b: rows 2t and 2t + 1 of column g, and then the same 8 rows on
//   sums: columns 2t and 2t + 1 of row g and of row g + 8
DEVICE void multiply_fragments(float4 &sums, uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
                 : "r"(a.x), "r"(a.y), "r"(b.x));
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
                 : "r"(a.z), "r"(a.w), "r"(b.y));
#endif
}

DEVICE uint32 shared_address(const void *pointer) {
    return uint32(__cvta_generic_to_shared(pointer));
}

// Loads four 8x8 matrices of float16 from shared memory. Lane `8i + r` points to row `r` of matrix
// `i`. Of each, a lane gets columns 2t and 2t + 1 of row g.
DEVICE uint4 load_fragments(const uint4 *row) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(shared_address(row))
                 : "memory");
    return words;
}

// The same, but a lane gets rows 2t and 2t + 1 of column g.
DEVICE uint4 load_transposed_fragments(const uint4 *row) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(shared_address(row))
                 : "memory");
    return words;
}

// The copy is done once this thread has called `wait_for_copies`.
DEVICE void start_copy(uint4 *shared, const void *global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global))
                 : "memory");
#else
    *shared = load<uint4>(global);
#endif
}

DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

DEVICE void prefetch(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(global)));
}
#endif
