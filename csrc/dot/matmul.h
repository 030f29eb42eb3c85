// The outer loops of the matmuls that use int8 or bfloat16 dot-product instructions, for one or
// more weights that share their input x. A *token* is one row of x, or one output pixel of a
// convolution.
//
//     for each token block (a run of tokens that is quantized once, and stays in the L2 cache)
//       for each set of chunks (weight rows that are unpacked once, and stay in the L1 cache)
//         for each run of up to kTileTokens of the block's tokens
//           for each chunk of the set: compute one *tile*, the chunk's outputs for those tokens
//
// A *chunk* is kTileVectors SIMD vectors of rows, with one row in each of a vector's kLanes lanes.
// The weight is stored in *panels* of kPanel (16) rows, so a chunk is kTilePanels panels. A panel
// is cut into *blocks* of kBlock (32) inputs. A block consists of *lines* of kCacheLine (64) bytes,
// with four bytes for each row.
//
// `Microkernel` is a weight format's arithmetic, and its kValueLines and kIndexLines count the
// lines of values and of indices in a block. The indices say which inputs a sparse weight's values
// belong to. `Scalar` is the type of x and of the output y. A `Matmul` holds one matmul's
// arguments. For bfloat16, to "quantize" activations just means to copy them.
#pragma once

#include "core/runtime.h"
#include "cpu/epilogue.h"
#include "dot/activations.h"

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

// A chunk's rows of the weight, and what the epilogue needs for them.
struct Chunk {
  Tile tile;
  TileOutputs outputs;
};

// Points `chunk` at kTilePanels panels, which start at `first` and are `distance` apart. Panels
// from `end` on are padding.
template <class Microkernel, class Scalar>
ASP_INLINE void locate_chunk(const Matmul& matmul, int64_t first, int64_t distance, int64_t end,
                             Chunk& chunk) {
  const PackedWeight& weights = matmul.weights;
  for (int v = 0; v < kTileVectors; v++) {
    const int64_t panel = first + v * kLanes / kPanel * distance, row = v * kLanes % kPanel;
    const int64_t first_block = minimum(panel, end - 1) * ceil_div(weights.inputs, kBlock);
    chunk.tile.values[v] = static_cast<const char*>(weights.values) +
                           first_block * Microkernel::kValueLines * kCacheLine + row * 4;
    if constexpr (Microkernel::kIndexLines > 0)
      chunk.tile.indices[v] = static_cast<const char*>(weights.indices) +
                              first_block * Microkernel::kIndexLines * kCacheLine + row * 4;
    if constexpr (Microkernel::kHasGroupScales)
      chunk.tile.group_scales[v] =
          weights.group_scales + first_block * Microkernel::kLines / kScaledLines * kPanel + row;
    const int64_t output =
        panel < end ? minimum(panel * kPanel + row, weights.outputs) : weights.outputs;
    const int64_t count = weights.outputs - output;
    const ScaleAndBias scale_and_bias(matmul, output, count);
    TileOutputs& outputs = chunk.outputs;
    outputs.first[v] = output, outputs.scales[v] = scale_and_bias.scale,
    outputs.biases[v] = scale_and_bias.bias;
    // A weight is value / kMaxValue * its row's scale. The activations' scales were divided by
    // kHeadroom to keep the sums from overflowing, and that is undone here.
    if constexpr (Microkernel::kIsQuantized)
      outputs.scales[v] *= load(static_cast<const Scalar*>(weights.scales) + output, count) /
                           Microkernel::kMaxValue * Microkernel::kHeadroom;
  }
}

// Prefetches the start of a tile's weights. The innermost loop prefetches only further ahead.
template <class Microkernel>
ASP_INLINE void prefetch_first_weights(const Tile& tile) {
  for (int v = 0; v < kTileVectors; v += kPanel / kLanes) {
    for (int bytes = 0; bytes < kPrefetchBytes / 4; bytes += kCacheLine) {
      prefetch(tile.values[v], 2 * bytes), prefetch(tile.values[v], 2 * bytes + kCacheLine);
      if constexpr (Microkernel::kIndexLines > 0) prefetch(tile.indices[v], bytes);
      if constexpr (Microkernel::kHasGroupScales) prefetch(tile.group_scales[v], bytes);
    }
  }
}

// Chunks with short rows are computed in *sets*, so that a token's outputs are written together.
// A set has at most kMaxSetChunks chunks, and its weights should fit in the L1 cache.
constexpr int64_t kMaxSetChunks = 16, kSetBytes = 32 << 10;

// What a thread has prepared in order to multiply one token block.
struct Workspace {
  TokenBlock token_block;
  int64_t blocks, group_blocks;  // As in `Tile`.
  const ActivationGroup* groups;
  int64_t token_groups;    // The number of groups in `groups` for each token.
  char* unpacked_weights;  // It has `chunk_bytes` for each of the `set_chunks` chunks of a set.
  int64_t chunk_bytes, set_chunks;
};

