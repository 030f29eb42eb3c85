// Causal attention over a key-value cache. It writes the key and the value of new token t to the
// cache at slots[t]. The token's queries then attend to the slots from first_slots[t] to slots[t].
// The result is written to y, which is [token][query head][feature].
//
// A *slot* holds one token's key and value, and a *page* is ASP_PAGE (16) slots. A *feature* is an
// index along the head dimension. `Scalar` is the type of the cache's elements:
//
//     keys    [head][page][feature][16 slots]
//     values  [head][page][16 slots][features, padded to a multiple of 16]
//
// A *tile* is up to kAttentionRows (6) queries that use the same head of the cache. When one token
// is decoded, there are too few queries to fill the kLanes lanes of a vector (`Vec`). So the lanes
// hold slots while the scores are computed, and features while the values are summed.
//
// A tile's slots are split into *parts* of a fixed size, whose results are merged in order. If
// there are too few tiles for the threads, the parts run in parallel. The arithmetic is the same
// either way. So if each sequence starts on a new page, a token's result does not depend, even in
// its last bit, on the number of threads or on the other tokens of the call.
#pragma once

#include <type_traits>

#include "cpu/attention.h"

namespace asp {
namespace {

// `multiply_cached` keeps the sums of kAttentionRows rows in registers, in kPassVectors vectors for
// each row. kPassWidth is the number of slots or features that those vectors cover.
constexpr int kAttentionRows = 6, kPassVectors = kLanes == 16 ? 4 : 2;
constexpr int kPassWidth = kPassVectors * kLanes;
// The slots in a part, the slots whose values are summed at a time, and the fewest new tokens that
// are worth writing to the cache in parallel.
constexpr int64_t kPartSlots = 256, kValueBlock = 128, kMinParallelTokens = 32;

// A *row* is one query. With grouped-query attention, `heads_per_kv_head` query heads share a head
// of the cache, and a token's query in the i-th of them is row token * heads_per_kv_head + i.
// Together, the tile's rows attend to the slots from `first_slot` up to `end_slot`.
struct QueryTile {
  int64_t first_row, rows, first_slot, end_slot;
  int64_t page_start() const { return first_slot / ASP_PAGE * ASP_PAGE; }
  int64_t parts() const { return ceil_div(end_slot - page_start(), kPartSlots); }
};

// Computes to[row][v] = sum over k of left[row][k] * right[v][k * stride], for k up to `depth`.
// Each right[v] points into the cache, where a vector is loaded, and the kernel prefetches
// `prefetch_bytes` ahead of it. With `accumulates`, the result is added to `to`.
template <class Scalar, int Rows = kAttentionRows>
void multiply_cached(int64_t rows, const float* left, int64_t left_stride, int64_t depth,
                     const Scalar* const (&right)[kPassVectors], int64_t stride,
                     int64_t prefetch_bytes, float* to, int64_t to_stride, bool accumulates) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      return multiply_cached<Scalar, Rows - 1>(rows, left, left_stride, depth, right, stride,
                                               prefetch_bytes, to, to_stride, accumulates);
    }
  }
  constexpr int kVectors = kPassVectors;
  Vec sums[Rows * kVectors];
  UNROLLED_FOR (int i = 0; i < Rows * kVectors; i++)
    sums[i] = accumulates ? load(to + i / kVectors * to_stride + i % kVectors * kLanes) : Vec{};
  ROLLED_FOR (int64_t k = 0; k < depth; k++) {
    Vec cached[kVectors];
    UNROLLED_FOR (int v = 0; v < kVectors; v++) {
      cached[v] = load(right[v] + k * stride);
      if (v * kLanes % ASP_PAGE == 0) prefetch<kToL2>(right[v] + k * stride, prefetch_bytes);
    }
    UNROLLED_FOR (int i = 0; i < Rows * kVectors; i++)
      sums[i] += left[i / kVectors * left_stride + k] * cached[i % kVectors];
  }
  UNROLLED_FOR (int i = 0; i < Rows * kVectors; i++)
    store(to + i / kVectors * to_stride + i % kVectors * kLanes, sums[i]);
}

// One query's softmax over a part of its slots, before normalization: the maximum score, and the
// total of exp(score - maximum). The weighted sums of the values follow this struct in memory.
struct alignas(kCacheLine) PartialSoftmax {
  float largest, total;
  float* sums() { return reinterpret_cast<float*>(this + 1); }
};

