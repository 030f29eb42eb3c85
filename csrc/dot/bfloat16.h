// 2:4 in bfloat16 for tile.h, on AVX-512's dot products. A lane holds one row's two weights of a
// group, and picks their activations from a window of four.
#pragma once

#include "dot/matmul.h"

namespace asp {
namespace {

#if defined(ASP_VNNI)
struct TwoFourBFloat16 {
  static constexpr bool kIsScaled = false;
  static constexpr int kLines = kBlockLines / 2, kIndexLines = 1, kBlockBytes = 2 * kBlock;

  using Sums = Vec;
  static constexpr int kStashed = 2, kParts = 2;  // the weights and the places
  struct Line {
    Bytes parts[kParts];
  };

  static ASP_INLINE Line expand(const char* values, const char* indices, int line) {
    const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bits in_pairs = lanes * 0x10001 + (kPanel << 16);
    const Bits bytes_by_places = (lanes & 3) * 0x0202 + (lanes >> 2) * 0x02020000 + 0x01000100;
    const __m512i two_lines = load_as<__m512i>(values + line * kCacheLine);
    const Bits places = load_as<Bits>(indices) >> 4 * line;
    return {(Bytes)_mm512_permutexvar_epi16((__m512i)in_pairs, two_lines),
            (Bytes)_mm512_permutexvar_epi32((__m512i)places, (__m512i)bytes_by_places)};
  }

  static ASP_INLINE Bytes window(const char* block, int line) {
    return repeat<8>(block + 8 * line);
  }

  static ASP_INLINE Sums add(Sums sums, const Line& line, Bytes x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(pick(x, line.parts[1])), "v"(line.parts[0]));
    return sums;
  }

  static ASP_INLINE Scale prepare(const BFloat16* x, const int8_t*, int64_t count, char* to) {
    if (count < kScaleGroup) memset(to, 0, 2 * kScaleGroup);
    count < kScaleGroup ? memcpy(to, x, 2 * count) : memcpy(to, x, 2 * kScaleGroup);
    return {};
  }
};
#endif

constexpr FormatKernels two_four_bfloat16_kernels([[maybe_unused]] bool has_bf16_and_vbmi) {
  FormatKernels kernels = {};
#if defined(ASP_VNNI)
  if (has_bf16_and_vbmi) kernels.by_dtype[ASP_BFLOAT16] = dot_products<TwoFourBFloat16, BFloat16>;
#endif
  return kernels;
}

}  // namespace
}  // namespace asp
