// The torch ops that convert between a dense matrix and a packed weight, or that prune a matrix to
// 2:4. A *packed* weight is a matrix [outputs, inputs] that is stored as a few tensors.
//
// An op takes its arguments from a `Call` in the order of its schema. `call.out()` is the `out`
// argument, or an absent tensor for the variant that has none. `prepare_output` then allocates the
// result, or checks that `out` fits and overlaps no input. `require_done` throws if the C API
// failed. A tensor's sizes and dtype are valid only after `read_metadata`. `call.weight()` takes
// a packed weight's tensors, and `checked_for_*` validates them and returns the C API's struct.
#pragma once

#include "bindings/matmuls.h"

namespace asp {

// Returns a packed weight as a dense matrix.
inline Tensor unpacked(Call call) {
  WeightTensors weight = call.weight();
  const int64_t outputs = call.integer(), inputs = call.integer();
  Tensor matrix = call.out();

  const PackedWeight packed = weight.checked_for_reading(outputs, inputs);
  void* data = prepare_output(matrix, weight.dtype(), {outputs, inputs}, nullptr, {}, &weight);
  require_done(asp_unpack(&packed, data, torch::threads()));
  return matrix;
}

// Throws if a packed weight's tensors have the wrong shapes, or hold an index that is out of
// bounds.
inline Tensor check_packed(Call call) {
  WeightTensors weight = call.weight();
  const int64_t outputs = call.integer(), inputs = call.integer();

  const PackedWeight packed = weight.checked_for_reading(outputs, inputs);
  require_done(asp_check(&packed, torch::threads()));
  return Tensor();
}

inline void require_matrix(Tensor& matrix) {
  matrix.read_metadata();
  dtype_of(matrix);  // Throws if the kernels do not support the dtype.
  if (matrix.dim != 2) throw_value_error("expected a matrix, got " + matrix.to_string() + ".");
}

// Packs a matrix into existing tensors. Returns a boolean tensor: whether the format could hold it.
inline Tensor pack_into(Call call) {
  Tensor matrix = call.tensor();
  WeightTensors weight = call.weight();

  require_matrix(matrix);
  const PackedWeight packed = weight.checked_for_writing(matrix.sizes[0], matrix.sizes[1], matrix);
  weight.require_dtype_of(matrix);
  const Dense dense = {matrix.data(), matrix.strides[0], matrix.strides[1], torch::threads()};
  Tensor fits = Tensor::empty(torch::kBool, {});
  *static_cast<bool*>(fits.writable()) = asp_pack(&packed, &dense) == ASP_DONE;
  return fits;
}

// Replaces the matrix with a contiguous copy if needed, and returns the arguments for
// `asp_sparsify`, which prunes it to 2:4 along both its rows and its columns. The caller must still
// set the destination: `masked` for a dense matrix, or `packed` for a packed weight.
inline Sparsify sparsify_job(Tensor& matrix) {
  matrix.convert(matrix.dtype);
  Sparsify job = {};
  job.source = matrix.data(), job.packed.dtype = job.source_dtype = dtype_of(matrix);
  job.rows = matrix.sizes[0], job.columns = matrix.sizes[1], job.threads = torch::threads();
  return job;
}

// Returns the matrix pruned to 2:4 along both its rows and its columns.
inline Tensor best_two_four(Call call) {
  Tensor matrix = call.tensor(), masked = call.out();

  require_matrix(matrix);
  Sparsify job = sparsify_job(matrix);
  job.masked = prepare_output(masked, matrix.dtype, matrix.shape(), nullptr, {&matrix});
  if (matrix.numel) require_done(asp_sparsify(&job));
  return masked;
}

// Packs `best_two_four(matrix)` or its transpose, without storing that dense matrix.
inline Tensor sparsify_into(Call call) {
  Tensor matrix = call.tensor();
  WeightTensors weight = call.weight();
  const bool is_transposed = call.flag();

  require_matrix(matrix);
  const PackedWeight packed =
      weight.checked_for_writing(matrix.sizes[is_transposed], matrix.sizes[!is_transposed], matrix);
  // The kernel needs a source that has the packed weight's dtype or is float32.
  if (matrix.dtype != weight.dtype()) matrix.convert(torch::kFloat32);
  Sparsify job = sparsify_job(matrix);
  job.packed = packed, job.is_transposed = is_transposed;
  require_done(asp_sparsify(&job));
  return Tensor();
}

}  // namespace asp
