// Sets the pruned entries of a contiguous weight to +0.0.
//
//     weight  [ a  b  c  d ]
//     kept    [ 1  0  0  1 ]    one byte for each entry
//     result  [ a  0  0  d ]
//
// It clears the pruned entries' bits. Multiplying by zero would keep a NaN, and could give -0.0.
#pragma once

#include "core/kernels.h"
#include "core/runtime.h"

namespace asp {
namespace {

constexpr int64_t kMinParallelEntries = 1 << 15;  // As in torch's own pointwise ops.

// `Word` is the unsigned integer type that has the size of one entry.
template <class Word>
void mask_words(Word* __restrict weight, const uint8_t* __restrict kept, int64_t count) {
  for (int64_t i = 0; i < count; i++) weight[i] &= -static_cast<Word>(kept[i] != 0);
}

// The weight has `count` entries of `bytes` bytes each, where `bytes` is 2, 4 or 8.
void apply_mask(void* weight, const uint8_t* kept, int64_t count, int64_t bytes, int64_t threads) {
  const int64_t tasks = count < kMinParallelEntries ? 1 : threads;
  parallel_for(tasks, threads, [&](int64_t task) {
    const int64_t first = count * task / tasks, length = count * (task + 1) / tasks - first;
    if (bytes == 2) mask_words(static_cast<uint16_t*>(weight) + first, kept + first, length);
    if (bytes == 4) mask_words(static_cast<uint32_t*>(weight) + first, kept + first, length);
    if (bytes == 8) mask_words(static_cast<uint64_t*>(weight) + first, kept + first, length);
  });
}

}  // namespace
}  // namespace asp
