// The byte shuffles and dot products that the int8 and bfloat16 matmuls in dot/ need, for each
// instruction set. `Vec`, `Ints` and `Bits` are SIMD vectors of kLanes floats, int32s and uint32s.
// `Bytes` is a vector of the same size, with four int8s in each lane. ASP_VNNI is defined in the
// build for AVX512-VNNI, which has an int8 dot-product instruction.
#pragma once

#include "core/simd.h"

namespace asp {
namespace {

typedef int8_t Bytes __attribute__((vector_size(kLanes * 4)));

constexpr int kPrefetchBytes = 2048;  // How far ahead of a sequential read to prefetch.

// x86 can only multiply unsigned bytes by signed bytes, but the activations and the weights are
// both signed.
//
// With VNNI, the activations are made unsigned by adding kActivationOffset.
//
// Without VNNI, x86 adds pairs of terms in 16 bits. With the offset, a pair could reach
// 255 * 127 * 2 and saturate. So those builds use the *sign trick* instead: the unsigned operand is
// abs(weight), and the signed operand is the activation times the weight's sign.
#if defined(ASP_VNNI)
constexpr int kActivationOffset = 128;
constexpr bool kUsesSignTrick = false;
#elif defined(__AVX2__)
constexpr int kActivationOffset = 0;
constexpr bool kUsesSignTrick = true;
#else
constexpr int kActivationOffset = 0;
constexpr bool kUsesSignTrick = false;
#endif

// Fills a vector with copies of the `Count` bytes at `from`. `Count` is 4, 8 or 16.
template <int Count>
ASP_INLINE Bytes broadcast_bytes(const char* from) {
  typedef int64_t Longs __attribute__((vector_size(kLanes * 4)));
  if constexpr (Count == 4) return (Bytes)(Ints{} + load_as<int32_t>(from));
  if constexpr (Count == 8) return (Bytes)(Longs{} + load_as<int64_t>(from));
#if defined(__AVX512F__)
  return (Bytes)_mm512_broadcast_i32x4(load_as<__m128i>(from));
#elif defined(__AVX2__)
  return (Bytes)_mm256_broadcastsi128_si256(load_as<__m128i>(from));
#else
  return load_as<Bytes>(from);
#endif
}

// Returns window[indices[i]] in byte i. Each 16 bytes of the vector are shuffled separately.
ASP_INLINE Bytes shuffle_bytes(Bytes window, Bytes indices) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_shuffle_epi8((__m512i)window, (__m512i)indices);
#elif defined(__AVX2__)
  return (Bytes)_mm256_shuffle_epi8((__m256i)window, (__m256i)indices);
#elif defined(__aarch64__)
  return (Bytes)vqtbl1q_s8((int8x16_t)window, (uint8x16_t)indices);
#else
  int8_t from[16], positions[16], picked[16];
  memcpy(from, &window, 16), memcpy(positions, &indices, 16);
  for (int i = 0; i < 16; i++) picked[i] = from[positions[i]];
  return load_as<Bytes>(picked);
#endif
}

// Negates the bytes of x for which `signs` is negative. Without the sign trick it returns x.
ASP_INLINE Bytes apply_signs(Bytes x, [[maybe_unused]] Bytes signs) {
#if defined(ASP_VNNI)
  return x;
#elif defined(__AVX512F__)
  const __mmask64 negative = _mm512_movepi8_mask((__m512i)signs);
  return (Bytes)_mm512_mask_sub_epi8((__m512i)x, negative, __m512i{}, (__m512i)x);
#elif defined(__AVX2__)
  return (Bytes)_mm256_sign_epi8((__m256i)x, (__m256i)signs);
#else
  return x;
#endif
}

// Adds the dot product of each lane's four bytes of x and `weights` to that lane of `sums`. Inline
// assembly works with older compilers, and stops GCC from copying the sums between registers.
ASP_INLINE Ints dot_accumulate(Ints sums, Bytes x, Bytes weights) {
#if defined(ASP_VNNI)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
  return sums;
#elif defined(__AVX512F__)
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
  return sums;
#elif defined(__AVX2__)
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  return sums;
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)weights);
#else
  typedef int16_t Shorts __attribute__((vector_size(16)));
  typedef uint16_t Words __attribute__((vector_size(16)));
  const auto even = [](Bytes bytes) { return (Shorts)((Words)bytes << 8) >> 8; };
  const Shorts pairs = even(x) * even(weights) + ((Shorts)x >> 8) * ((Shorts)weights >> 8);
  return sums + ((Ints)((Bits)pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}

// Stores the lowest byte of each lane.
ASP_INLINE void store_low_bytes(char* to, Ints lanes) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)lanes);
#elif defined(__AVX2__)
  const Bytes low_bytes = shuffle_bytes((Bytes)lanes, (Bytes)(Ints{} + 0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128((__m256i)low_bytes),
                                           _mm256_extracti128_si256((__m256i)low_bytes, 1));
#elif defined(__aarch64__)
  const Bytes bytes = shuffle_bytes((Bytes)lanes, (Bytes)(Ints{} + 0x0c080400));
#else
  typedef int8_t Narrow __attribute__((vector_size(kLanes)));
  const Narrow bytes = __builtin_convertvector(lanes, Narrow);
#endif
  memcpy(to, &bytes, kLanes);
}

