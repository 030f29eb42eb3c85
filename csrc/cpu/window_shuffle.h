// Picks the inputs for one line of a weight in the *general format*, which holds any sparsity
// pattern, with shuffle instructions.
//
// A *line* holds one stored value from each of kPanel (16) rows. Each value has a one-byte index,
// which is its input's position in a *slab* of kSlab (64) inputs. A *window* is an aligned run of
// kWindow (16) inputs in a slab. In a weight with an N:M pattern where M divides 16, such as 4:16
// or 1:4, all indices of a line lie in one window, and that is narrow enough for a shuffle.
//
// `Scalar` is the weight's and the input's type. `Vec` is a SIMD vector of kLanes floats.
#pragma once

#include <type_traits>

#include "core/kernels.h"
#include "core/simd.h"

namespace asp {
namespace {

constexpr int kWindow = 16;
constexpr int kLineVectors = kPanel / kLanes;  // Vectors in one line.

// Returns the first input of the window in which all of a line's indices lie, or -1 if there is no
// such window. An index that is out of bounds lies in no window.
ASP_INLINE int shared_window(const uint8_t* indices) {
  constexpr uint64_t kEachByte = 0x0101010101010101;
  const uint64_t low = load_as<uint64_t>(indices), high = load_as<uint64_t>(indices + 8);
  const uint64_t window = low & (kSlab - kWindow), repeated = window * kEachByte;
  return ((low ^ repeated) | (high ^ repeated)) & 0xf0 * kEachByte ? -1 : int(window);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2's shuffles across a whole vector are slow, but its byte shuffle is fast and picks from 16
// bytes. So the window is stored as four *planes*, each with one byte of every float. In memory,
// the planes are those of bytes 0, 2, 1 and 3.
ASP_INLINE void arrange_window(const float* window, float* to) {
  const auto by_byte = [](const float* eight) {
    const __m256i lanes = _mm256_shuffle_epi8(
        load_as<__m256i>(eight), _mm256_broadcastsi128_si256(_mm_setr_epi8(
                                     0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)));
    return _mm256_permutevar8x32_epi32(lanes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  };
  const __m256i low = by_byte(window), high = by_byte(window + 8);
  store(to, (Vec)_mm256_unpacklo_epi64(low, high));
  store(to + 8, (Vec)_mm256_unpackhi_epi64(low, high));
}

#else
// The other instruction sets pick from the floats as they are.
ASP_INLINE void arrange_window(const float* window, float* to) {
  memcpy(to, window, kWindow * sizeof(float));
}
#endif

// Gives the input for each row of a line, from a window that `arrange_window` has written.
template <class Scalar>
ASP_INLINE void pick_from_window(const float* window, const uint8_t* indices,
                                 Vec (&picked)[kLineVectors]) {
#if defined(__AVX512F__)
  picked[0] = _mm512_permutexvar_ps(_mm512_cvtepu8_epi32(load_as<__m128i>(indices)), load(window));
#elif defined(__AVX2__)
  const auto broadcast = [](const void* from) {
    return _mm256_broadcastsi128_si256(load_as<__m128i>(from));
  };
  // The unpack instructions work within each half of a vector. This order of the rows, in runs of
  // four, makes them come out as 0 to 7 and 8 to 15.
  const __m256i reordered = (__m256i)_mm256_permutevar_ps(
      (__m256)broadcast(indices), _mm256_setr_epi32(0, 2, 0, 0, 1, 3, 0, 0));
  const auto plane = [&](int position) {
    return _mm256_shuffle_epi8(broadcast(window + 4 * position), reordered);
  };
  // The low two bytes of a float that came from bfloat16 are zero.
  const __m256i high = _mm256_unpacklo_epi8(plane(1), plane(3));
  const __m256i low =
      std::is_same_v<Scalar, BFloat16> ? __m256i{} : _mm256_unpacklo_epi8(plane(0), plane(2));
  picked[0] = (Vec)_mm256_unpacklo_epi16(low, high);
  picked[1] = (Vec)_mm256_unpackhi_epi16(low, high);
#elif defined(__aarch64__)
  const uint8x16_t first_bytes = vld1q_u8(indices) % kWindow * 4;
  UNROLLED_FOR (int v = 0; v < kLineVectors; v++) {
    const Bits rows = Bits{0, 0x01010101, 0x02020202, 0x03030303} + v * 0x04040404;
    const Bits bytes = (Bits)vqtbl1q_u8(first_bytes, (uint8x16_t)rows) + 0x03020100;
    picked[v] = (Vec)vqtbl4q_u8(load_as<uint8x16x4_t>(window), (uint8x16_t)bytes);
  }
#else
  UNROLLED_FOR (int row = 0; row < kPanel; row++)
    picked[row / kLanes][row % kLanes] = window[indices[row] % kWindow];
#endif
}

}  // namespace
}  // namespace asp
