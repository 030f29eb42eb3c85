// Implements the C API that core/asp.h declares. The kernels are compiled once for each instruction
// set, such as AVX2. This file chooses an instruction set, and forwards each call to its kernels.
//
// A *packed* weight is one in the compact form that the kernels read, in one of several formats.
// The two *float formats* keep the weight's dtype: ASP_TWO_FOUR holds a 2:4 pattern, and
// ASP_GENERAL holds any pattern. The other formats are quantized. A *dot-product kernel* uses
// instructions, such as VNNI, that sum several products in each vector lane. A *token* is one row
// of the input x, or one output pixel of a convolution. `Matmul`, `PackedWeight`, `Image` and
// `Status` are short names for the C API's types.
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
  // Attention, masks, packing, and the float matmuls that use ordinary multiply-adds.
  const Kernels* kernels;
  // The matmuls that use int8 or bfloat16 dot-product instructions, by format and dtype.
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

// Returns a feature flag from CPUID's leaf 7, subleaf 1. Older compilers have no names for these.
bool has_extended_feature(int bit) {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> bit & 1;
}

#ifdef ASP_EMULATE_AVX_VNNI
bool has_avx_vnni() { return has_avx2(); }  // Only tools/check_native.py builds this.
#else
bool has_avx_vnni() { return ASP_CAN_ENCODE_AVX_VNNI && has_avx2() && has_extended_feature(4); }
#endif

bool has_bf16() {
  return has_vnni() && __builtin_cpu_supports("avx512vbmi") && has_extended_feature(5);
}
#elif defined(ASP_ARM) && defined(__linux__)
bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(ASP_ARM)
bool has_neon_dot() { return true; }  // All of Apple's processors have it.
#endif

// In order of preference.
const InstructionSet kInstructionSets[] = {
#ifdef ASP_X86
    {"avx512_vnni_bf16", &kernels_avx512, &dot_kernels_bf16, has_bf16},
    {"avx512_vnni", &kernels_avx512, &dot_kernels_vnni, has_vnni},
    {"avx512", &kernels_avx512, &dot_kernels_avx512, has_avx512},
    {"avx_vnni", &kernels_avx2, &dot_kernels_avx_vnni, has_avx_vnni},
    {"avx2", &kernels_avx2, &dot_kernels_avx2, has_avx2},
#elif defined(ASP_ARM)
    {"neon_dot", &kernels_portable, &dot_kernels_neon, has_neon_dot},
#endif
    {"portable", &kernels_portable, &dot_kernels_portable, [] { return true; }},
};

// Returns the index-th instruction set among those that this CPU supports, or null.
const InstructionSet* supported_set(int64_t index) {
  for (const InstructionSet& set : kInstructionSets) {
    if (set.is_supported() && index-- == 0) return &set;
  }
  return nullptr;
}

std::atomic<const InstructionSet*> chosen_set{nullptr};

// Returns the instruction set in use. The default is the first that this CPU supports.
const InstructionSet& active_set() {
  if (!chosen_set) asp_use_instruction_set(0);
  return *chosen_set;
}

const Kernels& active_kernels() { return *active_set().kernels; }

// Returns whether the weight's format and dtype are valid enum values. A C caller can put any
// integer in an enum, and this file uses the format and the dtype as array indices.
bool is_known(const PackedWeight& weight) {
  return unsigned(weight.format) < ASP_FORMAT_COUNT && unsigned(weight.dtype) < kDtypeCount;
}

bool is_known(const Matmul& matmul) {
  return is_known(matmul.weights) && unsigned(matmul.activation) <= ASP_SILU;
}

bool is_float_format(const PackedWeight& weight) {
  return is_known(weight) && !formats::kTraits[weight.format].is_quantized();
}

