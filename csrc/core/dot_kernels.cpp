// Collects the matmuls that use int8 or bfloat16 dot-product instructions in one table,
// `DotKernels`, which has one `FormatKernels` entry for each packed weight format. The macro
// ASP_FORMATS in core/formats.h lists the formats. The last column of each of its rows names a
// function that returns the format's kernels.
//
// setup.py compiles this file once for each instruction set, and defines ASP_KERNELS as the name of
// that build's table, such as `dot_kernels_avx2`.
#include "dot/bfloat16.h"
#include "dot/int4.h"
#include "dot/int8.h"

namespace asp {
namespace {

// The last column for a format that has no dot-product kernels. It returns null pointers.
constexpr FormatKernels no_dot_kernels(bool) { return {}; }

// Builds the table. If `has_bf16_and_vbmi` is set, the table may include kernels that need
// AVX512-BF16 and AVX512-VBMI. Those kernels use inline assembly for the extra instructions, so
// they need no compiler flags of their own. The AVX512-VNNI build compiles them, and has two
// tables.
constexpr DotKernels kernels_of_all_formats(bool has_bf16_and_vbmi) {
#define ASP_KERNELS_OF(value, overload, storage, fusions, operands, ...) \
  __VA_ARGS__(has_bf16_and_vbmi),
  return {{ASP_FORMATS(ASP_KERNELS_OF)}};
#undef ASP_KERNELS_OF
}

}  // namespace

// The tables are constexpr, so no code fills them when the library is loaded. Such code could use
// instructions that the CPU does not support.
constexpr DotKernels ASP_KERNELS = kernels_of_all_formats(false);
#if defined(ASP_VNNI) && defined(__AVX512F__)
constexpr DotKernels dot_kernels_bf16 = kernels_of_all_formats(true);
#endif

}  // namespace asp
