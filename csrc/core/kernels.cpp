// Collects the floating-point, attention and mask kernels in one table of function pointers,
// through which api.cpp calls them. `dispatch_dtype` calls a lambda with a dummy value of a dtype's
// C++ type, and so chooses the instance of a kernel's template. A *packed* weight stores only its
// kept values, and the *indices* of the inputs that they belong to.
//
// setup.py compiles this file once for each instruction set, and defines ASP_KERNELS as the name of
// that build's table, such as `kernels_avx2`.
#include "cpu/attention.h"
#include "cpu/cached_attention.h"
#include "cpu/gemm.h"
#include "cpu/gemv.h"
#include "cpu/kept_gradient.h"
#include "cpu/layer_norm.h"
#include "cpu/pack_two_four.h"
#include "cpu/sparsify.h"
#include "masks/anneal.h"
#include "masks/apply_mask.h"
#include "masks/best_mask.h"

namespace asp {
namespace {

// Runs a convolution with a packed weight. `image` gives x's layout and the convolution's
// parameters.
Status convolve(const Matmul& matmul, const Image& image) {
  // `gemm` trusts the weight's indices, so check first that they are in bounds.
  if (asp_check(&matmul.weights, matmul.threads) != ASP_DONE) return ASP_DAMAGED;
  return dispatch_dtype(matmul.weights.dtype,
                        [&](auto scalar) { return gemm<decltype(scalar)>(matmul, image); });
}

// Runs a linear with a packed weight. `gemv` is the kernel for a few *tokens* (rows of x), and
// `gemm` is the kernel for many.
Status linear(const Matmul& matmul) {
  const int64_t tokens = matmul.tokens, inputs = matmul.weights.inputs;
  if (suits_gemv(matmul)) {
    return dispatch_dtype(matmul.weights.dtype,
                          [&](auto scalar) { return gemv<decltype(scalar)>(matmul); });
  }
  // `gemm` only takes images. So describe x as an image that is one pixel high, with one pixel for
  // each token, and run a 1x1 convolution over it.
  Image rows = {};
  rows.channels = rows.column_stride = inputs;
  rows.width = rows.out_width = tokens;
  rows.span = tokens * inputs;
  rows.height = rows.out_height = rows.channel_stride = 1;
  rows.kernel_height = rows.kernel_width = rows.stride_x = 1;
  return convolve(matmul, rows);
}

// Packs a dense matrix that already has the 2:4 pattern.
Status pack_any_dtype(const PackedWeight& packed, const Dense& dense) {
  return dispatch_dtype(
      packed.dtype, [&](auto scalar) { return pack_two_four<decltype(scalar)>(packed, dense); });
}

// Prunes a matrix to 2:4 along both its rows and its columns. The source is either float32 or has
// the dtype of the packed result.
Status sparsify_any_dtype(const Sparsify& job) {
  return dispatch_dtype(job.packed.dtype, [&](auto scalar) {
    using Scalar = decltype(scalar);
    return job.source_dtype == ASP_FLOAT32 ? sparsify<float, Scalar>(job)
                                           : sparsify<Scalar, Scalar>(job);
  });
}

// Computes a weight's gradient only for the entries that the weight's mask keeps.
Status kept_gradient_any_dtype(const KeptGradient& job) {
  return dispatch_dtype(job.dtype,
                        [&](auto scalar) { return kept_gradient<decltype(scalar)>(job); });
}

}  // namespace

// The last four are the mask kernels: the search for a channel order, zeroing pruned entries, and
// choosing a 2:4 mask along both rows and columns, or along rows only.
const Kernels ASP_KERNELS = {linear,
                             convolve,
                             attend,
                             attend_cached,
                             layer_norm,
                             pack_any_dtype,
                             sparsify_any_dtype,
                             kept_gradient_any_dtype,
                             anneal,
                             apply_mask,
                             best_mask,
                             best_row_mask};

}  // namespace asp
