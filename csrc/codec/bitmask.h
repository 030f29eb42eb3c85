// Converts between a dense array and the form that checkpoints store: a bitmask and the non-zeros.
//
//     dense    a 0 0 b 0 c d 0 | e ...
//     bitmask  1 0 0 1 0 1 1 0 | 1 ...   entry i is bit i % 8 of byte i / 8
//     values   a b c d e ...
#pragma once

#include "core/kernels.h"

namespace asp {

// The three arrays of the diagram above. An entry is *marked* if its bit in the bitmask is set.
struct Bitmasked {
  void* dense;
  uint8_t* bitmask;
  void* values;
  int64_t count, bytes;  // The number of dense entries, and the size of one entry in bytes.
  int64_t threads;
};

// Fills the bitmask. An entry is non-zero if it has any of the bits in `significant`. For floats,
// callers leave the sign bit out of `significant`, so that -0.0 counts as zero.
Status mark_nonzero(const Bitmasked&, uint64_t significant);
// Copies the marked entries from `dense` to `values`.
Status gather_marked(const Bitmasked&);
// Copies `values` to the marked entries of `dense`, and sets the other entries to zero.
Status scatter_marked(const Bitmasked&);

}  // namespace asp
