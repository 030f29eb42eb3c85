// Cuts products that share their input into tasks: a band of tokens by a range of rows.
//
//     for each task, prepare its band (stays in L2)
//       for each few panels (stream past once, then stay in the stash)
//         for each tile of tokens
#pragma once

#include "core/runtime.h"
#include "cpu/epilogue.h"
#include "dot/band.h"

namespace asp {
namespace {

#ifndef BT
#define BT 192
#endif
#ifndef BB
#define BB 384
#endif
constexpr int kTilePanels = kTileVectors * kLanes / kPanel;
constexpr int64_t kBandBytes = BB << 10, kFewestBandTokens = 48, kMostBandTokens = BT;
constexpr int64_t kFewestSharedMultiplies = 1 << 18;

// Where a tile's sums go.
struct Outputs {
  int64_t first[kTileVectors];  // past the last one for a vector that only fills the tile
  Vec scales[kTileVectors], biases[kTileVectors];
};

template <class Scalar>
__attribute__((noinline)) void store_tile(const Product& shared, const Outputs& outputs,
                                          int64_t first_token, int tokens, const Vec* totals) {
  const Product product = shared;
  const int64_t width = product.weights.outputs;
  for (int v = 0; v < kTileVectors; v++) {
    const int64_t count = width - outputs.first[v];
    int64_t at = first_token * width + outputs.first[v];
    for (int token = 0; token < tokens && count > 0; token++, at += width) {
      finish<Scalar>(product, totals[token * kTileVectors + v], outputs.scales[v],
                     outputs.biases[v], at, count);
    }
  }
}

// The arithmetic of a tile hides the time that its place in y takes to arrive.
template <class Scalar>
ASP_INLINE void prefetch_tile(const Product& product, const Outputs& outputs, int64_t first_token,
                              int tokens) {
  for (int64_t token = first_token; token < first_token + tokens; token++) {
    for (int v = 0; v < kTileVectors; v += kPanel / kLanes) {
      const int64_t bytes = (token * product.weights.outputs + outputs.first[v]) * sizeof(Scalar);
      prefetch(product.y, bytes);
      if (product.residual) prefetch(product.residual, bytes);
    }
  }
}

template <class Kind, class Scalar>
void multiply_panels(const Product& product, const Band& band, int64_t first, int64_t end,
                     Bytes* stash) {
  const Packed& weights = product.weights;
  Tile tile = {};
  tile.blocks = ceil_div(weights.inputs, kBlock), tile.stash = band.tiles > 1 ? stash : nullptr;
  // A tile's panels lie apart, so that each one's stream runs on into the next without a jump.
  const int64_t apart = ceil_div(end - first, kTilePanels);
  for (int64_t step = 0; step < apart; step++) {
    Outputs outputs;
    for (int v = 0; v < kTileVectors; v++) {
#ifdef ADJ
      const int64_t panel = first + step * kTilePanels + v * kLanes / kPanel,
                    row = v * kLanes % kPanel;
#else
      const int64_t panel = first + step + v * kLanes / kPanel * apart, row = v * kLanes % kPanel;
#endif
      const int64_t lines = lesser(panel, end - 1) * tile.blocks * kCacheLine;
      tile.values[v] = static_cast<const char*>(weights.values) + lines * Kind::kLines + row * 4;
      if constexpr (Kind::kIndexLines > 0)
        tile.indices[v] =
            static_cast<const char*>(weights.indices) + lines * Kind::kIndexLines + row * 4;
      const int64_t output =
          panel < end ? lesser(panel * kPanel + row, weights.outputs) : weights.outputs;
      const int64_t count = weights.outputs - output;
      const Affine affine(product, output, count);
      outputs.first[v] = output, outputs.scales[v] = affine.scale, outputs.biases[v] = affine.bias;
      if constexpr (Kind::kIsScaled)
        outputs.scales[v] *= load(static_cast<const Scalar*>(weights.ranges) + output, count) /
                             127 * Kind::kHeadroom;
    }
    for (int64_t index = 0; index < band.tiles; index++) {
      const int64_t start = band.start(index), tokens = band.tokens_in(index);
      Vec totals[kTileTokens * kTileVectors];
      tile.activations = band.activations + start * band.groups * kGroupBlocks * Kind::kBlockBytes;
      tile.scales = band.scales + start * band.groups;
      prefetch_tile<Scalar>(product, outputs, band.first_token + start, tokens);
      tile_kernel<Kind>(tokens, index == 0)(tile, totals);
      store_tile<Scalar>(product, outputs, band.first_token + start, tokens, totals);
    }
  }
}

ASP_INLINE int64_t count_steps(const Product& product) {
  return ceil_div(product.weights.outputs, kTilePanels * kPanel);
}

// `first` and `end` count steps through all the products in turn.
template <class Kind, class Scalar>
bool compute_task(const Product* products, const Image* image, Band band, int64_t first,
                  int64_t end) {
  const int64_t inputs = products->weights.inputs, slots = band.start(band.tiles) * band.groups;
  const int64_t stashed = band.tiles > 1 ? stash_bytes<Kind>(ceil_div(inputs, kBlock)) : 0;
  const int64_t prepared = slots * kGroupBlocks * Kind::kBlockBytes;
  char* const memory = static_cast<char*>(
      scratch(stashed + prepared + slots * sizeof(float) + (image ? inputs * sizeof(Scalar) : 0)));
  if (!memory) return false;
  band.activations = memory + stashed;
  band.scales = reinterpret_cast<float*>(band.activations + prepared);
  fill_band<Kind>(band, *products, image, reinterpret_cast<Scalar*>(band.scales + slots));
  for (const Product* product = products; end > 0; product++) {
    const int64_t steps = count_steps(*product);
    if (first < steps) {
      multiply_panels<Kind, Scalar>(
          *product, band, greater(first, 0) * kTilePanels,
          lesser(end * kTilePanels, ceil_div(product->weights.outputs, kPanel)),
          reinterpret_cast<Bytes*>(memory));
    }
    first -= steps, end -= steps;
  }
  return true;
}

// Without an image, x is contiguous [tokens, inputs].
template <class Kind, class Scalar>
Status dot_products(const Product* products, int64_t count, const Image* image) {
  const int64_t tokens = products->tokens, inputs = products->weights.inputs;
  int64_t steps = 0;
  for (const Product* product = products; product < products + count; product++) {
    steps += count_steps(*product);
    advise_huge_pages(product->y, tokens * product->weights.outputs * sizeof(Scalar));
  }
  const bool is_shared =
      double(steps) * kTilePanels * kPanel * inputs * tokens >= kFewestSharedMultiplies;
  const int64_t threads = is_shared ? products->threads : 1, tiles = ceil_div(tokens, kTileTokens);
  const int64_t fitting = kBandBytes / (ceil_div(inputs, kBlock) * Kind::kBlockBytes);
  int64_t bands = ceil_div(tokens, greater(lesser(fitting, kMostBandTokens), kFewestBandTokens));
  // A further band reads the weights again, and a further cut prepares the tokens again.
  if (tokens >= threads * kFewestBandTokens) bands = round_up(bands, threads);
  bands = lesser(bands, tiles);
  int64_t cuts = 1;
  while (bands * cuts % threads != 0 && bands * cuts < 8 * threads && cuts < steps) cuts++;

  bool ran_out = false;
  parallel_for(bands * cuts, threads, [&](int64_t task) {
    const int64_t band = task / cuts, cut = task % cuts, first = tiles * band / bands * kTileTokens;
    const int64_t end = lesser(tiles * (band + 1) / bands * kTileTokens, tokens);
    if (!compute_task<Kind, Scalar>(products, image, Band(first, end - first, inputs),
                                    steps * cut / cuts, steps * (cut + 1) / cuts)) {
      __atomic_store_n(&ran_out, true, __ATOMIC_RELAXED);
    }
  });
  return ran_out ? ASP_OUT_OF_MEMORY : ASP_DONE;
}

}  // namespace
}  // namespace asp
