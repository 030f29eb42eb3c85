// Threads and scratch memory.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace asp {

// GOMP_parallel of the OpenMP runtime that torch loaded. Borrowing it shares torch's thread
// pool whichever compiler built this file; a second pool would spin against the first.
using TeamLauncher = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
void set_team_launcher(TeamLauncher launcher);

void run_tasks(int64_t tasks, int64_t threads, void (*run)(const void*, int64_t),
               const void* context);

template <class Task>
void parallel_for(int64_t tasks, int64_t threads, const Task& task) {
  run_tasks(
      tasks, threads,
      [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); },
      &task);
}

// Asks for huge pages under memory that is about to be filled: they fault and miss the
// TLB far less often. It is only advice, and only to Linux.
void advise_huge_pages(void* data, size_t bytes);

// This thread's reusable buffer, aligned to a page, or null if memory ran out.
void* scratch(size_t bytes);

}  // namespace asp
