// Softmax attention in float32. asp has its own kernel because attention would otherwise take a
// fifth of the time of an encoder whose linears are quantized.
//
// Each of the kLanes lanes of a vector (`Vec`) holds one query, so the softmax needs no reduction
// across lanes. A *feature* is an index along the head dimension, whose size is `width`:
//
//     scores[key][queries]    = keys[key][feature]      @ queries[feature][queries]
//     sums[feature][queries] += values[key][feature]^T  @ exp(scores)[key][queries]
//
// As in FlashAttention, the keys come one block at a time, and the sums so far are rescaled
// whenever the maximum score grows.
//
// `load(from, count)` and `store(to, vector, count)` touch at most the first `count` lanes, and
// `load` sets the others to zero.
#pragma once

#include "core/runtime.h"
#include "cpu/epilogue.h"
#include "cpu/tile_load.h"

namespace asp {
namespace {

// `small_matmul` keeps kAttentionRows x kQueryVectors vectors of sums in registers. A task, the
// unit of work for a thread, takes kQueryVectors vectors of queries and kKeyBlock keys at a time.
constexpr int kQueryVectors = kLanes == 16 ? 4 : 2, kAttentionRows = 6, kKeyBlock = 96;

// Computes to[row] = to[row] * rescale + sum over k of left[row][k] * right[k], for `rows` rows and
// for k up to `depth`. If `rescale` is null, `to` is overwritten. left[row][k] is at left[row *
// row_stride + k * stride]. It takes `Rows` rows at a time, and calls itself with a smaller `Rows`
// for the remainder.
template <int Vectors, int Rows = kAttentionRows>
void small_matmul(const float* left, int64_t row_stride, int64_t stride, int64_t rows,
                  int64_t depth, const Vec (*right)[Vectors], Vec (*to)[Vectors],
                  const Vec* rescale) {
  for (; rows >= Rows; rows -= Rows, left += Rows * row_stride, to += Rows) {
    Vec sums[Rows * Vectors];
    UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++)
      sums[i] = rescale ? to[i / Vectors][i % Vectors] * rescale[i % Vectors] : Vec{};
    ROLLED_FOR (int64_t k = 0; k < depth; k++) {
      UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++)
        sums[i] += left[i / Vectors * row_stride + k * stride] * right[k][i % Vectors];
    }
    UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++) to[i / Vectors][i % Vectors] = sums[i];
  }
  if constexpr (Rows > 1)
    small_matmul<Vectors, Rows == 6 ? 4 : Rows / 2>(left, row_stride, stride, rows, depth, right,
                                                    to, rescale);
}

// Replaces x with exp(x - max_scores), or with zero where that is below 2^-100.
template <int Vectors>
ASP_INLINE void exp_of_difference(Vec (&x)[Vectors], const Vec (&max_scores)[Vectors]) {
  Vec powers[Vectors];
  UNROLLED_FOR (int v = 0; v < Vectors; v++)
    powers[v] = x[v] = (x[v] - max_scores[v]) * 1.44269504f;
  exp2_in_place(powers);
  UNROLLED_FOR (int v = 0; v < Vectors; v++) x[v] = x[v] < -100.0f ? Vec{} : powers[v];
}

// Returns the first row of one head of an operand, which is [batch][head][row][feature].
ASP_INLINE const float* head_of(const AspHeads& heads, int64_t batch, int64_t head) {
  return heads.data + batch * heads.batch_stride + head * heads.head_stride;
}

