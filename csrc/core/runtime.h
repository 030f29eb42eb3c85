// Threads and scratch memory.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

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

extern const bool has_large_l1;  // 48 KiB of data or more

// Asks for huge pages under memory that is about to be filled: they fault and miss the
// TLB far less often. It is only advice, and only to Linux.
void advise_huge_pages(void* data, size_t bytes);

// Aligned to a cache line, and on huge pages where it spans some. Null if memory ran out.
void* allocate(size_t bytes);

template <class Element>
struct Memory {
  Element* const data;
  explicit Memory(int64_t count) : data(static_cast<Element*>(allocate(count * sizeof(Element)))) {}
  Memory(const Memory&) = delete;
  ~Memory() { free(data); }
};

// This thread's reusable buffer, aligned to a page, or null if memory ran out.
void* scratch(size_t bytes);

}  // namespace asp
