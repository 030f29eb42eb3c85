// Prepares the activations for the matmuls that use dot-product instructions.
//
// A *token* is a row of x, or an output pixel of a channels-last convolution. A *token block* is a
// run of tokens whose activations are quantized once. They then stay in the L2 cache while all rows
// of the weight are multiplied by them. The block is split into *tiles* of up to kTileTokens
// tokens, which the innermost loop takes together. A *group* is up to kActivationGroup (128)
// consecutive inputs of a token, which share one scale. The loop finds them through a table:
//
//     groups  [tile][group][token]   the group's scale, and the address of its quantized values
//
// A convolution reads each input pixel at every *tap*, or position in its kernel. Where possible,
// the whole image is therefore quantized beforehand, and the table points into that copy.
//
// `Microkernel` is a weight format's arithmetic. `Scalar` is the type of x, the matmul's input. A
// `Matmul` holds the operands and their sizes, and an `Image` describes a convolution's input.
#pragma once

#include "dot/schedule.h"

namespace asp {
namespace {

// The position of an output pixel. It is advanced in steps, because divisions are slow.
class OutputPixel {
 public:
  OutputPixel(const Image& image, int64_t token)
      : batch(token / image.out_width / image.out_height),
        row_(token / image.out_width % image.out_height),
        column_(token % image.out_width) {}

  void advance(const Image& image) {
    if (++column_ == image.out_width) column_ = 0, row_++;
    if (row_ == image.out_height) row_ = 0, batch++;
  }

  // Calls `visit(is_inside, y, x)` for each tap, with the position of the input pixel under it. A
  // pixel that is not inside the image is padding.
  template <class Visit>
  ASP_INLINE void for_each_tap(const Image& image, const Visit& visit) const {
    for (int64_t tap_y = 0; tap_y < image.kernel_height; tap_y++) {
      const int64_t y = row_ * image.stride_y - image.pad_top + tap_y * image.dilation_y;
      for (int64_t tap_x = 0; tap_x < image.kernel_width; tap_x++) {
        const int64_t x = column_ * image.stride_x - image.pad_left + tap_x * image.dilation_x;
        visit(0 <= y && y < image.height && 0 <= x && x < image.width, y, x);
      }
    }
  }

  int64_t batch;

 private:
  int64_t row_, column_;
};

// The input of a call, and how a token's inputs are cut into groups. They form `runs` runs of
// `run_inputs` inputs, and each run starts a new group. If the image is quantized beforehand, a run
// is one tap's channels. Otherwise all of a token's inputs are one run.
template <class Microkernel, class Scalar>
class Activations {
 public:
  Activations(const Matmul& matmul, const Image* image)
      : shares_pixels(image && can_share_pixels(matmul, *image)),
        run_inputs(shares_pixels ? image->channels : matmul.weights.inputs),
        runs(matmul.weights.inputs / run_inputs),
        group_inputs(shares_pixels ? largest_even_group(run_inputs) : kActivationGroup),
        run_groups(ceil_div(run_inputs, group_inputs)),
        run_bytes(ceil_div(run_inputs, kBlock) * Microkernel::kBlockBytes),
        matmul_(matmul),
        image_(image) {}
  Activations(const Activations&) = delete;
  ~Activations() { free(smoothing_), free(pixel_bytes_); }

  const bool shares_pixels;  // Whether the image is quantized beforehand.
  const int64_t run_inputs, runs;
  // The inputs in a whole group, the groups in a run, and the size of a run's quantized values.
  const int64_t group_inputs, run_groups, run_bytes;

  // Does the work that all token blocks share. Returns false if memory ran out.
  bool prepare_call() { return expand_smoothing() && (!shares_pixels || quantize_image()); }

  // Returns the size of the memory that `prepare` needs for this many tokens.
  int64_t bytes_for(int64_t tokens) const {
    const int64_t patch_bytes = image_ ? run_inputs * sizeof(Scalar) : 0;
    return table_bytes(tokens) + (shares_pixels ? 0 : tokens * run_bytes + patch_bytes);
  }

  // Fills `memory` with a token block's table, followed by the quantized values that it points to.
  __attribute__((noinline)) void prepare(const TokenBlock& block, char* memory) const {
    char* bytes = memory + table_bytes(block.tokens);
    Quantizer<Microkernel> quantizer;
    // A linear has no image. It gets a dummy one, and does not use the pixel.
    Image image = {};
    image.out_width = image.out_height = 1;
    if (image_) image = *image_;
    OutputPixel pixel(image, block.first_token);
    Scalar* const patch =
        shares_pixels ? nullptr : reinterpret_cast<Scalar*>(bytes + block.tokens * run_bytes);
    for (int64_t tile = 0; tile < block.tiles; tile++) {
      const int64_t start = block.tile_start(tile), tokens = block.tokens_in(tile);
      for (int64_t token = 0; token < tokens; token++, pixel.advance(image)) {
        ActivationGroup* groups =
            reinterpret_cast<ActivationGroup*>(memory) + start * runs * run_groups + token;
        if (shares_pixels) {
          pixel.for_each_tap(image, [&](bool is_inside, int64_t y, int64_t x) {
            const int64_t index =
                is_inside ? (pixel.batch * image.height + y) * image.width + x : pixels_;
            for (int64_t group = 0; group < run_groups; group++, groups += tokens)
              *groups = pixel_groups_[index * run_groups + group];
          });
          continue;
        }
        const Scalar* x = image_ ? patch_of(pixel, patch)
                                 : static_cast<const Scalar*>(matmul_.x) +
                                       (block.first_token + start + token) * run_inputs;
        add_run(quantizer, x, bytes, groups, tokens);
        bytes += run_bytes;
      }
    }
    quantizer.flush();
  }

