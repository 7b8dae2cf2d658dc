/* What differs between compilers and operating systems. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) || defined(_M_X64)
#define ARCH_X86 1
#if __clang_major__ >= 13 || __GNUC__ >= 11 || _MSC_VER >= 1930
#define ARCH_AVXVNNI 1
#endif
#elif defined(__aarch64__) &&                                                                      \
    (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)
#define ARCH_NEON 1
#if defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 10
#define ARCH_I8MM 1
#endif
#endif

/* Kernels are specialised by inlining one body with constant arguments and unrolling its loops.
   NO_UNROLL is for builds in which that would take minutes to compile. */
#if defined(NO_UNROLL) || !(defined(__GNUC__) || defined(__clang__))
#define UNROLL
#define ROLLED
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")
#endif

#if defined(__GNUC__) || defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
/* Hides how a pointer came about. Else gcc keeps each of its offsets in a register, and spills. */
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))
#define PREFETCH(address) __builtin_prefetch((const void *)(address))
#define PREFETCH_TO_L2(address) __builtin_prefetch((const void *)(address), 0, 2)
#else
#include <intrin.h>
#define INLINE static __forceinline
#define NOINLINE static __declspec(noinline)
#define OPAQUE(pointer)
#define PREFETCH_TO_L2 PREFETCH
#ifdef ARCH_X86
#define PREFETCH(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#else
#define PREFETCH(address) __prefetch((const void *)(address))
#endif
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))

enum { CACHE_LINE = 64 };

/* Zeroed, page-aligned memory that costs nothing until it is touched. */
typedef struct {
    uint8_t *data;
    size_t size;
} Region;

/* Makes the region at least `size` bytes long. Growing discards what it held. */
bool region_reserve(Region *region, size_t size);
void region_free(Region *region);

/* If this part of a mapped file is not in memory, starts reading all of it without waiting. */
void read_ahead(const uint8_t *data, size_t size);

double clock_seconds(void);
long process_id(void);

typedef struct Thread Thread;
Thread *thread_start(void (*main)(void *), void *argument);
void thread_join(Thread *thread);
void thread_yield(void);
void spin_pause(void);

/* A lock with a condition to sleep on. */
typedef struct Monitor Monitor;
Monitor *monitor_new(void);
void monitor_free(Monitor *monitor);
void monitor_lock(Monitor *monitor);
void monitor_unlock(Monitor *monitor);
void monitor_wait(Monitor *monitor);
void monitor_wake_all(Monitor *monitor);
