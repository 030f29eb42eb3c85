#pragma once

#include <stdint.h>

namespace asp {

// Values of torch.Tag, which differ between versions. Negative for a tag that this torch lacks.
struct Tags {
  int32_t compliant = -1, out = -1;
};

// Defines `torch.ops.asp.*`, once for the process. `libtorch` is a handle from dlopen. Returns
// whether the kernels found torch's thread pool, and throws if this torch is too old.
bool register_ops(void* libtorch, Tags tags);

}  // namespace asp
