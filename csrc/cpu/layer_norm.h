// Layer normalization in float32. Between quantized linears, the loop that Inductor generates for
// it is a noticeable share of the time, because it updates the mean and the variance element by
// element. This kernel makes three simple passes over each row instead, while the row is in the L1
// cache: for the mean, for the variance, and for the result.
//
// `Vec` is a SIMD vector of kLanes floats. `load(from, count)` and `store(to, vector, count)` touch
// at most the first `count` lanes, and `load` sets the others to zero.
#pragma once

#include "core/kernels.h"
#include "core/runtime.h"
#include "core/simd.h"

namespace asp {
namespace {

// Returns the mean of term(x[i]) over a row. `term` takes a vector or a single float.
template <class Term>
ASP_INLINE float mean_of(const float* x, int64_t width, const Term& term) {
  // Several sums hide the latency of an addition. Adding up runs of limited length first keeps the
  // rounding error of a long row small.
  constexpr int64_t kSums = 4, kStep = kSums * kLanes, kRun = 64 * kStep;
  double total = 0;
  int64_t i = 0;
  while (i + kStep <= width) {
    Vec sums[kSums] = {};
    for (const int64_t end = minimum(i + kRun, width); i + kStep <= end; i += kStep) {
      UNROLLED_FOR (int v = 0; v < kSums; v++) sums[v] += term(load(x + i + v * kLanes));
    }
    total +=
        reduce_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), [](Vec a, Vec b) { return a + b; });
  }
  for (; i < width; i++) total += term(x[i]);
  return total / width;
}

ASP_INLINE void normalize_row(const AspLayerNorm& job, const float* x, float* y) {
  const int64_t width = job.width;
  const float mean = mean_of(x, width, [](auto value) { return value; });
  const float variance =
      mean_of(x, width, [mean](auto value) { return (value - mean) * (value - mean); });
  const float factor = 1 / __builtin_sqrtf(variance + job.epsilon);
  const float *const weight = job.weight, *const bias = job.bias;
  const auto normalize = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    // The next row arrives from memory while this one is written.
    prefetch(x + i, width * sizeof(float)), prefetch(y + i, width * sizeof(float));
    Vec value = (load(x + i, count) - mean) * factor;
    if (weight) value *= load(weight + i, count);
    store(y + i, bias ? value + load(bias + i, count) : value, count);
  };
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) normalize(i, kLanes);
  if (i < width) normalize(i, width - i);
}

Status layer_norm(const AspLayerNorm& job) {
  constexpr int64_t kTaskElements = 1 << 15;
  const int64_t task_rows = ceil_div(kTaskElements, job.width);
  parallel_for(ceil_div(job.rows, task_rows), job.threads, [&](int64_t task) {
    for (int64_t row = task * task_rows; row < minimum((task + 1) * task_rows, job.rows); row++)
      normalize_row(job, job.x + row * job.width, job.y + row * job.width);
  });
  return ASP_DONE;
}

}  // namespace
}  // namespace asp
