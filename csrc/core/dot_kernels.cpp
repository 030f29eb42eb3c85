// Collects the kernels that use dot-product instructions, from the last column of core/formats.h.
//
// setup.py compiles this file once for each instruction set, and defines ASP_KERNELS as the name of
// that build's table, such as `dot_kernels_avx2`.
#include "dot/bfloat16.h"
#include "dot/int8.h"

namespace asp {
namespace {

constexpr FormatKernels no_dot_kernels(bool) { return {}; }

// The VNNI build also holds kernels that need AVX512-BF16 and AVX512-VBMI. They are written in
// inline assembly, so they need no build of their own, only a second table.
constexpr DotKernels kernels_of_all_formats(bool has_bf16_and_vbmi) {
#define ASP_KERNELS_OF(value, overload, storage, fusions, operands, ...) \
  __VA_ARGS__(has_bf16_and_vbmi),
  return {{ASP_FORMATS(ASP_KERNELS_OF)}};
#undef ASP_KERNELS_OF
}

}  // namespace

// These are constexpr so that loading the library runs no code that the CPU may not support.
constexpr DotKernels ASP_KERNELS = kernels_of_all_formats(false);
#if defined(ASP_VNNI)
constexpr DotKernels dot_kernels_bf16 = kernels_of_all_formats(true);
#endif

}  // namespace asp
