// A checkpoint's bitmask, to and from the dense words that it describes.
//
//   dense    a 0 0 b 0 c d 0 | e ...
//   bitmask  1 0 0 1 0 1 1 0 | 1 ...   entry i is bit i % 8 of byte i / 8
//   values   a b c d e ...
#pragma once

#include "core/kernels.h"

namespace asp {

struct Bitmasked {
  void* dense;
  uint8_t* bitmask;
  void* values;
  int64_t count, bytes;  // of the dense words
  int64_t threads;
};

// Sets the bit of each word that has one of `significant` set, which leaves out a float's sign.
Status mark_nonzero(const Bitmasked&, uint64_t significant);
Status gather_marked(const Bitmasked&);
Status scatter_marked(const Bitmasked&);

}  // namespace asp
