// Multiplies many tokens by a packed floating-point weight [outputs, inputs]. A *token* is one row
// of x and of y, or one output pixel of a convolution. x always comes with an `Image`, which gives
// its strides and a convolution's parameters. A linear is passed as a 1x1 convolution over an image
// that is one pixel high. The *residual* is an optional tensor that is added to the result y.
//
//     for each patch of y (up to 64 tokens x 1024 outputs, whose sums stay in the L2 cache)
//       for each tile of x (the patch's tokens x a range of inputs; stays in the L1 cache)
//         for each panel of the weight (16 rows; streams from memory)
//
// A thread computes one *patch* at a time. A *tile* holds its tokens in *strips*: a strip is kLanes
// tokens, one in each lane of a vector (`Vec`).
//
// The weight is in the 2:4 format, or in the *general format*, which holds any sparsity pattern.
// Both store a *panel* of kPanel (16) rows as a series of *segments*. A segment covers kBlock (32)
// inputs in the 2:4 format, and kSlab (64) inputs in the general format. A segment consists of
// *lines* (kBlockLines for 2:4), and a line holds one stored value from each of the panel's rows.
#pragma once

#include <type_traits>

#include "core/runtime.h"
#include "cpu/tile_load.h"
#include "cpu/tile_store.h"

namespace asp {
namespace {

constexpr int64_t kMaxPatchPanels = 64;
constexpr int64_t kMinPatchPanels = 2;
// The last few panels of a patch prefetch the part of x that the next tile will hold.
constexpr int64_t kPrefetchingPanels = 8;
// Room for the largest tile. A tile of `strips` strips covers `tile_inputs(strips)` inputs.
constexpr int64_t kTileBytes = 33 * 1024;
// Room for one panel's weights for one tile, *widened* (converted) to float32. The argument 1 is
// the number of strips, because a tile of one strip covers the most inputs.
constexpr int64_t kWidenedBytes = max_tile_inputs(1) * kPanel * sizeof(float);

// Finds a panel's lines in either format, and converts 16-bit values to float32 in the buffer
// `widened`. `Scalar` is the type of the stored values.
template <class Scalar>
class PanelReader {
 public:
  PanelReader(const PackedWeight& weights, float* widened)
      : weights_(weights),
        widened_(widened),
        segment_inputs_(weights.format == ASP_TWO_FOUR ? kBlock : kSlab),
        segments_(ceil_div(weights.inputs, segment_inputs_)) {}

  int64_t padded_inputs() const { return segments_ * segment_inputs_; }
  int64_t segments_in(int64_t inputs) const { return inputs / segment_inputs_; }
  // Returns a segment's *position*: its index among the segments of all panels, in storage order.
  int64_t position_of(int64_t panel, int64_t segment) const { return panel * segments_ + segment; }

  // Returns `segments` segments from `position` on, for the kernel that multiplies a panel by a
  // tile. While that kernel runs, it prefetches the weights from position `next` on.
  //
  // Only the general format has `counts`, the number of lines that each row uses in each segment,
  // and `starts`, the first line of each segment.
  ASP_INLINE PanelPart part(int64_t position, int segments, int64_t next) const {
    const bool is_general = weights_.format == ASP_GENERAL;
    return {widen(values(position), first_line(position + segments) - first_line(position)),
            indices(position),
            is_general ? weights_.counts + position * kPanel : nullptr,
            is_general ? weights_.starts + position : nullptr,
            segments,
            values(next),
            indices(next),
            kPanel * sizeof(Scalar)};
  }

 private:
  int64_t first_line(int64_t position) const {
    return weights_.format == ASP_TWO_FOUR ? position * kBlockLines : weights_.starts[position];
  }
  const Scalar* values(int64_t position) const {
    return static_cast<const Scalar*>(weights_.values) + first_line(position) * kPanel;
  }
  const void* indices(int64_t position) const {
    // An index says which input a stored value belongs to. A 2:4 segment has 4 bytes of indices for
    // each row, and the general format has one byte for each value.
    const int64_t bytes =
        weights_.format == ASP_TWO_FOUR ? position * kPanel * 4 : first_line(position) * kPanel;
    return static_cast<const char*>(weights_.indices) + bytes;
  }
  const float* widen(const Scalar* from, int64_t lines) const {
    if constexpr (std::is_same_v<Scalar, float>) {
      return from;
    } else {
      for (int64_t i = 0; i < lines * kPanel; i += kLanes) store(widened_ + i, load(from + i));
      return widened_;
    }
  }

