// The microkernel of the 2:4 float format in bfloat16, for tile.h. It needs AVX512-BF16, whose dot
// product sums two terms into each lane. So a lane holds one row's two weights of a group:
//
//     window   [ x0 x1 x2 x3 | the same again ...  ]    one token's activations
//     indices  [ 0  2 | 1  2 | ...                 ]
//     values   [ row 0| row 1| ...                 ]
#pragma once

#include "dot/matmul.h"

namespace asp {
namespace {

#if defined(ASP_VNNI)
struct TwoFourBFloat16 {
  static constexpr bool kIsQuantized = false;
  // A line here is two stored lines of 16-bit values, which together fill a cache line.
  static constexpr int kLines = kBlockLines / 2, kIndexLines = 1, kBlockBytes = 2 * kBlock;

  using Sums = Vec;
  static constexpr int kBufferedParts = 2, kParts = 2;  // The weights, and the byte shuffle.
  struct Line {
    Bytes parts[kParts];
  };

  static ASP_INLINE Line unpack(const char* values, const char* indices, int line) {
    const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bits interleave_lines = lanes * 0x10001 + (kPanel << 16);
    // Lane i is the byte shuffle for a group whose two 2-bit indices form the number i.
    const Bits shuffles = (lanes & 3) * 0x0202 + (lanes >> 2) * 0x02020000 + 0x01000100;
    const __m512i two_lines = load_as<__m512i>(values + line * kCacheLine);
    const Bits group_indices = load_as<Bits>(indices) >> 4 * line;
    return {(Bytes)_mm512_permutexvar_epi16((__m512i)interleave_lines, two_lines),
            (Bytes)_mm512_permutexvar_epi32((__m512i)group_indices, (__m512i)shuffles)};
  }

  static ASP_INLINE Bytes window(const char* block, int line) {
    return broadcast_bytes<8>(block + 8 * line);
  }

  static ASP_INLINE Sums accumulate(Sums sums, const Line& line, Bytes x) {
    asm("vdpbf16ps %2, %1, %0"
        : "+v"(sums)
        : "v"(shuffle_bytes(x, line.parts[1])), "v"(line.parts[0]));
    return sums;
  }

  // Only copies the activations and pads them with zeros, because this format is not quantized.
  static ASP_INLINE ActivationScale quantize_activations(const BFloat16* x, const int8_t*,
                                                         int64_t count, char* to) {
    if (count < kActivationGroup) memset(to, 0, 2 * kActivationGroup);
    count < kActivationGroup ? memcpy(to, x, 2 * count) : memcpy(to, x, 2 * kActivationGroup);
    return {};
  }
};
#endif

// The kernel column of the 2:4 row in core/formats.h. The other dtypes and CPUs use cpu/ instead.
constexpr FormatKernels two_four_bfloat16_kernels([[maybe_unused]] bool has_bf16_and_vbmi) {
  FormatKernels kernels = {};
#if defined(ASP_VNNI)
  if (has_bf16_and_vbmi) kernels.by_dtype[ASP_BFLOAT16] = dot_matmuls<TwoFourBFloat16, BFloat16>;
#endif
  return kernels;
}

}  // namespace
}  // namespace asp
