// Compiled once for each instruction set, with ASP_KERNELS naming the table that it defines.
#include "cpu/attention.h"
#include "cpu/cached_attention.h"
#include "cpu/gemm.h"
#include "cpu/gemv.h"
#include "cpu/kept_gradient.h"
#include "cpu/pack_two_four.h"
#include "cpu/sparsify.h"
#include "masks/anneal.h"
#include "masks/apply_mask.h"
#include "masks/best_mask.h"

namespace asp {
namespace {

Status convolve(const Product& product, const Image& image) {
  if (asp_check(&product.weights, product.threads) != ASP_DONE) return ASP_DAMAGED;
  return with_scalar(product.weights.dtype,
                     [&](auto scalar) { return gemm<decltype(scalar)>(product, image); });
}

Status linear(const Product& product) {
  const int64_t tokens = product.tokens, inputs = product.weights.inputs;
  if (tokens <= most_gemv_tokens(product.weights.format)) {
    return with_scalar(product.weights.dtype,
                       [&](auto scalar) { return gemv<decltype(scalar)>(product); });
  }
  Image rows = {};
  rows.channels = rows.column_stride = inputs;
  rows.width = rows.out_width = tokens;
  rows.span = tokens * inputs;
  rows.height = rows.out_height = rows.channel_stride = 1;
  rows.kernel_height = rows.kernel_width = rows.step_across = 1;
  return convolve(product, rows);
}

Status pack(const Packed& packed, const Dense& dense) {
  return with_scalar(packed.dtype,
                     [&](auto scalar) { return pack_two_four<decltype(scalar)>(packed, dense); });
}

Status sparsify_any(const Sparsify& job) {
  return with_scalar(job.packed.dtype, [&](auto scalar) {
    using Scalar = decltype(scalar);
    return job.source_dtype == ASP_FLOAT32 ? sparsify<float, Scalar>(job)
                                           : sparsify<Scalar, Scalar>(job);
  });
}

Status gradient(const KeptGradient& job) {
  return with_scalar(job.dtype, [&](auto scalar) { return kept_gradient<decltype(scalar)>(job); });
}

}  // namespace

const Kernels ASP_KERNELS = {linear,     convolve,     attend,       attend_cached,
                             pack,       sparsify_any, gradient,     anneal,
                             apply_mask, best_mask,    best_row_mask};

}  // namespace asp
