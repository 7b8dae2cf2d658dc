/* Work stealing: each thread gets a range of tasks, and takes others' when its own are done. The
   caller waits until all tasks are done, not until all threads arrive, so a thread that is asleep
   or descheduled delays nothing unless it is in the middle of a task. */
#include "thread_pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "platform.h"

/* Workers stay awake over the gap between two decode steps, but yield their core meanwhile. */
#define YIELD_AFTER_SECONDS 50e-6
#define SLEEP_AFTER_SECONDS 1e-3

/* Against false sharing. Two cache lines, since processors fetch them in pairs. */
#define OWN_LINE _Alignas(2 * CACHE_LINE)

typedef struct {
    OWN_LINE _Atomic uint64_t range; /* the next task in the low half, the end in the high half */
    Task task;                       /* valid while a task claimed from `range` is unfinished */
    void *context;
    OWN_LINE _Atomic uint64_t finished; /* tasks that this thread has ever run */
    ThreadPool *pool;
    Thread *thread;
} Worker;

struct ThreadPool {
    Region memory;
    Worker *workers;
    int count;
    long process;
    Monitor *monitor;
    atomic_int sleepers;
    atomic_bool stopping, paused;
    OWN_LINE uint64_t issued;
    double *shared_seconds;
};

typedef struct {
    unsigned spins;
    double since;
} Wait;

/* Spins once. Returns the seconds waited so far, or 0 where it did not read the clock. */
static double keep_waiting(Wait *wait) {
    spin_pause();
    if (++wait->spins % 64)
        return 0;
    double now = clock_seconds();
    if (wait->since == 0)
        wait->since = now;
    if (now - wait->since > YIELD_AFTER_SECONDS)
        thread_yield();
    return now - wait->since;
}

static bool has_tasks(uint64_t range) {
    return (uint32_t)range < (uint32_t)(range >> 32);
}

/* Thieves take from the back, so that the owner keeps reading memory in order. */
static int claim(Worker *owner, bool steal) {
    uint64_t range = atomic_load(&owner->range);
    while (has_tasks(range)) {
        uint64_t rest = steal ? range - ((uint64_t)1 << 32) : range + 1;
        if (atomic_compare_exchange_weak(&owner->range, &range, rest))
            return (int)(uint32_t)(steal ? rest >> 32 : range);
    }
    return -1;
}

static void run_tasks(ThreadPool *pool, int thread) {
    Worker *self = &pool->workers[thread];
    uint64_t finished = atomic_load_explicit(&self->finished, memory_order_relaxed);
    for (int distance = 0; distance < pool->count; distance++) {
        Worker *owner = &pool->workers[(thread + distance) % pool->count];
        for (int index; (index = claim(owner, distance > 0)) >= 0;) {
            owner->task(owner->context, index, thread);
            atomic_store_explicit(&self->finished, ++finished, memory_order_release);
        }
    }
}

static bool should_wake(Worker *worker) {
    return has_tasks(atomic_load(&worker->range)) || atomic_load(&worker->pool->stopping);
}

static void sleep_until_woken(Worker *worker) {
    ThreadPool *pool = worker->pool;
    monitor_lock(pool->monitor);
    atomic_fetch_add(&pool->sleepers, 1);
    if (!should_wake(worker))
        monitor_wait(pool->monitor);
    monitor_unlock(pool->monitor);
}

static void wake_sleepers(ThreadPool *pool) {
    monitor_lock(pool->monitor);
    atomic_store(&pool->sleepers, 0);
    monitor_wake_all(pool->monitor);
    monitor_unlock(pool->monitor);
}

static void worker_main(void *opaque) {
    Worker *worker = opaque;
    ThreadPool *pool = worker->pool;
    while (!atomic_load(&pool->stopping)) {
        for (Wait wait = {0}; !should_wake(worker);) {
            if (keep_waiting(&wait) > SLEEP_AFTER_SECONDS || atomic_load(&pool->paused)) {
                sleep_until_woken(worker);
                wait = (Wait){0};
            }
        }
        run_tasks(pool, (int)(worker - pool->workers));
    }
}

static uint64_t count_finished(ThreadPool *pool) {
    uint64_t finished = 0;
    for (int i = 0; i < pool->count; i++)
        finished += atomic_load_explicit(&pool->workers[i].finished, memory_order_acquire);
    return finished;
}

static void run_loop(ThreadPool *pool, Task task, void *context, int count) {
    int active = MIN(pool->count, count);
    if (active <= 1) {
        for (int index = 0; index < count; index++)
            task(context, index, 0);
        return;
    }
    if (atomic_load(&pool->paused))
        atomic_store(&pool->paused, false);
    for (int i = active - 1; i >= 0; i--) {
        Worker *worker = &pool->workers[i];
        uint64_t first = (uint64_t)count * i / active, end = (uint64_t)count * (i + 1) / active;
        worker->task = task;
        worker->context = context;
        atomic_store_explicit(&worker->range, end << 32 | first, memory_order_release);
    }
    /* A worker that is just falling asleep may miss this wake-up. Its tasks are then stolen. */
    if (atomic_load(&pool->sleepers))
        wake_sleepers(pool);
    pool->issued += (uint64_t)count;
    run_tasks(pool, 0);
    for (Wait wait = {0}; count_finished(pool) != pool->issued;)
        keep_waiting(&wait);
}

void thread_pool_run(ThreadPool *pool, Task task, void *context, int count) {
    const bool is_timed = pool->shared_seconds && count > 1;
    const double began = is_timed ? clock_seconds() : 0;
    run_loop(pool, task, context, count);
    if (is_timed)
        *pool->shared_seconds += clock_seconds() - began;
}

void thread_pool_time(ThreadPool *pool, double *shared_seconds) {
    pool->shared_seconds = shared_seconds;
}

void thread_pool_pause(ThreadPool *pool) {
    atomic_store(&pool->paused, true);
}

ThreadPool *thread_pool_new(int threads) {
    Region memory = {0};
    if (!region_reserve(&memory, sizeof(ThreadPool) + (size_t)threads * sizeof(Worker)))
        return NULL;
    ThreadPool *pool = (ThreadPool *)memory.data;
    pool->memory = memory;
    pool->workers = (Worker *)(pool + 1);
    pool->count = threads;
    pool->process = process_id();
    bool started = (pool->monitor = monitor_new()) != NULL;
    for (int i = 1; i < threads && started; i++) {
        Worker *worker = &pool->workers[i];
        worker->pool = pool;
        started = (worker->thread = thread_start(worker_main, worker)) != NULL;
    }
    if (started)
        return pool;
    thread_pool_free(pool);
    return NULL;
}

void thread_pool_free(ThreadPool *pool) {
    /* A forked child has none of the threads, and may have the lock in any state. */
    if (pool->monitor && pool->process == process_id()) {
        atomic_store(&pool->stopping, true);
        wake_sleepers(pool);
        for (int i = 1; i < pool->count && pool->workers[i].thread; i++)
            thread_join(pool->workers[i].thread);
        monitor_free(pool->monitor);
    }
    Region memory = pool->memory;
    region_free(&memory);
}
