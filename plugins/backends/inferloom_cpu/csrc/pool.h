/* A thread pool for loops whose tasks are independent. */
#pragma once

typedef struct Pool Pool;
typedef void (*Task)(void *context, int index, int thread);

/* `threads` counts the caller, which is thread 0. Returns NULL if they cannot be started. */
Pool *pool_new(int threads);
void pool_free(Pool *pool);

/* Runs tasks 0 up to `count`, and returns when all have finished. */
void pool_run(Pool *pool, Task task, void *context, int count);
