// The C API: picks an instruction set's kernels, and passes each call on.
#include <string.h>

#include <atomic>
#if defined(ASP_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(ASP_X86)
#include <cpuid.h>
#endif

#include "codec/bitmask.h"
#include "core/format_traits.h"
#include "core/runtime.h"

static_assert(sizeof(void*) == sizeof(int64_t), "asp's kernels need a 64-bit platform");

using namespace asp;

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const DotKernels* dot_kernels;
  bool (*is_supported)();
};

#ifdef ASP_X86
bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi2");
}

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

bool has_bf16() {
  unsigned a, b, c, d;  // older compilers have no name for this feature
  return has_vnni() && __builtin_cpu_supports("avx512vbmi") &&
         __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
}
#elif defined(ASP_ARM) && defined(__linux__)
bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(ASP_ARM)
bool has_neon_dot() { return true; }  // all of Apple's processors
#endif

// The fastest first.
const InstructionSet kInstructionSets[] = {
#ifdef ASP_X86
    {"avx512_vnni_bf16", &kernels_avx512, &dot_kernels_bf16, has_bf16},
    {"avx512_vnni", &kernels_avx512, &dot_kernels_vnni, has_vnni},
    {"avx512", &kernels_avx512, &dot_kernels_avx512, has_avx512},
    {"avx2", &kernels_avx2, &dot_kernels_avx2, has_avx2},
#elif defined(ASP_ARM)
    {"neon_dot", &kernels_portable, &dot_kernels_neon, has_neon_dot},
#endif
    {"portable", &kernels_portable, &dot_kernels_portable, [] { return true; }},
};

const InstructionSet* supported(int64_t index) {
  for (const InstructionSet& set : kInstructionSets) {
    if (set.is_supported() && index-- == 0) return &set;
  }
  return nullptr;
}

std::atomic<const InstructionSet*> chosen{nullptr};

const InstructionSet& active_set() {
  if (!chosen) asp_use_instruction_set(0);
  return *chosen;
}

const Kernels& active() { return *active_set().kernels; }

bool is_known(const Packed& weight) {
  return unsigned(weight.format) < ASP_FORMAT_COUNT && unsigned(weight.dtype) < kDtypeCount;
}

bool is_known(const Product& product) {
  return is_known(product.weights) && unsigned(product.activation) <= ASP_SILU;
}

bool is_float_format(const Packed& weight) {
  return is_known(weight) && !formats::kTraits[weight.format].is_quantized();
}

DotKernel find_dot_kernel(const Packed& weight, const Image* image) {
  const bool is_channels_last = !image || (image->channel_stride == 1 && !image->planar_output);
  if (is_float_format(weight) && !is_channels_last) return nullptr;
  return active_set().dot_kernels->by_format[weight.format].by_dtype[weight.dtype];
}

bool have_equal_smoothing(const Packed& a, const Packed& b) {
  return a.smoothing && b.smoothing ? !memcmp(a.smoothing, b.smoothing, a.inputs)
                                    : a.smoothing == b.smoothing;
}

}  // namespace

const char* asp_instruction_set(int64_t index) {
  return supported(index) ? supported(index)->name : nullptr;
}

AspStatus asp_use_instruction_set(int64_t index) {
  if (!supported(index)) return ASP_DOES_NOT_FIT;
  chosen = supported(index);
  return ASP_DONE;
}

void asp_use_team_launcher(void* launcher) {
  set_team_launcher(reinterpret_cast<TeamLauncher>(launcher));
}

AspStatus asp_check(const AspWeight* weight, int64_t threads) {
  if (!is_known(*weight)) return ASP_UNSUPPORTED;
  return weight->format == ASP_GENERAL ? check_general(*weight, threads) : ASP_DONE;
}

AspStatus asp_pack(const AspWeight* weight, const AspDense* dense) {
  if (!is_float_format(*weight)) return ASP_UNSUPPORTED;
  return (weight->format == ASP_GENERAL ? pack_general : active().pack_two_four)(*weight, *dense);
}

AspStatus asp_unpack(const AspWeight* weight, void* matrix, int64_t threads) {
  if (!is_float_format(*weight)) return ASP_UNSUPPORTED;
  return asp_check(weight, threads) == ASP_DONE ? unpack(*weight, matrix, threads) : ASP_DAMAGED;
}

AspStatus asp_linear(const AspProduct* products, int64_t count) {
  for (const Product* product = products; product < products + count; product++) {
    if (!is_known(*product) || product->weights.format != products->weights.format)
      return ASP_UNSUPPORTED;
  }
  for (int64_t first = 0, end = 1; first < count && products->tokens; first = end++) {
    const Product& product = products[first];
    Status status = ASP_UNSUPPORTED;
    if (const DotKernel kernel = find_dot_kernel(product.weights, nullptr)) {
      while (end < count && have_equal_smoothing(product.weights, products[end].weights)) end++;
      status = kernel(&product, end - first, nullptr);
    } else if (is_float_format(product.weights)) {
      status = active().linear(product);
    }
    if (status != ASP_DONE) return status;
  }
  return ASP_DONE;
}

AspStatus asp_convolve(const AspProduct* product, const AspImage* image) {
  if (!is_known(*product)) return ASP_UNSUPPORTED;
  if (!product->tokens) return ASP_DONE;
  if (const DotKernel kernel = find_dot_kernel(product->weights, image))
    return kernel(product, 1, image);
  return is_float_format(product->weights) ? active().convolve(*product, *image) : ASP_UNSUPPORTED;
}

AspStatus asp_sparsify(const AspSparsify* job) {
  if (!is_known(job->packed) || job->packed.format != ASP_TWO_FOUR) return ASP_UNSUPPORTED;
  return active().sparsify(*job);
}

AspStatus asp_attend(const AspAttention* job) { return active().attend(*job); }
AspStatus asp_attend_cached(const AspCachedAttention* job) { return active().attend_cached(*job); }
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
