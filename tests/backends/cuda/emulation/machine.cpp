// Runs CUDA blocks on the host, one at a time, with a fiber for each thread.
//
// Kernels are compiled with GCC's sanitizer hooks, which land here instead of in its libraries. So
// every access is checked: for bounds, for alignment, and in shared memory for races and for reads
// of what nobody wrote. These would be faults on a GPU, but mostly go unnoticed on a CPU.

#include "machine.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace {

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = (32 << 10) + 64; // the odd line spreads stacks over the cache
constexpr size_t SHARED_BYTES = 48 << 10;
constexpr size_t HEAP_BYTES = size_t(16) << 30;
constexpr size_t GRANULE = 256; // the alignment that cudaMalloc promises

enum State { RUNNABLE, AT_SHUFFLE, AT_BARRIER, FINISHED };

struct Thread {
    jmp_buf place;
    State state;
    int barrier_line;
    unsigned offered, received;
    int distance;
};

// The last accesses to a word of shared memory. An epoch is the time between two barriers.
struct History {
    uint64_t written_in, read_in;
    int writer, reader;
};
constexpr int SEVERAL_THREADS = -1;

void *reserve(size_t size) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

char *const stacks = static_cast<char *>(reserve(MAX_THREADS * STACK_BYTES));
char *const heap = static_cast<char *>(reserve(HEAP_BYTES));
uint16_t *const owned_bytes = static_cast<uint16_t *>(reserve(HEAP_BYTES / GRANULE * 2));
size_t heap_used;

Thread threads[MAX_THREADS];
int started_threads, current;
jmp_buf scheduler, launcher;
History histories[SHARED_BYTES / 4];
uint64_t epoch, first_epoch_of_block;
const Kernel *kernel;
char *arguments;
const char *failure;
Index block, grid;
unsigned thread_count;

[[noreturn]] void fail(const char *reason) {
    failure = reason;
    started_threads = 0; // some are in the middle of the kernel
    _longjmp(launcher, 1);
}

void yield(State state) {
    threads[current].state = state;
    if (!_setjmp(threads[current].place)) {
        _longjmp(scheduler, 1);
    }
}

void thread_main() {
    for (;;) {
        yield(FINISHED);
        kernel->call(arguments);
    }
}

// A fiber is entered once through ucontext; later switches avoid its system calls.
void start(int thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&context, thread_main, 0);
    current = thread;
    if (!_setjmp(scheduler)) {
        setcontext(&context);
    }
}

void resume(int thread) {
    current = thread;
    if (!_setjmp(scheduler)) {
        _longjmp(threads[thread].place, 1);
    }
}

// Runs a warp as far ahead of the others as it can go.
void run_warp(int first) {
    Thread *lanes = threads + first;
    for (;;) {
        int shuffling = 0;
        for (int lane = 0; lane < WARP; lane++) {
            resume(first + lane);
            shuffling += lanes[lane].state == AT_SHUFFLE;
        }
        if (shuffling == 0) {
            return;
        }
        if (shuffling < WARP) {
            fail("only part of a warp reached a shuffle");
        }
        for (int lane = 0; lane < WARP; lane++) {
            lanes[lane].received = lanes[lane ^ lanes[lane].distance].offered;
        }
    }
}

void run_block() {
    first_epoch_of_block = epoch + 1;
    do {
        epoch++;
        for (unsigned first = 0; first < thread_count; first += WARP) {
            run_warp(first);
        }
        for (const Thread *thread = threads; thread < threads + thread_count; thread++) {
            if (thread->state != threads->state ||
                (thread->state == AT_BARRIER && thread->barrier_line != threads->barrier_line)) {
                fail("only part of a block reached a barrier");
            }
        }
    } while (threads->state == AT_BARRIER);
}

void check_shared(History &word, bool is_write) {
    if (word.written_in == epoch && word.writer != current) {
        fail("race in shared memory: another thread wrote since the last barrier");
    }
    if (is_write) {
        if (word.read_in == epoch && word.reader != current) {
            fail("race in shared memory: another thread read since the last barrier");
        }
        word.written_in = epoch;
        word.writer = current;
    } else {
        if (word.written_in < first_epoch_of_block) {
            fail("read of shared memory that the block has not written");
        }
        word.reader = word.read_in == epoch && word.reader != current ? SEVERAL_THREADS : current;
        word.read_in = epoch;
    }
}

bool is_owned(const char *address) {
    const size_t offset = address - heap;
    return offset < HEAP_BYTES && offset % GRANULE < owned_bytes[offset / GRANULE];
}

