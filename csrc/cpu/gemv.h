// Few tokens: the weights stream past once, and a vector spans output rows.
//
//     line    [ w0     w1     w2    ... w15    ]     from memory
//     picked  [ x[i0]  x[i1]  x[i2] ... x[i15] ]     one shuffle of a token's inputs
//     sums   += line * picked
#pragma once

#include "core/runtime.h"
#include "cpu/epilogue.h"

namespace asp {
namespace {

constexpr int kLineVectors = kPanel / kLanes;
constexpr int kGemvTokens = kLanes == 16 ? 12 : kLanes == 8 ? 4 : 2;  // as registers allow
// Picking one of 64 inputs takes several times the work of picking one of 4.
constexpr int kGeneralGemvTokens = kLanes == 16 ? 4 : 1;
constexpr int64_t kRereadBytes = 1 << 17;         // weights that a second pass still finds in L2
constexpr int64_t kPrefetchAhead = 2048;          // bytes to prefetch ahead
constexpr int64_t kSmallestSharedGemv = 1 << 15;  // multiplies

// 2:4 panels in flight together. They share the loads of x, hide the latency of an FMA, and give
// the memory system more streams to fetch ahead.
template <int Tokens>
constexpr int kPanelsTogether = kLanes == 16                 ? (Tokens <= 2 ? 4 : 2)
                                : Tokens * kLineVectors <= 4 ? 2
                                                             : 1;

// `x` is [slab][token][64], so that all tokens' inputs are at fixed distances from one pointer.
template <class Scalar, int Tokens, int Panels>
ASP_INLINE void gemv_two_four(const Packed& weights, int64_t panel, int64_t apart, const float* x,
                              Vec (&sums)[Panels][Tokens][kLineVectors]) {
  const int64_t blocks = ceil_div(weights.inputs, kBlock),
                values_apart = apart * blocks * kBlockLines * kPanel;
  const Scalar* lines =
      static_cast<const Scalar*>(weights.values) + panel * blocks * kBlockLines * kPanel;
  const uint32_t* indices = static_cast<const uint32_t*>(weights.indices) + panel * blocks * kPanel;
  for (int64_t block = 0; block < blocks; block++, indices += kPanel) {
    Bits places[Panels][kLineVectors];
    UNROLLED_FOR (int p = 0; p < Panels; p++) {
      const uint32_t* own = indices + p * apart * blocks * kPanel;
      UNROLLED_FOR (int v = 0; v < kLineVectors; v++)
        places[p][v] = load_as<Bits>(own + v * kLanes);
      prefetch(own, 4 * kCacheLine);
    }
    const float* four = x + block / 2 * Tokens * kSlab + block % 2 * kBlock;
    ROLLED_FOR (int line = 0; line < kBlockLines; line++, lines += kPanel) {
      Vec kept[Panels][kLineVectors];
      UNROLLED_FOR (int p = 0; p < Panels; p++) {
        prefetch(lines + p * values_apart, kPrefetchAhead);
        UNROLLED_FOR (int v = 0; v < kLineVectors; v++)
          kept[p][v] = load(lines + p * values_apart + v * kLanes);
      }
      UNROLLED_FOR (int token = 0; token < Tokens; token++) {
        UNROLLED_FOR (int i = 0; i < Panels * kLineVectors; i++) {
          const int p = i / kLineVectors, v = i % kLineVectors;
          sums[p][token][v] +=
              kept[p][v] * pick_of_four(four + line / 2 * 4 + token * kSlab, places[p][v]);
        }
      }
      UNROLLED_FOR (int i = 0; i < Panels * kLineVectors; i++)
        places[i / kLineVectors][i % kLineVectors] >>= 2;
    }
  }
}

// False for damaged indices. A pass of its own over them would cost a fifth of the product.
template <class Scalar, int Tokens>
ASP_INLINE bool gemv_general(const Packed& weights, int64_t panel, const float* x,
                             Vec (&sums)[Tokens][kLineVectors]) {
  const int64_t slabs = ceil_div(weights.inputs, kSlab), *starts = weights.starts + panel * slabs;
  const Scalar* values = static_cast<const Scalar*>(weights.values);
  const uint8_t* places = static_cast<const uint8_t*>(weights.indices);
  for (int64_t slab = 0; slab < slabs; slab++, x += Tokens * kSlab) {
    if (!has_lines(weights, starts[slab], starts[slab + 1])) return false;
    for (int64_t at = starts[slab] * kPanel; at < starts[slab + 1] * kPanel; at += kPanel) {
      if (!has_places(places + at)) return false;
      prefetch(values + at, kPrefetchAhead);
      prefetch(places + at, kPrefetchAhead / 2);
      UNROLLED_FOR (int v = 0; v < kLineVectors; v++) {
        const Vec kept = load(values + at + v * kLanes);
        UNROLLED_FOR (int token = 0; token < Tokens; token++) {
          sums[token][v] += kept * pick_of_slab(x + token * kSlab, places + at + v * kLanes);
        }
      }
    }
  }
  return true;
}

// `sums` is [token][kLineVectors].
template <class Scalar>
__attribute__((noinline)) void store_panel(const Product product, int64_t panel, const Vec* sums) {
  const int64_t outputs = product.weights.outputs;
  for (int64_t v = 0, output = panel * kPanel; v < kLineVectors && output < outputs;
       v++, output += kLanes) {
    const Affine affine(product, output, outputs - output);
    for (int64_t token = 0; token < product.tokens; token++) {
      finish<Scalar>(product, &sums[token * kLineVectors + v], affine.scale, affine.bias,
                     token * outputs + output, outputs - output);
    }
  }
}

// Computes `Panels` panels that lie `apart` from each other.
template <class Scalar, int Tokens, int Panels, Format format>
bool gemv_panels(const Product& product, const float* x, int64_t panel, int64_t apart) {
  Vec sums[Panels][Tokens][kLineVectors] = {};
  if constexpr (format == ASP_TWO_FOUR) {
    gemv_two_four<Scalar>(product.weights, panel, apart, x, sums);
  } else {
    if (!gemv_general<Scalar>(product.weights, panel, x, sums[0])) return false;
  }
  // A copy, so that `sums` never needs an address and can live in registers.
  constexpr int kEach = Tokens * kLineVectors;
  Vec totals[Panels * kEach];
  UNROLLED_FOR (int i = 0; i < Panels * kEach; i++)
    totals[i] = sums[i / kEach][i % kEach / kLineVectors][i % kLineVectors];
  for (int p = 0; p < Panels; p++)
    store_panel<Scalar>(product, panel + p * apart, totals + p * kEach);
  return true;
}

template <class Scalar, int Tokens = kGemvTokens>
bool gemv_range(const Product& product, const float* x, int64_t first, int64_t end) {
  if constexpr (Tokens > 1) {
    if (product.tokens < Tokens) return gemv_range<Scalar, Tokens - 1>(product, x, first, end);
  }
  if (product.weights.format == ASP_TWO_FOUR) {
    constexpr int Panels = kPanelsTogether<Tokens>;
    const int64_t apart = (end - first) / Panels;  // so that each stream runs on without a jump
    for (int64_t panel = first; panel < first + apart; panel++)
      gemv_panels<Scalar, Tokens, Panels, ASP_TWO_FOUR>(product, x, panel, apart);
    for (int64_t panel = first + apart * Panels; panel < end; panel++)
      gemv_panels<Scalar, Tokens, 1, ASP_TWO_FOUR>(product, x, panel, 0);
  } else if constexpr (Tokens <= kGeneralGemvTokens) {
    for (int64_t panel = first; panel < end; panel++) {
      if (!gemv_panels<Scalar, Tokens, 1, ASP_GENERAL>(product, x, panel, 0)) return false;
    }
  }
  return true;
}

template <class Scalar>
void copy_inputs(const Product& product, int64_t padded, float* x) {
  const int64_t inputs = product.weights.inputs, tokens = product.tokens;
  for (int64_t token = 0; token < tokens; token++) {
    const Scalar* row = static_cast<const Scalar*>(product.x) + token * inputs;
    for (int64_t k = 0; k < padded; k += kLanes) {
      store(x + (k / kSlab * tokens + token) * kSlab + k % kSlab,
            k < inputs ? load(row + k, inputs - k) : Vec{});
    }
  }
}

constexpr int most_gemv_tokens(Format format) {
  return format == ASP_TWO_FOUR ? 2 * kGemvTokens : kGeneralGemvTokens;
}

// Tokens that do not fit the registers take a second pass.
template <class Scalar>
Status gemv(const Product& product) {
  const Packed& weights = product.weights;
  const int64_t padded = round_up(weights.inputs, kSlab),
                panels = ceil_div(weights.outputs, kPanel);
  float* const x = static_cast<float*>(scratch(product.tokens * padded * sizeof(float)));
  if (!x) return ASP_OUT_OF_MEMORY;
  Product first = product, second = product;
  if (product.tokens > kGemvTokens) first.tokens = ceil_div(product.tokens, 2);
  second.tokens -= first.tokens;
  second.x = static_cast<const Scalar*>(product.x) + first.tokens * weights.inputs;
  second.y = static_cast<Scalar*>(product.y) + first.tokens * weights.outputs;
  float* const second_x = x + first.tokens * padded;
  copy_inputs<Scalar>(first, padded, x);
  copy_inputs<Scalar>(second, padded, second_x);

  const bool is_shared = panels * kPanel * padded * product.tokens >= kSmallestSharedGemv;
  const int64_t tasks = is_shared ? lesser(product.threads, panels) : 1;
  const int64_t step =
      second.tokens ? 2 * ceil_div(kRereadBytes, kPanel * padded * sizeof(Scalar)) : panels;
  bool is_damaged = false;
  parallel_for(tasks, product.threads, [&](int64_t task) {
    const int64_t end = panels * (task + 1) / tasks;
    for (int64_t panel = panels * task / tasks; panel < end; panel += step) {
      if (!gemv_range<Scalar>(first, x, panel, lesser(panel + step, end)))
        __atomic_store_n(&is_damaged, true, __ATOMIC_RELAXED);
      if (second.tokens) gemv_range<Scalar>(second, second_x, panel, lesser(panel + step, end));
    }
  });
  return is_damaged ? ASP_DAMAGED : ASP_DONE;
}

}  // namespace
}  // namespace asp
