// Quantizes the activations for the matmuls that use dot-product instructions.
//
// A *token* is a row of x, or an output pixel of a channels-last convolution. A *token block* is a
// run of tokens whose activations are converted once. They then stay in the L2 cache while all rows
// of the weight are multiplied by them. The block is split into *tiles* of up to kTileTokens
// tokens, which the innermost loop takes together. A *group* is kActivationGroup (128) consecutive
// inputs of a token, which share one scale:
//
//     activations  [tile][group][token][the group's inputs, in kGroupBytes bytes]
//     scales       [tile][group][token]
//
// `Microkernel` is a weight format's arithmetic, and decides how a group is converted and stored.
// `Scalar` is the type of x, the matmul's input. A `Matmul` holds the operands and their sizes.
#pragma once

#include "dot/tile.h"

namespace asp {
namespace {

// The tokens are spread evenly over as few tiles as possible. The first `longer_tiles` tiles have
// one token more than the others.
struct TokenBlock {
  int64_t first_token, tiles, min_tile_tokens, longer_tiles, groups;
  char* activations = nullptr;
  ActivationScale* scales = nullptr;

  TokenBlock(int64_t first, int64_t tokens, int64_t inputs)
      : first_token(first),
        tiles(ceil_div(tokens, kTileTokens)),
        min_tile_tokens(tokens / tiles),
        longer_tiles(tokens % tiles),
        groups(ceil_div(inputs, kActivationGroup)) {}
  // Returns the tile's first token, counted from the start of the block.
  int64_t tile_start(int64_t tile) const {
    return tile * min_tile_tokens + minimum(tile, longer_tiles);
  }
  int tokens_in(int64_t tile) const { return min_tile_tokens + (tile < longer_tiles); }
  int64_t total_groups() const { return tile_start(tiles) * groups; }

  template <class Microkernel>
  int64_t bytes() const {
    return round_up(total_groups() * (kGroupBytes<Microkernel> + sizeof(ActivationScale)),
                    kCacheLine);
  }
  // Puts the activations and the scales in `memory`, which must hold `bytes()`.
  template <class Microkernel>
  void use_memory(char* memory) {
    activations = memory,
    scales = reinterpret_cast<ActivationScale*>(memory + total_groups() * kGroupBytes<Microkernel>);
  }
};

// Returns the address of a token's inputs. `image` describes a convolution's input, and is null for
// a linear. Where possible, as for a linear, the address is inside x. Otherwise the channels under
// each *tap*, or position in the kernel, are gathered into `patch_buffer`, as one row of im2col.
template <class Scalar>
ASP_INLINE const Scalar* token_inputs(int64_t token, const Matmul& matmul, const Image* image,
                                      Scalar* patch_buffer) {
  const Scalar* x = static_cast<const Scalar*>(matmul.x);
  if (!image) return x + token * matmul.weights.inputs;
  const int64_t row = token / image->out_width, channels_per_tap = round_up(image->channels, 4);
  const int64_t top = row % image->out_height * image->stride_y - image->pad_top;
  const int64_t left = token % image->out_width * image->stride_x - image->pad_left;
  x += row / image->out_height * image->batch_stride;
  // The weight's rows pad each tap's channels to a multiple of 4, so the patch gets zeros there.
  Scalar* to = patch_buffer;
  for (int64_t tap_y = 0; tap_y < image->kernel_height; tap_y++) {
    for (int64_t tap_x = 0; tap_x < image->kernel_width; tap_x++, to += channels_per_tap) {
      const int64_t y = top + tap_y * image->dilation_y, column = left + tap_x * image->dilation_x;
      int64_t copied = 0;
      if (0 <= y && y < image->height && 0 <= column && column < image->width) {
        const Scalar* pixel = x + y * image->row_stride + column * image->column_stride;
        // For a 1x1 kernel whose channels need no padding, the pixel itself is the token's inputs.
        if (image->channels == matmul.weights.inputs) return pixel;
        memcpy(to, pixel, (copied = image->channels) * sizeof(Scalar));
      }
      if (copied < channels_per_tap)
        memset(to + copied, 0, (channels_per_tap - copied) * sizeof(Scalar));
    }
  }
  return patch_buffer;
}

// Quantizes the tokens of one tile into the token block.
template <class Microkernel, class Scalar>
__attribute__((noinline)) void quantize_tile(const TokenBlock& token_block, int64_t tile,
                                             const Matmul& matmul, const Image* image,
                                             Scalar* patch_buffer) {
  const int64_t inputs = matmul.weights.inputs, first_in_block = token_block.tile_start(tile),
                tokens = token_block.tokens_in(tile);
  // Unless this is null, input i is divided by 2^smoothing[i] before it is quantized.
  const int8_t* const smoothing = matmul.weights.smoothing;
  for (int token = 0; token < tokens; token++) {
    const Scalar* x =
        token_inputs(token_block.first_token + first_in_block + token, matmul, image, patch_buffer);
    char* to = token_block.activations +
               (first_in_block * token_block.groups + token) * kGroupBytes<Microkernel>;
    ActivationScale* scale = token_block.scales + first_in_block * token_block.groups + token;
    for (int64_t input = 0; input < inputs; input += kActivationGroup) {
      // The usual case, a whole group without smoothing, has its own call. Its constant arguments
      // let the compiler remove the branches from the inlined function.
      *scale = input + kActivationGroup <= inputs && !smoothing
                   ? Microkernel::quantize_activations(x + input, nullptr, kActivationGroup, to)
                   : Microkernel::quantize_activations(
                         x + input, smoothing ? smoothing + input : nullptr, inputs - input, to);
      to += tokens * kGroupBytes<Microkernel>, scale += tokens;
    }
  }
}

}  // namespace
}  // namespace asp
