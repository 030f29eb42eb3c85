// The C API: picks an instruction set's kernels, and passes each call on.
#include <atomic>

#include "codec/bitmask.h"
#include "core/problem.h"
#include "core/runtime.h"

static_assert(sizeof(void*) == sizeof(int64_t), "asp's kernels need a 64-bit platform");

using namespace asp;

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool (*is_supported)();
};

// The fastest first.
const InstructionSet kInstructionSets[] = {
#ifdef ASP_X86
    {"avx512", &kernels_avx512,
     []() -> bool {
       return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
     }},
    {"avx2", &kernels_avx2,
     []() -> bool {
       return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
              __builtin_cpu_supports("bmi2");
     }},
#endif
    {"portable", &kernels_portable, [] { return true; }},
};

const InstructionSet* supported(int64_t index) {
  for (const InstructionSet& set : kInstructionSets) {
    if (set.is_supported() && index-- == 0) return &set;
  }
  return nullptr;
}

std::atomic<const Kernels*> chosen{nullptr};

const Kernels& active() {
  if (!chosen) asp_use_instruction_set(0);
  return *chosen;
}

}  // namespace

const char* asp_instruction_set(int64_t index) {
  return supported(index) ? supported(index)->name : nullptr;
}

AspStatus asp_use_instruction_set(int64_t index) {
  if (!supported(index)) return ASP_DOES_NOT_FIT;
  chosen = supported(index)->kernels;
  return ASP_DONE;
}

void asp_use_team_launcher(void* launcher) {
  set_team_launcher(reinterpret_cast<TeamLauncher>(launcher));
}

AspStatus asp_check(const AspWeight* weight, int64_t threads) {
  return weight->format == ASP_GENERAL ? check_general(*weight, threads) : ASP_DONE;
}

AspStatus asp_pack(const AspWeight* weight, const AspDense* dense) {
  return (weight->format == ASP_GENERAL ? pack_general : active().pack_two_four)(*weight, *dense);
}

AspStatus asp_unpack(const AspWeight* weight, void* matrix, int64_t threads) {
  return asp_check(weight, threads) == ASP_DONE ? unpack(*weight, matrix, threads) : ASP_DAMAGED;
}

AspStatus asp_linear(const AspProduct* product) {
  return product->tokens ? active().linear(*product) : ASP_DONE;
}

AspStatus asp_convolve(const AspProduct* product, const AspImage* image) {
  return product->tokens ? active().convolve(*product, *image) : ASP_DONE;
}

AspStatus asp_sparsify(const AspSparsify* job) { return active().sparsify(*job); }
AspStatus asp_kept_gradient(const AspKeptGradient* job) { return active().kept_gradient(*job); }

AspStatus asp_apply_mask(void* weight, const uint8_t* kept, int64_t count, int64_t bytes,
                         int64_t threads) {
  active().apply_mask(weight, kept, count, bytes, threads);
  return ASP_DONE;
}

AspStatus asp_best_mask(const float* scores, uint8_t* kept, int64_t rows, int64_t columns,
                        int64_t threads) {
  active().best_mask(scores, kept, rows, columns, threads);
  return ASP_DONE;
}

AspStatus asp_best_row_mask(const float* scores, uint8_t* kept, int64_t groups, int64_t threads) {
  active().best_row_mask(scores, kept, groups, threads);
  return ASP_DONE;
}

AspStatus asp_anneal(const float* scores, int64_t* order, const float* temperatures,
                     int64_t columns, int64_t rows, int64_t n, int64_t m, int64_t block,
                     int64_t sweeps, int64_t seed, int64_t threads) {
  return active().anneal(
      {scores, order, temperatures, columns, rows, n, m, block, sweeps, seed, threads});
}

AspStatus asp_mark_nonzero(void* dense, uint8_t* bitmask, int64_t count, int64_t bytes,
                           int64_t threads, uint64_t significant) {
  return mark_nonzero({dense, bitmask, nullptr, count, bytes, threads}, significant);
}

AspStatus asp_gather_marked(void* dense, uint8_t* bitmask, void* values, int64_t count,
                            int64_t bytes, int64_t threads) {
  return gather_marked({dense, bitmask, values, count, bytes, threads});
}

AspStatus asp_scatter_marked(void* dense, uint8_t* bitmask, void* values, int64_t count,
                             int64_t bytes, int64_t threads) {
  return scatter_marked({dense, bitmask, values, count, bytes, threads});
}