// Soft-caps the scores: replaces each with limit * tanh(x), where x = score / limit.
inline void cap_scores(float* scores, int64_t count, float limit) {
  for (int64_t slot = 0; slot < count; slot += kLanes) {
    const Vec x = load(scores + slot) / limit, magnitude = x < 0.0f ? -x : x, square = x * x;
    Vec power[] = {-2.0f * magnitude};
    // Computes exp(power - 0) in place.
    exp_of_difference(power, {Vec{}});
    // tanh(|x|) = (1 - e^-2|x|) / (1 + e^-2|x|). The subtraction loses precision near 0, so a
    // Taylor series is used there.
    const Vec for_large_x = (1.0f - power[0]) / (1.0f + power[0]);
    const Vec for_small_x = x * (1.0f + square * (square * (2.0f / 15) - 1.0f / 3));
    store(scores + slot, limit * (magnitude < 0.1f ? for_small_x
                                  : x < 0.0f       ? -for_large_x
                                                   : for_large_x));
  }
}

// Replaces the scores from `first` up to `end` with exp(score - maximum), and the rest of the
// `count` scores with zero. It records the maximum and the total in `partial`.
inline void exponentiate_scores(float* scores, int64_t count, int64_t first, int64_t end,
                                PartialSoftmax& partial) {
  for (int64_t slot = 0; slot < minimum(first, count); slot++) scores[slot] = -__builtin_inff();
  for (int64_t slot = maximum(end, 0); slot < count; slot++) scores[slot] = -__builtin_inff();
  Vec largest[kPassVectors], totals = {};
  for (Vec& maxima : largest) maxima = splat(-__FLT_MAX__);
  for (int64_t slot = 0; slot < count; slot += kPassWidth) {
    UNROLLED_FOR (int v = 0; v < kPassVectors; v++) {
      const Vec score = load(scores + slot + v * kLanes);
      largest[v] = score > largest[v] ? score : largest[v];
    }
  }
  for (const Vec& maxima : largest) largest[0] = maxima > largest[0] ? maxima : largest[0];
  partial.largest = reduce_lanes(largest[0], [](Vec a, Vec b) { return a > b ? a : b; });
  for (Vec& maxima : largest) maxima = splat(partial.largest);
  for (int64_t slot = 0; slot < count; slot += kPassWidth) {
    Vec weights[kPassVectors];
    UNROLLED_FOR (int v = 0; v < kPassVectors; v++) weights[v] = load(scores + slot + v * kLanes);
    exp_of_difference(weights, largest);
    UNROLLED_FOR (int v = 0; v < kPassVectors; v++)
      store(scores + slot + v * kLanes, weights[v]), totals += weights[v];
  }
  partial.total = reduce_lanes(totals, [](Vec a, Vec b) { return a + b; });
}

template <class Scalar>
class CachedAttention {
 public:
  explicit CachedAttention(const AspCachedAttention& job)
      : job_(job),
        padded_value_width_(round_up(job.value_width, ASP_PAGE)),
        partial_floats_(sizeof(PartialSoftmax) / sizeof(float) +
                        round_up(padded_value_width_, kPassWidth)) {}

  Status run() const {
    // The number of heads in the cache. `job_.heads` counts the query heads.
    const int64_t heads = job_.heads / job_.heads_per_kv_head;
    parallel_for(heads, job_.tokens < kMinParallelTokens ? 1 : job_.threads,
                 [&](int64_t head) { write_to_cache(head); });

    const Memory<QueryTile> tiles(job_.tokens * job_.heads_per_kv_head);
    if (!tiles.data) return ASP_OUT_OF_MEMORY;
    const int64_t count = split_into_tiles(tiles.data), tasks = heads * count;
    int64_t parts = 1;  // How many parts of a tile run in parallel.
    for (int64_t tile = 0; tile < count && job_.threads > 1 && tasks < 4 * job_.threads; tile++)
      parts = maximum(parts, tiles.data[tile].parts());
    const int64_t tile_floats = kAttentionRows * partial_floats_;
    const Memory<float> partials(parts > 1 ? tasks * parts * tile_floats : 0);
    bool out_of_memory = !partials.data;
    parallel_for(out_of_memory ? 0 : tasks * parts, job_.threads, [&](int64_t task) {
      const QueryTile& tile = tiles.data[task / parts % count];
      const int64_t head = task / parts / count;
      // `scratch` is this thread's reusable buffer. It holds two parts' results, and the workspace.
      float* const merged = static_cast<float*>(scratch(
          (2 * tile_floats + kAttentionRows * (kScoreStride + job_.key_width)) * sizeof(float)));
      if (!merged) return __atomic_store_n(&out_of_memory, true, __ATOMIC_RELAXED);
      float *const next = merged + tile_floats, *const scores = next + tile_floats;
      float* const queries = scores + kAttentionRows * kScoreStride;
      scale_queries(tile, head, queries);
      if (parts > 1) {
        if (task % parts < tile.parts())
          attend(tile, head, task % parts, queries, scores, partials.data + task * tile_floats);
        return;
      }
      for (int64_t part = 0; part < tile.parts(); part++) {
        attend(tile, head, part, queries, scores, part ? next : merged);
        if (part) merge(tile, merged, next);
      }
      write_output(tile, head, merged);
    });
    for (int64_t task = 0; task < tasks && parts > 1 && !out_of_memory; task++) {
      const QueryTile& tile = tiles.data[task % count];
      float* const merged = partials.data + task * parts * tile_floats;
      for (int64_t part = 1; part < tile.parts(); part++)
        merge(tile, merged, merged + part * tile_floats);
      write_output(tile, task / count, merged);
    }
    return out_of_memory ? ASP_OUT_OF_MEMORY : ASP_DONE;
  }

