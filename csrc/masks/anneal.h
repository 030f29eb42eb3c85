// Simulated annealing on the order of a matrix's columns. It looks for an order in which an n:m
// mask keeps a higher total *score*, where a score is a weight's importance, such as its magnitude.
//
// A *slot* is a position in the order, and a *group* is m consecutive slots, of which the mask
// keeps n in each row. Columns are swapped only within a *block* of `job.block` slots, so the
// blocks run in parallel. A *sweep* tries each swap between two groups of a block once.
//
//     order   [ 5 0 7 2 | 3 1 6 4 | ... ]    the column at each slot
//     scores  [column][row]
//     rivals  [slot][row]
//
// A slot's *rival* is the n-th highest score among the other slots of its group. In each row, a
// group keeps the n - 1 highest of those other scores, whichever column is in the slot. It also
// keeps the larger of the slot's score and the rival. The gain from swapping two columns therefore
// depends only on the two columns' scores and the two slots' rivals.
//
// A `Vec` is a SIMD vector that holds the scores of kLanes rows. `job.rows` is a multiple of
// kLanes, and m is at most kMaxAnnealedGroup (64).
#pragma once

#include <math.h>

#include "core/kernels.h"
#include "core/runtime.h"
#include "core/simd.h"

namespace asp {
namespace {

ASP_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// A linear congruential generator of 31-bit numbers.
struct Random {
  uint64_t state;
  uint32_t next() {
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    return state >> 33;
  }
};

// Computes the rivals of one group. `group` points at its m entries of `order`.
void find_rivals(const Annealing& job, const int64_t* group, float* rivals) {
  for (int64_t row = 0; row < job.rows; row += kLanes) {
    Vec best[kMaxAnnealedGroup];  // The n + 1 highest scores, in descending order.
    for (int64_t rank = 0; rank <= job.n; rank++) best[rank] = Vec{};
    for (int64_t slot = 0; slot < job.m; slot++) {
      Vec entry = load(job.scores + group[slot] * job.rows + row);
      for (int64_t rank = 0; rank <= job.n; rank++) {
        const Vec held = best[rank];
        best[rank] = larger(held, entry);
        entry = held < entry ? held : entry;
      }
    }
    for (int64_t slot = 0; slot < job.m; slot++) {
      const Vec entry = load(job.scores + group[slot] * job.rows + row);
      store(rivals + slot * job.rows + row,
            entry >= best[job.n - 1] ? best[job.n] : best[job.n - 1]);
    }
  }
}

// Returns the change in the kept total if the columns with scores `a` and `b` trade slots.
float swap_gain(const float* a, const float* b, const float* rivals_of_a, const float* rivals_of_b,
                int64_t rows) {
  Vec total = {};
  for (int64_t row = 0; row < rows; row += kLanes) {
    const Vec x = load(a + row), y = load(b + row), s = load(rivals_of_a + row),
              t = load(rivals_of_b + row);
    total += (larger(s, y) - larger(s, x)) + (larger(t, x) - larger(t, y));
  }
  float lanes[kLanes];
  store(lanes, total);
  UNROLLED_FOR (int half = kLanes / 2; half > 0; half /= 2) {
    UNROLLED_FOR (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

// Runs `job.sweeps` sweeps, each at its own temperature, and updates `job.order` in place.
Status anneal(const Annealing& job) {
  const int64_t m = job.m, rows = job.rows;
  const Memory<float> all_rivals(job.columns * rows);
  if (!all_rivals.data) return ASP_OUT_OF_MEMORY;
  parallel_for(ceil_div(job.columns, job.block), job.threads, [&](int64_t block) {
    const int64_t first = block * job.block, slots = minimum(job.block, job.columns - first);
    int64_t* const order = job.order + first;
    float* const rivals = all_rivals.data + first * rows;
    const auto update_rivals = [&](int64_t slot) {
      find_rivals(job, order + slot / m * m, rivals + slot / m * m * rows);
    };
    for (int64_t slot = 0; slot < slots; slot += m) update_rivals(slot);
    Random random = {(job.seed * 0x10001ull + block + 1) * 0x9e3779b97f4a7c15ull};
    for (int64_t sweep = 0; sweep < job.sweeps; sweep++) {
      const float temperature = job.temperatures[sweep];
      for (int64_t i = 0; i < slots; i++) {
        for (int64_t j = (i / m + 1) * m; j < slots; j++) {
          const float gain = swap_gain(job.scores + order[i] * rows, job.scores + order[j] * rows,
                                       rivals + i * rows, rivals + j * rows, rows);
          // The Metropolis rule: accept a loss with probability exp(gain / temperature). Below
          // exp(-12), that probability is treated as zero, which saves the call of expf.
          if (gain > 0 ||
              (gain > -12 * temperature && random.next() * 0x1p-31f < expf(gain / temperature))) {
            const int64_t column = order[i];
            order[i] = order[j];
            order[j] = column;
            update_rivals(i);
            update_rivals(j);
          }
        }
      }
    }
  });
  return ASP_DONE;
}

}  // namespace
}  // namespace asp
