// Causal attention over a key-value cache, whose slots lie in pages of 16:
//
//     keys    [head][page][feature][16 slots]
//     values  [head][page][16 slots][features, padded to a multiple of 16]
//
// A tile is a few queries that share a head of the cache. One token has too few to fill a vector,
// so vectors span slots for the scores, and features for the sums.
#pragma once

#include <type_traits>

#include "cpu/attention.h"

namespace asp {
namespace {

constexpr int kSpan = kQueryVectors * kLanes;  // slots or features in one pass
constexpr int64_t kValueBlock = 128, kFewestPartSlots = 64, kFewestSharedTokens = 32;

// A row is one query: token * shared_heads + its place among the heads that share.
struct QueryTile {
  int64_t first_row, rows, first_slot, end_slot;
};

// to[row][v] (+)= the sum of left[row][at] * right[v][at * stride]
template <class Scalar, int Rows = kAttentionRows>
void multiply_cached(int64_t rows, const float* left, int64_t left_stride, int64_t depth,
                     const Scalar* const (&right)[kQueryVectors], int64_t stride, int64_t ahead,
                     float* to, int64_t to_stride, bool adds) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      return multiply_cached<Scalar, Rows - 1>(rows, left, left_stride, depth, right, stride, ahead,
                                               to, to_stride, adds);
    }
  }
  constexpr int kVectors = kQueryVectors;
  Vec sums[Rows * kVectors];
  UNROLLED_FOR (int i = 0; i < Rows * kVectors; i++)
    sums[i] = adds ? load(to + i / kVectors * to_stride + i % kVectors * kLanes) : Vec{};
  ROLLED_FOR (int64_t at = 0; at < depth; at++) {
    Vec cached[kVectors];
    UNROLLED_FOR (int v = 0; v < kVectors; v++) {
      cached[v] = load(right[v] + at * stride);
      if (v * kLanes % ASP_PAGE == 0) prefetch<kToL2>(right[v] + at * stride, ahead);
    }
    UNROLLED_FOR (int i = 0; i < Rows * kVectors; i++)
      sums[i] += left[i / kVectors * left_stride + at] * cached[i % kVectors];
  }
  UNROLLED_FOR (int i = 0; i < Rows * kVectors; i++)
    store(to + i / kVectors * to_stride + i % kVectors * kLanes, sums[i]);
}

// The softmax over some of a row's slots. Its sums of values follow it in memory.
struct alignas(kCacheLine) Share {
  float largest, total;
  float* sums() { return reinterpret_cast<float*>(this + 1); }
};

// limit * tanh(score / limit), as limit * (1 - e^-2|x|) / (1 + e^-2|x|) with the score's sign.
inline void cap_scores(float* scores, int64_t count, float limit) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec x = load(scores + at) / limit, size = x < 0.0f ? -x : x, square = x * x;
    Vec power[] = {-2.0f * size};
    relative_powers(power, {Vec{}});
    const Vec far = (1.0f - power[0]) / (1.0f + power[0]);
    const Vec near = x * (1.0f + square * (square * (2.0f / 15) - 1.0f / 3));  // no cancellation
    store(scores + at, limit * (size < 0.1f ? near : x < 0.0f ? -far : far));
  }
}

// Turns scores into weights. Only those from `first` to `end` count.
inline void weigh(float* scores, int64_t count, int64_t first, int64_t end, Share& share) {
  for (int64_t at = 0; at < lesser(first, count); at++) scores[at] = -__builtin_inff();
  for (int64_t at = greater(end, 0); at < count; at++) scores[at] = -__builtin_inff();
  Vec largest[kQueryVectors], totals = {};
  for (Vec& each : largest) each = splat(-__FLT_MAX__);
  for (int64_t at = 0; at < count; at += kSpan) {
    UNROLLED_FOR (int v = 0; v < kQueryVectors; v++) {
      const Vec score = load(scores + at + v * kLanes);
      largest[v] = score > largest[v] ? score : largest[v];
    }
  }
  for (const Vec& each : largest) largest[0] = each > largest[0] ? each : largest[0];
  share.largest = across(largest[0], [](Vec a, Vec b) { return a > b ? a : b; });
  for (Vec& each : largest) each = splat(share.largest);
  for (int64_t at = 0; at < count; at += kSpan) {
    Vec weights[kQueryVectors];
    UNROLLED_FOR (int v = 0; v < kQueryVectors; v++) weights[v] = load(scores + at + v * kLanes);
    relative_powers(weights, largest);
    UNROLLED_FOR (int v = 0; v < kQueryVectors; v++)
      store(scores + at + v * kLanes, weights[v]), totals += weights[v];
  }
  share.total = across(totals, [](Vec a, Vec b) { return a + b; });
}

