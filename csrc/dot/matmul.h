// Products that share their input.
//
//     for each band of tokens (prepared once, and stays in L2)
//       for each few panels (stream past once, then stay in the stash)
//         for each tile of tokens
#pragma once

#include "core/runtime.h"
#include "cpu/epilogue.h"
#include "dot/schedule.h"
#include "dot/token_block.h"

namespace asp {
namespace {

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
    const int64_t at = first_token * width + outputs.first[v];
    const Vec scale = outputs.scales[v], bias = outputs.biases[v], *sums = totals + v * kTileTokens;
    if (count >= kLanes && tokens == kTileTokens) {
      finish<Scalar, kTileTokens>(product, sums, scale, bias, at, kLanes);
      continue;
    }
    for (int token = 0; token < tokens && count > 0; token++)
      finish<Scalar>(product, sums + token, scale, bias, at + token * width, count);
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
  tile.blocks = ceil_div(weights.inputs, kBlock), tile.stash = stash,
  tile.is_followed = band.tiles > 1;
  // A tile's panels lie apart, so that each one's stream runs on into the next without a jump.
  const int64_t apart = ceil_div(end - first, kTilePanels);
  for (int64_t step = 0; step < apart; step++) {
    Outputs outputs;
    for (int v = 0; v < kTileVectors; v++) {
      const int64_t panel = first + step + v * kLanes / kPanel * apart, row = v * kLanes % kPanel;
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
        outputs.scales[v] *= load(static_cast<const Scalar*>(weights.scales) + output, count) /
                             127 * Kind::kHeadroom;
    }
    for (int64_t index = 0; index < band.tiles; index++) {
      const int64_t start = band.start(index), tokens = band.tokens_in(index);
      Vec totals[kTileTokens * kTileVectors];
      tile.activations = band.activations + start * band.groups * kGroupBytes<Kind>;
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

// Prepares a band, and takes steps from its queue. They count through all the products in turn.
template <class Kind, class Scalar>
bool work_on(const Product* products, const Image* image, Schedule& schedule, int64_t index) {
  const int64_t inputs = products->weights.inputs;
  Band band(schedule.first_token(index), schedule.tokens_in(index), inputs);
  const int64_t stashed = stash_bytes<Kind>(ceil_div(inputs, kBlock)), own = band.bytes<Kind>();
  char* const memory =
      static_cast<char*>(scratch(stashed + own + (image ? inputs * sizeof(Scalar) : 0)));
  if (!memory) return false;
  band.place<Kind>(memory + stashed);
  for (int64_t tile = 0; tile < band.tiles; tile++)
    fill_tile<Kind>(band, tile, *products, image,
                    reinterpret_cast<Scalar*>(memory + stashed + own));

  for (int64_t first, end; schedule.take(index, first, end);) {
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
  Schedule schedule(tokens, ceil_div(inputs, kBlock) * Kind::kBlockBytes, steps, products->threads);
  const auto work = [&](int64_t band) {
    return work_on<Kind, Scalar>(products, image, schedule, band);
  };
  return schedule.run(work) ? ASP_DONE : ASP_OUT_OF_MEMORY;
}

template <class Kind>
constexpr FormatKernels kernels_for_all_dtypes() {
  return {{dot_products<Kind, float>, dot_products<Kind, BFloat16>, dot_products<Kind, Float16>}};
}

}  // namespace
}  // namespace asp
