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

// `small_matmul` keeps up to kAttentionSums vectors of sums in registers. They belong to a *run* of
// up to kQueryVectors vectors of queries. The keys come kKeyBlock at a time.
constexpr int kAttentionSums = kLanes == 16 ? 24 : 12, kQueryVectors = kLanes == 16 ? 4 : 3;
constexpr int kKeyBlock = 96;
// A task, the unit of work for a thread, copies its head's keys and values, and then uses them for
// up to this many queries.
constexpr int64_t kMaxTaskQueries = 256;

// Computes to[row] = to[row] * rescale + sum over k of left[k * stride + row] * right[k], for
// `rows` rows and for k up to `depth`. If `rescale` is null, `to` is overwritten. It takes `Rows`
// rows at a time, and calls itself with a smaller `Rows` for the remainder.
template <int Vectors, int Rows = minimum(kAttentionSums / Vectors, 12)>
void small_matmul(const float* left, int64_t stride, int64_t rows, int64_t depth,
                  const Vec (*right)[Vectors], Vec (*to)[Vectors], const Vec* rescale) {
  for (; rows >= Rows; rows -= Rows, left += Rows, to += Rows) {
    Vec sums[Rows * Vectors];
    UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++)
      sums[i] = rescale ? to[i / Vectors][i % Vectors] * rescale[i % Vectors] : Vec{};
    ROLLED_FOR (int64_t k = 0; k < depth; k++) {
      Vec factors[Vectors];
      UNROLLED_FOR (int v = 0; v < Vectors; v++) factors[v] = right[k][v];
      UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++)
        sums[i] += left[k * stride + i / Vectors] * factors[i % Vectors];
    }
    UNROLLED_FOR (int i = 0; i < Rows * Vectors; i++) to[i / Vectors][i % Vectors] = sums[i];
  }
  if constexpr (Rows > 1)
    small_matmul<Vectors, (Rows > 4 ? 4 : Rows / 2)>(left, stride, rows, depth, right, to, rescale);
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

// Returns the first row of one head of one sequence's operand, which is [head][row][feature].
ASP_INLINE const float* head_of(const AspHeads& heads, int64_t head) {
  return heads.data + head * heads.head_stride;
}

// One head's keys and values in contiguous memory. In the caller's tensors they are interleaved
// with those of the other heads, and that stride would map them to only a few cache sets. `padded`
// is the width, rounded up to whole vectors.
struct HeadCopy {
  int64_t padded;
  float* keys;    // [block][feature][kKeyBlock keys]
  float* values;  // [key][feature]
  void* spare;    // Room for `attend_queries`.
};

// Copies the first `count` keys and values of a head to this thread's scratch buffer. The result's
// pointers are null if memory ran out.
inline HeadCopy copy_head(const AspAttention& job, int64_t head, int64_t count) {
  const int64_t width = job.width, padded = round_up(width, kLanes);
  const int64_t floats = round_up(count, kKeyBlock) * padded;
  float* const memory = static_cast<float*>(
      scratch(2 * floats * sizeof(float) + (2 * padded + kKeyBlock) * kQueryVectors * sizeof(Vec)));
  if (!memory) return {};
  const HeadCopy copy = {padded, memory, memory + floats, memory + 2 * floats};
  const float* const keys = head_of(job.keys, head / job.heads_per_kv_head);
  const float* const values = head_of(job.values, head / job.heads_per_kv_head);
  for (int64_t first = 0; first < count; first += kLanes) {
    int64_t offsets[kLanes];
    for (int64_t lane = 0, key = first; lane < kLanes; lane++, key++) {
      offsets[lane] = key < count ? key * job.keys.row_stride : kOutOfBounds;
      for (int64_t feature = 0; feature < width && key < count; feature += kLanes) {
        prefetch(keys, ((key + kLanes) * job.keys.row_stride + feature) * sizeof(float));
        prefetch(values, ((key + kLanes) * job.values.row_stride + feature) * sizeof(float));
        store(copy.values + key * padded + feature,
              load(values + key * job.values.row_stride + feature, width - feature));
      }
    }
    // `load_rows` transposes, so that each lane holds one key. kOutOfBounds gives a lane of zeros.
    Vec* const transposed = static_cast<Vec*>(copy.spare);
    load_rows(keys, offsets, width, transposed);
    float* const to = copy.keys + first / kKeyBlock * kKeyBlock * padded + first % kKeyBlock;
    for (int64_t feature = 0; feature < width; feature++)
      store(to + feature * kKeyBlock, transposed[feature]);
  }
  return copy;
}

// Returns how many keys the queries before `end` can see.
ASP_INLINE int64_t visible_keys(const AspAttention& job, int64_t end) {
  return job.is_causal ? minimum(job.key_count, end) : job.key_count;
}