// Computes the output for `count` queries of one head, from query `first` on. Returns false if
// memory ran out. It first calls itself with as few `Vectors` as can hold the queries.
template <int Vectors = kQueryVectors>
bool attend_queries(const AspAttention& job, int64_t batch, int64_t head, int64_t first,
                    int64_t count) {
  if constexpr (Vectors > 1) {
    if (count <= (Vectors - 1) * kLanes)
      return attend_queries<Vectors - 1>(job, batch, head, first, count);
  }
  using Row = Vec[Vectors];
  const int64_t width = job.width, padded = round_up(width, kLanes);
  // This thread's scratch buffer holds `queries`, `sums`, `scores` and `value_block`, in that
  // order.
  Row* const queries = static_cast<Row*>(
      scratch((2 * padded + kKeyBlock) * sizeof(Row) + kKeyBlock * padded * sizeof(float)));
  if (!queries) return false;
  Row *const sums = queries + padded, *const scores = sums + padded;
  float* const value_block = reinterpret_cast<float*>(scores + kKeyBlock);
  const float* const keys = head_of(job.keys, batch, head / job.heads_per_kv_head);
  const float* const values = head_of(job.values, batch, head / job.heads_per_kv_head);

  Row max_scores, totals = {}, query_indices;  // `totals` are the softmax denominators.
  for (int v = 0; v < Vectors; v++) {
    int64_t offsets[kLanes];
    for (int lane = 0; lane < kLanes; lane++) {
      const int64_t query = v * kLanes + lane;
      offsets[lane] = query < count ? (first + query) * job.queries.row_stride : kOutOfBounds;
      query_indices[v][lane] = query;
    }
    // Transpose the queries so that each lane holds one, with `sums` as temporary space. A lane
    // whose offset is kOutOfBounds gets zeros.
    load_rows(head_of(job.queries, batch, head), offsets, width, *sums);
    for (int64_t feature = 0; feature < width; feature++)
      queries[feature][v] = (*sums)[feature] * job.scale;
    // The maximum must start out finite. A masked score is -inf, and -inf - (-inf) would be NaN.
    max_scores[v] = splat(-__FLT_MAX__);
  }
  memset(sums, 0, padded * sizeof(Row));

  const int64_t end = job.is_causal ? minimum(job.key_count, first + count) : job.key_count;
  for (int64_t start = 0; start < end; start += kKeyBlock) {
    const int64_t block = minimum(kKeyBlock, end - start);
    small_matmul<Vectors>(keys + start * job.keys.row_stride, job.keys.row_stride, 1, block, width,
                          queries, scores, nullptr);
    Row rescale;
    memcpy(rescale, max_scores, sizeof max_scores);
    for (int64_t key = 0; key < block; key++) {
      for (int64_t byte = 0; byte < width * 4; byte += kCacheLine) {
        prefetch<kToL2>(values, (start + key) * job.values.row_stride * 4 + byte);
        prefetch<kToL2>(keys, (start + block + key) * job.keys.row_stride * 4 + byte);
      }
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        Vec& score = scores[key][v];
        if (job.mask.data) {  // An additive mask, indexed as [batch][head][key][query].
          const float* row = head_of(job.mask, batch, head) + (start + key) * job.mask.row_stride;
          score += load(row + first + v * kLanes, count - v * kLanes);
        }
        if (job.is_causal)
          score = query_indices[v] < float(start + key - first) ? splat(-__builtin_inff()) : score;
        max_scores[v] = score > max_scores[v] ? score : max_scores[v];
      }
    }
    // `rescale` holds the old maxima, and now becomes exp(old maximum - new maximum).
    exp_of_difference(rescale, max_scores);
    UNROLLED_FOR (int v = 0; v < Vectors; v++) totals[v] *= rescale[v];
    for (int64_t key = 0; key < block; key++) {
      // Copy the block's values to contiguous memory. In the caller's tensor they are interleaved
      // with the values of the other heads, and that stride would map them to only a few cache
      // sets.
      const float* const value = values + (start + key) * job.values.row_stride;
      for (int64_t feature = 0; feature < width; feature += kLanes)
        store(value_block + key * padded + feature, load(value + feature, width - feature));
      exp_of_difference(scores[key], max_scores);
      UNROLLED_FOR (int v = 0; v < Vectors; v++) totals[v] += scores[key][v];
    }
    small_matmul<Vectors>(value_block, 1, padded, width, block, scores, sums, rescale);
  }

  for (int v = 0; v < Vectors; v++) {
    // A query whose keys are all masked gets zeros, as it does in torch.
    const Vec factor = totals[v] == 0.0f ? Vec{} : 1.0f / totals[v];
    float* const y =
        job.y + ((batch * job.query_count + first + v * kLanes) * job.heads + head) * width;
    for (int64_t feature = 0; feature < width; feature += kLanes) {
      Vec square[kLanes];
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++)
        square[lane] = sums[feature + lane][v] * factor;
      transpose(square);
      for (int lane = 0; lane < minimum(kLanes, count - v * kLanes); lane++)
        store(y + lane * job.heads * width + feature, square[lane], width - feature);
    }
  }
  return true;
}

// Computes the output y[batch][query][head][feature], with one parallel task for each run of
// kQueries queries in each head of each sequence.
Status attend(const AspAttention& job) {
  constexpr int64_t kQueries = kQueryVectors * kLanes;
  const int64_t parts = ceil_div(job.query_count, kQueries);
  bool out_of_memory = false;
  parallel_for(job.batches * job.heads * parts, job.threads, [&](int64_t task) {
    const int64_t head = task / parts, first = task % parts * kQueries;
    if (!attend_queries(job, head / job.heads, head % job.heads, first,
                        minimum(kQueries, job.query_count - first)))
      __atomic_store_n(&out_of_memory, true, __ATOMIC_RELAXED);
  });
  return out_of_memory ? ASP_OUT_OF_MEMORY : ASP_DONE;
}

}  // namespace
}  // namespace asp