// Returns the weight's dot-product kernel, or null if the active instruction set has none. `image`
// describes a convolution's input, and is null for a linear.
//
// Dot-product kernels need channels-last images. With another layout, a float format gets null and
// falls back on `Kernels`. A quantized format has no fallback, so the caller of the C API must
// convert the image to channels-last.
DotKernel find_dot_kernel(const PackedWeight& weight, const Image* image) {
  // `planar_output` asks for the result in NCHW order instead of NHWC.
  const bool is_channels_last = !image || (image->channel_stride == 1 && !image->planar_output);
  if (is_float_format(weight) && !is_channels_last) return nullptr;
  return active_set().dot_kernels->by_format[weight.format].by_dtype[weight.dtype];
}

// Returns whether two weights scale x in the same way before quantizing it. `smoothing` is null, or
// has one exponent for each input: input i is divided by 2^smoothing[i] to shrink outliers.
bool have_equal_smoothing(const PackedWeight& a, const PackedWeight& b) {
  return a.smoothing && b.smoothing ? !memcmp(a.smoothing, b.smoothing, a.inputs)
                                    : a.smoothing == b.smoothing;
}

}  // namespace

const char* asp_instruction_set(int64_t index) {
  return supported_set(index) ? supported_set(index)->name : nullptr;
}

// Switches to the index-th supported instruction set. If there is none with that index, it returns
// ASP_DOES_NOT_FIT, the status for a request that cannot be met.
AspStatus asp_use_instruction_set(int64_t index) {
  if (!supported_set(index)) return ASP_DOES_NOT_FIT;
  chosen_set = supported_set(index);
  return ASP_DONE;
}

// `launcher` is GOMP_parallel from the calling program's OpenMP runtime. That function runs a job
// on a team of threads, so the kernels can share the program's threads.
void asp_use_team_launcher(void* launcher) {
  set_team_launcher(reinterpret_cast<TeamLauncher>(launcher));
}

// Returns ASP_DAMAGED if an index of the packed weight points outside its arrays. Only ASP_GENERAL
// needs the check: in the other formats, every bit pattern is a valid index.
AspStatus asp_check(const AspWeight* weight, int64_t threads) {
  if (!is_known(*weight)) return ASP_UNSUPPORTED;
  return weight->format == ASP_GENERAL ? check_general(*weight, threads) : ASP_DONE;
}

// Fills the weight's arrays from a dense matrix.
AspStatus asp_pack(const AspWeight* weight, const AspDense* dense) {
  if (!is_float_format(*weight)) return ASP_UNSUPPORTED;
  return (weight->format == ASP_GENERAL ? pack_general : active_kernels().pack_two_four)(*weight,
                                                                                         *dense);
}

// Writes the weight to a contiguous dense matrix.
AspStatus asp_unpack(const AspWeight* weight, void* matrix, int64_t threads) {
  if (!is_float_format(*weight)) return ASP_UNSUPPORTED;
  return asp_check(weight, threads) == ASP_DONE ? unpack(*weight, matrix, threads) : ASP_DAMAGED;
}

// Runs `count` linears whose weights have the same format, and which share the input x.
AspStatus asp_linear(const AspMatmul* matmuls, int64_t count) {
  for (const Matmul* matmul = matmuls; matmul < matmuls + count; matmul++) {
    if (!is_known(*matmul) || matmul->weights.format != matmuls->weights.format)
      return ASP_UNSUPPORTED;
  }
  for (int64_t first = 0, end = 1; first < count && matmuls->tokens; first = end++) {
    const Matmul& matmul = matmuls[first];
    Status status = ASP_UNSUPPORTED;
    if (const DotKernel kernel = find_dot_kernel(matmul.weights, nullptr)) {
      // The kernel quantizes x once for all the linears that it is given. Consecutive linears
      // can therefore share a call if they have equal smoothing.
      while (end < count && have_equal_smoothing(matmul.weights, matmuls[end].weights)) end++;
      status = kernel(&matmul, end - first, nullptr);
    } else if (is_float_format(matmul.weights)) {
      status = active_kernels().linear(matmul);
    }
    if (status != ASP_DONE) return status;
  }
  return ASP_DONE;
}

