// Multiplies a few *tokens* (rows of x) by a packed floating-point weight [outputs, inputs].
//
// The weight is stored in *panels* of kPanel (16) rows. A *line* holds one stored value from each
// row of a panel, and each value has an index that says which input it belongs to. The 2:4 format
// stores a panel in *blocks* of kBlock (32) inputs. The *general format*, which holds any sparsity
// pattern, stores it in *slabs* of kSlab (64) inputs, and `starts` has each slab's first line.
//
// A *pass* reads the weight once and multiplies it by several tokens. Each of the kLanes lanes of a
// vector (`Vec`) holds one row:
//
//     line      [ w0     w1     w2    ... w15    ]     from memory
//     shuffled  [ x[i0]  x[i1]  x[i2] ... x[i15] ]     one token's inputs, by the line's indices
//     sums     += line * shuffled
//
// The tokens are first copied to float32 as x[slab][token][64 inputs], so that the inputs of all
// tokens are at fixed distances from one pointer. `Scalar` is the type of x, y and the weights.
#pragma once

#include "core/runtime.h"
#include "cpu/epilogue.h"
#include "cpu/window_shuffle.h"

namespace asp {
namespace {

// The most tokens in one pass over a weight. Their sums must fit in the registers.
constexpr int kGemvTokens = kLanes == 16 ? 12 : kLanes == 8 ? 4 : 2;
// The most tokens for a weight in the general format whose lines have no *windows*, which
// window_shuffle.h explains. A value then selects from 64 inputs, which is several times slower.
constexpr int kGeneralGemvTokens = kLanes == 16 ? 4 : 1;
// `gemv` splits more than kGemvTokens tokens between two passes over the weight. This is how many
// bytes of weights the second pass can still find in the L2 cache.
constexpr int64_t kRereadBytes = 1 << 17;
constexpr int64_t kPrefetchAhead = 2048;  // In bytes.
// A matmul with fewer multiplications than this runs on one thread.
constexpr int64_t kMinParallelMultiplies = 1 << 15;

// The number of 2:4 panels that are computed together. They share the loads of x, hide the latency
// of an FMA, and give the hardware prefetcher more streams to follow.
template <int Tokens>
constexpr int kPanelsTogether = kLanes == 16                 ? (Tokens <= 2 ? 4 : 2)
                                : Tokens * kLineVectors <= 4 ? 2
                                                             : 1;

// Adds the results of `Panels` 2:4 panels to `sums`. The first of them is `panel`, and the others
// follow at intervals of `panel_distance` panels.
template <class Scalar, int Tokens, int Panels>
ASP_INLINE void gemv_two_four(const PackedWeight& weights, int64_t panel, int64_t panel_distance,
                              const float* x, Vec (&sums)[Panels][Tokens][kLineVectors]) {
  const int64_t blocks = ceil_div(weights.inputs, kBlock),
                values_distance = panel_distance * blocks * kBlockLines * kPanel;
  const Scalar* lines =
      static_cast<const Scalar*>(weights.values) + panel * blocks * kBlockLines * kPanel;
  const uint32_t* indices = static_cast<const uint32_t*>(weights.indices) + panel * blocks * kPanel;
  for (int64_t block = 0; block < blocks; block++, indices += kPanel) {
    // `Bits` is a vector of uint32. A lane holds one row's 2-bit indices for the block's 16 lines.
    // Each *group* of four inputs has two lines, and `shuffle_four` picks an input of the group.
    Bits line_indices[Panels][kLineVectors];
    UNROLLED_FOR (int p = 0; p < Panels; p++) {
      const uint32_t* panel_indices = indices + p * panel_distance * blocks * kPanel;
      UNROLLED_FOR (int v = 0; v < kLineVectors; v++)
        line_indices[p][v] = load_as<Bits>(panel_indices + v * kLanes);
      prefetch(panel_indices, 4 * kCacheLine);
    }
    const float* block_x = x + block / 2 * Tokens * kSlab + block % 2 * kBlock;
    ROLLED_FOR (int line = 0; line < kBlockLines; line++, lines += kPanel) {
      Vec weight_values[Panels][kLineVectors];
      UNROLLED_FOR (int p = 0; p < Panels; p++) {
        prefetch(lines + p * values_distance, kPrefetchAhead);
        UNROLLED_FOR (int v = 0; v < kLineVectors; v++)
          weight_values[p][v] = load(lines + p * values_distance + v * kLanes);
      }
      UNROLLED_FOR (int token = 0; token < Tokens; token++) {
        UNROLLED_FOR (int i = 0; i < Panels * kLineVectors; i++) {
          const int p = i / kLineVectors, v = i % kLineVectors;
          sums[p][token][v] +=
              weight_values[p][v] *
              shuffle_four(block_x + line / 2 * 4 + token * kSlab, line_indices[p][v]);
        }
      }
      UNROLLED_FOR (int i = 0; i < Panels * kLineVectors; i++)
        line_indices[i / kLineVectors][i % kLineVectors] >>= 2;
    }
  }
}

// Adds the results of one panel in the general format to `sums`, or returns false if an index is
// out of bounds. The indices are checked here because a separate loop over them would add a fifth
// to the matmul's time.
template <class Scalar, int Tokens>
ASP_INLINE bool gemv_general(const PackedWeight& weights, int64_t panel, const float* x,
                             Vec (&sums)[Tokens][kLineVectors]) {
  const int64_t slabs = ceil_div(weights.inputs, kSlab), *starts = weights.starts + panel * slabs;
  const Scalar* values = static_cast<const Scalar*>(weights.values);
  const uint8_t* indices = static_cast<const uint8_t*>(weights.indices);
  for (int64_t slab = 0; slab < slabs; slab++, x += Tokens * kSlab) {
    // These are the same inputs in the second copy that `copy_inputs` makes.
    const float* const windows = x + slabs * Tokens * kSlab;
    if (!lines_are_in_bounds(weights, starts[slab], starts[slab + 1])) return false;
    for (int64_t offset = starts[slab] * kPanel; offset < starts[slab + 1] * kPanel;
         offset += kPanel) {
      prefetch(values + offset, kPrefetchAhead);
      prefetch(indices + offset, kPrefetchAhead / 2);
      if (const int window = shared_window(indices + offset); __builtin_expect(window >= 0, 1)) {
        UNROLLED_FOR (int token = 0; token < Tokens; token++) {
          Vec picked[kLineVectors];
          pick_from_window<Scalar>(windows + token * kSlab + window, indices + offset, picked);
          UNROLLED_FOR (int v = 0; v < kLineVectors; v++)
            sums[token][v] += load(values + offset + v * kLanes) * picked[v];
        }
        continue;
      }
      if (!indices_are_in_bounds(indices + offset)) return false;
      UNROLLED_FOR (int v = 0; v < kLineVectors; v++) {
        const Vec weight_values = load(values + offset + v * kLanes);
        UNROLLED_FOR (int token = 0; token < Tokens; token++) {
          sums[token][v] +=
              weight_values * gather_from_slab(x + token * kSlab, indices + offset + v * kLanes);
        }
      }
    }
  }
  return true;
}

// Applies the epilogue (scale, bias, residual and activation) to one panel's
// `sums[token][kLineVectors]`, and writes the result to y.
template <class Scalar>
__attribute__((noinline)) void store_panel(const Matmul matmul, int64_t panel, const Vec* sums) {
  const int64_t outputs = matmul.weights.outputs;
  for (int64_t v = 0, output = panel * kPanel; v < kLineVectors && output < outputs;
       v++, output += kLanes) {
    const ScaleAndBias scale_and_bias(matmul, output, outputs - output);
    for (int64_t token = 0; token < matmul.tokens; token++) {
      apply_epilogue<Scalar>(matmul, &sums[token * kLineVectors + v], scale_and_bias.scale,
                             scale_and_bias.bias, token * outputs + output, outputs - output);
    }
  }
}

// Computes `Panels` panels and writes them to y. Returns false if an index is out of bounds.
template <class Scalar, int Tokens, int Panels, Format format>
bool gemv_panels(const Matmul& matmul, const float* x, int64_t panel, int64_t panel_distance) {
  Vec sums[Panels][Tokens][kLineVectors] = {};
  if constexpr (format == ASP_TWO_FOUR) {
    gemv_two_four<Scalar>(matmul.weights, panel, panel_distance, x, sums);
  } else {
    if (!gemv_general<Scalar>(matmul.weights, panel, x, sums[0])) return false;
  }
  // `store_panel` takes an address. Give it a copy, so that `sums` itself can stay in registers.
  constexpr int kVectorsPerPanel = Tokens * kLineVectors;
  Vec totals[Panels * kVectorsPerPanel];
  UNROLLED_FOR (int i = 0; i < Panels * kVectorsPerPanel; i++)
    totals[i] = sums[i / kVectorsPerPanel][i % kVectorsPerPanel / kLineVectors][i % kLineVectors];
  for (int p = 0; p < Panels; p++)
    store_panel<Scalar>(matmul, panel + p * panel_distance, totals + p * kVectorsPerPanel);
  return true;
}

// Computes the panels from `first` up to `end`. Returns false if an index is out of bounds. It
// first calls itself with fewer `Tokens` until that constant equals the matmul's number of tokens.
template <class Scalar, int Tokens = kGemvTokens>
bool gemv_range(const Matmul& matmul, const float* x, int64_t first, int64_t end) {
  if constexpr (Tokens > 1) {
    if (matmul.tokens < Tokens) return gemv_range<Scalar, Tokens - 1>(matmul, x, first, end);
  }
  if (matmul.weights.format == ASP_TWO_FOUR) {
    constexpr int Panels = kPanelsTogether<Tokens>;
    // Cut the range into `Panels` equal parts, and take one panel from each part at a time. Each
    // part is then read as one sequential stream, which suits the hardware prefetcher.
    const int64_t panel_distance = (end - first) / Panels;
    for (int64_t panel = first; panel < first + panel_distance; panel++)
      gemv_panels<Scalar, Tokens, Panels, ASP_TWO_FOUR>(matmul, x, panel, panel_distance);
    for (int64_t panel = first + panel_distance * Panels; panel < end; panel++)
      gemv_panels<Scalar, Tokens, 1, ASP_TWO_FOUR>(matmul, x, panel, 0);
  } else {
    for (int64_t panel = first; panel < end; panel++) {
      if (!gemv_panels<Scalar, Tokens, 1, ASP_GENERAL>(matmul, x, panel, 0)) return false;
    }
  }
  return true;
}

// Copies the tokens to x[slab][token][64] as float32, padded with zeros to `padded` inputs. For the
// general format, a second copy follows, which is arranged for `pick_from_window`.
template <class Scalar>
void copy_inputs(const Matmul& matmul, int64_t padded, float* x) {
  const int64_t inputs = matmul.weights.inputs, tokens = matmul.tokens;
  for (int64_t token = 0; token < tokens; token++) {
    const Scalar* row = static_cast<const Scalar*>(matmul.x) + token * inputs;
    for (int64_t k = 0; k < padded; k += kLanes) {
      store(x + (k / kSlab * tokens + token) * kSlab + k % kSlab,
            k < inputs ? load(row + k, inputs - k) : Vec{});
    }
  }
  if (matmul.weights.format != ASP_GENERAL) return;
  for (int64_t i = 0; i < tokens * padded; i += kWindow)
    arrange_window(x + i, x + tokens * padded + i);
}

// Returns whether most of a few sampled lines of a weight in the general format have a window.
inline bool has_windows(const PackedWeight& weights) {
  constexpr int kSamples = 8;
  const int64_t slabs = ceil_div(weights.outputs, kPanel) * ceil_div(weights.inputs, kSlab);
  const int64_t lines = minimum(weights.starts[slabs], weights.lines);
  int found = 0;
  for (int sample = 0; sample < kSamples && lines > 0; sample++) {
    const int64_t line = (lines * sample / kSamples + sample) % lines;
    found += shared_window(static_cast<const uint8_t*>(weights.indices) + line * kPanel) >= 0;
  }
  return found >= kSamples * 3 / 4;
}

// Returns whether `gemv` is faster for this matmul than `gemm`, in gemm.h.
inline bool suits_gemv(const Matmul& matmul) {
  if (matmul.weights.format == ASP_TWO_FOUR) return matmul.tokens <= 2 * kGemvTokens;
  // With AVX2, picking from a window takes fewer instructions for bfloat16 than for other dtypes.
  const int limit = matmul.weights.dtype == ASP_BFLOAT16 ? 2 * kGemvTokens : 3 * kGemvTokens / 2;
  return matmul.tokens <= kGeneralGemvTokens ||
         (matmul.tokens <= limit && has_windows(matmul.weights));
}

// Computes the matmul. If the tokens' sums do not fit in the registers, the tokens are split
// between two passes over the weight, `first` and `second`. The passes alternate over a few panels
// at a time, so that the second pass finds the weights in the cache.
template <class Scalar>
Status gemv(const Matmul& matmul) {
  const PackedWeight& weights = matmul.weights;
  const int64_t padded = round_up(weights.inputs, kSlab),
                panels = ceil_div(weights.outputs, kPanel);
  // `scratch` returns this thread's reusable buffer, which the caller does not free.
  float* const x = static_cast<float*>(scratch(2 * matmul.tokens * padded * sizeof(float)));
  if (!x) return ASP_OUT_OF_MEMORY;
  Matmul first = matmul, second = matmul;
  if (matmul.tokens > kGemvTokens) first.tokens = ceil_div(matmul.tokens, 2);
  second.tokens -= first.tokens;
  second.x = static_cast<const Scalar*>(matmul.x) + first.tokens * weights.inputs;
  second.y = static_cast<Scalar*>(matmul.y) + first.tokens * weights.outputs;
  float* const second_x = x + 2 * first.tokens * padded;
  copy_inputs<Scalar>(first, padded, x);
  copy_inputs<Scalar>(second, padded, second_x);

  const bool is_parallel = panels * kPanel * padded * matmul.tokens >= kMinParallelMultiplies;
  const int64_t tasks = is_parallel ? minimum(matmul.threads, panels) : 1;
  const int64_t panels_per_pass =
      second.tokens ? 2 * ceil_div(kRereadBytes, kPanel * padded * sizeof(Scalar)) : panels;
  bool is_damaged = false;  // Whether the weight has an index that is out of bounds.
  parallel_for(tasks, matmul.threads, [&](int64_t task) {
    const int64_t end = panels * (task + 1) / tasks;
    for (int64_t panel = panels * task / tasks; panel < end; panel += panels_per_pass) {
      if (!gemv_range<Scalar>(first, x, panel, minimum(panel + panels_per_pass, end)))
        __atomic_store_n(&is_damaged, true, __ATOMIC_RELAXED);
      if (second.tokens)
        gemv_range<Scalar>(second, second_x, panel, minimum(panel + panels_per_pass, end));
    }
  });
  return is_damaged ? ASP_DAMAGED : ASP_DONE;
}

}  // namespace
}  // namespace asp
