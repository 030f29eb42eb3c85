// What happens to a finished sum on its way to memory.
#pragma once

#include "core/kernels.h"
#include "core/simd.h"

namespace asp {
namespace {

// These take `Count` vectors in step: one alone is a long chain of latencies.
#define ASP_EACH UNROLLED_FOR (int i = 0; i < Count; i++)

template <int Count, int Terms>
ASP_INLINE void polynomial(const float (&terms)[Terms], Vec (&x)[Count]) {
  Vec sums[Count];
  ASP_EACH sums[i] = splat(terms[0]);
  UNROLLED_FOR (int term = 1; term < Terms; term++) ASP_EACH sums[i] = sums[i] * x[i] + terms[term];
  ASP_EACH x[i] = sums[i];
}

// For x from -126 to 127. The fraction's polynomial is a minimax fit, within 8e-8 of its value.
template <int Count>
ASP_INLINE void power_of_two(Vec (&x)[Count]) {
  const float rounder = 0x1.8p23f + 127;  // adding it leaves the exponent field in the low bits
  Vec whole[Count];
  ASP_EACH whole[i] = x[i] + rounder;
  ASP_EACH x[i] -= whole[i] - rounder;
  polynomial(
      {0.00132764914f, 0.00967554814f, 0.0555071328f, 0.240221196f, 0.693146967f, 1.00000007f}, x);
  ASP_EACH x[i] *= (Vec)((Bits)whole[i] << 23);
}

// x * sigmoid(x * (linear + cubic * x^2))
template <int Count>
ASP_INLINE void times_sigmoid(Vec (&x)[Count], float linear, float cubic) {
  Vec of[Count], powers[Count];
  ASP_EACH of[i] = x[i] * -1.44269504f * (cubic ? linear + cubic * x[i] * x[i] : splat(linear));
  ASP_EACH powers[i] = of[i] < -126.0f ? splat(-126) : of[i];
  power_of_two(powers);
  ASP_EACH x[i] = of[i] > 127.0f ? x[i] * 0.0f : x[i] / (1.0f + powers[i]);
}

// The polynomial is a minimax fit of the normal tail's log2 up to 6, within 1.1e-7 of the tail.
template <int Count>
ASP_INLINE void gelu(Vec (&x)[Count]) {
  Vec tails[Count];
  ASP_EACH tails[i] = (Vec)((Bits)x[i] & 0x7fffffff);
  ASP_EACH tails[i] = tails[i] < 6.0f ? tails[i] : splat(6);
  polynomial({1.91995359e-5f, -6.58752882e-4f, 0.00775472109f, -0.052965674f, -0.45906015f,
              -1.15112206f, -0.999999694f},
             tails);
  power_of_two(tails);
  ASP_EACH x[i] *= x[i] < 0.0f ? (x[i] > -6.0f ? tails[i] : Vec{}) : 1.0f - tails[i];
}

template <int Count>
ASP_INLINE void activate(Vec (&x)[Count], Activation activation) {
  switch (activation) {
    case ASP_IDENTITY: return;
    case ASP_RELU: ASP_EACH x[i] = x[i] < 0.0f ? Vec{} : x[i]; return;
    case ASP_GELU: return gelu(x);
    case ASP_GELU_TANH: return times_sigmoid(x, 1.59576912f, 1.59576912f * 0.044715f);
    case ASP_SILU: return times_sigmoid(x, 1, 0);
  }
}

// Finishes `count` neighbouring elements of y from element `at` on, in each of `Count` rows.
template <class Scalar, int Count = 1>
ASP_INLINE void finish(const Product& product, const Vec* sums, Vec scale, Vec bias, int64_t at,
                       int64_t count) {
  const int64_t width = product.weights.outputs;
  Vec values[Count];
  ASP_EACH values[i] = sums[i] * scale + bias;
  if (const Scalar* residual = static_cast<const Scalar*>(product.residual))
    ASP_EACH values[i] += load(residual + at + i * width, count);
  activate(values, product.activation);
  ASP_EACH store(static_cast<Scalar*>(product.y) + at + i * width, values[i], count);
}

#undef ASP_EACH

// The scales and biases of neighbouring outputs.
struct Affine {
  Vec scale, bias;
  ASP_INLINE Affine(const Product& product, int64_t output, int64_t count)
      : scale(product.scale ? load(product.scale + output, count) : splat(1)),
        bias(product.bias ? load(product.bias + output, count) : Vec{}) {}
};

}  // namespace
}  // namespace asp