AspStatus asp_convolve(const AspMatmul* matmul, const AspImage* image) {
  if (!is_known(*matmul)) return ASP_UNSUPPORTED;
  if (!matmul->tokens) return ASP_DONE;
  if (const DotKernel kernel = find_dot_kernel(matmul->weights, image))
    return kernel(matmul, 1, image);
  return is_float_format(matmul->weights) ? active_kernels().convolve(*matmul, *image)
                                          : ASP_UNSUPPORTED;
}

// Prunes a dense matrix to 2:4 along both its rows and its columns, and optionally packs it.
AspStatus asp_sparsify(const AspSparsify* job) {
  if (!is_known(job->packed) || job->packed.format != ASP_TWO_FOUR) return ASP_UNSUPPORTED;
  return active_kernels().sparsify(*job);
}

// Softmax attention. `asp_attend_cached` also writes to and reads from a key-value cache.
AspStatus asp_attend(const AspAttention* job) { return active_kernels().attend(*job); }
AspStatus asp_attend_cached(const AspCachedAttention* job) {
  return active_kernels().attend_cached(*job);
}
AspStatus asp_layer_norm(const AspLayerNorm* job) { return active_kernels().layer_norm(*job); }
// Computes a weight's gradient only for the entries that the weight's mask keeps.
AspStatus asp_kept_gradient(const AspKeptGradient* job) {
  return active_kernels().kept_gradient(*job);
}

// Sets the pruned entries of a weight to zero. The weight has `count` entries of `bytes` bytes
// each. Here and below, `kept` is a mask with one byte for each entry, which is 0 if the entry is
// pruned.
AspStatus asp_apply_mask(void* weight, const uint8_t* kept, int64_t count, int64_t bytes,
                         int64_t threads) {
  active_kernels().apply_mask(weight, kept, count, bytes, threads);
  return ASP_DONE;
}

// Fills `kept` with the mask that is 2:4 along both rows and columns and has the highest total
// score. A score is a weight's importance, such as its magnitude.
AspStatus asp_best_mask(const float* scores, uint8_t* kept, int64_t rows, int64_t columns,
                        int64_t threads) {
  active_kernels().best_mask(scores, kept, rows, columns, threads);
  return ASP_DONE;
}

// Fills `kept` with an ordinary 2:4 mask: the two highest scores in each group of four.
AspStatus asp_best_row_mask(const float* scores, uint8_t* kept, int64_t groups, int64_t threads) {
  active_kernels().best_row_mask(scores, kept, groups, threads);
  return ASP_DONE;
}

// Improves `order`, a permutation of the columns, by simulated annealing, so that an n:m mask keeps
// a higher total score. Each of the `sweeps` passes has its own temperature, and swaps columns only
// within each run of `block` consecutive ones.
AspStatus asp_anneal(const float* scores, int64_t* order, const float* temperatures,
                     int64_t columns, int64_t rows, int64_t n, int64_t m, int64_t block,
                     int64_t sweeps, int64_t seed, int64_t threads) {
  return active_kernels().anneal(
      {scores, order, temperatures, columns, rows, n, m, block, sweeps, seed, threads});
}

// Sets one bit of `bitmask` for each non-zero entry of `dense`, which has `count` entries of
// `bytes` bytes each. An entry is non-zero if it has any of the bits in `significant`. For floats,
// callers leave out the sign bit, so that -0.0 counts as zero.
AspStatus asp_mark_nonzero(void* dense, uint8_t* bitmask, int64_t count, int64_t bytes,
                           int64_t threads, uint64_t significant) {
  return mark_nonzero({dense, bitmask, nullptr, count, bytes, threads}, significant);
}

// Copies the entries whose bit is set from `dense` to `values`.
AspStatus asp_gather_marked(void* dense, uint8_t* bitmask, void* values, int64_t count,
                            int64_t bytes, int64_t threads) {
  return gather_marked({dense, bitmask, values, count, bytes, threads});
}

// Copies `values` to the entries of `dense` whose bit is set, and sets the other entries to zero.
AspStatus asp_scatter_marked(void* dense, uint8_t* bitmask, void* values, int64_t count,
                             int64_t bytes, int64_t threads) {
  return scatter_marked({dense, bitmask, values, count, bytes, threads});
}
