// The epilogue of every matmul, which is applied to the sums in registers before they are stored:
//
//     y = activation(sum * scale + bias + residual)
//
// A `Vec` is a SIMD vector of floats, and `splat` fills one with copies of a number. A *token* is
// one row of y, and `Scalar` is the type of y's elements. `Bits` is a vector of as many uint32s.
// A `Matmul` holds one call's operands, of which the scale, the bias and the residual may be null.
#pragma once

#include "core/kernels.h"
#include "core/simd.h"

namespace asp {
namespace {

// The functions below work in place on `Count` vectors. ASP_EACH repeats a statement for each
// vector i, which interleaves independent instructions. With one vector at a time, each instruction
// would wait for the result of the instruction before it.
#define ASP_EACH UNROLLED_FOR (int i = 0; i < Count; i++)

// Evaluates a polynomial by Horner's rule. `terms` starts with the highest power's coefficient.
template <int Count, int Terms>
ASP_INLINE void polynomial(const float (&terms)[Terms], Vec (&x)[Count]) {
  Vec sums[Count];
  ASP_EACH sums[i] = splat(terms[0]);
  UNROLLED_FOR (int term = 1; term < Terms; term++) ASP_EACH sums[i] = sums[i] * x[i] + terms[term];
  ASP_EACH x[i] = sums[i];
}

// Computes 2^x for x from -126 to 127. The polynomial is a minimax fit of 2^fraction, with a
// relative error below 8e-8.
template <int Count>
ASP_INLINE void exp2_in_place(Vec (&x)[Count]) {
  // Adding this to x leaves round(x) + 127, the biased exponent of the result, in the low bits.
  const float rounder = 0x1.8p23f + 127;
  Vec rounded[Count];
  ASP_EACH rounded[i] = x[i] + rounder;
  ASP_EACH x[i] -= rounded[i] - rounder;
  polynomial(
      {0.00132764914f, 0.00967554814f, 0.0555071328f, 0.240221196f, 0.693146967f, 1.00000007f}, x);
  ASP_EACH x[i] *= (Vec)((Bits)rounded[i] << 23);
}

// Computes x * sigmoid(x * (linear + cubic * x^2)), which covers SiLU and the tanh form of GELU.
template <int Count>
ASP_INLINE void times_sigmoid(Vec (&x)[Count], float linear, float cubic) {
  Vec exponents[Count], powers[Count];
  // sigmoid(z) is 1 / (1 + 2^(-z * log2(e))), and log2(e) is 1.44269504.
  ASP_EACH exponents[i] =
      x[i] * -1.44269504f * (cubic ? linear + cubic * x[i] * x[i] : splat(linear));
  ASP_EACH powers[i] = exponents[i] < -126.0f ? splat(-126) : exponents[i];
  exp2_in_place(powers);
  ASP_EACH x[i] = exponents[i] > 127.0f ? x[i] * 0.0f : x[i] / (1.0f + powers[i]);
}

// Computes the exact (erf) form of GELU from the normal distribution's tail probability, P(Z >
// |x|). The polynomial is a minimax fit of the tail's log2 up to |x| = 6. The tail's error is below
// 1.1e-7.
template <int Count>
ASP_INLINE void gelu(Vec (&x)[Count]) {
  Vec magnitudes[Count], tails[Count];
  // Comparing the bits as integers takes one instruction.
  ASP_EACH {
    const Ints bits = (Ints)x[i] & 0x7fffffff, limit = (Ints)splat(6);
    tails[i] = magnitudes[i] = (Vec)(bits < limit ? bits : limit);
  }
  polynomial({1.91995359e-5f, -6.58752882e-4f, 0.00775472109f, -0.052965674f, -0.45906015f,
              -1.15112206f, -0.999999694f},
             tails);
  exp2_in_place(tails);
  ASP_EACH x[i] = (x[i] < 0.0f ? Vec{} : x[i]) - magnitudes[i] * tails[i];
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

// Applies the epilogue and writes the result to y, for `Count` consecutive tokens. `sums[i]` holds
// consecutive outputs of token i, and only its first `count` lanes are written. `offset` is the
// position in y, and in the residual, of lane 0 of `sums[0]`.
template <class Scalar, int Count = 1>
ASP_INLINE void apply_epilogue(const Matmul& matmul, const Vec* sums, Vec scale, Vec bias,
                               int64_t offset, int64_t count) {
  const int64_t width = matmul.weights.outputs;
  Vec values[Count];
  ASP_EACH values[i] = sums[i] * scale + bias;
  if (const Scalar* residual = static_cast<const Scalar*>(matmul.residual))
    ASP_EACH values[i] += load(residual + offset + i * width, count);
  activate(values, matmul.activation);
  ASP_EACH store(static_cast<Scalar*>(matmul.y) + offset + i * width, values[i], count);
}

#undef ASP_EACH

// The scales and the biases of `count` consecutive outputs, from `output` on. If the matmul has no
// scales they are 1, and if it has no biases they are 0.
struct ScaleAndBias {
  Vec scale, bias;
  ASP_INLINE ScaleAndBias(const Matmul& matmul, int64_t output, int64_t count)
      : scale(matmul.scale ? load(matmul.scale + output, count) : splat(1)),
        bias(matmul.bias ? load(matmul.bias + output, count) : Vec{}) {}
};

}  // namespace
}  // namespace asp