template <class Scalar>
class CachedAttention {
 public:
  explicit CachedAttention(const AspCachedAttention& job)
      : job_(job),
        padded_(round_up(job.value_width, ASP_PAGE)),
        share_floats_(sizeof(Share) / sizeof(float) + round_up(padded_, kSpan)) {}

  Status run() const {
    const int64_t heads = job_.heads / job_.shared_heads;
    parallel_for(heads, job_.tokens < kFewestSharedTokens ? 1 : job_.threads,
                 [&](int64_t head) { remember(head); });

    const Memory<QueryTile> tiles(job_.tokens * job_.shared_heads);
    if (!tiles.data) return ASP_OUT_OF_MEMORY;
    const int64_t count = split_rows(tiles.data), tasks = heads * count;
    // With few tiles, threads share each one's slots.
    int64_t parts = 1;
    for (int64_t at = 0; at < count && tasks < 4 * job_.threads; at++) {
      const int64_t slots = tiles.data[at].end_slot - tiles.data[at].first_slot;
      parts = greater(parts, lesser(slots / kFewestPartSlots, job_.threads));
    }
    const int64_t tile_floats = kAttentionRows * share_floats_;
    const Memory<float> shares(parts > 1 ? tasks * parts * tile_floats : 0);
    bool ran_out = !shares.data;
    parallel_for(ran_out ? 0 : tasks * parts, job_.threads, [&](int64_t task) {
      float* const to = parts > 1 ? shares.data + task * tile_floats : nullptr;
      if (!attend(tiles.data[task / parts % count], task / parts / count, task % parts, parts, to))
        __atomic_store_n(&ran_out, true, __ATOMIC_RELAXED);
    });
    for (int64_t task = 0; task < tasks && parts > 1 && !ran_out; task++)
      combine(tiles.data[task % count], task / count, shares.data + task * parts * tile_floats,
              parts);
    return ran_out ? ASP_OUT_OF_MEMORY : ASP_DONE;
  }

 private:
  // Feature 0 of a slot. Each further one lies a page's width on.
  Scalar* key(int64_t head, int64_t slot) const {
    const int64_t page = head * job_.pages + slot / ASP_PAGE;
    return static_cast<Scalar*>(job_.cached_keys) + page * job_.key_width * ASP_PAGE +
           slot % ASP_PAGE;
  }

  Scalar* value(int64_t head, int64_t slot) const {
    return static_cast<Scalar*>(job_.cached_values) +
           (head * job_.pages * ASP_PAGE + slot) * padded_;
  }

  static Vec in_range(Vec x) {
    if constexpr (!std::is_same_v<Scalar, Float16>) return x;
    return x > 65504.0f ? splat(65504) : x < -65504.0f ? splat(-65504) : x;
  }

  void remember(int64_t head) const {
    for (int64_t token = 0; token < job_.tokens; token++) {
      const float* from = head_of(job_.keys, 0, head) + token * job_.keys.row_stride;
      Scalar* to = key(head, job_.slots[token]);
      for (int64_t at = 0; at < job_.key_width; at += kLanes) {
        Scalar features[kLanes];
        store(features, in_range(load(from + at, job_.key_width - at)));
        for (int lane = 0; lane < lesser(kLanes, job_.key_width - at); lane++)
          to[(at + lane) * ASP_PAGE] = features[lane];
      }
      from = head_of(job_.values, 0, head) + token * job_.values.row_stride;
      to = value(head, job_.slots[token]);
      for (int64_t at = 0; at < padded_; at += kLanes)
        store(to + at, in_range(load(from + at, job_.value_width - at)));
    }
  }

  // A tile stays within one sequence: between two lie slots that may hold anything.
  int64_t split_rows(QueryTile* tiles) const {
    int64_t count = 0;
    for (int64_t token = 0; token < job_.tokens; token++) {
      const int64_t first = job_.firsts[token], slot = job_.slots[token];
      bool joins = token && slot == job_.slots[token - 1] + 1 && first < slot &&
                   first >= job_.firsts[token - 1];
      for (int64_t at = 0; at < job_.shared_heads; at++, joins = true) {
        if (!joins || tiles[count - 1].rows == kAttentionRows)
          tiles[count++] = {token * job_.shared_heads + at, 0, first, 0};
        tiles[count - 1].rows++, tiles[count - 1].end_slot = slot + 1;
      }
    }
    return count;
  }

  Share& share_of(float* shares, int64_t row) const {
    return *reinterpret_cast<Share*>(shares + row * share_floats_);
  }

