// Many tokens: cuts y into patches, and walks each patch's inputs a tile at a time.
//
//     for each patch (up to 64 tokens x 1024 outputs; its sums stay in L2)
//       for each tile of inputs (stays in L1)
//         for each panel of the patch (streams past)
#pragma once

#include <type_traits>

#include "core/runtime.h"
#include "cpu/tile_load.h"
#include "cpu/tile_store.h"

namespace asp {
namespace {

constexpr int64_t kMostPatchPanels = 64;
constexpr int64_t kFewestPatchPanels = 2;
constexpr int64_t kPrefetchingPanels = 8;  // the last ones of a tile fetch the next tile
constexpr int64_t kTileBytes = 33 * 1024;
constexpr int64_t kWidenedBytes = most_tile_inputs(1) * kPanel * sizeof(float);

// Finds a panel's lines, and widens 16-bit ones.
template <class Scalar>
class Panels {
 public:
  Panels(const Packed& weights, float* widened)
      : weights_(weights),
        widened_(widened),
        piece_(weights.format == ASP_TWO_FOUR ? kBlock : kSlab),
        pieces_(ceil_div(weights.inputs, piece_)) {}

  int64_t padded_inputs() const { return pieces_ * piece_; }
  int64_t pieces_in(int64_t inputs) const { return inputs / piece_; }
  int64_t position(int64_t panel, int64_t piece) const { return panel * pieces_ + piece; }

  // `at` and `next` are positions; the lines at `next` get prefetched.
  ASP_INLINE PanelPart part(int64_t at, int pieces, int64_t next) const {
    const bool is_general = weights_.format == ASP_GENERAL;
    return {widen(values(at), first_line(at + pieces) - first_line(at)),
            indices(at),
            is_general ? weights_.counts + at * kPanel : nullptr,
            is_general ? weights_.starts + at : nullptr,
            pieces,
            values(next),
            indices(next),
            kPanel * sizeof(Scalar)};
  }

 private:
  int64_t first_line(int64_t at) const {
    return weights_.format == ASP_TWO_FOUR ? at * kBlockLines : weights_.starts[at];
  }
  const Scalar* values(int64_t at) const {
    return static_cast<const Scalar*>(weights_.values) + first_line(at) * kPanel;
  }
  const void* indices(int64_t at) const {
    const int64_t bytes =
        weights_.format == ASP_TWO_FOUR ? at * kPanel * 4 : first_line(at) * kPanel;
    return static_cast<const char*>(weights_.indices) + bytes;
  }
  const float* widen(const Scalar* from, int64_t lines) const {
    if constexpr (std::is_same_v<Scalar, float>) {
      return from;
    } else {
      for (int64_t at = 0; at < lines * kPanel; at += kLanes) store(widened_ + at, load(from + at));
      return widened_;
    }
  }

  const Packed weights_;
  float* const widened_;
  const int64_t piece_, pieces_;
};

template <class Scalar>
bool compute_patch(const Product& product, const Image& image, const Patch& patch) {
  const int strips = patch.strips();
  const int64_t first_panel = patch.first_output / kPanel,
                panel_count = ceil_div(patch.outputs, kPanel);
  char* memory = static_cast<char*>(
      scratch(kTileBytes + kWidenedBytes + panel_count * kPanel * strips * sizeof(Vec)));
  if (!memory) return false;
  Vec* const tile = reinterpret_cast<Vec*>(memory);
  Vec* const sums = reinterpret_cast<Vec*>(memory + kTileBytes + kWidenedBytes);
  const Panels<Scalar> panels(product.weights, reinterpret_cast<float*>(memory + kTileBytes));
  const PanelKernel multiply = panel_kernel(strips, product.weights.format);
  const Scalar* const x = static_cast<const Scalar*>(product.x);
  const Windows windows(image, patch.first_token, patch.tokens);

  const int64_t inputs = panels.padded_inputs();
  for (int64_t input = 0; input < inputs; input += tile_inputs(strips)) {
    const int64_t end = lesser(input + tile_inputs(strips), inputs);
    const int64_t piece = panels.pieces_in(input), pieces = panels.pieces_in(end - input);
    const int spread = lesser(panel_count, kPrefetchingPanels);
    load_tile(x, image, windows, input, end, tile);
    for (int64_t panel = 0; panel < panel_count; panel++) {
      const int64_t next = panel + 1 < panel_count
                               ? panels.position(first_panel + panel + 1, piece)
                               : panels.position(first_panel, end < inputs ? piece + pieces : 0);
      const Patch done = {patch.first_token, patch.tokens, patch.first_output + panel * kPanel,
                          lesser(kPanel, patch.outputs - panel * kPanel)};
      Wanted wanted[2];
      if (end == inputs) {
        wanted[0] = patch_memory<Scalar>(product.y, product, image, done);
        if (product.residual)
          wanted[1] = patch_memory<Scalar>(product.residual, product, image, done);
      } else if (panel >= panel_count - spread) {
        wanted[0] = tile_source(x, image, windows, end, panel - (panel_count - spread), spread);
      }
      Vec* const panel_sums = sums + (inputs > tile_inputs(strips) ? panel * kPanel * strips : 0);
      multiply(panels.part(panels.position(first_panel + panel, piece), pieces, next), tile,
               panel_sums, input == 0, wanted);
      if (end == inputs) store_patch<Scalar>(product, image, done, panel_sums);
    }
  }
  return true;
}

template <class Scalar>
Status gemm(const Product& product, const Image& image) {
  const int64_t strips = ceil_div(product.tokens, kLanes), bands = ceil_div(strips, kMostStrips);
  const int64_t panels = ceil_div(product.weights.outputs, kPanel), threads = product.threads;
  // Each cut across the outputs loads the inputs again, so cut only until the threads are even.
  int64_t cuts = ceil_div(panels, kMostPatchPanels);
  while (bands * cuts % threads != 0 && bands * cuts < 8 * threads &&
         panels / (cuts + 1) >= kFewestPatchPanels) {
    cuts++;
  }
  advise_huge_pages(product.y, product.tokens * product.weights.outputs * sizeof(Scalar));
  bool ran_out = false;
  parallel_for(bands * cuts, threads, [&](int64_t task) {
    const int64_t band = task % bands, cut = task / bands;
    const int64_t token = strips * band / bands * kLanes, output = panels * cut / cuts * kPanel;
    const int64_t end_token = lesser(strips * (band + 1) / bands * kLanes, product.tokens);
    const int64_t end_output = lesser(panels * (cut + 1) / cuts * kPanel, product.weights.outputs);
    if (!compute_patch<Scalar>(product, image,
                               {token, end_token - token, output, end_output - output})) {
      __atomic_store_n(&ran_out, true, __ATOMIC_RELAXED);
    }
  });
  return ran_out ? ASP_OUT_OF_MEMORY : ASP_DONE;
}

}  // namespace
}  // namespace asp
