// The op `torch.ops.asp.checked_indices`, with which an exported model checks its indices. It takes
// its arguments from a `Call` in the order of its schema.
#pragma once

#include "bindings/matmuls.h"

namespace asp {

// Returns an int64 copy of the indices, or throws if one is out of range for a dimension of this
// size. If `wraps` is set, negative indices count from the end. Inductor's generated loops check
// indices too, but a failed check on an OpenMP worker thread aborts the process.
inline Tensor checked_indices(Call call) {
  Tensor indices = call.tensor();
  const int64_t size = call.integer();
  const bool wraps = call.flag();

  indices.read_metadata();
  indices.copy_and_broadcast(torch::kInt64, indices.shape());
  for (int64_t i = 0; i < indices.numel; i++) {
    const int64_t index = indices.data<int64_t>()[i];
    if (index >= size || index < (wraps ? -size : 0)) {
      throw_value_error("index " + std::to_string(index) + " is out of range for " +
                        std::to_string(size) +
                        " entries. It may be a token id beyond the vocabulary, or a position "
                        "beyond the model's limit.");
    }
  }
  return indices;
}

}  // namespace asp
