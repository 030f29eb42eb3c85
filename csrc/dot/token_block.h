// A band of tokens, made ready once for all the rows that it meets. tile.h draws the layout.
//
// A token is a row of x, or an output pixel of an image whose channels are neighbours in memory.
#pragma once

#include "dot/tile.h"

namespace asp {
namespace {

// The tokens are spread evenly over the fewest tiles: the first `longer` have one more.
struct Band {
  int64_t first_token, tiles, shortest, longer, groups;
  char* activations = nullptr;
  Scale* scales = nullptr;

  Band(int64_t first, int64_t tokens, int64_t inputs)
      : first_token(first),
        tiles(ceil_div(tokens, kTileTokens)),
        shortest(tokens / tiles),
        longer(tokens % tiles),
        groups(ceil_div(inputs, kScaleGroup)) {}
  int64_t start(int64_t tile) const { return tile * shortest + lesser(tile, longer); }
  int tokens_in(int64_t tile) const { return shortest + (tile < longer); }
  int64_t slots() const { return start(tiles) * groups; }

  template <class Kind>
  int64_t bytes() const {
    return round_up(slots() * (kGroupBytes<Kind> + sizeof(Scale)), kCacheLine);
  }
  template <class Kind>
  void place(char* memory) {
    activations = memory, scales = reinterpret_cast<Scale*>(memory + slots() * kGroupBytes<Kind>);
  }
};

// A token's inputs: in place for a linear, or else the channels of each tap, gathered in `room`.
template <class Scalar>
ASP_INLINE const Scalar* inputs_of(int64_t token, const Product& product, const Image* image,
                                   Scalar* room) {
  const Scalar* x = static_cast<const Scalar*>(product.x);
  if (!image) return x + token * product.weights.inputs;
  const int64_t row = token / image->out_width, per_tap = round_up(image->channels, 4);
  const int64_t top = row % image->out_height * image->step_down - image->pad_top;
  const int64_t left = token % image->out_width * image->step_across - image->pad_left;
  x += row / image->out_height * image->batch_stride;
  Scalar* to = room;
  for (int64_t down = 0; down < image->kernel_height; down++) {
    for (int64_t across = 0; across < image->kernel_width; across++, to += per_tap) {
      const int64_t y = top + down * image->dilation_down,
                    column = left + across * image->dilation_across;
      int64_t copied = 0;
      if (0 <= y && y < image->height && 0 <= column && column < image->width) {
        const Scalar* pixel = x + y * image->row_stride + column * image->column_stride;
        if (image->channels == product.weights.inputs) return pixel;
        memcpy(to, pixel, (copied = image->channels) * sizeof(Scalar));
      }
      if (copied < per_tap) memset(to + copied, 0, (per_tap - copied) * sizeof(Scalar));
    }
  }
  return room;
}

template <class Kind, class Scalar>
__attribute__((noinline)) void fill_tile(const Band& band, int64_t tile, const Product& product,
                                         const Image* image, Scalar* room) {
  const int64_t inputs = product.weights.inputs, start = band.start(tile),
                tokens = band.tokens_in(tile);
  const int8_t* const shifts = product.weights.smoothing;
  for (int token = 0; token < tokens; token++) {
    const Scalar* x = inputs_of(band.first_token + start + token, product, image, room);
    char* to = band.activations + (start * band.groups + token) * kGroupBytes<Kind>;
    Scale* scale = band.scales + start * band.groups + token;
    for (int64_t at = 0; at < inputs; at += kScaleGroup) {
      // The first call has the usual case's constants.
      *scale = at + kScaleGroup <= inputs && !shifts
                   ? Kind::prepare(x + at, nullptr, kScaleGroup, to)
                   : Kind::prepare(x + at, shifts ? shifts + at : nullptr, inputs - at, to);
      to += tokens * kGroupBytes<Kind>, scale += tokens;
    }
  }
}

}  // namespace
}  // namespace asp
