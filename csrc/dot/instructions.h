// The byte shuffles and dot products that the integer and bfloat16 matmuls in dot/ need, for each
// instruction set. `Vec`, `Ints` and `Bits` are SIMD vectors of kLanes floats, int32s and uint32s.
// `Bytes` is a vector of the same size, with four int8s in each lane. ASP_VNNI is defined in the
// builds for AVX512-VNNI and for the 256-bit AVX-VNNI, which have an int8 dot-product instruction.
#pragma once

#include "core/kernels.h"
#include "core/simd.h"

#if !defined(__AVX512F__) && !ASP_CAN_ENCODE_AVX_VNNI
#undef ASP_VNNI
#endif

namespace asp {
namespace {

typedef int8_t Bytes __attribute__((vector_size(kLanes * 4)));

constexpr int kPrefetchBytes = 2048;  // How far ahead of a sequential read to prefetch.

// x86 can only multiply unsigned bytes by signed bytes, but the activations and the weights are
// both signed. So the activations are made unsigned by adding kUnsignedOffset.
//
// Without VNNI, x86 adds pairs of terms in 16 bits. With 8-bit weights and that offset, a pair
// could reach 255 * 127 * 2 and saturate. So for such weights, those builds use the *sign trick*
// instead: the unsigned operand is abs(weight), and the signed operand is the activation times the
// weight's sign.
#if defined(__AVX2__)
constexpr int kUnsignedOffset = 128;
#else
constexpr int kUnsignedOffset = 0;
#endif
#if defined(__AVX2__) && !defined(ASP_VNNI)
#define ASP_SUMS_PAIRS
constexpr bool kUsesSignTrick = true;
#else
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
#if defined(ASP_VNNI) && defined(__AVX512F__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
  return sums;
#elif defined(ASP_VNNI) && defined(ASP_EMULATE_AVX_VNNI)
  // tools/check_native.py defines this macro, to test the AVX-VNNI build on any CPU with AVX2.
  const auto odd_products = [](__m256i x, __m256i weights) {
    return (Ints)_mm256_madd_epi16(_mm256_srli_epi16(x, 8), _mm256_srai_epi16(weights, 8));
  };
  return sums + odd_products((__m256i)x, (__m256i)weights) +
         odd_products(_mm256_slli_epi16((__m256i)x, 8), _mm256_slli_epi16((__m256i)weights, 8));
#elif defined(ASP_VNNI)
  // Without the prefix, the assembler would choose the AVX-512 encoding of the same instruction.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(weights));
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

// Like `dot_accumulate`, for weights from -16 to 16 and activations with kUnsignedOffset. Where x86
// would have to widen the sums of pairs, it leaves them in 16 bits, which hold the results of four
// calls. Only `scale_small_sums` may read the result.
ASP_INLINE Ints dot_accumulate_small(Ints sums, Bytes x, Bytes weights) {
#if defined(ASP_SUMS_PAIRS)
  typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
#if defined(__AVX512F__)
  Shorts result = (Shorts)sums + (Shorts)_mm512_maddubs_epi16((__m512i)x, (__m512i)weights);
#else
  Shorts result = (Shorts)sums + (Shorts)_mm256_maddubs_epi16((__m256i)x, (__m256i)weights);
#endif
  asm("" : "+v"(result));  // Reordering the additions would need more registers.
  return (Ints)result;
#else
  return dot_accumulate(sums, x, weights);
#endif
}

// Stores 32 integers as bytes, plus `kOffset`. An integer above 127 is stored as 127.
//
// With `kWithNegations`, every eight of the bytes are followed by their negations. A shuffle can
// then choose between an activation and its negation, and so apply the sign trick.
template <int kOffset, bool kWithNegations>
ASP_INLINE void store_block(char* to, const Ints (&lanes)[32 / kLanes]) {
#if defined(__AVX2__)
  // x86's pack instructions narrow each 16 bytes separately, which interleaves their operands.
#if defined(__AVX512F__)
  const __m256i interleaved =
      _mm512_cvtsepi16_epi8(_mm512_packs_epi32((__m512i)lanes[0], (__m512i)lanes[1]));
  const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
#else
  const __m256i interleaved =
      _mm256_packs_epi16(_mm256_packs_epi32((__m256i)lanes[0], (__m256i)lanes[1]),
                         _mm256_packs_epi32((__m256i)lanes[2], (__m256i)lanes[3]));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
#endif
  if constexpr (kWithNegations) {
    // Swap the second and third runs of eight, because the unpack instructions interleave too.
    const __m256i bytes =
        _mm256_permutevar8x32_epi32(interleaved, __m256i{order[0], order[2], order[1], order[3]});
    const __m256i negations = _mm256_sub_epi8(__m256i{}, bytes);
    _mm256_storeu_si256((__m256i*)to, _mm256_unpacklo_epi64(bytes, negations));
    _mm256_storeu_si256((__m256i*)to + 1, _mm256_unpackhi_epi64(bytes, negations));
  } else {
    _mm256_storeu_si256((__m256i*)to, _mm256_permutevar8x32_epi32(interleaved, order) ^
                                          _mm256_set1_epi8(char(kOffset)));
  }
#elif defined(__aarch64__)
  UNROLLED_FOR (int i = 0; i < 8; i += 2) {
    const int16x8_t shorts =
        vqmovn_high_s32(vqmovn_s32((int32x4_t)lanes[i]), (int32x4_t)lanes[i + 1]);
    vst1_s8(reinterpret_cast<int8_t*>(to) + i * kLanes, vqmovn_s16(shorts));
  }
#else
  typedef int8_t Narrow __attribute__((vector_size(kLanes)));
  UNROLLED_FOR (int i = 0; i < 8; i++) {
    const Narrow bytes = __builtin_convertvector(lanes[i] < 127 ? lanes[i] : Ints{} + 127, Narrow);
    memcpy(to + i * kLanes, &bytes, kLanes);
  }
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

// Returns each lane's result of `dot_accumulate_small` times that lane's byte of `factors`.
ASP_INLINE Ints scale_small_sums(Ints sums, const int8_t* factors) {
#if defined(ASP_SUMS_PAIRS) && defined(__AVX512F__)
  const __m128i bytes = load_as<__m128i>(factors);
  const __m256i twice =
      _mm256_set_m128i(_mm_unpackhi_epi8(bytes, bytes), _mm_unpacklo_epi8(bytes, bytes));
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_cvtepi8_epi16(twice));
#elif defined(ASP_SUMS_PAIRS)
  const __m128i bytes = _mm_cvtsi64_si128(load_as<int64_t>(factors));
  const __m128i twice = _mm_unpacklo_epi8(bytes, bytes);
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_cvtepi8_epi16(twice));
#else
  return sums * load_signed_bytes(factors);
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

// Returns the shuffle indices for line number `line` of a 2:4 block, whose window holds 8 inputs.
ASP_INLINE Bytes two_four_indices(const char* indices, int line) {
  // A lane's last two values select from the window's last four, so their indices gain 4.
  return (Bytes)((load_as<Bits>(indices) >> 2 * line & 0x03030303) | 0x04040000);
}

// Returns the largest lane of vectors[i] in lane i, and overwrites the vectors. The lanes' bits are
// compared as integers. It is a transpose in which each stage also halves the number of vectors.
template <int Size = kLanes / 2>
ASP_INLINE Vec reduce_max_of_each(Vec (&vectors)[kLanes]) {
  UNROLLED_FOR (int i = 0; i < Size; i++) {
    Vec upper = vectors[i], lower = vectors[i + Size];
    swap_blocks<Size>(upper, lower, std::make_integer_sequence<int, kLanes>());
    vectors[i] = (Vec)((Ints)upper > (Ints)lower ? (Ints)upper : (Ints)lower);
  }
  if constexpr (Size > 1) return reduce_max_of_each<Size / 2>(vectors);
  return vectors[0];
}

}  // namespace
}  // namespace asp
