// The *microkernel* of the int4 formats: the arithmetic that the matmul loop in tile.h calls. It
// works like the int8 one, whose header explains *blocks*, *lines* and *windows*, except in two
// ways.
//
// A stored line holds two lines of *codes*, the first in its low nibbles. One shuffle turns each
// code into the *level* that it stands for, a value from -16 to 16.
//
// Each row has a *group scale* for every four lines, an int8 that multiplies the sum of their
// products. Those products are so small that x86 without VNNI can sum them in 16 bits and needs no
// sign trick, so it takes fewer instructions than for int8 weights.
//
// `Bytes`, `Ints` and `Bits` are SIMD vectors of int8, int32 and uint32.
#pragma once

#include "dot/matmul.h"

namespace asp {
namespace {

template <bool kIsTwoFour>
struct Int4 {
  static constexpr bool kIsQuantized = true, kHasGroupScales = true, kStoresNegations = false;
  static constexpr int kLines = kIsTwoFour ? 4 : 8, kValueLines = kLines / 2,
                       kIndexLines = kIsTwoFour;
  static constexpr int kBlockBytes = kBlock, kActivationOffset = kUnsignedOffset;
  // The largest level times the largest group scale, and the next power of two.
  static constexpr float kMaxValue = 16 * 127, kHeadroom = 16 * 128;

  using Sums = Ints;
  // An unpacked line's *parts* are its values, and for 2:4 the shuffle indices.
  static constexpr int kParts = 1 + kIsTwoFour, kBufferedParts = kParts;
  struct Line {
    Bytes parts[kParts];
  };

  // Returns line number `line` of the block whose values and indices start at these addresses.
  static ASP_INLINE Line unpack(const char* values, const char* indices, int line) {
    const Bits two_lines = load_as<Bits>(values + line / 2 * kCacheLine);
    Line result;
    result.parts[0] = shuffle_bytes(broadcast_bytes<16>(reinterpret_cast<const char*>(kInt4Levels)),
                                    (Bytes)(two_lines >> line % 2 * 4 & 0x0f0f0f0f));
    if constexpr (kIsTwoFour) result.parts[1] = two_four_indices(indices, line);
    return result;
  }

  static ASP_INLINE Bytes window(const char* block, int line) {
    return broadcast_bytes<kBlock / kLines>(block + line * kBlock / kLines);
  }

  static ASP_INLINE Sums accumulate(Sums sums, const Line& line, Bytes x) {
    if constexpr (kIsTwoFour) x = shuffle_bytes(x, line.parts[1]);
    return dot_accumulate_small(sums, x, line.parts[0]);
  }

  static ASP_INLINE Sums scale_sums(Sums sums, const int8_t* scales) {
    return scale_small_sums(sums, scales);
  }

  // The weights of four lines are first summed byte by byte, which cannot overflow.
  static ASP_INLINE Sums accumulate_weights(Sums sums, const Line& line) {
    return (Sums)((Bytes)sums + line.parts[0]);
  }

  static ASP_INLINE Sums scale_weight_sums(Sums sums, const int8_t* scales) {
    return scale_small_sums(dot_accumulate_small(Sums{}, Bytes{} + 1, (Bytes)sums), scales);
  }

  static ASP_INLINE Sums times_zero_point(Sums weight_sums, const ActivationGroup& group) {
    return weight_sums * int32_t(int16_t(group.negated_zero_point));
  }
};

// Returns the matmuls of an int4 format, one for each dtype of x. The table of formats in
// core/formats.h names this function. N:M is 2:4, or 1:1 for the dense format.
template <int N, int M>
constexpr FormatKernels int4_kernels(bool /* has_bf16_and_vbmi */) {
  static_assert(N == M || (N == 2 && M == 4), "no shuffle is written for this pattern");
  return kernels_for_all_dtypes<Int4<N != M>>();
}

}  // namespace
}  // namespace asp
