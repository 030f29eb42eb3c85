// Writes finished sums, [output][strip], to y.
#pragma once

#include "cpu/epilogue.h"

namespace asp {
namespace {

// The part of y that one task computes.
struct Patch {
  int64_t first_token, tokens, first_output, outputs;
  int strips() const { return ceil_div(tokens, kLanes); }
};

// y is [token][output].
template <class Scalar>
__attribute__((noinline)) void store_rows(const Product product, const Patch patch,
                                          const Vec* sums) {
  const int strips = patch.strips();
  for (int strip = 0; strip < strips; strip++) {
    const int64_t tokens = lesser(kLanes, patch.tokens - strip * kLanes);
    for (int64_t output = 0; output < patch.outputs; output += kLanes) {
      Vec square[kLanes], rows[kLanes];
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++)
        square[lane] = sums[(output + lane) * strips + strip];
      transpose(square);
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) rows[lane] = square[lane];
      const int64_t count = patch.outputs - output, width = product.weights.outputs;
      const Affine affine(product, patch.first_output + output, count);
      int64_t at = (patch.first_token + strip * kLanes) * width + patch.first_output + output;
      for (int token = 0; token < tokens; token++, at += width) {
        finish<Scalar>(product, &rows[token], affine.scale, affine.bias, at, count);
      }
    }
  }
}

// y is [batch][output][pixel].
template <class Scalar>
__attribute__((noinline)) void store_planes(const Product product, const Patch patch,
                                            int64_t pixels, const Vec* sums) {
  const int strips = patch.strips();
  for (int64_t token = 0; token < patch.tokens;) {  // one image's tokens at a time
    const int64_t batch = (patch.first_token + token) / pixels,
                  pixel = (patch.first_token + token) % pixels;
    const int64_t run = lesser(patch.tokens - token, pixels - pixel);
    for (int64_t row = 0; row < patch.outputs; row++) {
      const int64_t output = patch.first_output + row;
      const Vec scale = splat(product.scale ? product.scale[output] : 1);
      const Vec bias = splat(product.bias ? product.bias[output] : 0);
      const float* from = reinterpret_cast<const float*>(sums + row * strips) + token;
      const int64_t at = (batch * product.weights.outputs + output) * pixels + pixel;
      for (int64_t done = 0; done < run; done += kLanes) {
        const Vec sum = load(from + done, run - done);
        finish<Scalar>(product, &sum, scale, bias, at + done, run - done);
      }
    }
    token += run;
  }
}

template <class Scalar>
ASP_INLINE void store_patch(const Product& product, const Image& image, const Patch& patch,
                            const Vec* sums) {
  if (image.planar_output) {
    store_planes<Scalar>(product, patch, image.out_height * image.out_width, sums);
  } else {
    store_rows<Scalar>(product, patch, sums);
  }
}

// A patch's memory in `array`, which is y or is laid out as y.
template <class Scalar>
Wanted patch_memory(const void* array, const Product& product, const Image& image,
                    const Patch& patch) {
  const int64_t outputs = product.weights.outputs, pixels = image.out_height * image.out_width,
                bytes = sizeof(Scalar);
  const uintptr_t base = reinterpret_cast<uintptr_t>(array);
  if (!image.planar_output) {
    return {base + (patch.first_token * outputs + patch.first_output) * bytes, outputs * bytes,
            static_cast<int>(patch.tokens), 1};
  }
  const int64_t first = (patch.first_token / pixels * outputs + patch.first_output) * pixels +
                        patch.first_token % pixels;
  return {base + first * bytes, pixels * bytes, static_cast<int>(patch.outputs),
          static_cast<int>(ceil_div(patch.tokens * bytes, kCacheLine) +
                           (pixels * bytes % kCacheLine != 0))};
}

}  // namespace
}  // namespace asp
