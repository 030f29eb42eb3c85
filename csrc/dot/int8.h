// The int8 formats, for tile.h. A lane holds four weights of one row:
//
//     window   [ x0 x1 x2 x3 x4 x5 x6 x7 | the same again ...  ]    one token's activations
//     places   [ 0  2  5  7 | 1  2  4  5 | ...                 ]
//     codes    [ row 0      | row 1      | ...                 ]
//
// One shuffle gathers each row's activations, and one dot product then stands for two dense ones.
#pragma once

#include "dot/matmul.h"

namespace asp {
namespace {

template <int N, int M>
struct Int8 {
  static constexpr bool kIsSparse = N < M, kIsTwoFour = N == 2 && M == 4, kIsScaled = true;
  static_assert(!kIsSparse || kIsTwoFour || (M == 16 && (N == 4 || N == 8)),
                "no shuffle is written for this pattern");
  static constexpr int kIndexBits = __builtin_ctz(M);
  static constexpr int kLines = kBlock / 4 * N / M, kIndexLines = kLines * kIndexBits / 8;
  // A window of 8 leaves room for their negations, so a place can carry the weight's sign.
  static constexpr bool kNegates = kMovesSigns && kIsTwoFour;
  static constexpr int kBlockBytes = kNegates ? 2 * kBlock : kBlock;  // of one token

  // The totals are kept smaller by this, so that they overflow no sooner than floats would.
  static constexpr float kHeadroom = 128;

  using Sums = Ints;
  // The places, the magnitudes and the codes, as far as it needs them. The codes need no stash.
  static constexpr int kStashed = kIsSparse + kMovesSigns, kParts = kStashed + !kNegates;
  struct Line {
    Bytes parts[kParts];
  };

  static ASP_INLINE Line expand(const char* values, const char* indices, int line) {
    const Bytes codes = load_as<Bytes>(values + line * kCacheLine);
    Line result;
    if constexpr (kIsTwoFour) {
      result.parts[0] = (Bytes)((load_as<Bits>(indices) >> 2 * line & 0x03030303) | 0x04040000);
      if constexpr (kNegates) result.parts[0] |= (codes < 0) & 8;
    } else if constexpr (kIsSparse) {
      const Bits both = load_as<Bits>(indices + line / 2 * kCacheLine);
      result.parts[0] = (Bytes)(both >> line % 2 * 4 & 0x0f0f0f0f);
    }
    if constexpr (kMovesSigns) result.parts[kIsSparse] = with_signs(codes, codes);
    if constexpr (!kNegates) result.parts[kStashed] = codes;
    return result;
  }

  static ASP_INLINE Bytes window(const char* block, int line) {
    if constexpr (M == 16) return repeat<16>(block + line / (N / 4) * 16);
    return repeat<kBlockBytes / kLines>(block + line * kBlockBytes / kLines);
  }

  static ASP_INLINE Sums add(Sums sums, const Line& line, Bytes x) {
    if constexpr (kIsSparse) x = pick(x, line.parts[0]);
    if constexpr (kMovesSigns && !kNegates) x = with_signs(x, line.parts[kStashed]);
    return add_dots(sums, x, line.parts[kIsSparse]);
  }

  // For each row's sum of codes, by which the activations' zero point counts.
  static ASP_INLINE Sums add_codes(Sums sums, const Line& line) {
    if constexpr (kNegates)
      return add(sums, line, repeat<16>("\1\1\1\1\1\1\1\1\377\377\377\377\377\377\377\377"));
    const Bytes ones = Bytes{} + 1;
    return add_dots(sums, with_signs(ones, line.parts[kParts - 1]), line.parts[kIsSparse]);
  }

  // Rounds `count` inputs, up to a group, to 255 levels from the least to the greatest. One of the
  // levels is zero. Outliers mostly lie on one side, so this is as fine as half the group would be.
  template <class Scalar>
  static ASP_INLINE Scale prepare(const Scalar* x, const int8_t* shifts, int64_t count, char* to) {
    constexpr uint32_t kSign = 0x80000000;
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    constexpr int32_t kRounderBits = 0x4b400000;
    Vec values[kScaleGroup / kLanes];
    Ints greatest = {};  // as integers, NaN and inf lie farthest out
    Bits least = Bits{} + kSign;
    UNROLLED_FOR (int at = 0; at < kScaleGroup; at += kLanes) {
      Vec& value = values[at / kLanes] = load(x + at, count - at);
      prefetch(x + at, kPrefetchBytes);
      if (shifts && at < count) value *= (Vec)((Bits)(127 - load_signed_bytes(shifts + at)) << 23);
      greatest = (Ints)value > greatest ? (Ints)value : greatest;
      least = (Bits)value > least ? (Bits)value : least;
    }
    const Vec ends = (Vec)largest_lanes((Vec)greatest, (Vec)(least ^ kSign));
    const float below = ends[kLanes / 2], span = (0.5f * ends[0] + 0.5f * below) / 127;
    const float step = span < 0x1p-119f ? 0x1p-119f : span, factor = 1 / step;  // never subnormal
    // Leaning upwards keeps the least input above -128, so only the greatest needs a limit.
    const Vec zero = splat(below * factor + 0.01f + (kRounder - 127 + kByteOffset));
    UNROLLED_FOR (int at = 0; at < kScaleGroup; at += kLanes) {
      const Ints rounded = (Ints)(values[at / kLanes] * factor + zero);
      const Ints limit = Ints{} + (kRounderBits + 127 + kByteOffset);
      const Ints codes = rounded < limit ? rounded : limit;
      if constexpr (kNegates) {
        store_with_negations(to + 2 * at, codes);
      } else {
        store_low_bytes(to + at, codes);
      }
    }
    // NaN for inf too: an activation could turn -inf into a plausible zero.
    return {step / kHeadroom + (step - step), int32_t(-((Bits)zero)[0] & 0xffff)};
  }
};

#if defined(ASP_VNNI)
// On Zen 4, repeating 16 bytes takes a shuffle's turn. VBMI reaches them from every lane.
template <int N>
struct Int8Vbmi : Int8<N, 16> {
  using Line = typename Int8<N, 16>::Line;

  static ASP_INLINE Bytes window(const char* block, int line) {
    return (Bytes)_mm512_castsi128_si512(load_as<__m128i>(block + line / (N / 4) * 16));
  }

  static ASP_INLINE Ints add(Ints sums, const Line& line, Bytes x) {
    asm("vpermb %1, %2, %0" : "=v"(x) : "v"(x), "v"(line.parts[0]));
    return add_dots(sums, x, line.parts[1]);
  }
};
#endif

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
