// Threads and memory for the kernels. core/runtime.h documents the public functions.
#include "core/runtime.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

namespace asp {
namespace {

// GOMP_parallel from torch's OpenMP runtime, which runs a function on a team (a set) of threads.
// While it is null, all tasks run on the calling thread.
TeamLauncher team_launcher = nullptr;

// The tasks of one `run_tasks` call. Each thread takes the task with index `next` until none is
// left.
struct Queue {
  std::atomic<int64_t> next;
  int64_t tasks;
  void (*run)(const void*, int64_t);
  const void* context;
};

void run_queued_tasks(void* shared) {
  Queue& queue = *static_cast<Queue*>(shared);
  for (int64_t task; (task = queue.next.fetch_add(1, std::memory_order_relaxed)) < queue.tasks;) {
    queue.run(queue.context, task);
  }
}

// The memory that `scratch` keeps for one thread.
struct Buffer {
  void* data = nullptr;
  size_t bytes = 0;
  ~Buffer() { free(data); }
};

}  // namespace

#ifdef _SC_LEVEL1_DCACHE_SIZE
const bool has_large_l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE) >= 48 * 1024;
#else
const bool has_large_l1 = false;
#endif

void set_team_launcher(TeamLauncher launcher) { team_launcher = launcher; }

void run_tasks(int64_t tasks, int64_t threads, void (*run)(const void*, int64_t),
               const void* context) {
  Queue queue{{0}, tasks, run, context};
  if (team_launcher && threads > 1 && tasks > 1) {
    // Use all threads even for a few tasks: OpenMP restarts threads when the team's size changes.
    team_launcher(run_queued_tasks, &queue, static_cast<unsigned>(threads), 0);
  } else {
    run_queued_tasks(&queue);
  }
}

// Asks Linux to use huge pages for the whole 2 MiB pages that lie within the range.
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1),
                  end = (start + bytes) & ~(kHugePage - 1);
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Returns memory that is aligned to a cache line, or null if memory ran out.
void* allocate(size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, 64, bytes ? bytes : 1) != 0) return nullptr;
  advise_huge_pages(data, bytes);
  return data;
}

// Returns this thread's reusable buffer, which grows on demand, or null if memory ran out.
void* scratch(size_t bytes) {
  thread_local Buffer buffer;
#ifdef __SANITIZE_ADDRESS__
  const bool fits = bytes == buffer.bytes;  // Spare room would hide overruns from the sanitizer.
#else
  const bool fits = bytes <= buffer.bytes;
#endif
  if (!fits) {
    free(buffer.data);
    if (posix_memalign(&buffer.data, 4096, bytes) != 0) buffer.data = nullptr;
    buffer.bytes = buffer.data ? bytes : 0;
  }
  return buffer.data;
}

}  // namespace asp