 private:
  // Returns the address of a key's first feature. Its features are ASP_PAGE elements apart.
  Scalar* key(int64_t head, int64_t slot) const {
    const int64_t page = head * job_.pages + slot / ASP_PAGE;
    return static_cast<Scalar*>(job_.cached_keys) + page * job_.key_width * ASP_PAGE +
           slot % ASP_PAGE;
  }

  Scalar* value(int64_t head, int64_t slot) const {
    return static_cast<Scalar*>(job_.cached_values) +
           (head * job_.pages * ASP_PAGE + slot) * padded_value_width_;
  }

  // Limits x to the finite range of float16, if that is the cache's type.
  static Vec clamp_to_dtype(Vec x) {
    if constexpr (!std::is_same_v<Scalar, Float16>) return x;
    return x > 65504.0f ? splat(65504) : x < -65504.0f ? splat(-65504) : x;
  }

  // Writes the new tokens' keys and values for one head to their slots. `load(from, n)` fills the
  // lanes from n onwards with zeros.
  void write_to_cache(int64_t head) const {
    for (int64_t token = 0; token < job_.tokens; token++) {
      const float* from = head_of(job_.keys, head) + token * job_.keys.row_stride;
      Scalar* to = key(head, job_.slots[token]);
      for (int64_t feature = 0; feature < job_.key_width; feature += kLanes) {
        Scalar features[kLanes];
        store(features, clamp_to_dtype(load(from + feature, job_.key_width - feature)));
        for (int lane = 0; lane < minimum(kLanes, job_.key_width - feature); lane++)
          to[(feature + lane) * ASP_PAGE] = features[lane];
      }
      from = head_of(job_.values, head) + token * job_.values.row_stride;
      to = value(head, job_.slots[token]);
      for (int64_t feature = 0; feature < padded_value_width_; feature += kLanes)
        store(to + feature, clamp_to_dtype(load(from + feature, job_.value_width - feature)));
    }
  }

  // Groups the queries into tiles, and returns the number of tiles. A tile never spans two
  // sequences, because the unused slots between them may hold anything, including NaN. Under a
  // sliding window, its rows' first slots are on one page, so that each row has the same parts.
  int64_t split_into_tiles(QueryTile* tiles) const {
    int64_t count = 0;
    for (int64_t token = 0; token < job_.tokens; token++) {
      const int64_t first = job_.first_slots[token], slot = job_.slots[token];
      bool extends_tile = token && slot == job_.slots[token - 1] + 1 && first < slot &&
                          first >= job_.first_slots[token - 1] &&
                          first / ASP_PAGE == job_.first_slots[token - 1] / ASP_PAGE;
      for (int64_t query_head_index = 0; query_head_index < job_.heads_per_kv_head;
           query_head_index++, extends_tile = true) {
        if (!extends_tile || tiles[count - 1].rows == kAttentionRows)
          tiles[count++] = {token * job_.heads_per_kv_head + query_head_index, 0, first, 0};
        tiles[count - 1].rows++, tiles[count - 1].end_slot = slot + 1;
      }
    }
    return count;
  }

  // Returns entry `row` of an array of partial softmaxes, in which each is followed by its sums.
  PartialSoftmax& partial_of(float* partials, int64_t row) const {
    return *reinterpret_cast<PartialSoftmax*>(partials + row * partial_floats_);
  }

  // Writes the tile's queries, multiplied by the scale of the scores, to `queries`.
  void scale_queries(const QueryTile& tile, int64_t head, float* queries) const {
    for (int64_t row = 0; row < tile.rows; row++) {
      const int64_t token = (tile.first_row + row) / job_.heads_per_kv_head;
      const float* from =
          head_of(job_.queries, query_head(tile, head, row)) + token * job_.queries.row_stride;
      for (int64_t feature = 0; feature < job_.key_width; feature++)
        queries[row * job_.key_width + feature] = from[feature] * job_.scale;
    }
  }