 private:
  static constexpr int64_t kTaskInputs = 1 << 15;  // A thread quantizes this many at a time.

  // A pixel can be quantized once for all taps if each tap's channels are whole blocks of the
  // weight, and have the same smoothing exponents. That pays only if the taps' windows overlap.
  static bool can_share_pixels(const Matmul& matmul, const Image& image) {
    const int8_t* const smoothing = matmul.weights.smoothing;
    return image.channels % kBlock == 0 &&
           image.kernel_height * image.kernel_width > image.stride_y * image.stride_x &&
           (!smoothing ||
            !memcmp(smoothing, smoothing + image.channels, matmul.weights.inputs - image.channels));
  }

  // Returns the largest size of whole blocks that divides a pixel's channels into equal groups.
  static int64_t largest_even_group(int64_t channels) {
    int64_t inputs = kActivationGroup;
    while (channels % inputs) inputs -= kBlock;
    return inputs;
  }

  // Turns the weight's smoothing exponents, if it has any, into the factors 2^-exponent.
  bool expand_smoothing() {
    const int8_t* const exponents = matmul_.weights.smoothing;
    if (!exponents) return true;
    const int64_t padded = round_up(run_inputs, kBlock);
    smoothing_ = static_cast<float*>(allocate(padded * sizeof(float)));
    for (int64_t input = 0; smoothing_ && input < padded; input += kLanes)
      store(smoothing_ + input, (Vec)((Bits)(127 - load_signed_bytes(exponents + input)) << 23));
    return smoothing_;
  }

  bool quantize_image() {
    const Image& image = *image_;
    const int64_t rows = matmul_.tokens / (image.out_height * image.out_width) * image.height;
    // One more pixel, of zeros, stands for the padding.
    pixels_ = rows * image.width;
    const int64_t bytes = round_up((pixels_ + 1) * run_bytes, kCacheLine);
    pixel_bytes_ =
        static_cast<char*>(allocate(bytes + (pixels_ + 1) * run_groups * sizeof(ActivationGroup)));
    if (!pixel_bytes_) return false;
    pixel_groups_ = reinterpret_cast<ActivationGroup*>(pixel_bytes_ + bytes);
    char* const zeros = pixel_bytes_ + pixels_ * run_bytes;
    memset(zeros, 0, run_bytes);
    for (int64_t group = 0; group < run_groups; group++)
      pixel_groups_[pixels_ * run_groups + group] = {zeros, 0, 0};

    const int64_t task_pixels = ceil_div(kTaskInputs, run_inputs);
    parallel_for(ceil_div(pixels_, task_pixels), matmul_.threads, [&](int64_t task) {
      Quantizer<Microkernel> quantizer;
      const int64_t end = minimum((task + 1) * task_pixels, pixels_);
      for (int64_t pixel = task * task_pixels; pixel < end;) {
        const int64_t row = pixel / image.width;
        const Scalar* x = pixel_at(row / image.height, row % image.height, pixel % image.width);
        for (; pixel < minimum((row + 1) * image.width, end); pixel++, x += image.column_stride) {
          add_run(quantizer, x, pixel_bytes_ + pixel * run_bytes,
                  pixel_groups_ + pixel * run_groups, 1);
        }
      }
      quantizer.flush();
    });
    return true;
  }

  int64_t table_bytes(int64_t tokens) const {
    return round_up(tokens * runs * run_groups * sizeof(ActivationGroup), kCacheLine);
  }

  const Scalar* pixel_at(int64_t batch, int64_t y, int64_t x) const {
    return static_cast<const Scalar*>(matmul_.x) + batch * image_->batch_stride +
           y * image_->row_stride + x * image_->column_stride;
  }

  // Returns the address of an output pixel's inputs. Unless they are one pixel of x, the channels
  // under each tap are gathered into `patch`, as one row of im2col.
  ASP_INLINE const Scalar* patch_of(const OutputPixel& pixel, Scalar* patch) const {
    // The weight's rows pad each tap's channels to a multiple of 4, so the patch gets zeros there.
    const int64_t channels = image_->channels, padded = round_up(channels, 4);
    const Scalar* result = patch;
    pixel.for_each_tap(*image_, [&](bool is_inside, int64_t y, int64_t x) {
      if (is_inside && channels == run_inputs) return void(result = pixel_at(pixel.batch, y, x));
      const int64_t copied = is_inside ? channels : 0;
      if (is_inside) memcpy(patch, pixel_at(pixel.batch, y, x), channels * sizeof(Scalar));
      if (copied < padded) memset(patch + copied, 0, (padded - copied) * sizeof(Scalar));
      patch += padded;
    });
    return result;
  }

  // Queues the groups of one run. Their table entries are `stride` apart.
  ASP_INLINE void add_run(Quantizer<Microkernel>& quantizer, const Scalar* x, char* to,
                          ActivationGroup* groups, int64_t stride) const {
    const float* const smoothing = smoothing_;
    for (int64_t input = 0; input < run_inputs; input += group_inputs, groups += stride) {
      const int64_t count = minimum(run_inputs - input, group_inputs);
      // With two calls, the compiler removes the test for smoothing from the inlined loops.
      smoothing ? quantizer.add(x + input, smoothing + input, count, to, *groups)
                : quantizer.add(x + input, nullptr, count, to, *groups);
      to += group_inputs / kBlock * Microkernel::kBlockBytes;
    }
  }

  const Matmul& matmul_;
  const Image* const image_;
  float* smoothing_ = nullptr;  // If it is not null, it has a factor for each input of a run.
  // The quantized image: its number of pixels, their values, and their groups as [pixel][group].
  int64_t pixels_ = 0;
  char* pixel_bytes_ = nullptr;
  ActivationGroup* pixel_groups_ = nullptr;
};

}  // namespace
}  // namespace asp
