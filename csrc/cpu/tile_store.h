// Writes the finished sums of the float matmul in gemm.h to y. On the way it applies the
// *epilogue*: y = activation(sum * scale + bias + residual).
//
// A *token* is one row of a linear's y, or one output pixel of a convolution. A *strip* is kLanes
// tokens, one in each lane of a vector (`Vec`). `Scalar` is the type of y's elements. A `Matmul`
// holds the call's arguments: y, the weights, and the scale, bias, residual and activation.
//
//     sums  [output][strip]
//     y     [token][output], or [batch][output][pixel] for a *planar* (NCHW) image
#pragma once

#include "cpu/epilogue.h"

namespace asp {
namespace {

// A rectangle of y: a range of tokens by a range of outputs.
struct Patch {
  int64_t first_token, tokens, first_output, outputs;
  int strips() const { return ceil_div(tokens, kLanes); }
};

// Writes the patch's sums to y[token][output]. A vector of `sums` holds one output of several
// tokens, so the sums are transposed first.
template <class Scalar>
__attribute__((noinline)) void store_rows(const Matmul matmul, const Patch patch, const Vec* sums) {
  const int strips = patch.strips();
  for (int strip = 0; strip < strips; strip++) {
    const int64_t tokens = minimum(kLanes, patch.tokens - strip * kLanes);
    for (int64_t output = 0; output < patch.outputs; output += kLanes) {
      Vec square[kLanes], rows[kLanes];
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++)
        square[lane] = sums[(output + lane) * strips + strip];
      transpose(square);
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) rows[lane] = square[lane];
      const int64_t count = patch.outputs - output, width = matmul.weights.outputs;
      const ScaleAndBias scale_and_bias(matmul, patch.first_output + output, count);
      int64_t offset = (patch.first_token + strip * kLanes) * width + patch.first_output + output;
      for (int token = 0; token < tokens; token++, offset += width) {
        apply_epilogue<Scalar>(matmul, &rows[token], scale_and_bias.scale, scale_and_bias.bias,
                               offset, count);
      }
    }
  }
}

// Writes the patch's sums to y[batch][output][pixel], where each image has `pixels` tokens.
template <class Scalar>
__attribute__((noinline)) void store_planes(const Matmul matmul, const Patch patch, int64_t pixels,
                                            const Vec* sums) {
  const int strips = patch.strips();
  for (int64_t token = 0; token < patch.tokens;) {  // One image of the batch at a time.
    const int64_t batch = (patch.first_token + token) / pixels,
                  pixel = (patch.first_token + token) % pixels;
    const int64_t run = minimum(patch.tokens - token, pixels - pixel);
    for (int64_t row = 0; row < patch.outputs; row++) {
      const int64_t output = patch.first_output + row;
      const Vec scale = splat(matmul.scale ? matmul.scale[output] : 1);
      const Vec bias = splat(matmul.bias ? matmul.bias[output] : 0);
      const float* from = reinterpret_cast<const float*>(sums + row * strips) + token;
      const int64_t offset = (batch * matmul.weights.outputs + output) * pixels + pixel;
      for (int64_t done = 0; done < run; done += kLanes) {
        const Vec sum = load(from + done, run - done);
        apply_epilogue<Scalar>(matmul, &sum, scale, bias, offset + done, run - done);
      }
    }
    token += run;
  }
}

// Writes the patch's sums to y in the layout that `image`, the convolution's description, asks for.
template <class Scalar>
ASP_INLINE void store_patch(const Matmul& matmul, const Image& image, const Patch& patch,
                            const Vec* sums) {
  if (image.planar_output) {
    store_planes<Scalar>(matmul, patch, image.out_height * image.out_width, sums);
  } else {
    store_rows<Scalar>(matmul, patch, sums);
  }
}

// Returns the memory that a patch covers in `array`, which is y or the residual, so that it can be
// prefetched. A *run* is a contiguous part of it: the outputs of one token or, in a planar image,
// the tokens of one output. The result is {first address, bytes between runs, number of runs, cache
// lines in a run}.
template <class Scalar>
PrefetchRuns patch_prefetch_runs(const void* array, const Matmul& matmul, const Image& image,
                                 const Patch& patch) {
  const int64_t outputs = matmul.weights.outputs, pixels = image.out_height * image.out_width,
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
