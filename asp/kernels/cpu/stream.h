// Few tokens: the weights stream past once, and a vector spans output rows.
//
//     line    [ w0     w1     w2    ... w15    ]     from memory
//     picked  [ x[i0]  x[i1]  x[i2] ... x[i15] ]     one shuffle of a token's inputs
//     sums   += line * picked
#pragma once

#include "epilogue.h"
#include "runtime.h"

namespace asp {
namespace {

constexpr int kLineVectors = kPanel / kLanes;
constexpr int kStreamTokens = kLanes == 16 ? 12 : kLanes == 8 ? 4 : 2;  // as registers allow
constexpr int64_t kStreamAhead = 2048;                                  // bytes to prefetch ahead
constexpr int64_t kSmallestSharedStream = 1 << 15;                      // multiplies

// Independent sums for each token and row, enough to hide the latency of an FMA.
template <int Tokens>
constexpr int kChains = Tokens * kLineVectors <= 4 ? 2 : 1;

template <int Tokens>
using PanelSums = Vec[kChains<Tokens>][Tokens][kLineVectors];

// `x` is [slab][token][64], so that all tokens' inputs are at fixed distances from one pointer.
template <class Scalar, int Tokens>
ASP_INLINE void stream_two_four(const Packed& weights, int64_t panel, const float* x, PanelSums<Tokens>& sums) {
  const int64_t blocks = ceil_div(weights.inputs, kBlock);
  const Scalar* line = static_cast<const Scalar*>(weights.values) + panel * blocks * kBlockLines * kPanel;
  const uint32_t* indices = static_cast<const uint32_t*>(weights.indices) + panel * blocks * kPanel;
  for (int64_t block = 0; block < blocks; block++, indices += kPanel) {
    Bits places[kLineVectors];
    ASP_UNROLL for (int v = 0; v < kLineVectors; v++) places[v] = load_as<Bits>(indices + v * kLanes);
    prefetch(indices, kStreamAhead / 4);
    const float* four = x + block / 2 * Tokens * kSlab + block % 2 * kBlock;
    ASP_ROLLED for (int group = 0; group < kBlock / 4; group++, four += 4, line += 2 * kPanel) {
      prefetch(line, kStreamAhead);
      if (sizeof(Scalar) == 4) prefetch(line, kStreamAhead + kCacheLine);
      ASP_UNROLL for (int slot = 0; slot < 2; slot++) {
        ASP_UNROLL for (int v = 0; v < kLineVectors; v++) {
          const Vec kept = load(line + slot * kPanel + v * kLanes);
          ASP_UNROLL for (int token = 0; token < Tokens; token++) {
            sums[slot % kChains<Tokens>][token][v] += kept * pick_of_four(four + token * kSlab, places[v]);
          }
          places[v] >>= 2;
        }
      }
    }
  }
}

template <class Scalar, int Tokens>
ASP_INLINE void stream_general(const Packed& weights, int64_t panel, const float* x, PanelSums<Tokens>& sums) {
  const int64_t slabs = ceil_div(weights.inputs, kSlab), *starts = weights.starts + panel * slabs;
  const Scalar* values = static_cast<const Scalar*>(weights.values);
  const uint8_t* places = static_cast<const uint8_t*>(weights.indices);
  for (int64_t slab = 0; slab < slabs; slab++, x += Tokens * kSlab) {
    for (int64_t at = starts[slab] * kPanel; at < starts[slab + 1] * kPanel; at += kPanel) {
      prefetch(values + at, kStreamAhead);
      prefetch(places + at, kStreamAhead / 2);
      ASP_UNROLL for (int v = 0; v < kLineVectors; v++) {
        const Vec kept = load(values + at + v * kLanes);
        ASP_UNROLL for (int token = 0; token < Tokens; token++) {
          sums[0][token][v] += kept * pick_of_slab(x + token * kSlab, places + at + v * kLanes);
        }
      }
    }
  }
}

template <class Scalar, int Tokens>
void stream_panels(const Product& product, const float* x, int64_t first_panel, int64_t end_panel) {
  if constexpr (Tokens > 1) {
    if (product.tokens < Tokens) return stream_panels<Scalar, Tokens - 1>(product, x, first_panel, end_panel);
  }
  const Packed& weights = product.weights;
  for (int64_t panel = first_panel; panel < end_panel; panel++) {
    PanelSums<Tokens> sums = {};
    if (weights.format == kTwoFour) {
      stream_two_four<Scalar, Tokens>(weights, panel, x, sums);
    } else {
      stream_general<Scalar, Tokens>(weights, panel, x, sums);
    }
    Vec totals[Tokens][kLineVectors];
    ASP_UNROLL for (int token = 0; token < Tokens; token++) {
      ASP_UNROLL for (int v = 0; v < kLineVectors; v++) {
        totals[token][v] = sums[0][token][v];
        if constexpr (kChains<Tokens> == 2) totals[token][v] += sums[1][token][v];
      }
    }
    ASP_ROLLED for (int v = 0; v < kLineVectors; v++) {
      const int64_t output = panel * kPanel + v * kLanes, count = weights.outputs - output;
      if (count <= 0) break;
      const Affine affine(product, output, count);
      ASP_ROLLED for (int token = 0; token < Tokens; token++) {
        finish<Scalar>(product, totals[token][v], affine.scale, affine.bias, token * weights.outputs + output, count);
      }
    }
  }
}

template <class Scalar>
Status stream(const Product& product) {
  const int64_t inputs = product.weights.inputs, padded = round_up(inputs, kSlab), tokens = product.tokens;
  float* x = static_cast<float*>(scratch(tokens * padded * sizeof(float)));
  if (!x) return kOutOfMemory;
  for (int64_t token = 0; token < tokens; token++) {
    const Scalar* row = static_cast<const Scalar*>(product.x) + token * inputs;
    for (int64_t k = 0; k < padded; k += kLanes) {
      store(x + (k / kSlab * tokens + token) * kSlab + k % kSlab, k < inputs ? load(row + k, inputs - k) : Vec{});
    }
  }
  const int64_t panels = ceil_div(product.weights.outputs, kPanel);
  const bool is_shared = panels * kPanel * padded * tokens >= kSmallestSharedStream;
  const int64_t tasks = is_shared ? lesser(product.threads, panels) : 1;
  parallel_for(tasks, product.threads, [&](int64_t task) {
    stream_panels<Scalar, kStreamTokens>(product, x, panels * task / tasks, panels * (task + 1) / tasks);
  });
  return kDone;
}

}  // namespace
}  // namespace asp
