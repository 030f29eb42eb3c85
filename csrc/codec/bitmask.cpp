// Converts between a dense array and the form that checkpoints store: a bitmask with one bit for
// each entry, and the non-zero values. An entry is *marked* if its bit is set.
//
// A `Bitmasked` job points to the three arrays, `dense`, `bitmask` and `values`. Its `count` is the
// number of dense entries, and its `bytes` is the size of one entry.
#include "codec/bitmask.h"

#include <string.h>

#include "core/runtime.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "bitmasks are read as little-endian words");

namespace asp {
namespace {

constexpr int64_t kBitsPerWord = 64, kEntriesPerTask = 1 << 16;

// Calls `visit(task, first entry, end, word)` in parallel for consecutive ranges of entries. `word`
// is a dummy value of the unsigned type that has the size of an entry.
template <class Visit>
void for_each_task(const Bitmasked& job, const Visit& visit) {
  parallel_for(ceil_div(job.count, kEntriesPerTask), job.threads, [&](int64_t task) {
    const int64_t first = task * kEntriesPerTask, end = minimum(first + kEntriesPerTask, job.count);
    if (job.bytes == 1) visit(task, first, end, uint8_t{});
    if (job.bytes == 2) visit(task, first, end, uint16_t{});
    if (job.bytes == 4) visit(task, first, end, uint32_t{});
    if (job.bytes == 8) visit(task, first, end, uint64_t{});
  });
}

// Returns the 64 bits from entry `first` on, which is a multiple of 64. Bits past the end are zero.
uint64_t bits_at(const Bitmasked& job, int64_t first) {
  uint64_t bits = 0;
  const int64_t left = job.count - first;
  if (left >= kBitsPerWord) {
    memcpy(&bits, job.bitmask + first / 8, sizeof bits);
    return bits;
  }
  memcpy(&bits, job.bitmask + first / 8, ceil_div(left, 8));
  return bits & ((uint64_t{1} << left) - 1);
}

// If `kGathers` is set, copies the marked entries from `dense` to `values`. Otherwise it copies
// them back, and sets the other entries of `dense` to zero. A first pass counts the marked entries,
// to find where each task's part of `values` starts.
template <bool kGathers>
Status move_marked(const Bitmasked& job) {
  const int64_t tasks = ceil_div(job.count, kEntriesPerTask);
  const Memory<int64_t> starts(tasks + 1);
  if (!starts.data) return ASP_OUT_OF_MEMORY;
  for_each_task(job, [&](int64_t task, int64_t first, int64_t end, auto) {
    int64_t marked = 0;
    for (int64_t position = first; position < end; position += kBitsPerWord)
      marked += __builtin_popcountll(bits_at(job, position));
    starts.data[task + 1] = marked;
  });
  starts.data[0] = 0;
  for (int64_t task = 0; task < tasks; task++) starts.data[task + 1] += starts.data[task];

  kGathers ? advise_huge_pages(job.values, starts.data[tasks] * job.bytes)
           : advise_huge_pages(job.dense, job.count * job.bytes);
  for_each_task(job, [&](int64_t task, int64_t first, int64_t end, auto word) {
    auto* const dense = static_cast<decltype(word)*>(job.dense);
    auto* value = static_cast<decltype(word)*>(job.values) + starts.data[task];
    if (!kGathers) memset(dense + first, 0, (end - first) * sizeof word);
    for (int64_t position = first; position < end; position += kBitsPerWord) {
      for (uint64_t bits = bits_at(job, position); bits; bits &= bits - 1, value++) {
        auto& entry = dense[position + __builtin_ctzll(bits)];
        kGathers ? * value = entry : entry = *value;
      }
    }
  });
  return ASP_DONE;
}

}  // namespace

// Marks each entry that has any of the bits in `significant`. For floats, callers leave out the
// sign bit, so that -0.0 counts as zero.
Status mark_nonzero(const Bitmasked& job, uint64_t significant) {
  for_each_task(job, [&](int64_t, int64_t first, int64_t end, auto word) {
    using Word = decltype(word);
    const Word* const dense = static_cast<const Word*>(job.dense);
    const Word tested_bits = static_cast<Word>(significant);
    for (int64_t position = first; position < end; position += kBitsPerWord) {
      const int64_t length = minimum(kBitsPerWord, end - position);
      uint8_t flags[kBitsPerWord] = {};
      for (int64_t i = 0; i < length; i++) flags[i] = (dense[position + i] & tested_bits) != 0;
      for (int64_t i = 0; i < length; i += 8) {
        uint64_t eight;
        memcpy(&eight, flags + i, sizeof eight);
        // The multiplication moves the lowest bit of byte j to bit j of the highest byte.
        job.bitmask[(position + i) / 8] = eight * 0x0102040810204080ull >> 56;
      }
    }
  });
  return ASP_DONE;
}

Status gather_marked(const Bitmasked& job) { return move_marked<true>(job); }
Status scatter_marked(const Bitmasked& job) { return move_marked<false>(job); }

}  // namespace asp
