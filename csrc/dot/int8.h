// The microkernel of the int8 formats, for tile.h. A lane holds four weights of one row. For 2:4:
//
//     window   [ x0 x1 x2 x3 x4 x5 x6 x7 | the same again ...  ]    one token's activations
//     indices  [ 0  2  5  7 | 1  2  4  5 | ...                 ]
//     values   [ row 0      | row 1      | ...                 ]
//
// One shuffle gathers the activations that each row needs from the window. One dot product then
// does the work of two dense ones. For an N:16 pattern, the window holds 16 activations.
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
  static constexpr int kIndexBits = __builtin_ctz(M);
  static constexpr int kLines = kBlock / 4 * N / M, kIndexLines = kLines * kIndexBits / 8;
  // The 2:4 window fills only half of a 16-byte shuffle. With the sign trick, the other half holds
  // the negated activations, so the shuffle also applies each weight's sign.
  static constexpr bool kStoresNegations = kUsesSignTrick && kIsTwoFour;
  static constexpr int kBlockBytes = kStoresNegations ? 2 * kBlock : kBlock;

  // The float totals are summed before the division by 127, so they could overflow where a float
  // matmul would not. They are therefore kept smaller by this factor until the epilogue.
  static constexpr float kHeadroom = 128;

  using Sums = Ints;
  // A line has up to three parts, in this order: the shuffle indices (if sparse), the absolute
  // values (with the sign trick), and the values themselves (unless the shuffle applies the signs).
  // The values need no buffer, because they can be loaded from the weight again.
  static constexpr int kBufferedParts = kIsSparse + kUsesSignTrick,
                       kParts = kBufferedParts + !kStoresNegations;
  struct Line {
    Bytes parts[kParts];
  };

  static ASP_INLINE Line unpack(const char* values, const char* indices, int line) {
    const Bytes weights = load_as<Bytes>(values + line * kCacheLine);
    Line result;
    if constexpr (kIsTwoFour) {
      // A lane's last two values select from the window's last four, so their indices gain 4.
      result.parts[0] = (Bytes)((load_as<Bits>(indices) >> 2 * line & 0x03030303) | 0x04040000);
      if constexpr (kStoresNegations) result.parts[0] |= (weights < 0) & 8;
    } else if constexpr (kIsSparse) {
      const Bits two_lines = load_as<Bits>(indices + line / 2 * kCacheLine);
      result.parts[0] = (Bytes)(two_lines >> line % 2 * 4 & 0x0f0f0f0f);
    }
    if constexpr (kUsesSignTrick) result.parts[kIsSparse] = apply_signs(weights, weights);
    if constexpr (!kStoresNegations) result.parts[kBufferedParts] = weights;
    return result;
  }

  static ASP_INLINE Bytes window(const char* block, int line) {
    if constexpr (M == 16) return broadcast_bytes<16>(block + line / (N / 4) * 16);
    return broadcast_bytes<kBlockBytes / kLines>(block + line * kBlockBytes / kLines);
  }

  static ASP_INLINE Sums accumulate(Sums sums, const Line& line, Bytes x) {
    if constexpr (kIsSparse) x = shuffle_bytes(x, line.parts[0]);
    if constexpr (kUsesSignTrick && !kStoresNegations)
      x = apply_signs(x, line.parts[kBufferedParts]);
    return dot_accumulate(sums, x, line.parts[kIsSparse]);
  }

  // Adds each row's weights to `sums`, as a dot product with activations that are all 1.
  static ASP_INLINE Sums accumulate_weights(Sums sums, const Line& line) {
    if constexpr (kStoresNegations)
      return accumulate(sums, line,
                        broadcast_bytes<16>("\1\1\1\1\1\1\1\1\377\377\377\377\377\377\377\377"));
    const Bytes ones = Bytes{} + 1;
    return dot_accumulate(sums, apply_signs(ones, line.parts[kParts - 1]), line.parts[kIsSparse]);
  }

  // Quantizes kActivationGroup activations of a token into `to`. Those past `count` are zeros.
  //
  // The range from the minimum to the maximum is extended to include zero and divided into 255
  // levels, one of which is exactly zero. Outliers mostly have one sign, so this is about as
  // accurate as symmetric quantization with groups of half the size.
  template <class Scalar>
  static ASP_INLINE ActivationScale quantize_activations(const Scalar* x, const int8_t* smoothing,
                                                         int64_t count, char* to) {
    constexpr uint32_t kSign = 0x80000000;
    // Adding this to a float leaves the nearest integer in the low bits of the mantissa.
    constexpr float kRounder = 0x1.8p23f;
    constexpr int32_t kRounderBits = 0x4b400000;
    Vec values[kActivationGroup / kLanes];
    // The floats are compared as integers, which makes NaN and infinity the most extreme values.
    Ints max_bits = {};
    Bits min_bits = Bits{} + kSign;
    UNROLLED_FOR (int input = 0; input < kActivationGroup; input += kLanes) {
      Vec& value = values[input / kLanes] = load(x + input, count - input);
      prefetch(x + input, kPrefetchBytes);
      if (smoothing && input < count)
        value *= (Vec)((Bits)(127 - load_signed_bytes(smoothing + input)) << 23);
      max_bits = (Ints)value > max_bits ? (Ints)value : max_bits;
      min_bits = (Bits)value > min_bits ? (Bits)value : min_bits;
    }
    const Vec extremes = (Vec)reduce_max_of_two((Vec)max_bits, (Vec)(min_bits ^ kSign));
    const float negated_min = extremes[kLanes / 2],
                exact_scale = (0.5f * extremes[0] + 0.5f * negated_min) / 127;
    // The lower limit keeps scale / kHeadroom from being subnormal.
    const float scale = exact_scale < 0x1p-119f ? 0x1p-119f : exact_scale;
    const float inverse_scale = 1 / scale;
    // The extra 0.01 keeps the minimum from rounding to -128, so only the maximum must be clamped.
    const Vec zero_point =
        splat(negated_min * inverse_scale + 0.01f + (kRounder - 127 + kActivationOffset));
    UNROLLED_FOR (int input = 0; input < kActivationGroup; input += kLanes) {
      const Ints rounded = (Ints)(values[input / kLanes] * inverse_scale + zero_point);
      const Ints limit = Ints{} + (kRounderBits + 127 + kActivationOffset);
      const Ints quantized = rounded < limit ? rounded : limit;
      if constexpr (kStoresNegations) {
        store_with_negations(to + 2 * input, quantized);
      } else {
        store_low_bytes(to + input, quantized);
      }
    }
    // scale - scale turns an infinite scale into NaN. Otherwise an activation function such as ReLU
    // could turn an output of -inf into a plausible zero.
    return {scale / kHeadroom + (scale - scale), int32_t(-((Bits)zero_point)[0] & 0xffff)};
  }
};

#if defined(ASP_VNNI)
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

// The kernel column of an int8 row in core/formats.h.
template <int N, int M>
constexpr FormatKernels int8_kernels([[maybe_unused]] bool has_bf16_and_vbmi) {
#if defined(ASP_VNNI)
  if constexpr (M == 16) {
    if (has_bf16_and_vbmi) return kernels_for_all_dtypes<Int8Vbmi<N>>();
  }
#endif
  return kernels_for_all_dtypes<Int8<N, M>>();
}

}  // namespace
}  // namespace asp