  // Attends to one part of the tile's slots, and leaves the result in `partials`. This and `merge`
  // are never inlined, as two copies might be compiled to round differently.
  __attribute__((noinline)) void attend(const QueryTile& tile, int64_t head, int64_t part,
                                        const float* queries, float* scores,
                                        float* partials) const {
    const int64_t width = job_.key_width, start = tile.page_start() + part * kPartSlots;
    const int64_t end = minimum(start + kPartSlots, tile.end_slot);
    const int64_t count = round_up(end - start, kPassWidth);
    // scores = queries @ keys^T
    const Scalar* right[kPassVectors];
    for (int64_t slot_offset = 0; slot_offset < count; slot_offset += kPassWidth) {
      for (int v = 0; v < kPassVectors; v++)
        right[v] =
            key(head, minimum(start + slot_offset + v * kLanes, (end - 1) / kLanes * kLanes));
      multiply_cached(tile.rows, queries, width, width, right, ASP_PAGE,
                      maximum(kPassWidth, ASP_PAGE) * width * sizeof(Scalar), scores + slot_offset,
                      kScoreStride, false);
    }
    const int64_t first = maximum(start, tile.first_slot);
    for (int64_t byte = 0; byte < kPrefetchedValueBytes; byte += kCacheLine)
      prefetch<kToL2>(value(head, 0), first * padded_value_width_ * sizeof(Scalar) + byte);
    for (int64_t row = 0; row < tile.rows; row++) {
      const int64_t token = (tile.first_row + row) / job_.heads_per_kv_head;
      if (job_.softcap) cap_scores(scores + row * kScoreStride, count, job_.softcap);
      exponentiate_scores(scores + row * kScoreStride, count, job_.first_slots[token] - start,
                          minimum(job_.slots[token] + 1, end) - start, partial_of(partials, row));
    }
    // sums = exp(scores - maximum) @ values
    for (int64_t slot = first; slot < end; slot += kValueBlock) {
      for (int64_t feature = 0; feature < padded_value_width_; feature += kPassWidth) {
        for (int v = 0; v < kPassVectors; v++)
          right[v] =
              value(head, slot) + minimum(feature + v * kLanes, padded_value_width_ - kLanes);
        multiply_cached(tile.rows, scores + slot - start, kScoreStride,
                        minimum(kValueBlock, end - slot), right, padded_value_width_,
                        kPrefetchedValueBytes, partial_of(partials, 0).sums() + feature,
                        partial_floats_, slot > first);
      }
    }
  }

  // Merges the partial softmaxes of a tile's next part into those of its earlier parts.
  __attribute__((noinline)) void merge(const QueryTile& tile, float* earlier, float* later) const {
    for (int64_t row = 0; row < tile.rows; row++) {
      PartialSoftmax &merged = partial_of(earlier, row), &next = partial_of(later, row);
      if (next.total == 0) continue;  // The row's own slot is before this part.
      const float largest = merged.largest > next.largest ? merged.largest : next.largest;
      Vec rescale[] = {splat(merged.largest), splat(next.largest)};
      exp_of_difference(rescale, {splat(largest), splat(largest)});
      merged.largest = largest,
      merged.total = merged.total * rescale[0][0] + next.total * rescale[1][0];
      for (int64_t feature = 0; feature < padded_value_width_; feature += kLanes)
        store(merged.sums() + feature, load(merged.sums() + feature) * rescale[0] +
                                           load(next.sums() + feature) * rescale[1]);
    }
  }

  // Normalizes the tile's merged softmaxes, and writes them to y.
  void write_output(const QueryTile& tile, int64_t head, float* partials) const {
    for (int64_t row = 0; row < tile.rows; row++) {
      PartialSoftmax& merged = partial_of(partials, row);
      const int64_t token = (tile.first_row + row) / job_.heads_per_kv_head,
                    width = job_.value_width;
      float* const y = job_.y + (token * job_.heads + query_head(tile, head, row)) * width;
      const float factor = 1 / merged.total;
      for (int64_t feature = 0; feature < width; feature += kLanes)
        store(y + feature, load(merged.sums() + feature) * factor, width - feature);
    }
  }

  // Returns the query head of one of the tile's rows. `head` is the tile's head of the cache.
  int64_t query_head(const QueryTile& tile, int64_t head, int64_t row) const {
    return head * job_.heads_per_kv_head + (tile.first_row + row) % job_.heads_per_kv_head;
  }

  static constexpr int64_t kPrefetchedValueBytes = 4096, kScoreStride = kPartSlots + ASP_PAGE;
  const AspCachedAttention& job_;
  // `partial_floats_` is the size of a `PartialSoftmax` and its sums, counted in floats.
  const int64_t padded_value_width_, partial_floats_;
};

Status attend_cached(const AspCachedAttention& job) {
  return dispatch_dtype(job.cache_dtype,
                        [&](auto scalar) { return CachedAttention<decltype(scalar)>(job).run(); });
}

}  // namespace
}  // namespace asp
