// Softmax attention in float32. Beside int8 linears it would take a fifth of an encoder's time.
//
// A vector spans queries, so the softmax needs no sum across lanes:
//
//     scores [key][queries]     = keys [key][feature]    times  queries [feature][queries]
//     sums   [feature][queries] += values [key][feature], transposed, times  weights [key][queries]
//
// Keys come a block at a time, and the sums are rescaled when a larger score turns up.
#pragma once

#include "core/runtime.h"
#include "cpu/epilogue.h"
#include "cpu/tile_load.h"

namespace asp {
namespace {

constexpr int kQueryVectors = kLanes == 16 ? 4 : 2, kAttentionRows = 6, kKeyBlock = 96;

// to[row] = to[row] * kept_share, if that is given, + the sum of left[row][at] * right[at]
template <int Vectors, int Rows = kAttentionRows>
void add_rows(const float* left, int64_t row_stride, int64_t stride, int64_t rows, int64_t depth,
              const Vec (*right)[Vectors], Vec (*to)[Vectors], const Vec* kept_share) {
  for (; rows >= Rows; rows -= Rows, left += Rows * row_stride, to += Rows) {
    Vec sums[Rows * Vectors];
    UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++)
      sums[i] = kept_share ? to[i / Vectors][i % Vectors] * kept_share[i % Vectors] : Vec{};
    ROLLED_FOR (int64_t at = 0; at < depth; at++) {
      UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++)
        sums[i] += left[i / Vectors * row_stride + at * stride] * right[at][i % Vectors];
    }
    UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++) to[i / Vectors][i % Vectors] = sums[i];
  }
  if constexpr (Rows > 1)
    add_rows<Vectors, Rows == 6 ? 4 : Rows / 2>(left, row_stride, stride, rows, depth, right, to,
                                                kept_share);
}

// e^(x - largest), and zero where that is negligible.
template <int Vectors>
ASP_INLINE void relative_powers(Vec (&x)[Vectors], const Vec (&largest)[Vectors]) {
  Vec powers[Vectors];
  UNROLLED_FOR (int v = 0; v < Vectors; v++) powers[v] = x[v] = (x[v] - largest[v]) * 1.44269504f;
  power_of_two(powers);
  UNROLLED_FOR (int v = 0; v < Vectors; v++) x[v] = x[v] < -100.0f ? Vec{} : powers[v];
}

ASP_INLINE const float* head_of(const AspHeads& heads, int64_t batch, int64_t head) {
  return heads.data + batch * heads.batch_stride + head * heads.head_stride;
}

template <int Vectors = kQueryVectors>
bool attend_queries(const AspAttention& job, int64_t batch, int64_t head, int64_t first,
                    int64_t count) {
  if constexpr (Vectors > 1) {
    if (count <= (Vectors - 1) * kLanes)
      return attend_queries<Vectors - 1>(job, batch, head, first, count);
  }
  using Row = Vec[Vectors];
  const int64_t width = job.width, padded = round_up(width, kLanes);
  Row* const queries = static_cast<Row*>(
      scratch((2 * padded + kKeyBlock) * sizeof(Row) + kKeyBlock * padded * sizeof(float)));
  if (!queries) return false;
  Row *const sums = queries + padded, *const scores = sums + padded;
  float* const near_values = reinterpret_cast<float*>(scores + kKeyBlock);
  const float* const keys = head_of(job.keys, batch, head / job.shared_heads);
  const float* const values = head_of(job.values, batch, head / job.shared_heads);

  Row largest, totals = {}, places;
  for (int v = 0; v < Vectors; v++) {
    int64_t offsets[kLanes];
    for (int lane = 0; lane < kLanes; lane++) {
      const int64_t query = v * kLanes + lane;
      offsets[lane] = query < count ? (first + query) * job.queries.row_stride : kOutside;
      places[v][lane] = query;
    }
    load_rows(head_of(job.queries, batch, head), offsets, width, *sums);
    for (int64_t at = 0; at < width; at++) queries[at][v] = (*sums)[at] * job.scale;
    largest[v] = splat(-__FLT_MAX__);  // not -inf, which a masked score would turn into NaN
  }
  memset(sums, 0, padded * sizeof(Row));

  const int64_t end = job.is_causal ? lesser(job.key_count, first + count) : job.key_count;
  for (int64_t start = 0; start < end; start += kKeyBlock) {
    const int64_t block = lesser(kKeyBlock, end - start);
    add_rows<Vectors>(keys + start * job.keys.row_stride, job.keys.row_stride, 1, block, width,
                      queries, scores, nullptr);
    Row kept_share;
    memcpy(kept_share, largest, sizeof largest);
    for (int64_t key = 0; key < block; key++) {
      for (int64_t at = 0; at < width * 4; at += kCacheLine) {
        prefetch<kToL2>(values, (start + key) * job.values.row_stride * 4 + at);
        prefetch<kToL2>(keys, (start + block + key) * job.keys.row_stride * 4 + at);
      }
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        Vec& score = scores[key][v];
        if (job.mask.data) {
          const float* row = head_of(job.mask, batch, head) + (start + key) * job.mask.row_stride;
          score += load(row + first + v * kLanes, count - v * kLanes);
        }
        if (job.is_causal)
          score = places[v] < float(start + key - first) ? splat(-__builtin_inff()) : score;
        largest[v] = score > largest[v] ? score : largest[v];
      }
    }
    relative_powers(kept_share, largest);
    UNROLLED_FOR (int v = 0; v < Vectors; v++) totals[v] *= kept_share[v];
    for (int64_t key = 0; key < block; key++) {
      // In place, the rows of all heads lie between them, and they would share few cache sets.
      const float* const value = values + (start + key) * job.values.row_stride;
      for (int64_t at = 0; at < width; at += kLanes)
        store(near_values + key * padded + at, load(value + at, width - at));
      relative_powers(scores[key], largest);
      UNROLLED_FOR (int v = 0; v < Vectors; v++) totals[v] += scores[key][v];
    }
    add_rows<Vectors>(near_values, 1, padded, width, block, scores, sums, kept_share);
  }

  for (int v = 0; v < Vectors; v++) {
    const Vec factor = totals[v] == 0.0f ? Vec{} : 1.0f / totals[v];  // as torch, if all is masked
    float* const y =
        job.y + ((batch * job.query_count + first + v * kLanes) * job.heads + head) * width;
    for (int64_t at = 0; at < width; at += kLanes) {
      Vec square[kLanes];
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) square[lane] = sums[at + lane][v] * factor;
      transpose(square);
      for (int lane = 0; lane < lesser(kLanes, count - v * kLanes); lane++)
        store(y + lane * job.heads * width + at, square[lane], width - at);
    }
  }
  return true;
}

Status attend(const AspAttention& job) {
  constexpr int64_t kQueries = kQueryVectors * kLanes;
  const int64_t parts = ceil_div(job.query_count, kQueries);
  bool ran_out = false;
  parallel_for(job.batches * job.heads * parts, job.threads, [&](int64_t task) {
    const int64_t head = task / parts, first = task % parts * kQueries;
    if (!attend_queries(job, head / job.heads, head % job.heads, first,
                        lesser(kQueries, job.query_count - first)))
      __atomic_store_n(&ran_out, true, __ATOMIC_RELAXED);
  });
  return ran_out ? ASP_OUT_OF_MEMORY : ASP_DONE;
}

}  // namespace
}  // namespace asp
