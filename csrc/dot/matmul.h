// The outer loops of the matmuls that use int8 or bfloat16 dot-product instructions, for one or
// more weights that share their input x. A *token* is one row of x, or one output pixel of a
// convolution.
//
//     for each token block (a run of tokens that is quantized once, and stays in the L2 cache)
//       for each chunk (a few weight rows, which are read from memory and unpacked once)
//         for each tile (the chunk's outputs for up to kTileTokens of the block's tokens)
//
// A *chunk* is kTileVectors SIMD vectors of rows, with one row in each of a vector's kLanes lanes.
// The weight is stored in *panels* of kPanel (16) rows, so a chunk is kTilePanels panels. A panel
// is cut into *blocks* of kBlock (32) inputs. A block consists of *lines* of kCacheLine (64) bytes,
// with four bytes for each row.
//
// `Microkernel` is a weight format's arithmetic, and its kLines and kIndexLines count the lines of
// values and of indices in a block. The indices say which inputs a sparse weight's values belong
// to. `Scalar` is the type of x and of the output y. A `Matmul` holds one matmul's arguments. For
// bfloat16, to "quantize" activations just means to copy them.
#pragma once

#include "core/runtime.h"
#include "cpu/epilogue.h"
#include "dot/schedule.h"
#include "dot/token_block.h"

