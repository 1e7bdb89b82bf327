/* A parallel loop on torch's own threads.
 *
 * `#pragma omp` would bring in the compiler's OpenMP runtime, and with clang that is a second pool
 * of threads, which fights torch's for the cores. So the loader sets `start_threads` to the
 * GOMP_parallel that torch uses.
 */
#pragma once
#include <stdatomic.h>

void (*start_threads)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

/* `thread` only picks scratch memory: no result may depend on it, or runs would not repeat. */
typedef void Task(const void *context, long index, long thread);

typedef struct {
    Task *task;
    const void *context;
    long count;
    atomic_long next_index, next_thread;
} Loop;

static void take_tasks(void *argument) {
    Loop *loop = argument;
    long thread = loop->next_thread++;
    for (long index; (index = loop->next_index++) < loop->count;)
        loop->task(loop->context, index, thread);
}

static void parallel_for(long threads, long count, Task *task, const void *context) {
    Loop loop = {task, context, count, 0, 0};
    if (threads > 1 && count > 1) start_threads(take_tasks, &loop, threads, 0);
    else take_tasks(&loop);
}
