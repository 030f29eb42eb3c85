// Copies a part of x, the input of the sparse float matmul in gemm.h, into a tile. It reads a
// convolution's input directly, without an im2col copy of the whole image. `Image` gives x's
// strides and the convolution's parameters. A linear is passed as a 1x1 convolution.
//
// A *token* is one output pixel, or one row of a linear's x. A *strip* is kLanes tokens, one in
// each lane of a vector (`Vec`). A *tile* is a float32 buffer that holds a range of inputs for a
// few strips, as tile[strip][input].
//
// A *tap* is one position in the convolution's kernel. A token's inputs are the channels under each
// tap in turn, and each tap's channels are padded to a multiple of 4:
//
//     [ tap 0: c0 c1 c2 0 | tap 1: c0 c1 c2 0 | ... ]
#pragma once

#include "cpu/tile_multiply.h"

namespace asp {
namespace {

constexpr int kMaxTileTokens = kMaxStrips * kLanes;
// The offset of a lane that is in the image's padding or has no token. Such a lane is loaded as 0.
constexpr int64_t kOutOfBounds = -1;

// For each token of a tile: the offset in x of the batch item that the token belongs to, and the
// top left pixel of the token's convolution window.
struct ConvWindows {
  int strips, tokens;
  int64_t image_start[kMaxTileTokens], top[kMaxTileTokens], left[kMaxTileTokens];

  ConvWindows(const Image& image, int64_t first_token, int count)
      : strips(ceil_div(count, kLanes)), tokens(count) {
    int64_t column = first_token % image.out_width,
            row = first_token / image.out_width % image.out_height;
    int64_t batch = first_token / image.out_width / image.out_height;
    for (int token = 0; token < count; token++) {
      image_start[token] = batch * image.batch_stride;
      top[token] = row * image.stride_y - image.pad_top;
      left[token] = column * image.stride_x - image.pad_left;
      if (++column == image.out_width) column = 0, row++;
      if (row == image.out_height) row = 0, batch++;
    }
  }

  // Finds the offset in x of channel 0 under one tap, for each token of a strip. `tap_y` and
  // `tap_x` are in pixels from the window's corner.
  void locate(const Image& image, int strip, int64_t tap_y, int64_t tap_x,
              int64_t (&offsets)[kLanes]) const {
    for (int lane = 0; lane < kLanes; lane++) {
      const int token = strip * kLanes + lane;
      offsets[lane] = kOutOfBounds;
      if (token >= tokens) continue;
      const int64_t y = top[token] + tap_y, x = left[token] + tap_x;
      if (y >= 0 && y < image.height && x >= 0 && x < image.width) {
        offsets[lane] = image_start[token] + y * image.row_stride + x * image.column_stride;
      }
    }
  }
};

// Sets lane i of to[channel] to x[offsets[i] + channel], for channels that are contiguous in
// memory. It loads squares of kLanes x kLanes elements and transposes them.
template <class Scalar>
ASP_INLINE void load_rows(const Scalar* x, const int64_t (&offsets)[kLanes], int64_t channels,
                          Vec* to) {
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    const int64_t count = channels - channel;
    Vec square[kLanes];
    if (count >= kLanes) {
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) {
        square[lane] = offsets[lane] == kOutOfBounds ? Vec{} : load(x + offsets[lane] + channel);
      }
      transpose(square);
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) to[channel + lane] = square[lane];
    } else {
      Vec partial_square[kLanes];
      ROLLED_FOR (int lane = 0; lane < kLanes; lane++) {
        partial_square[lane] =
            offsets[lane] == kOutOfBounds ? Vec{} : load(x + offsets[lane] + channel, count);
      }
      transpose(partial_square);
      memcpy(to + channel, partial_square, count * sizeof(Vec));
    }
  }
}

// Sets lane i of to[channel] to x[offsets[i] + channel * stride], for channels that are separate
// planes, as in NCHW. `span` is the number of elements that may be read from `x` on.
template <class Scalar>
ASP_INLINE void load_planes(const Scalar* x, const int64_t (&offsets)[kLanes], int64_t channels,
                            int64_t stride, int64_t span, Vec* to) {
  // `inside` is a mask of the lanes that are in bounds. `lane_zero` is the offset that lane 0 would
  // have if the lanes were consecutive. `readable` is `offsets`, with 0 in place of kOutOfBounds.
  Ints inside = {};
  int64_t lane_zero = 0, readable[kLanes];
  for (int lane = 0; lane < kLanes; lane++) {
    inside[lane] = offsets[lane] == kOutOfBounds ? 0 : -1;
    readable[lane] = maximum(offsets[lane], 0);
    if (inside[lane]) lane_zero = offsets[lane] - lane;
  }
  // If the lanes are consecutive pixels, one masked vector load replaces a gather.
  bool is_contiguous = lane_zero >= 0 && lane_zero + (channels - 1) * stride + kLanes <= span;
  for (int lane = 0; lane < kLanes; lane++)
    is_contiguous &= offsets[lane] == kOutOfBounds || offsets[lane] == lane_zero + lane;

  if (is_contiguous) {
    for (int64_t channel = 0; channel < channels; channel++) {
      to[channel] = (Vec)((Ints)load(x + lane_zero + channel * stride) & inside);
    }
    return;
  }
  for (int64_t channel = 0; channel < channels; channel++) {
    Scalar gathered[kLanes];
    UNROLLED_FOR (int lane = 0; lane < kLanes; lane++)
      gathered[lane] = x[readable[lane] + channel * stride];
    to[channel] = (Vec)((Ints)load(gathered) & inside);
  }
}