// Multiplies a token block by the weight's panels from `first` up to `end`.
template <class Microkernel, class Scalar>
void multiply_panels(const Matmul& matmul, const Workspace& workspace, int64_t first, int64_t end) {
  const TokenBlock& token_block = workspace.token_block;
  // If a chunk has several panels, the range is cut into that many parts, and a chunk takes one
  // panel from each part. Each part is then read as one sequential stream, which suits prefetching.
  const int64_t chunks = ceil_div(end - first, kTilePanels);
  for (int64_t done = 0; done < chunks; done += workspace.set_chunks) {
    const int64_t count = minimum(workspace.set_chunks, chunks - done);
    Chunk set[kMaxSetChunks];
    for (int64_t i = 0; i < count; i++) {
      Tile& tile = set[i].tile = {};
      tile.blocks = workspace.blocks, tile.group_blocks = workspace.group_blocks;
      tile.unpacked_weights =
          reinterpret_cast<Bytes*>(workspace.unpacked_weights + i * workspace.chunk_bytes);
      tile.has_next_tile = token_block.tiles > 1;
      locate_chunk<Microkernel, Scalar>(matmul, first + done + i, chunks, end, set[i]);
      if (done + i == 0) prefetch_first_weights<Microkernel>(tile);
    }
    for (int64_t index = 0; index < token_block.tiles; index++) {
      const int64_t start = token_block.tile_start(index), tokens = token_block.tokens_in(index);
      const int64_t first_token = token_block.first_token + start;
      // This is the innermost loop. The first tile (index == 0) unpacks the weights.
      const TileKernel multiply = tile_kernel<Microkernel>(tokens, index == 0);
      for (Chunk* chunk = set; chunk < set + count; chunk++) {
        Vec totals[kTileTokens * kTileVectors];
        if (index == 0) prefetch_tile<Scalar>(matmul, chunk->outputs, first_token, tokens);
        if (index + 1 < token_block.tiles)
          prefetch_tile<Scalar>(matmul, chunk->outputs, first_token + tokens, kTileTokens);
        multiply(chunk->tile, workspace.groups + start * workspace.token_groups, totals);
        store_tile<Scalar>(matmul, chunk->outputs, first_token, tokens, totals);
      }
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
bool multiply_token_block(const Matmul* matmuls, const Activations<Microkernel, Scalar>& x,
                          Schedule& schedule, int64_t index) {
  Workspace workspace = {schedule.token_block(index), x.runs * ceil_div(x.run_inputs, kBlock),
                         x.group_inputs / kBlock};
  workspace.token_groups = x.runs * x.run_groups;
  const int64_t blocks = workspace.blocks;
  workspace.chunk_bytes = unpacked_weight_bytes<Microkernel>(blocks, workspace.token_groups);
  // This is the size of all that a later tile reads of one chunk's weights.
  const int64_t cached_bytes =
      blocks * Microkernel::kLines * Microkernel::kParts * kTileVectors * sizeof(Bytes);
  workspace.set_chunks = minimum(maximum(kSetBytes / cached_bytes, 1), kMaxSetChunks);
  // The scratch memory holds the unpacked weights, and then the token block.
  const int64_t weight_bytes = workspace.set_chunks * workspace.chunk_bytes;
  char* const memory =
      static_cast<char*>(scratch(weight_bytes + x.bytes_for(workspace.token_block.tokens)));
  if (!memory) return false;
  workspace.unpacked_weights = memory;
  workspace.groups = reinterpret_cast<const ActivationGroup*>(memory + weight_bytes);
  x.prepare(workspace.token_block, memory + weight_bytes);

  for (int64_t first, end; schedule.take_chunks(index, first, end);) {
    for (const Matmul* matmul = matmuls; end > 0; matmul++) {
      const int64_t chunks = count_chunks(*matmul);
      if (first < chunks) {
        multiply_panels<Microkernel, Scalar>(
            *matmul, workspace, maximum(first, 0) * kTilePanels,
            minimum(end * kTilePanels, ceil_div(matmul->weights.outputs, kPanel)));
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
  const int64_t tokens = matmuls->tokens;
  int64_t chunks = 0;
  for (const Matmul* matmul = matmuls; matmul < matmuls + count; matmul++) {
    chunks += count_chunks(*matmul);
    advise_huge_pages(matmul->y, tokens * matmul->weights.outputs * sizeof(Scalar));
  }
  Activations<Microkernel, Scalar> x(*matmuls, image);
  if (!x.prepare_call()) return ASP_OUT_OF_MEMORY;
  // The schedule cuts the tokens into token blocks, and hands out their chunks to the threads.
  // With shared pixels, a block reads about two pixels for each token, as it includes a border.
  Schedule schedule(tokens, x.runs * x.run_bytes, x.run_bytes * (x.shares_pixels ? 2 : 1), chunks,
                    matmuls->threads);
  const auto work = [&](int64_t token_block) {
    return multiply_token_block<Microkernel, Scalar>(matmuls, x, schedule, token_block);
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