// Computes the output for `count` queries of one head, from query `first` on. It first calls itself
// with as few `Vectors` as can hold the queries.
template <int Vectors = kQueryVectors>
void attend_queries(const AspAttention& job, const HeadCopy& copy, int64_t head, int64_t first,
                    int64_t count) {
  if constexpr (Vectors > 1) {
    if (count <= (Vectors - 1) * kLanes)
      return attend_queries<Vectors - 1>(job, copy, head, first, count);
  }
  using Row = Vec[Vectors];
  const int64_t width = job.width, padded = copy.padded;
  Row *const queries = static_cast<Row*>(copy.spare), *const sums = queries + padded,
             *const scores = sums + padded;
  const float* const head_queries = head_of(job.queries, head);
  float* const head_y = job.y + (first * job.heads + head) * width;

  Row max_scores, totals = {}, query_indices;  // `totals` are the softmax denominators.
  for (int v = 0; v < Vectors; v++) {
    int64_t offsets[kLanes];
    for (int lane = 0; lane < kLanes; lane++) {
      const int64_t query = v * kLanes + lane;
      offsets[lane] = query < count ? (first + query) * job.queries.row_stride : kOutOfBounds;
      query_indices[v][lane] = query;
      // The next run's queries, and this run's outputs, arrive while this run is computed.
      const int64_t next_query = (first + count + query) * job.queries.row_stride * sizeof(float),
                    output = query * job.heads * width * sizeof(float);
      for (int64_t byte = 0; byte < width * 4; byte += kCacheLine)
        prefetch<kToL2>(head_queries, next_query + byte), prefetch<kToL2>(head_y, output + byte);
    }
    // Transpose the queries so that each lane holds one, with `sums` as temporary space. A lane
    // whose offset is kOutOfBounds gets zeros.
    load_rows(head_queries, offsets, width, *sums);
    for (int64_t feature = 0; feature < width; feature++)
      queries[feature][v] = (*sums)[feature] * job.scale;
    // The maximum must start out finite. A masked score is -inf, and -inf - (-inf) would be NaN.
    max_scores[v] = splat(-__FLT_MAX__);
  }
  memset(sums, 0, padded * sizeof(Row));

  const int64_t end = visible_keys(job, first + count);
  for (int64_t start = 0; start < end; start += kKeyBlock) {
    const int64_t block = minimum(kKeyBlock, end - start);
    small_matmul<Vectors>(copy.keys + start * padded, kKeyBlock, block, width, queries, scores,
                          nullptr);
    Row rescale;
    memcpy(rescale, max_scores, sizeof max_scores);
    for (int64_t key = 0; key < block; key++) {
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        Vec& score = scores[key][v];
        if (job.mask.data) {  // An additive mask, indexed as [head][key][query].
          const float* row = head_of(job.mask, head) + (start + key) * job.mask.row_stride;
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
      exp_of_difference(scores[key], max_scores);
      UNROLLED_FOR (int v = 0; v < Vectors; v++) totals[v] += scores[key][v];
    }
    small_matmul<Vectors>(copy.values + start * padded, padded, width, block, scores, sums,
                          rescale);
  }

  for (int v = 0; v < Vectors; v++) {
    // A query whose keys are all masked gets zeros, as it does in torch.
    const Vec factor = totals[v] == 0.0f ? Vec{} : 1.0f / totals[v];
    for (int64_t feature = 0; feature < width; feature += kLanes) {
      Vec square[kLanes];
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++)
        square[lane] = sums[feature + lane][v] * factor;
      transpose(square);
      for (int lane = 0; lane < minimum(kLanes, count - v * kLanes); lane++)
        store(head_y + (v * kLanes + lane) * job.heads * width + feature, square[lane],
              width - feature);
    }
  }
}

// Returns the job for one sequence of the batch.
inline AspAttention sequence_of(AspAttention job, int64_t batch) {
  const int64_t start = job.starts ? job.starts[batch] : 0;
  AspHeads* const operands[] = {&job.queries, &job.keys, &job.values, &job.mask};
  for (AspHeads* operand : operands) {
    if (operand->data)
      operand->data += job.starts ? start * operand->row_stride : batch * operand->batch_stride;
  }
  job.y += (job.starts ? start : batch * job.query_count) * job.heads * job.width;
  if (job.starts) job.query_count = job.key_count = job.starts[batch + 1] - start;
  return job;
}

// Computes the output y[batch][query][head][feature]. Each parallel task takes a part of the
// queries in one head of one sequence.
Status attend(const AspAttention& all) {
  const int64_t heads = all.batches * all.heads;
  // With few heads, the parts are smaller, so that every thread gets several.
  const auto count_parts = [&](int64_t queries) {
    return maximum(ceil_div(queries, kMaxTaskQueries),
                   minimum(4 * all.threads / heads, ceil_div(queries, kLanes) / kQueryVectors));
  };
  const int64_t max_parts = count_parts(all.query_count);
  bool out_of_memory = false;
  parallel_for(heads * max_parts, all.threads, [&](int64_t task) {
    const AspAttention job = sequence_of(all, task / max_parts / all.heads);
    const int64_t head = task / max_parts % job.heads, parts = count_parts(job.query_count);
    // The last part comes first, because it has the most work if the attention is causal.
    const int64_t part = parts - 1 - task % max_parts, vectors = ceil_div(job.query_count, kLanes);
    if (part < 0) return;  // A short sequence has fewer parts.
    const auto first_query = [&](int64_t vector) {
      return minimum(vector * kLanes, job.query_count);
    };
    const int64_t start = vectors * part / parts, count = vectors * (part + 1) / parts - start;
    const HeadCopy copy = copy_head(job, head, visible_keys(job, first_query(start + count)));
    if (!copy.keys) return __atomic_store_n(&out_of_memory, true, __ATOMIC_RELAXED);
    for (int64_t run = 0, runs = ceil_div(count, kQueryVectors); run < runs; run++) {
      const int64_t first = first_query(start + count * run / runs);
      attend_queries(job, copy, head, first, first_query(start + count * (run + 1) / runs) - first);
    }
  });
  return out_of_memory ? ASP_OUT_OF_MEMORY : ASP_DONE;
}

}  // namespace
}  // namespace asp