// Returns memory to prefetch, as evenly spaced runs of cache lines. The memory that `load_tile`
// will read from `first_input` on is cut into `parts` shares, and the result is share number
// `part`.
//
// It assumes that the tokens are evenly spaced in x. That is wrong at the edges of an image, but
// the error only wastes some prefetches.
template <class Scalar>
PrefetchRuns tile_prefetch_runs(const Scalar* x, const Image& image, const ConvWindows& windows,
                                int64_t first_input, int part, int parts) {
  const int64_t channels_per_tap = round_up(image.channels, 4),
                tap = first_input / channels_per_tap, channel = first_input % channels_per_tap;
  if (tap >= image.kernel_height * image.kernel_width) return {};
  const int64_t y = windows.top[0] + tap / image.kernel_width * image.dilation_y;
  const int64_t column = windows.left[0] + tap % image.kernel_width * image.dilation_x;
  const int64_t first = windows.image_start[0] + y * image.row_stride +
                        column * image.column_stride + channel * image.channel_stride;
  // `tile_inputs` returns the number of inputs that one tile holds on this CPU.
  const int64_t channels = minimum(tile_inputs(windows.strips), channels_per_tap - channel);
  const int64_t token_stride = image.stride_x * image.column_stride;
  const bool is_channels_last = image.channel_stride == 1;
  const int64_t runs = is_channels_last ? windows.tokens : channels,
                stride = is_channels_last ? token_stride : image.channel_stride;
  const int64_t length =
      is_channels_last ? channels : windows.tokens * minimum(token_stride, 2) + 1;
  const int64_t from = runs * part / parts, to = runs * (part + 1) / parts;
  // The fields are {first address, bytes between runs, number of runs, cache lines in a run}.
  return {reinterpret_cast<uintptr_t>(x) + (first + from * stride) * sizeof(Scalar),
          stride * int64_t{sizeof(Scalar)}, static_cast<int>(to - from),
          static_cast<int>(ceil_div(length * sizeof(Scalar), kCacheLine))};
}

// Fills the tile with the inputs from `first_input` up to `end_input`. Padding becomes zero.
template <class Scalar>
__attribute__((noinline)) void load_tile(const Scalar* x, const Image& image,
                                         const ConvWindows& windows, int64_t first_input,
                                         int64_t end_input, Vec* tile) {
  const int64_t channels_per_tap = round_up(image.channels, 4),
                taps = image.kernel_height * image.kernel_width;
  for (int64_t input = first_input; input < end_input;) {
    // Each iteration loads the channels of one tap. Inputs past the last tap are padding.
    const int64_t tap = input / channels_per_tap, channel = input % channels_per_tap;
    const int64_t length =
        tap < taps ? minimum(channels_per_tap - channel, end_input - input) : end_input - input;
    const int64_t real_channels = tap < taps ? minimum(length, image.channels - channel) : 0;
    const int64_t tap_y = tap / image.kernel_width * image.dilation_y;
    const int64_t tap_x = tap % image.kernel_width * image.dilation_x;
    const int64_t skipped = channel * image.channel_stride;
    for (int strip = 0; strip < windows.strips; strip++) {
      // `strip_stride` is the distance between the tile's strips, in vectors.
      Vec* to = tile + strip * strip_stride(windows.strips) + (input - first_input);
      for (int64_t padding = real_channels; padding < length; padding++) to[padding] = Vec{};
      if (real_channels == 0) continue;
      int64_t offsets[kLanes];
      windows.locate(image, strip, tap_y, tap_x, offsets);
      if (image.channel_stride == 1) {
        load_rows(x + skipped, offsets, real_channels, to);
      } else {
        load_planes(x + skipped, offsets, real_channels, image.channel_stride, image.span - skipped,
                    to);
      }
    }
    input += length;
  }
}

}  // namespace
}  // namespace asp
