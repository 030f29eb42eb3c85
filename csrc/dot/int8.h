// The *microkernel* of the int8 formats: the arithmetic that the matmul loop in tile.h calls.
//
// A *token* is one row of x. The weight's inputs are cut into *blocks* of kBlock (32). A block of
// 16 rows is stored as *lines* of kCacheLine (64) bytes, and a line holds four values of each row.
// So each of the kLanes 32-bit lanes of a vector holds four weights of one row. A *window* is the
// activations that the values of one line can refer to. For 2:4:
//
//     window   [ x0 x1 x2 x3 x4 x5 x6 x7 | the same again ...  ]    one token's activations
//     indices  [ 0  2  5  7 | 1  2  4  5 | ...                 ]
//     values   [ row 0      | row 1      | ...                 ]
//
// One shuffle gathers the activations that each row needs from the window. One dot product then
// does the work of two dense ones. For an N:16 pattern, the window holds 16 activations, so at
// 4:16 one dot product does the work of four.
//
// x86 can only multiply unsigned bytes by signed bytes. With VNNI, an offset is added to the
// activations to make them unsigned. Without it, the *sign trick* multiplies abs(weight) by the
// activation times the weight's sign. The trick (kUsesSignTrick) is used only on x86.
//
// `Bytes`, `Ints`, `Bits` and `Vec` are SIMD vectors of int8, int32, uint32 and float.
#pragma once

#include "dot/matmul.h"

namespace asp {
namespace {

// N:M is the sparsity pattern, and 1:1 is the dense format.
template <int N, int M>
struct Int8 {
  static constexpr bool kIsSparse = N < M, kIsTwoFour = N == 2 && M == 4, kIsQuantized = true;
  static_assert(!kIsSparse || kIsTwoFour || (M == 16 && (N == 4 || N == 8)),
                "no shuffle is written for this pattern");
  static constexpr bool kHasGroupScales = false;
  static constexpr int kIndexBits = __builtin_ctz(M);
  static constexpr int kActivationOffset = kUsesSignTrick ? 0 : kUnsignedOffset;
  // The number of lines of values, and of indices, in one block.
  static constexpr int kLines = kBlock / 4 * N / M, kValueLines = kLines,
                       kIndexLines = kLines * kIndexBits / 8;
  // The 2:4 window fills only half of a 16-byte shuffle. With the sign trick, the other half holds
  // the negated activations, so the shuffle also applies each weight's sign.
  static constexpr bool kStoresNegations = kUsesSignTrick && kIsTwoFour;
  // The size of one token's quantized activations for one block.
  static constexpr int kBlockBytes = kStoresNegations ? 2 * kBlock : kBlock;

  // A weight is value / 127 * its row's scale, and that factor is applied only after all inputs are
  // summed. Until then, the float sums could overflow where a float matmul would not. So the
  // activations' scales are divided by kHeadroom, and the finished sums are multiplied by it.
  static constexpr float kMaxValue = 127, kHeadroom = 128;

  using Sums = Ints;
  // An unpacked line has up to three *parts*, in this order: the shuffle indices (if sparse), the
  // absolute values (with the sign trick), and the values themselves (unless the shuffle applies
  // the signs). tile.h saves the first kBufferedParts of them in a buffer, to reuse them for later
  // tokens. The values themselves need no buffer, because they can be loaded from the weight again.
  static constexpr int kBufferedParts = kIsSparse + kUsesSignTrick,
                       kParts = kBufferedParts + !kStoresNegations;
  struct Line {
    Bytes parts[kParts];
  };

