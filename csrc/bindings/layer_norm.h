// The op `torch.ops.asp.layer_norm`. It checks its tensors, describes them in a `job` struct, and
// passes that struct to asp's C API. It takes its arguments from a `Call` in the order of its
// schema.
#pragma once

#include "bindings/matmuls.h"

namespace asp {

// Normalizes the last dimension of x. The weight and the bias are optional.
inline Tensor layer_norm(Call call) {
  Tensor x = call.tensor(), weight = call.optional_tensor(), bias = call.optional_tensor();
  AspLayerNorm job = {};
  job.epsilon = call.floating();
  Tensor y = call.out();

  read_metadata({&x, &weight, &bias});
  if (x.dtype != torch::kFloat32 || !x.dim)
    throw_value_error("expected a float32 input with a last dimension, got " + x.to_string() + ".");
  x.convert(x.dtype);  // Makes x contiguous.
  job.width = x.sizes[x.dim - 1], job.threads = torch::threads();
  job.weight = per_output_floats(weight, job.width, "weight");
  job.bias = per_output_floats(bias, job.width, "bias");
  // Allocates y, or checks that the caller's `out` fits and overlaps none of the inputs.
  job.y = static_cast<float*>(prepare_output(y, x.dtype, x.shape(), nullptr, {&x, &weight, &bias}));
  if (!x.numel) return y;
  job.x = x.data<float>(), job.rows = x.numel / job.width;
  require_done(asp_layer_norm(&job));
  return y;
}

}  // namespace asp
