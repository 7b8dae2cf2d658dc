/* A thread pool for loops whose tasks are independent. */
#pragma once

typedef struct ThreadPool ThreadPool;
typedef void (*Task)(void *context, int index, int thread);

/* `threads` counts the caller, which is thread 0. Returns NULL if they cannot be started. */
ThreadPool *thread_pool_new(int threads);
void thread_pool_free(ThreadPool *pool);

/* Runs tasks 0 up to `count`, and returns when all have finished. */
void thread_pool_run(ThreadPool *pool, Task task, void *context, int count);

/* Until this is called with NULL, adds the time of every loop of several tasks to that sum. */
void thread_pool_time(ThreadPool *pool, double *shared_seconds);

/* Sends the workers to sleep until the next loop, so that they leave their cores to others. */
void thread_pool_pause(ThreadPool *pool);