  // One part of the tile's slots. Without `shares` that is all of them, and it writes y.
  bool attend(const QueryTile& tile, int64_t head, int64_t part, int64_t parts,
              float* shares) const {
    const int64_t width = job_.key_width, page_start = tile.first_slot / ASP_PAGE * ASP_PAGE;
    const int64_t each = round_up(ceil_div(tile.end_slot - page_start, parts), ASP_PAGE);
    const int64_t start = page_start + part * each, end = lesser(start + each, tile.end_slot);
    const int64_t count = round_up(greater(end - start, 0), kSpan), stride = count + ASP_PAGE;
    float* const scores = static_cast<float*>(
        scratch(kAttentionRows * (stride + share_floats_ + width) * sizeof(float)));
    if (!scores) return false;
    float* const queries = scores + kAttentionRows * (stride + share_floats_);
    shares = shares ? shares : scores + kAttentionRows * stride;

    for (int64_t row = 0; row < tile.rows; row++) {
      const int64_t token = (tile.first_row + row) / job_.shared_heads;
      const float* from =
          head_of(job_.queries, 0, query_head(tile, head, row)) + token * job_.queries.row_stride;
      for (int64_t at = 0; at < width; at++) queries[row * width + at] = from[at] * job_.scale;
    }
    const Scalar* right[kQueryVectors];
    for (int64_t at = 0; at < count; at += kSpan) {
      for (int v = 0; v < kQueryVectors; v++)
        right[v] = key(head, lesser(start + at + v * kLanes, (end - 1) / kLanes * kLanes));
      multiply_cached(tile.rows, queries, width, width, right, ASP_PAGE,
                      greater(kSpan, ASP_PAGE) * width * sizeof(Scalar), scores + at, stride,
                      false);
    }
    const int64_t first = greater(start, tile.first_slot);
    for (int64_t at = 0; at < kPrefetchedValueBytes; at += kCacheLine)
      prefetch<kToL2>(value(head, 0), first * padded_ * sizeof(Scalar) + at);
    for (int64_t row = 0; row < tile.rows; row++) {
      const int64_t token = (tile.first_row + row) / job_.shared_heads;
      Share& share = share_of(shares, row);
      if (job_.softcap) cap_scores(scores + row * stride, count, job_.softcap);
      weigh(scores + row * stride, count, job_.firsts[token] - start,
            lesser(job_.slots[token] + 1, end) - start, share);
      memset(share.sums(), 0, padded_ * sizeof(float));
    }
    for (int64_t slot = first; slot < end; slot += kValueBlock) {
      for (int64_t at = 0; at < padded_; at += kSpan) {
        for (int v = 0; v < kQueryVectors; v++)
          right[v] = value(head, slot) + lesser(at + v * kLanes, padded_ - kLanes);
        multiply_cached(tile.rows, scores + slot - start, stride, lesser(kValueBlock, end - slot),
                        right, padded_, kPrefetchedValueBytes, share_of(shares, 0).sums() + at,
                        share_floats_, slot > first);
      }
    }
    if (parts == 1) combine(tile, head, shares, 1);
    return true;
  }

  void combine(const QueryTile& tile, int64_t head, float* shares, int64_t parts) const {
    for (int64_t row = 0; row < tile.rows; row++) {
      Share& whole = share_of(shares, row);
      for (int64_t part = 1; part < parts; part++) {
        Share& next = share_of(shares, part * kAttentionRows + row);
        const float largest = whole.largest > next.largest ? whole.largest : next.largest;
        Vec kept[] = {splat(whole.largest), splat(next.largest)};
        relative_powers(kept, {splat(largest), splat(largest)});
        whole.largest = largest, whole.total = whole.total * kept[0][0] + next.total * kept[1][0];
        for (int64_t at = 0; at < padded_; at += kLanes)
          store(whole.sums() + at,
                load(whole.sums() + at) * kept[0] + load(next.sums() + at) * kept[1]);
      }
      const int64_t token = (tile.first_row + row) / job_.shared_heads, width = job_.value_width;
      float* const y = job_.y + (token * job_.heads + query_head(tile, head, row)) * width;
      const float factor = 1 / whole.total;
      for (int64_t at = 0; at < width; at += kLanes)
        store(y + at, load(whole.sums() + at) * factor, width - at);
    }
  }

  int64_t query_head(const QueryTile& tile, int64_t head, int64_t row) const {
    return head * job_.shared_heads + (tile.first_row + row) % job_.shared_heads;
  }

  static constexpr int64_t kPrefetchedValueBytes = 4096;
  const AspCachedAttention& job_;
  const int64_t padded_, share_floats_;
};

Status attend_cached(const AspCachedAttention& job) {
  return with_scalar(job.cache_dtype,
                     [&](auto scalar) { return CachedAttention<decltype(scalar)>(job).run(); });
}

}  // namespace
}  // namespace asp