  const PackedWeight weights_;
  float* const widened_;
  const int64_t segment_inputs_, segments_;
};

// Computes one patch of y. Returns false if memory ran out.
template <class Scalar>
bool compute_patch(const Matmul& matmul, const Image& image, const Patch& patch) {
  const int strips = patch.strips();
  const int64_t first_panel = patch.first_output / kPanel,
                panel_count = ceil_div(patch.outputs, kPanel);
  // This thread's reusable buffer holds the tile, then the widened weights, then the patch's sums.
  char* memory = static_cast<char*>(
      scratch(kTileBytes + kWidenedBytes + panel_count * kPanel * strips * sizeof(Vec)));
  if (!memory) return false;
  Vec* const tile = reinterpret_cast<Vec*>(memory);
  Vec* const sums = reinterpret_cast<Vec*>(memory + kTileBytes + kWidenedBytes);
  const PanelReader<Scalar> panels(matmul.weights, reinterpret_cast<float*>(memory + kTileBytes));
  // The function that multiplies one panel by one tile.
  const PanelKernel multiply = panel_kernel(strips, matmul.weights.format);
  const Scalar* const x = static_cast<const Scalar*>(matmul.x);
  // Where in x each token's convolution window lies.
  const ConvWindows windows(image, patch.first_token, patch.tokens);

  const int64_t inputs = panels.padded_inputs();
  for (int64_t input = 0; input < inputs; input += tile_inputs(strips)) {
    const int64_t end = minimum(input + tile_inputs(strips), inputs);
    const int64_t segment = panels.segments_in(input), segments = panels.segments_in(end - input);
    const int prefetching_panels = minimum(panel_count, kPrefetchingPanels);
    load_tile(x, image, windows, input, end, tile);
    for (int64_t panel = 0; panel < panel_count; panel++) {
      // The weights that will be read next: the next panel, or the first panel for the next tile.
      const int64_t next =
          panel + 1 < panel_count
              ? panels.position_of(first_panel + panel + 1, segment)
              : panels.position_of(first_panel, end < inputs ? segment + segments : 0);
      const Patch panel_patch = {patch.first_token, patch.tokens,
                                 patch.first_output + panel * kPanel,
                                 minimum(kPanel, patch.outputs - panel * kPanel)};
      // `multiply` also prefetches up to two strided ranges of memory. During the last tile, those
      // are the panel's parts of y and of the residual. During other tiles, the next part of x is
      // prefetched.
      PrefetchRuns to_prefetch[2];
      if (end == inputs) {
        to_prefetch[0] = patch_prefetch_runs<Scalar>(matmul.y, matmul, image, panel_patch);
        if (matmul.residual)
          to_prefetch[1] = patch_prefetch_runs<Scalar>(matmul.residual, matmul, image, panel_patch);
      } else if (panel >= panel_count - prefetching_panels) {
        to_prefetch[0] = tile_prefetch_runs(
            x, image, windows, end, panel - (panel_count - prefetching_panels), prefetching_panels);
      }
      // If one tile covers all inputs, a panel's sums are finished and written to y before the next
      // panel starts. All panels can then use the same memory for their sums.
      Vec* const panel_sums = sums + (inputs > tile_inputs(strips) ? panel * kPanel * strips : 0);
      // The first tile (input == 0) overwrites the sums, and the later tiles add to them.
      multiply(panels.part(panels.position_of(first_panel + panel, segment), segments, next), tile,
               panel_sums, input == 0, to_prefetch);
      if (end == inputs) store_patch<Scalar>(matmul, image, panel_patch, panel_sums);
    }
  }
  return true;
}

// Cuts y into `token_splits` x `output_splits` patches, and computes them in parallel.
template <class Scalar>
Status gemm(const Matmul& matmul, const Image& image) {
  const int64_t strips = ceil_div(matmul.tokens, kLanes),
                token_splits = ceil_div(strips, kMaxStrips);
  const int64_t panels = ceil_div(matmul.weights.outputs, kPanel), threads = matmul.threads;
  // Patches that have the same tokens each load those tokens from x again. So split the outputs
  // further only until the threads have about equal work.
  int64_t output_splits = ceil_div(panels, kMaxPatchPanels);
  while (token_splits * output_splits % threads != 0 &&
         token_splits * output_splits < 8 * threads &&
         panels / (output_splits + 1) >= kMinPatchPanels) {
    output_splits++;
  }
  advise_huge_pages(matmul.y, matmul.tokens * matmul.weights.outputs * sizeof(Scalar));
  bool out_of_memory = false;
  parallel_for(token_splits * output_splits, threads, [&](int64_t task) {
    const int64_t token_split = task % token_splits, output_split = task / token_splits;
    const int64_t token = strips * token_split / token_splits * kLanes,
                  output = panels * output_split / output_splits * kPanel;
    const int64_t end_token =
        minimum(strips * (token_split + 1) / token_splits * kLanes, matmul.tokens);
    const int64_t end_output =
        minimum(panels * (output_split + 1) / output_splits * kPanel, matmul.weights.outputs);
    if (!compute_patch<Scalar>(matmul, image,
                               {token, end_token - token, output, end_output - output})) {
      __atomic_store_n(&out_of_memory, true, __ATOMIC_RELAXED);
    }
  });
  return out_of_memory ? ASP_OUT_OF_MEMORY : ASP_DONE;
}

}  // namespace
}  // namespace asp