  // Returns line number `line` of the block whose values and indices start at these addresses.
  static ASP_INLINE Line unpack(const char* values, const char* indices, int line) {
    const Bytes weights = load_as<Bytes>(values + line * kCacheLine);
    Line result;
    if constexpr (kIsTwoFour) {
      result.parts[0] = two_four_indices(indices, line);
      // A negative weight selects from the negated activations, which are 8 bytes further on.
      if constexpr (kStoresNegations) result.parts[0] |= (weights < 0) & 8;
    } else if constexpr (kIsSparse) {
      const Bits two_lines = load_as<Bits>(indices + line / 2 * kCacheLine);
      result.parts[0] = (Bytes)(two_lines >> line % 2 * 4 & 0x0f0f0f0f);
    }
    if constexpr (kUsesSignTrick) result.parts[kIsSparse] = apply_signs(weights, weights);
    if constexpr (!kStoresNegations) result.parts[kBufferedParts] = weights;
    return result;
  }

  // Loads a line's window from one token's activations for a block, and repeats it across a vector.
  static ASP_INLINE Bytes window(const char* block, int line) {
    if constexpr (M == 16) return broadcast_bytes<16>(block + line / (N / 4) * 16);
    return broadcast_bytes<kBlockBytes / kLines>(block + line * kBlockBytes / kLines);
  }

  // Adds the dot products of a line and its window, `x`, to each row's sum.
  static ASP_INLINE Sums accumulate(Sums sums, const Line& line, Bytes x) {
    if constexpr (kIsSparse) x = shuffle_bytes(x, line.parts[0]);
    if constexpr (kUsesSignTrick && !kStoresNegations)
      x = apply_signs(x, line.parts[kBufferedParts]);
    return dot_accumulate(sums, x, line.parts[kIsSparse]);
  }

  // Adds each row's weights to `sums`, as a dot product with activations that are all 1. tile.h
  // needs those sums to correct for the activations' zero point.
  static ASP_INLINE Sums accumulate_weights(Sums sums, const Line& line) {
    if constexpr (kStoresNegations)
      return accumulate(sums, line,
                        broadcast_bytes<16>("\1\1\1\1\1\1\1\1\377\377\377\377\377\377\377\377"));
    const Bytes ones = Bytes{} + 1;
    return dot_accumulate(sums, apply_signs(ones, line.parts[kParts - 1]), line.parts[kIsSparse]);
  }

  // A row's sum of weights over a group of activations fits in 16 bits.
  static ASP_INLINE Sums times_zero_point(Sums weight_sums, const ActivationGroup& group) {
    return multiply_int16(weight_sums, group.negated_zero_point);
  }
};

#if defined(ASP_VNNI) && defined(__AVX512F__)
// The N:16 formats on AVX512-VBMI. On Zen 4, broadcasting 16 bytes costs as much as a shuffle.
// VBMI's shuffle reaches across the whole vector, so the window needs no broadcast.
template <int N>
struct Int8Vbmi : Int8<N, 16> {
  using Line = typename Int8<N, 16>::Line;

  static ASP_INLINE Bytes window(const char* block, int line) {
    return (Bytes)_mm512_castsi128_si512(load_as<__m128i>(block + line / (N / 4) * 16));
  }

  static ASP_INLINE Ints accumulate(Ints sums, const Line& line, Bytes x) {
    asm("vpermb %1, %2, %0" : "=v"(x) : "v"(x), "v"(line.parts[0]));
    return dot_accumulate(sums, x, line.parts[1]);
  }
};
#endif

// Returns the matmuls of an N:M int8 format, one for each dtype of x. The table of formats in
// core/formats.h names this function. The flag says whether the CPU has both AVX512-BF16 and
// AVX512-VBMI, although only VBMI is used here.
template <int N, int M>
constexpr FormatKernels int8_kernels([[maybe_unused]] bool has_bf16_and_vbmi) {
#if defined(ASP_VNNI) && defined(__AVX512F__)
  if constexpr (M == 16) {
    if (has_bf16_and_vbmi) return kernels_for_all_dtypes<Int8Vbmi<N>>();
  }
#endif
  return kernels_for_all_dtypes<Int8<N, M>>();
}

}  // namespace
}  // namespace asp
