// What happens to a finished sum on its way to memory.
#pragma once

#include "core/problem.h"
#include "core/simd.h"

namespace asp {
namespace {

// 2^k e^r with |r| <= ln(2)/2, and e^r by its Taylor series. Saturates at e^-87 and e^88.
ASP_INLINE Vec exponential(Vec x) {
  x = x < -87.0f ? splat(-87.0f) : x;
  x = x > 88.0f ? splat(88.0f) : x;
  const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + rounder, k = shifted - rounder;
  const Vec r = x - k * 0.693359375f + k * 2.12194440e-4f;  // ln(2) in two parts
  Vec series = r * (1.0f / 720) + 1.0f / 120;
  series = ((((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
  return series * (Vec)(((Bits)shifted + 127) << 23);
}

ASP_INLINE Vec times_sigmoid(Vec x, Vec of) {
  return of < -88.0f ? x * 0.0f : x / (1.0f + exponential(-of));
}

// erfc by Abramowitz and Stegun 7.1.26, within 1.5e-7.
ASP_INLINE Vec gelu(Vec x) {
  const Vec z = (Vec)((Bits)x & 0x7fffffff) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  const Vec series =
      ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t +
       0.254829592f) *
      t;
  // Cut off early: smaller tails would be subnormal, and slow.
  const Vec exponent = -z * z,
            tail = 0.5f * series * exponential(exponent < -60.0f ? splat(-60.0f) : exponent);
  return x * (x < 0.0f ? (exponent < -60.0f ? Vec{} : tail) : 1.0f - tail);
}

ASP_INLINE Vec activate(Vec x, Activation activation) {
  switch (activation) {
    case ASP_IDENTITY: return x;
    case ASP_RELU: return x < 0.0f ? Vec{} : x;
    case ASP_GELU: return gelu(x);
    case ASP_GELU_TANH: return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
    case ASP_SILU: return times_sigmoid(x, x);
  }
  return x;
}

// Finishes `count` neighbouring elements of y, from element `at` on.
template <class Scalar>
ASP_INLINE void finish(const Product& product, Vec sum, Vec scale, Vec bias, int64_t at,
                       int64_t count) {
  Vec value = sum * scale + bias;
  if (product.residual) value += load(static_cast<const Scalar*>(product.residual) + at, count);
  store(static_cast<Scalar*>(product.y) + at, activate(value, product.activation), count);
}

// The scales and biases of neighbouring outputs.
struct Affine {
  Vec scale, bias;
  ASP_INLINE Affine(const Product& product, int64_t output, int64_t count)
      : scale(product.scale ? load(product.scale + output, count) : splat(1)),
        bias(product.bias ? load(product.bias + output, count) : Vec{}) {}
};

}  // namespace
}  // namespace asp
