#include "codec/bitmask.h"

#include <string.h>

#include "core/runtime.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bitmasks are read 64 bits at a time");

namespace asp {
namespace {

constexpr int64_t kRun = 64, kPiece = 1 << 16;  // entries in one word of the bitmask, and in a task

// Calls `visit(piece, first entry, end, a value of the words' width)` for every piece.
template <class Visit>
void for_pieces(const Bitmasked& job, const Visit& visit) {
  parallel_for(ceil_div(job.count, kPiece), job.threads, [&](int64_t piece) {
    const int64_t first = piece * kPiece, end = lesser(first + kPiece, job.count);
    if (job.bytes == 1) visit(piece, first, end, uint8_t{});
    if (job.bytes == 2) visit(piece, first, end, uint16_t{});
    if (job.bytes == 4) visit(piece, first, end, uint32_t{});
    if (job.bytes == 8) visit(piece, first, end, uint64_t{});
  });
}

uint64_t bits_at(const Bitmasked& job, int64_t first) {
  uint64_t bits = 0;
  const int64_t left = job.count - first;
  if (left >= kRun) {
    memcpy(&bits, job.bitmask + first / 8, sizeof bits);
    return bits;
  }
  memcpy(&bits, job.bitmask + first / 8, ceil_div(left, 8));
  return bits & ((uint64_t{1} << left) - 1);
}

template <bool kGathers>
Status move_marked(const Bitmasked& job) {
  const int64_t pieces = ceil_div(job.count, kPiece);
  const Memory<int64_t> starts(pieces + 1);
  if (!starts.data) return ASP_OUT_OF_MEMORY;
  for_pieces(job, [&](int64_t piece, int64_t first, int64_t end, auto) {
    int64_t marked = 0;
    for (int64_t at = first; at < end; at += kRun) marked += __builtin_popcountll(bits_at(job, at));
    starts.data[piece + 1] = marked;
  });
  starts.data[0] = 0;
  for (int64_t piece = 0; piece < pieces; piece++) starts.data[piece + 1] += starts.data[piece];

  kGathers ? advise_huge_pages(job.values, starts.data[pieces] * job.bytes)
           : advise_huge_pages(job.dense, job.count * job.bytes);
  for_pieces(job, [&](int64_t piece, int64_t first, int64_t end, auto word) {
    auto* const dense = static_cast<decltype(word)*>(job.dense);
    auto* value = static_cast<decltype(word)*>(job.values) + starts.data[piece];
    if (!kGathers) memset(dense + first, 0, (end - first) * sizeof word);
    for (int64_t at = first; at < end; at += kRun) {
      for (uint64_t bits = bits_at(job, at); bits; bits &= bits - 1, value++) {
        auto& entry = dense[at + __builtin_ctzll(bits)];
        kGathers ? * value = entry : entry = *value;
      }
    }
  });
  return ASP_DONE;
}

}  // namespace

Status mark_nonzero(const Bitmasked& job, uint64_t significant) {
  for_pieces(job, [&](int64_t, int64_t first, int64_t end, auto word) {
    using Word = decltype(word);
    const Word* const dense = static_cast<const Word*>(job.dense);
    const Word wanted = static_cast<Word>(significant);
    for (int64_t at = first; at < end; at += kRun) {
      const int64_t length = lesser(kRun, end - at);
      uint8_t flags[kRun] = {};
      for (int64_t i = 0; i < length; i++) flags[i] = (dense[at + i] & wanted) != 0;
      for (int64_t i = 0; i < length; i += 8) {
        uint64_t eight;
        memcpy(&eight, flags + i, sizeof eight);
        job.bitmask[(at + i) / 8] = eight * 0x0102040810204080ull >> 56;  // byte j to bit j
      }
    }
  });
  return ASP_DONE;
}

Status gather_marked(const Bitmasked& job) { return move_marked<true>(job); }
Status scatter_marked(const Bitmasked& job) { return move_marked<false>(job); }

}  // namespace asp