namespace asp {
namespace {

// The first output, the scales and the biases of each vector of rows in a tile.
struct TileOutputs {
  int64_t first[kTileVectors];  // It equals the number of outputs if the vector is only padding.
  Vec scales[kTileVectors], biases[kTileVectors];
};

// Applies the epilogue (scale, bias, residual and activation) to a tile's sums,
// `totals[vector][kTileTokens]`, and writes the result to y.
template <class Scalar>
__attribute__((noinline)) void store_tile(const Matmul& arguments, const TileOutputs& outputs,
                                          int64_t first_token, int tokens, const Vec* totals) {
  const Matmul matmul = arguments;
  const int64_t width = matmul.weights.outputs;
  for (int v = 0; v < kTileVectors; v++) {
    const int64_t count = width - outputs.first[v];
    const int64_t offset = first_token * width + outputs.first[v];
    const Vec scale = outputs.scales[v], bias = outputs.biases[v], *sums = totals + v * kTileTokens;
    if (count >= kLanes && tokens == kTileTokens) {
      apply_epilogue<Scalar, kTileTokens>(matmul, sums, scale, bias, offset, kLanes);
      continue;
    }
    for (int token = 0; token < tokens && count > 0; token++)
      apply_epilogue<Scalar>(matmul, sums + token, scale, bias, offset + token * width, count);
  }
}

// Prefetches a tile's part of y and of the residual, which then arrive while the tile is computed.
template <class Scalar>
ASP_INLINE void prefetch_tile(const Matmul& matmul, const TileOutputs& outputs, int64_t first_token,
                              int tokens) {
  for (int64_t token = first_token; token < first_token + tokens; token++) {
    for (int v = 0; v < kTileVectors; v += kPanel / kLanes) {
      const int64_t bytes = (token * matmul.weights.outputs + outputs.first[v]) * sizeof(Scalar);
      prefetch(matmul.y, bytes);
      if (matmul.residual) prefetch(matmul.residual, bytes);
    }
  }
}

// Multiplies a token block by the weight's panels from `first` up to `end`. `unpacked_weights` is a
// buffer in which a chunk's first tile saves the unpacked weights for the later tiles.
template <class Microkernel, class Scalar>
void multiply_panels(const Matmul& matmul, const TokenBlock& token_block, int64_t first,
                     int64_t end, Bytes* unpacked_weights) {
  const PackedWeight& weights = matmul.weights;
  Tile tile = {};
  tile.blocks = ceil_div(weights.inputs, kBlock), tile.unpacked_weights = unpacked_weights,
  tile.has_next_tile = token_block.tiles > 1;
  // If a chunk has several panels, the range is cut into that many parts, and a chunk takes one
  // panel from each part. Each part is then read as one sequential stream, which suits prefetching.
  const int64_t panel_distance = ceil_div(end - first, kTilePanels);
  for (int64_t chunk = 0; chunk < panel_distance; chunk++) {
    TileOutputs outputs;
    for (int v = 0; v < kTileVectors; v++) {
      const int64_t panel = first + chunk + v * kLanes / kPanel * panel_distance,
                    row = v * kLanes % kPanel;
      const int64_t panel_offset = minimum(panel, end - 1) * tile.blocks * kCacheLine;
      tile.values[v] =
          static_cast<const char*>(weights.values) + panel_offset * Microkernel::kLines + row * 4;
      if constexpr (Microkernel::kIndexLines > 0)
        tile.indices[v] = static_cast<const char*>(weights.indices) +
                          panel_offset * Microkernel::kIndexLines + row * 4;
      const int64_t output =
          panel < end ? minimum(panel * kPanel + row, weights.outputs) : weights.outputs;
      const int64_t count = weights.outputs - output;
      const ScaleAndBias scale_and_bias(matmul, output, count);
      outputs.first[v] = output, outputs.scales[v] = scale_and_bias.scale,
      outputs.biases[v] = scale_and_bias.bias;
      // A weight is value / 127 * its row's scale. The activations' scales were divided by
      // kHeadroom to keep the sums from overflowing, and that is undone here.
      if constexpr (Microkernel::kIsQuantized)
        outputs.scales[v] *= load(static_cast<const Scalar*>(weights.scales) + output, count) /
                             127 * Microkernel::kHeadroom;
    }
    for (int64_t index = 0; index < token_block.tiles; index++) {
      const int64_t start = token_block.tile_start(index), tokens = token_block.tokens_in(index);
      Vec totals[kTileTokens * kTileVectors];
      // A *group* is a run of one token's inputs that share a scale. It takes kGroupBytes bytes.
      tile.activations =
          token_block.activations + start * token_block.groups * kGroupBytes<Microkernel>;
      tile.scales = token_block.scales + start * token_block.groups;
      prefetch_tile<Scalar>(matmul, outputs, token_block.first_token + start, tokens);
      // `tile_kernel` returns the innermost loop. The first tile (index == 0) unpacks the weights.
      tile_kernel<Microkernel>(tokens, index == 0)(tile, totals);
      store_tile<Scalar>(matmul, outputs, token_block.first_token + start, tokens, totals);
    }
  }
}

ASP_INLINE int64_t count_chunks(const Matmul& matmul) {
  return ceil_div(matmul.weights.outputs, kTilePanels * kPanel);
}

// Quantizes token block `index`, and multiplies it by as many chunks as this thread can claim from
// the schedule. The chunks of all the matmuls are numbered as one sequence, starting with those of
// the first matmul. Returns false if memory ran out.
template <class Microkernel, class Scalar>
bool multiply_token_block(const Matmul* matmuls, const Image* image, Schedule& schedule,
                          int64_t index) {
  const int64_t inputs = matmuls->weights.inputs;
  TokenBlock token_block(schedule.first_token(index), schedule.tokens_in(index), inputs);
  const int64_t weight_bytes = unpacked_weight_bytes<Microkernel>(ceil_div(inputs, kBlock)),
                activation_bytes = token_block.bytes<Microkernel>();
  // The scratch memory is [unpacked weights][token block][one im2col row, for a convolution].
  char* const memory = static_cast<char*>(
      scratch(weight_bytes + activation_bytes + (image ? inputs * sizeof(Scalar) : 0)));
  if (!memory) return false;
  token_block.use_memory<Microkernel>(memory + weight_bytes);
  for (int64_t tile = 0; tile < token_block.tiles; tile++)
    quantize_tile<Microkernel>(token_block, tile, *matmuls, image,
                               reinterpret_cast<Scalar*>(memory + weight_bytes + activation_bytes));

  for (int64_t first, end; schedule.take_chunks(index, first, end);) {
    for (const Matmul* matmul = matmuls; end > 0; matmul++) {
      const int64_t chunks = count_chunks(*matmul);
      if (first < chunks) {
        multiply_panels<Microkernel, Scalar>(
            *matmul, token_block, maximum(first, 0) * kTilePanels,
            minimum(end * kTilePanels, ceil_div(matmul->weights.outputs, kPanel)),
            reinterpret_cast<Bytes*>(memory));
      }
      first -= chunks, end -= chunks;
    }
  }
  return true;
}

// The entry point. It runs `count` matmuls that share x. `image` describes a convolution's input.
// If it is null, the matmuls are linears and x is contiguous [tokens, inputs].
template <class Microkernel, class Scalar>
Status dot_matmuls(const Matmul* matmuls, int64_t count, const Image* image) {
  const int64_t tokens = matmuls->tokens, inputs = matmuls->weights.inputs;
  int64_t chunks = 0;
  for (const Matmul* matmul = matmuls; matmul < matmuls + count; matmul++) {
    chunks += count_chunks(*matmul);
    advise_huge_pages(matmul->y, tokens * matmul->weights.outputs * sizeof(Scalar));
  }
  // The schedule cuts the tokens into token blocks, and hands out their chunks to the threads.
  // kBlockBytes is the size of one token's quantized activations for one block of inputs.
  Schedule schedule(tokens, ceil_div(inputs, kBlock) * Microkernel::kBlockBytes, chunks,
                    matmuls->threads);
  const auto work = [&](int64_t token_block) {
    return multiply_token_block<Microkernel, Scalar>(matmuls, image, schedule, token_block);
  };
  return schedule.run(work) ? ASP_DONE : ASP_OUT_OF_MEMORY;
}

template <class Microkernel>
constexpr FormatKernels kernels_for_all_dtypes() {
  return {{dot_matmuls<Microkernel, float>, dot_matmuls<Microkernel, BFloat16>,
           dot_matmuls<Microkernel, Float16>}};
}

}  // namespace
}  // namespace asp
