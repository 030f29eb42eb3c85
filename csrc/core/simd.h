// The vector types, and the few operations on them that differ between instruction sets.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>

#include "core/asp.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ASP_INLINE inline __attribute__((always_inline))
// `for` loops that the compiler must unroll, and must not unroll.
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for

// All kernel code is in anonymous namespaces. The kernels are compiled once for each instruction
// set, and the linker must not merge those copies.
namespace asp {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;  // 32-bit lanes in a vector.
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Vectors of kLanes floats, signed integers and unsigned integers.
typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves
    __attribute__((vector_size(kLanes * 2)));  // Half as wide: 16 bits for each lane.

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls `run` with a dummy value whose type is the dtype's C++ type.
template <class Run>
AspStatus dispatch_dtype(AspDtype dtype, const Run& run) {
  return dtype == ASP_FLOAT32    ? run(float{})
         : dtype == ASP_BFLOAT16 ? run(BFloat16{})
                                 : run(Float16{});
}

// An unaligned load.
template <class Vector>
ASP_INLINE Vector load_as(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

// Returns a vector with `value` in every lane.
ASP_INLINE Vec splat(float value) { return value - Vec{}; }

// Loads 16-bit words and zero-extends them to 32 bits.
ASP_INLINE Bits load_halves(const void* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32(load_as<__m256i>(from));
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32(load_as<__m128i>(from));
#else
  return __builtin_convertvector(load_as<Halves>(from), Bits);
#endif
}

// Stores the low 16 bits of each lane.
ASP_INLINE void store_halves(void* to, Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  memcpy(to, &halves, sizeof halves);
}

// `load` converts from the array's type to float32. `store` converts back, and rounds to nearest
// even.
ASP_INLINE Vec load(const float* from) { return load_as<Vec>(from); }
ASP_INLINE void store(float* to, Vec value) { memcpy(to, &value, sizeof value); }

ASP_INLINE Vec load(const BFloat16* from) { return (Vec)(load_halves(from) << 16); }
ASP_INLINE void store(BFloat16* to, Vec value) {
  const Bits bits = (Bits)value, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  store_halves(to, value == value ? nearest_even : Bits{} + 0x7fc0);
}

ASP_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return (Vec)_mm512_cvtph_ps(load_as<__m256i>(from));
#elif defined(__AVX2__)
  return (Vec)_mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(__aarch64__)
  return (Vec)vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  const Bits half = load_halves(from), magnitude = half & 0x7fff;
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  // 112 is the difference between the exponent biases of float32 (127) and float16 (15).
  const Bits finite = magnitude < 0x400 ? subnormal : (magnitude << 13) + (112u << 23);
  return (Vec)((magnitude >= 0x7c00 ? (magnitude << 13) | 0x7f800000 : finite) |
               ((half & 0x8000) << 16));
#endif
}

ASP_INLINE void store(Float16* to, Vec value) {
#if defined(__AVX512F__)
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  const float16x4_t halves = vcvt_f16_f32((float32x4_t)value);
  memcpy(to, &halves, sizeof halves);
#else
  const Bits magnitude = (Bits)value & 0x7fffffff;
  // Adding 0.5 rounds a tiny value to a multiple of 2^-24, the spacing of float16's subnormals.
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits too_large = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits half = magnitude >= 0x47800000  ? too_large
                    : magnitude < 0x38800000 ? subnormal
                                             : normal;
  store_halves(to, half | (((Bits)value >> 16) & 0x8000));
#endif
}

// Loads the first `count` lanes, and sets the others to zero. `count` may be negative or too large.
template <class Scalar>
ASP_INLINE Vec load(const Scalar* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  Scalar padded[kLanes] = {};
  if (count > 0) memcpy(padded, from, count * sizeof(Scalar));
  return load(padded);
}

// Stores the first `count` lanes. `count` may be negative or too large.
template <class Scalar>
ASP_INLINE void store(Scalar* to, Vec value, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
  Scalar padded[kLanes];
  store(padded, value);
  if (count > 0) memcpy(to, padded, count * sizeof(Scalar));
}

// Returns four[indices[i] % 4] in lane i.
ASP_INLINE Vec shuffle_four(const float* four, Bits indices) {
#if defined(__AVX512F__)
  return (Vec)_mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(four)), (__m512i)indices);
#elif defined(__AVX2__)
  return (Vec)_mm256_permutevar_ps(_mm256_broadcast_ps((const __m128*)four), (__m256i)indices);
#elif defined(__aarch64__)
  const Bits bytes = (indices & 3) * 0x04040404 + 0x03020100;
  return (Vec)vqtbl1q_u8(load_as<uint8x16_t>(four), (uint8x16_t)bytes);
#else
  const Ints odd = (indices & 1) != 0;
  const Vec low = odd ? splat(four[1]) : splat(four[0]),
            high = odd ? splat(four[3]) : splat(four[2]);
  return (indices & 2) != 0 ? high : low;