inline void check_access(const char *address, size_t size, bool is_write) {
    if (size_t(address - stacks) < MAX_THREADS * STACK_BYTES) {
        return;
    }
    if (address >= kernel->shared_start && address + size <= kernel->shared_stop) {
        const size_t offset = address - kernel->shared_start;
        for (size_t word = offset / 4; 4 * word < offset + size; word++) {
            check_shared(histories[word], is_write);
        }
    } else if (!is_owned(address) || !is_owned(address + size - 1)) {
        fail("access outside allocated memory");
    }
}

} // namespace

Index thread_index() {
    return {unsigned(current), 0, 0};
}

Index block_index() {
    return block;
}

Index block_size() {
    return {thread_count, 1, 1};
}

Index grid_size() {
    return grid;
}

void wait_at_barrier(int line) {
    threads[current].barrier_line = line;
    yield(AT_BARRIER);
}

unsigned shuffle(unsigned lanes, unsigned value, int distance) {
    if (lanes != 0xffffffff || distance >= WARP) {
        fail("only shuffles within a whole warp are emulated");
    }
    threads[current].offered = value;
    threads[current].distance = distance;
    yield(AT_SHUFFLE);
    return threads[current].received;
}

float half_to_float(unsigned short bits) {
    const unsigned rest = bits & 0x7fff;
    const float size = rest >= 0x7c00 ? __builtin_bit_cast(float, rest << 13 | 0x7f800000)
                       : rest < 0x400 ? rest * 0x1p-24f
                                      : __builtin_bit_cast(float, (rest << 13) + (112 << 23));
    return bits & 0x8000 ? -size : size;
}

unsigned short float_to_half(float value) {
    const unsigned sign = std::signbit(value) ? 0x8000 : 0;
    const float size = std::fabs(value);
    if (!(size < 65520)) {
        return sign | (std::isnan(size) ? 0x7e00 : 0x7c00);
    }
    if (size < 0x1p-14f) {
        return sign | unsigned(std::rint(size * 0x1p24f));
    }
    const unsigned bits = __builtin_bit_cast(unsigned, size) - (112 << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13; // ties go to even
}

extern "C" {

// Returns what went wrong, or null. Blocks run last to first, which no correct kernel minds.
const char *launch(const Kernel *launched, char *slots, unsigned x, unsigned y, unsigned z,
                   unsigned threads_per_block) {
    kernel = launched;
    arguments = slots;
    grid = {x, y, z};
    thread_count = threads_per_block;
    if (_setjmp(launcher)) {
        return failure;
    }
    while (started_threads < int(thread_count)) {
        start(started_threads++);
    }
    for (uint64_t index = uint64_t(x) * y * z; index-- > 0;) {
        block = {unsigned(index % x), unsigned(index / x % y), unsigned(index / x / y)};
        run_block();
    }
    return nullptr;
}

// Fresh memory is all NaN. No address is given out twice, so a stale one is always caught.
char *allocate(size_t size) {
    const size_t offset = heap_used;
    heap_used += (size / GRANULE + 2) * GRANULE;
    if (heap_used > HEAP_BYTES) {
        return nullptr;
    }
    for (size_t done = 0; done < size; done += GRANULE) {
        owned_bytes[(offset + done) / GRANULE] = std::min(GRANULE, size - done);
    }
    return static_cast<char *>(memset(heap + offset, 0xff, size));
}

void release(char *address, size_t size) {
    std::fill_n(owned_bytes + (address - heap) / GRANULE, size / GRANULE + 1, 0);
    constexpr uintptr_t PAGE = 64 << 10; // the largest that Linux uses
    const uintptr_t first = (uintptr_t(address) + PAGE - 1) / PAGE * PAGE;
    const uintptr_t last = (uintptr_t(address) + size) / PAGE * PAGE;
    if (first < last) {
        madvise(reinterpret_cast<void *>(first), last - first, MADV_DONTNEED);
    }
}

bool is_allocated(const char *address, size_t size) {
    for (size_t done = 0; done < size; done += GRANULE) {
        if (!is_owned(address + done)) {
            return false;
        }
    }
    return is_owned(address + size - 1);
}

#define ACCESS_HOOKS(size)                                                                         \
    void __tsan_read##size(const char *address) {                                                  \
        check_access(address, size, false);                                                        \
    }                                                                                              \
    void __tsan_write##size(const char *address) {                                                 \
        check_access(address, size, true);                                                         \
    }

ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void __tsan_read_range(const char *address, size_t size) {
    check_access(address, size, false);
}

void __tsan_write_range(const char *address, size_t size) {
    check_access(address, size, true);
}

void __tsan_init() {
}

void __ubsan_handle_type_mismatch_v1_abort(void *, void *) {
    fail("misaligned access");
}

void __ubsan_handle_out_of_bounds_abort(void *, void *) {
    fail("index outside an array");
}

} // extern "C"
