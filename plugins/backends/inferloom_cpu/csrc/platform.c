#include "platform.h"

#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#endif

struct Thread {
#ifdef _WIN32
    HANDLE handle;
#else
    pthread_t handle;
#endif
    void (*main)(void *);
    void *argument;
};

#ifdef _WIN32

struct Monitor {
    SRWLOCK lock;
    CONDITION_VARIABLE condition;
};

static void *map_memory(size_t size) {
    return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

static void unmap_memory(void *data, size_t size) {
    (void)size;
    VirtualFree(data, 0, MEM_RELEASE);
}

double clock_seconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

long process_id(void) {
    return (long)GetCurrentProcessId();
}

static DWORD WINAPI enter_thread(void *opaque) {
    Thread *thread = opaque;
    thread->main(thread->argument);
    return 0;
}

static bool launch(Thread *thread) {
    thread->handle = CreateThread(NULL, 0, enter_thread, thread, 0, NULL);
    return thread->handle != NULL;
}

void thread_join(Thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    free(thread);
}

void thread_yield(void) {
    SwitchToThread();
}

void spin_pause(void) {
    YieldProcessor();
}

Monitor *monitor_new(void) {
    return calloc(1, sizeof(Monitor));
}

void monitor_free(Monitor *monitor) {
    free(monitor);
}

void monitor_lock(Monitor *monitor) {
    AcquireSRWLockExclusive(&monitor->lock);
}

void monitor_unlock(Monitor *monitor) {
    ReleaseSRWLockExclusive(&monitor->lock);
}

void monitor_wait(Monitor *monitor) {
    SleepConditionVariableSRW(&monitor->condition, &monitor->lock, INFINITE, 0);
}

void monitor_wake_all(Monitor *monitor) {
    WakeAllConditionVariable(&monitor->condition);
}

#else

struct Monitor {
    pthread_mutex_t lock;
    pthread_cond_t condition;
};

#ifdef __SANITIZE_ADDRESS__

/* AddressSanitizer sees overruns only in memory that comes from the allocator. */
static void *map_memory(size_t size) {
    void *data = NULL;
    return posix_memalign(&data, 4096, size) ? NULL : memset(data, 0, size);
}

static void unmap_memory(void *data, size_t size) {
    free(data);
}

#else

static void *map_memory(size_t size) {
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
#ifdef MADV_HUGEPAGE
    madvise(data, size, MADV_HUGEPAGE);
#endif
    return data;
}

static void unmap_memory(void *data, size_t size) {
    munmap(data, size);
}

#endif

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

long process_id(void) {
    return (long)getpid();
}

static void *enter_thread(void *opaque) {
    Thread *thread = opaque;
    thread->main(thread->argument);
    return NULL;
}

static bool launch(Thread *thread) {
    return pthread_create(&thread->handle, NULL, enter_thread, thread) == 0;
}

void thread_join(Thread *thread) {
    pthread_join(thread->handle, NULL);
    free(thread);
}

void thread_yield(void) {
    sched_yield();
}

void spin_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

Monitor *monitor_new(void) {
    Monitor *monitor = malloc(sizeof(Monitor));
    if (monitor) {
        pthread_mutex_init(&monitor->lock, NULL);
        pthread_cond_init(&monitor->condition, NULL);
    }
    return monitor;
}

void monitor_free(Monitor *monitor) {
    pthread_cond_destroy(&monitor->condition);
    pthread_mutex_destroy(&monitor->lock);
    free(monitor);
}

void monitor_lock(Monitor *monitor) {
    pthread_mutex_lock(&monitor->lock);
}

void monitor_unlock(Monitor *monitor) {
    pthread_mutex_unlock(&monitor->lock);
}

void monitor_wait(Monitor *monitor) {
    pthread_cond_wait(&monitor->condition, &monitor->lock);
}

void monitor_wake_all(Monitor *monitor) {
    pthread_cond_broadcast(&monitor->condition);
}

#endif

void read_ahead(const uint8_t *data, size_t size) {
#ifdef __linux__
    /* Linux reads no more for one call than the disk's read-ahead, whose default is this. */
    enum { CALL_BYTES = 128 << 10 };
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), end = (uintptr_t)data + size;
    unsigned char state; /* of a page in the middle, since those at the ends may be a neighbour's */
    if (mincore((void *)((end - size / 2) / page * page), 1, &state) == 0 && state & 1)
        return;
    for (uintptr_t at = (uintptr_t)data / page * page; at < end; at += CALL_BYTES)
        madvise((void *)at, MIN(CALL_BYTES, end - at), MADV_WILLNEED);
#endif
}

Thread *thread_start(void (*main)(void *), void *argument) {
    Thread *thread = malloc(sizeof(Thread));
    if (!thread)
        return NULL;
    *thread = (Thread){.main = main, .argument = argument};
    if (launch(thread))
        return thread;
    free(thread);
    return NULL;
}

bool region_reserve(Region *region, size_t size) {
    if (region->data && size <= region->size)
        return true;
    region_free(region);
    size = MAX(size, 1);
    region->data = map_memory(size);
    region->size = region->data ? size : 0;
    return region->data != NULL;
}

void region_free(Region *region) {
    if (region->data)
        unmap_memory(region->data, region->size);
    *region = (Region){0};
}