#endif
}

// Sets to[i] = splat(from[i]), where `Count` is 1, 2 or 4. It uses one load and `Count` shuffles
// instead of `Count` broadcast loads, because the CPU's load units limit the speed of its callers.
template <int Count>
ASP_INLINE void splat_consecutive(const float* from, Vec (&to)[Count]) {
#if defined(__AVX2__)
  if constexpr (Count > 1) {
#if defined(__AVX512F__)
    __m512i all = Count == 4 ? _mm512_broadcast_i32x4(load_as<__m128i>(from))
                             : _mm512_set1_epi64(load_as<int64_t>(from));
#define ASP_SPLAT(lane) (Vec) _mm512_shuffle_epi32(all, _MM_PERM_ENUM(lane * 0x55))
#else
    __m256i all = Count == 4 ? _mm256_broadcastsi128_si256(load_as<__m128i>(from))
                             : _mm256_set1_epi64x(load_as<int64_t>(from));
#define ASP_SPLAT(lane) (Vec) _mm256_shuffle_epi32(all, lane * 0x55)
#endif
    asm("" : "+v"(all));  // Stops the compiler from turning this into separate loads.
    to[0] = ASP_SPLAT(0), to[1] = ASP_SPLAT(1);
    if constexpr (Count == 4) to[2] = ASP_SPLAT(2), to[3] = ASP_SPLAT(3);
#undef ASP_SPLAT
    return;
  }
#endif
  UNROLLED_FOR (int i = 0; i < Count; i++) to[i] = splat(from[i]);
}

// Returns slab[indices[i]] in lane i. `slab` points to 64 floats, so each index is below 64.
ASP_INLINE Vec gather_from_slab(const float* slab, const uint8_t* indices) {
#if defined(__AVX512F__)
  const __m512i wide = _mm512_cvtepu8_epi32(load_as<__m128i>(indices));
  const Vec low = (Vec)_mm512_permutex2var_ps(load(slab), wide, load(slab + 16));
  const Vec high = (Vec)_mm512_permutex2var_ps(load(slab + 32), wide, load(slab + 48));
  return ((Ints)wide & 32) != 0 ? high : low;
#else
  Vec picked = {};
  UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) picked[lane] = slab[indices[lane]];
  return picked;
#endif
}

// One stage of a transpose. It cuts both vectors into blocks of `Size` lanes, and interleaves them:
//
//     upper [ a0 a1 a2 a3 ]        [ a0 b0 a2 b2 ]
//     lower [ b0 b1 b2 b3 ]   ->   [ a1 b1 a3 b3 ]
template <int Size, int... Lane>
ASP_INLINE void swap_blocks(Vec& upper, Vec& lower, std::integer_sequence<int, Lane...>) {
  const Vec a = upper, b = lower;
#if defined(__clang__)
  upper = __builtin_shufflevector(a, b, (Lane & Size ? Lane - Size + kLanes : Lane)...);
  lower = __builtin_shufflevector(a, b, (Lane & Size ? Lane + kLanes : Lane + Size)...);
#else
  upper = __builtin_shuffle(a, b, Ints{(Lane & Size ? Lane - Size + kLanes : Lane)...});
  lower = __builtin_shuffle(a, b, Ints{(Lane & Size ? Lane + kLanes : Lane + Size)...});
#endif
}

// Transposes a kLanes x kLanes matrix in place. Each vector is one row.
template <int Size = kLanes / 2>
ASP_INLINE void transpose(Vec (&square)[kLanes]) {
  UNROLLED_FOR (int row = 0; row < kLanes; row++) {
    if (!(row & Size)) {
      swap_blocks<Size>(square[row], square[row | Size], std::make_integer_sequence<int, kLanes>());
    }
  }
  if constexpr (Size > 1) transpose<Size / 2>(square);
}

// Reduces all lanes to one value with `combine`, such as a sum or a maximum.
template <int Size = kLanes / 2, class Combine>
ASP_INLINE float reduce_lanes(Vec lanes, const Combine& combine) {
  Vec others = lanes;
  swap_blocks<Size>(lanes, others, std::make_integer_sequence<int, kLanes>());
  if constexpr (Size > 1) return reduce_lanes<Size / 2>(combine(lanes, others), combine);
  return combine(lanes, others)[0];
}

// Locality hints for `prefetch`.
constexpr int kToL1 = 3, kToL2 = 1;

// Prefetches the address `bytes_ahead` past `base`. That address may be outside every array, which
// is undefined behaviour for pointer arithmetic, so it is computed as an integer.
template <int kLocality = kToL1>
ASP_INLINE void prefetch(const void* base, int64_t bytes_ahead) {
  __builtin_prefetch((const void*)((uintptr_t)base + bytes_ahead), 0, kLocality);
}

}  // namespace
}  // namespace asp
