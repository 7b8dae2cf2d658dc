// Lets the last of several blocks join their partial results, which saves a launch.

#include "common.cuh"

// The whole block calls it, after writing its own part. The last leaves `counter` at zero again,
// and must read the parts with `__ldcg`, since its L1 cache does not see other blocks' writes.
static DEVICE bool is_last_to_arrive(uint32 *counter, int count) {
    __shared__ int is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicInc(counter, count - 1) == count - 1;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}