// Stores the lowest byte of each lane, and follows every eight of those bytes with their negations.
// A shuffle can then choose between an activation and its negation, and so apply the sign trick.
ASP_INLINE void store_with_negations(char* to, Ints lanes) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)lanes);
  const __m128i negations = _mm_sub_epi8(__m128i{}, bytes);
  const __m128i windows[] = {_mm_unpacklo_epi64(bytes, negations),
                             _mm_unpackhi_epi64(bytes, negations)};
  memcpy(to, windows, sizeof(windows));
#else
  store_low_bytes(to, lanes);
  store_low_bytes(to + kLanes, (Ints) - (Bits)lanes);
#endif
}

// Loads one byte for each lane, and sign-extends it.
ASP_INLINE Ints load_signed_bytes(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(load_as<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from)));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

// Multiplies lanes that fit in int16 by the int16 in the low half of `factor`. The high half of
// `factor` must be zero.
ASP_INLINE Ints multiply_int16(Ints lanes, const int32_t& factor) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)lanes, _mm512_set1_epi32(factor));
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)lanes, _mm256_set1_epi32(factor));
#else
  return lanes * int16_t(factor);
#endif
}

// Fills the first half of the result with the largest lane of `upper`, and the second half with the
// largest lane of `lower`. The lanes' bits are compared as integers.
template <int Size = kLanes / 2>
ASP_INLINE Ints reduce_max_of_two(Vec upper, Vec lower) {
  // Cut both vectors into runs of `Size` lanes. `upper` gets the even runs of both, interleaved,
  // and `lower` gets the odd runs.
  swap_blocks<Size>(upper, lower, std::make_integer_sequence<int, kLanes>());
  const Ints lanes = (Ints)upper > (Ints)lower ? (Ints)upper : (Ints)lower;
  if constexpr (Size > 1) return reduce_max_of_two<Size / 2>((Vec)lanes, (Vec)lanes);
  return lanes;
}

// How one group of 128 consecutive activations in a row of x was quantized:
//
//     activation = scale * kHeadroom * (quantized + negated_zero_point)
//
// Each weight format's kernel defines its own kHeadroom. The scale is smaller by that factor so
// that float sums cannot overflow, and the kernel multiplies its result by the factor at the end.
struct ActivationScale {
  float scale;
  int32_t negated_zero_point;  // An int16 in the low half, as `multiply_int16` takes it.
};

}  // namespace
}  // namespace asp
