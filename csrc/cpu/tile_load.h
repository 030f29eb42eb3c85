// Fills a tile with some inputs of some tokens, straight from the image: there is no im2col copy.
//
// A token is an output pixel. Its inputs are the channels under the kernel's first tap, padded
// to a multiple of 4, then those under the second tap, and so on.
#pragma once

#include "cpu/tile_multiply.h"

namespace asp {
namespace {

constexpr int kMostTokens = kMostStrips * kLanes;
constexpr int64_t kOutside = -1;

// Where the kernel's first tap lies, for each token of a tile.
struct Windows {
  int strips, tokens;
  int64_t image_start[kMostTokens], top[kMostTokens], left[kMostTokens];

  Windows(const Image& image, int64_t first_token, int count)
      : strips(ceil_div(count, kLanes)), tokens(count) {
    int64_t column = first_token % image.out_width,
            row = first_token / image.out_width % image.out_height;
    int64_t batch = first_token / image.out_width / image.out_height;
    for (int token = 0; token < count; token++) {
      image_start[token] = batch * image.batch_stride;
      top[token] = row * image.step_down - image.pad_top;
      left[token] = column * image.step_across - image.pad_left;
      if (++column == image.out_width) column = 0, row++;
      if (row == image.out_height) row = 0, batch++;
    }
  }

  // The offset of channel 0 for each token of a strip.
  void locate(const Image& image, int strip, int64_t down, int64_t across,
              int64_t (&offsets)[kLanes]) const {
    for (int lane = 0; lane < kLanes; lane++) {
      const int token = strip * kLanes + lane;
      offsets[lane] = kOutside;
      if (token >= tokens) continue;
      const int64_t y = top[token] + down, x = left[token] + across;
      if (y >= 0 && y < image.height && x >= 0 && x < image.width) {
        offsets[lane] = image_start[token] + y * image.row_stride + x * image.column_stride;
      }
    }
  }
};

// Channels are neighbours in memory: read squares and transpose them.
template <class Scalar>
ASP_INLINE void load_rows(const Scalar* x, const int64_t (&offsets)[kLanes], int64_t channels,
                          Vec* to) {
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    const int64_t count = channels - channel;
    Vec square[kLanes];
    if (count >= kLanes) {
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) {
        square[lane] = offsets[lane] == kOutside ? Vec{} : load(x + offsets[lane] + channel);
      }
      transpose(square);
      UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) to[channel + lane] = square[lane];
    } else {
      Vec ragged[kLanes];
      ROLLED_FOR (int lane = 0; lane < kLanes; lane++) {
        ragged[lane] = offsets[lane] == kOutside ? Vec{} : load(x + offsets[lane] + channel, count);
      }
      transpose(ragged);
      memcpy(to + channel, ragged, count * sizeof(Vec));
    }
  }
}

// Each channel is a plane. `span` counts the elements that may be read from `x` on.
template <class Scalar>
ASP_INLINE void load_planes(const Scalar* x, const int64_t (&offsets)[kLanes], int64_t channels,
                            int64_t stride, int64_t span, Vec* to) {
  Ints inside = {};
  int64_t lane_zero = 0, readable[kLanes];
  for (int lane = 0; lane < kLanes; lane++) {
    inside[lane] = offsets[lane] == kOutside ? 0 : -1;
    readable[lane] = greater(offsets[lane], 0);
    if (inside[lane]) lane_zero = offsets[lane] - lane;
  }
  bool is_run = lane_zero >= 0 && lane_zero + (channels - 1) * stride + kLanes <= span;
  for (int lane = 0; lane < kLanes; lane++)
    is_run &= offsets[lane] == kOutside || offsets[lane] == lane_zero + lane;

  if (is_run) {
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

// Share `part` of `parts` of the memory that `load_tile` will read from `first_input` on. It takes
// the tokens for evenly spaced, which at an image's edges only wastes a hint.
template <class Scalar>
Wanted tile_source(const Scalar* x, const Image& image, const Windows& windows, int64_t first_input,
                   int part, int parts) {
  const int64_t per_tap = round_up(image.channels, 4), tap = first_input / per_tap,
                channel = first_input % per_tap;
  if (tap >= image.kernel_height * image.kernel_width) return {};
  const int64_t y = windows.top[0] + tap / image.kernel_width * image.dilation_down;
  const int64_t across = windows.left[0] + tap % image.kernel_width * image.dilation_across;
  const int64_t first = windows.image_start[0] + y * image.row_stride +
                        across * image.column_stride + channel * image.channel_stride;
  const int64_t channels = lesser(tile_inputs(windows.strips), per_tap - channel);
  const int64_t token_stride = image.step_across * image.column_stride;
  const bool is_rows = image.channel_stride == 1;
  const int64_t runs = is_rows ? windows.tokens : channels,
                stride = is_rows ? token_stride : image.channel_stride;
  const int64_t length = is_rows ? channels : windows.tokens * lesser(token_stride, 2) + 1;
  const int64_t from = runs * part / parts, to = runs * (part + 1) / parts;
  return {reinterpret_cast<uintptr_t>(x) + (first + from * stride) * sizeof(Scalar),
          stride * int64_t{sizeof(Scalar)}, static_cast<int>(to - from),
          static_cast<int>(ceil_div(length * sizeof(Scalar), kCacheLine))};
}

// Inputs `first_input` to `end_input`; those past the last channel or tap are zero.
template <class Scalar>
__attribute__((noinline)) void load_tile(const Scalar* x, const Image& image,
                                         const Windows& windows, int64_t first_input,
                                         int64_t end_input, Vec* tile) {
  const int64_t per_tap = round_up(image.channels, 4),
                taps = image.kernel_height * image.kernel_width;
  for (int64_t input = first_input; input < end_input;) {
    const int64_t tap = input / per_tap, channel = input % per_tap;
    const int64_t length =
        tap < taps ? lesser(per_tap - channel, end_input - input) : end_input - input;
    const int64_t real = tap < taps ? lesser(length, image.channels - channel) : 0;
    const int64_t down = tap / image.kernel_width * image.dilation_down;
    const int64_t across = tap % image.kernel_width * image.dilation_across;
    const int64_t skipped = channel * image.channel_stride;
    for (int strip = 0; strip < windows.strips; strip++) {
      Vec* to = tile + strip * strip_stride(windows.strips) + (input - first_input);
      for (int64_t padding = real; padding < length; padding++) to[padding] = Vec{};
      if (real == 0) continue;
      int64_t offsets[kLanes];
      windows.locate(image, strip, down, across, offsets);
      if (image.channel_stride == 1) {
        load_rows(x + skipped, offsets, real, to);
      } else {
        load_planes(x + skipped, offsets, real, image.channel_stride, image.span - skipped, to);
      }
    }
    input += length;
  }
}

}  // namespace
}  // namespace asp
