// Runs CUDA blocks on the host, one at a time, with a fiber for each thread.
//
// Kernels are compiled with GCC's sanitizer hooks, which land here instead of in its libraries. So
// every access is checked: for bounds, for alignment, and in shared memory for races and for reads
// of what nobody wrote. These would be faults on a GPU, but mostly go unnoticed on a CPU.

#include "machine.hpp"
#include "tensor_cores.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <sys/mman.h>
#include <ucontext.h>
#include <utility>
#include <vector>

namespace {

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = (32 << 10) + 64; // the odd line spreads stacks over the cache
constexpr size_t SHARED_BYTES = 48 << 10;
constexpr size_t HEAP_BYTES = size_t(16) << 30;
constexpr size_t GRANULE = 256; // the alignment that cudaMalloc promises

enum State { RUNNABLE, AT_WARP_INSTRUCTION, AT_BARRIER, FINISHED };

// It is given the operands of all 32 lanes.
typedef void (*WarpInstruction)(void *const *lanes);

// For GCC's own setjmp, which is several times as fast as the C library's. Other fibers run within
// a function that switches, so the compiler must conclude nothing from its body.
typedef void *Place[5];
#define SWITCHES __attribute__((noipa))

[[noreturn]] SWITCHES void jump_to(Place place) {
    __builtin_longjmp(place, 1);
}

struct Thread {
    Place place;
    State state;
    int barrier_line;
    WarpInstruction instruction;
    std::vector<std::pair<void *, const void *>> copies;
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

// While `is_counting`, a sector counts once for each block that reads it, as a GPU's L2 serves it.
constexpr size_t SECTOR = 32;
uint32_t *const last_readers = static_cast<uint32_t *>(reserve(HEAP_BYTES / SECTOR * 4));
uint32_t *const sectors_read = static_cast<uint32_t *>(reserve(HEAP_BYTES / GRANULE * 4));
uint32_t blocks_run;
bool is_counting;

Thread threads[MAX_THREADS];
void *operands[MAX_THREADS];
int started_threads, current;
Place scheduler, launcher;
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
    jump_to(launcher);
}

SWITCHES void yield(State state) {
    threads[current].state = state;
    if (!__builtin_setjmp(threads[current].place)) {
        jump_to(scheduler);
    }
}

void thread_main() {
    for (;;) {
        yield(FINISHED);
        threads[current].copies.clear();
        kernel->call(arguments);
    }
}

// A fiber is entered once through ucontext; later switches avoid its system calls.
SWITCHES void start(int thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&context, thread_main, 0);
    current = thread;
    if (!__builtin_setjmp(scheduler)) {
        setcontext(&context);
    }
}

SWITCHES void resume(int thread) {
    current = thread;
    if (!__builtin_setjmp(scheduler)) {
        jump_to(threads[thread].place);
    }
}

// Runs a warp as far ahead of the others as it can go.
void run_warp(int first) {
    Thread *lanes = threads + first;
    for (;;) {
        for (int lane = 0; lane < WARP; lane++) {
            resume(first + lane);
        }
        const auto waits = [](const Thread &lane) { return lane.state == AT_WARP_INSTRUCTION; };
        if (std::none_of(lanes, lanes + WARP, waits)) {
            return;
        }
        for (const Thread *lane = lanes; lane < lanes + WARP; lane++) {
            if (!waits(*lane) || lane->instruction != lanes->instruction) {
                fail("only part of a warp reached an instruction for the whole of it");
            }
        }
        lanes->instruction(operands + first);
    }
}

void run_in_warp(WarpInstruction instruction, void *own_operands) {
    threads[current].instruction = instruction;
    operands[current] = own_operands;
    yield(AT_WARP_INSTRUCTION);
}

struct ShuffleOperands {
    unsigned offered, received;
    int distance;
};

void exchange(void *const *lanes) {
    for (int lane = 0; lane < WARP; lane++) {
        ShuffleOperands &own = *static_cast<ShuffleOperands *>(lanes[lane]);
        own.received = static_cast<ShuffleOperands *>(lanes[lane ^ own.distance])->offered;
    }
}

void run_block() {
    first_epoch_of_block = epoch + 1;
    blocks_run++;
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
    } else if (is_counting && !is_write) {
        const size_t sector = (address - heap) / SECTOR;
        sectors_read[sector * SECTOR / GRANULE] +=
            std::exchange(last_readers[sector], blocks_run) != blocks_run;
    }
}

void check_shared_vector(const void *address, bool is_write) {
    const char *bytes = static_cast<const char *>(address);
    if (bytes < kernel->shared_start || bytes + 16 > kernel->shared_stop || uintptr_t(bytes) % 16) {
        fail("an instruction needs an aligned address in shared memory");
    }
    check_access(bytes, 16, is_write);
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
    ShuffleOperands own = {value, 0, distance};
    run_in_warp(exchange, &own);
    return own.received;
}

void multiply_in_warp(float *sums, const unsigned *a, const unsigned *b) {
    MultiplyOperands own;
    memcpy(own.a, a, sizeof own.a);
    memcpy(own.b, b, sizeof own.b);
    memcpy(own.c, sums, sizeof own.c);
    run_in_warp(mma_m16n8k16, &own);
    memcpy(sums, own.c, sizeof own.c);
}

void load_in_warp(unsigned *words, const void *row, bool is_transposed) {
    check_shared_vector(row, false);
    LoadOperands own = {static_cast<const unsigned short *>(row)};
    run_in_warp(is_transposed ? ldmatrix_x4<true> : ldmatrix_x4<false>, &own);
    memcpy(words, own.registers, sizeof own.registers);
}

// The destination holds NaN until the wait, which counts as a write too.
void start_copy(void *shared, const void *global) {
    if (uintptr_t(global) % 16) {
        fail("misaligned access");
    }
    check_access(static_cast<const char *>(global), 16, false);
    check_shared_vector(shared, true);
    memset(shared, 0xff, 16);
    threads[current].copies.emplace_back(shared, global);
}

void wait_for_copies() {
    for (const auto &[shared, global] : threads[current].copies) {
        check_shared_vector(shared, true);
        memcpy(shared, global, 16);
    }
    threads[current].copies.clear();
}

unsigned multiply_add_halves(unsigned a, unsigned b, unsigned c) {
    const auto one = [&](int shift) -> unsigned {
        return float_to_half(half_to_float(a >> shift) * half_to_float(b >> shift) +
                             half_to_float(c >> shift));
    };
    return one(0) | one(16) << 16;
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
    if (__builtin_setjmp(launcher)) {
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

void count_reads(bool is_on) {
    is_counting = is_on;
}

// Of a whole allocation, since the last call.
size_t take_bytes_read(const char *address, size_t size) {
    size_t sectors = 0;
    for (size_t done = 0; done < size; done += GRANULE) {
        sectors += std::exchange(sectors_read[(address - heap + done) / GRANULE], 0);
    }
    return sectors * SECTOR;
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
