// Threads and memory for the kernels.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

namespace asp {

// The type of GOMP_parallel, which runs a function on a *team*, OpenMP's word for a set of threads.
// asp calls the GOMP_parallel of the OpenMP runtime that torch loaded, and so shares torch's
// threads whichever compiler built asp. With a thread pool of asp's own, the idle threads of one
// pool would spin and take cores from the other pool.
using TeamLauncher = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
// Until this is called, `run_tasks` below runs all its tasks on the calling thread.
void set_team_launcher(TeamLauncher launcher);

// Calls `run(context, task)` for every task from 0 up to `tasks`, on at most `threads` threads.
void run_tasks(int64_t tasks, int64_t threads, void (*run)(const void*, int64_t),
               const void* context);

// Calls `task(index)` for every index from 0 up to `tasks`. A free thread takes the next index.
template <class Task>
void parallel_for(int64_t tasks, int64_t threads, const Task& task) {
  run_tasks(
      tasks, threads,
      [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); },
      &task);
}

extern const bool has_large_l1;  // True if the L1 data cache holds at least 48 KiB.

// Asks Linux to back memory that is about to be written with huge pages, which cause far fewer page
// faults and TLB misses. It does nothing on other systems.
void advise_huge_pages(void* data, size_t bytes);

// Returns memory aligned to a cache line, or null if memory ran out. Release it with `free`.
void* allocate(size_t bytes);

// An uninitialized array that frees itself. `data` is null if the allocation failed.
template <class Element>
struct Memory {
  Element* const data;
  explicit Memory(int64_t count) : data(static_cast<Element*>(allocate(count * sizeof(Element)))) {}
  Memory(const Memory&) = delete;
  ~Memory() { free(data); }
};

// Returns this thread's reusable, page-aligned buffer, or null if memory ran out. The next call of
// `scratch` on the same thread may invalidate the buffer.
void* scratch(size_t bytes);

}  // namespace asp
