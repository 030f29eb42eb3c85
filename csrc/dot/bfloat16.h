// The *microkernel* for 2:4 weights in bfloat16: the arithmetic that the matmul loop in tile.h
// calls. It needs AVX512-BF16, whose dot product sums two terms into each 32-bit lane. So a lane
// holds the two weights that one row keeps in a *group* of four inputs. The *window* is that
// group's four activations, from which a shuffle picks the two that each row needs:
//
//     window   [ x0 x1 x2 x3 | the same again ...  ]    from one row of x
//     indices  [ 0  2 | 1  2 | ...                 ]
//     values   [ row 0| row 1| ...                 ]
//
// The weight is stored in *blocks* of kPanel (16) rows by kBlock (32) inputs. A block has
// kBlockLines (16) stored *lines*, each with one value of every row. Only the build for
// AVX512-VNNI compiles this kernel.
#pragma once

#include "dot/matmul.h"

namespace asp {
namespace {

#if defined(ASP_VNNI) && defined(__AVX512F__)
struct TwoFourBFloat16 {
  static constexpr bool kIsQuantized = false, kHasGroupScales = false;
  // A `Line` here is two stored lines of 16-bit values, which together fill a cache line. kLines
  // and kIndexLines count the cache lines of values and of indices in a block. kBlockBytes is the
  // size of a block's activations in one row of x.
  static constexpr int kLines = kBlockLines / 2, kValueLines = kLines, kIndexLines = 1,
                       kBlockBytes = 2 * kBlock;

  using Sums = Vec;
  // A `Line` has two parts: the weights, and the byte shuffle that picks their inputs from the
  // window. kBufferedParts is how many of them tile.h saves, to reuse for further rows of x.
  static constexpr int kBufferedParts = 2, kParts = 2;
  struct Line {
    Bytes parts[kParts];
  };

  // Returns the `Line` for group number `line` of a block. It interleaves the group's two stored
  // lines, so that each row's two weights share a lane.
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

  // Adds the dot products of a line and its window, `x`, to each row's sum.
  static ASP_INLINE Sums accumulate(Sums sums, const Line& line, Bytes x) {
    asm("vdpbf16ps %2, %1, %0"
        : "+v"(sums)
        : "v"(shuffle_bytes(x, line.parts[1])), "v"(line.parts[0]));
    return sums;
  }
};
#endif

// Returns the 2:4 format's dot-product matmuls, by dtype. The table of formats in core/formats.h
// names this function. Other dtypes and other CPUs get null pointers, and use the matmuls in cpu/.
// The argument says whether this CPU has the AVX512-BF16 and AVX512-VBMI instructions.
constexpr FormatKernels two_four_bfloat16_kernels([[maybe_unused]] bool has_bf16_and_vbmi) {
  FormatKernels kernels = {};
#if defined(ASP_VNNI) && defined(__AVX512F__)
  if (has_bf16_and_vbmi) kernels.by_dtype[ASP_BFLOAT16] = dot_matmuls<TwoFourBFloat16, BFloat16>;
#endif
  return kernels;
}

}  // namespace
}  // namespace asp
