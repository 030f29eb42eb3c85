// Checks the matmul, attention and layer norm kernels through the C API. check_native.py runs this
// program under an ARM emulator, in which Python and torch would be hard to run. The matmuls use
// small integers, so their results are exact in every dtype.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <random>
#include <vector>

#include "core/format_traits.h"

constexpr int64_t kOutputs = 69, kInputs = 76, kCapacity = 128 * 128;

// Converts floats to the bytes of a tensor of this dtype.
std::vector<char> encoded(const std::vector<float>& values, AspDtype dtype) {
  const size_t width = dtype == ASP_FLOAT32 ? 4 : 2;
  std::vector<char> bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); i++) {
    const __fp16 half = values[i];
    uint32_t bits;
    memcpy(&bits, &values[i], 4);
    if (dtype == ASP_BFLOAT16) bits += 0x7fff + (bits >> 16 & 1);  // Round to nearest even.
    const char* float_bytes = reinterpret_cast<const char*>(&bits);
    memcpy(&bytes[i * width],
           dtype == ASP_FLOAT16 ? reinterpret_cast<const char*>(&half) : float_bytes + 4 - width,
           width);
  }
  return bytes;
}

// Packs a random 2:4 weight in a float format, and checks a linear with it. With `is_one_of_four`,
// every group has exactly one non-zero, for which the general format has a faster path.
bool is_float_right(AspFormat format, AspDtype dtype, int64_t tokens, bool is_one_of_four) {
  std::mt19937 random(tokens);
  std::vector<float> weight(kOutputs * kInputs), x(tokens * kInputs), expected(tokens * kOutputs);
  for (float& value : x) value = int(random() % 5) - 2;
  for (size_t group = 0; group < weight.size(); group += 4) {
    weight[group + random() % 4] = int(random() % 4) - 1.5f;
    if (!is_one_of_four) weight[group + random() % 4] = int(random() % 5) - 2;
  }
  for (int64_t i = 0; i < tokens * kOutputs; i++) {
    for (int64_t k = 0; k < kInputs; k++)
      expected[i] += x[i / kOutputs * kInputs + k] * weight[i % kOutputs * kInputs + k];
  }

  std::vector<float> values(kCapacity), indices(kCapacity);
  std::vector<uint8_t> counts(kCapacity);
  std::vector<int64_t> starts(kCapacity);
  const std::vector<char> dense_bytes = encoded(weight, dtype), x_bytes = encoded(x, dtype);
  const AspWeight packed = {format,         dtype,          kOutputs,
                            kInputs,        kCapacity / 16, values.data(),
                            indices.data(), counts.data(),  starts.data()};
  const AspDense dense = {dense_bytes.data(), kInputs, 1, 1};
  if (asp_pack(&packed, &dense) != ASP_DONE) return false;

  std::vector<char> y = encoded(std::vector<float>(expected.size(), 999), dtype);
  const AspMatmul matmul = {packed,  x_bytes.data(), y.data(), nullptr, nullptr,
                            nullptr, ASP_IDENTITY,   tokens,   1};
  return asp_linear(&matmul, 1) == ASP_DONE && y == encoded(expected, dtype);
}

// Returns the number of lines in one block of a quantized format's tensor, or 0 if the
// format has no such tensor. It is the first size of the tensor for a weight of one block.
int64_t lines_per_block(AspFormat format, asp::formats::Field field) {
  for (const asp::formats::Operand& operand : asp::formats::kTraits[format].operands) {
    if (operand.field == field) return operand.shape({1, 1, 0}).sizes[0];
  }
  return 0;
}

// Checks a linear with random values and indices, which it decodes as core/formats.h describes.
// Every row's scale is the format's largest integer and every group of activations spans -127 to
// 127, so nothing is rounded. `is_extreme` makes all numbers as large as possible, to detect
// saturation.
//
// The same product is then run as a convolution, whose windows overlap and reach into the padding.
bool is_quantized_right(AspFormat format, AspDtype dtype, int64_t tokens, bool is_extreme) {
  constexpr int64_t kWide = 300, kBlocks = 10, kPanels = (kOutputs + 15) / 16;
  constexpr int64_t kChannels = 64, kTaps = kBlocks * 32 / kChannels;
  std::mt19937 random(tokens);
  const auto random_int8 = [&] {
    return is_extreme ? tokens % 2 * 254 - 127 : int(random() % 255) - 127;
  };
  // Only the int4 formats have group scales. They store two lines of values in one.
  const bool is_int4 = lines_per_block(format, asp::formats::kGroupScales);
  const int64_t lines = lines_per_block(format, asp::formats::kValues) << is_int4;
  const int64_t index_lines = lines_per_block(format, asp::formats::kIndices);
  // The pattern is n:m. A dense format has indices of 0 bits, and so is 1:1.
  const int64_t index_bits = 8 * index_lines / lines, m = 1 << index_bits, n = m * lines / 8;
  std::vector<int8_t> values(kPanels * kBlocks * lines * 64 >> is_int4);
  std::vector<int8_t> group_scales(kPanels * kBlocks * lines / 4 * 16);
  std::vector<uint8_t> indices(kPanels * kBlocks * index_lines * 64);
  std::vector<float> x(tokens * kWide), expected(tokens * kOutputs);
  std::vector<float> pixels(tokens * kChannels), convolved(expected.size());
  for (int8_t& value : values) value = is_extreme && is_int4 ? -(tokens % 2) : random_int8();
  for (int8_t& scale : group_scales) scale = random_int8();
  for (uint8_t& index_byte : indices) index_byte = random();
  for (size_t i = 0; i < x.size(); i++)
    x[i] = i % kWide % 32 > 1 ? random_int8() : i % 2 * 254.f - 127;
  for (size_t i = 0; i < pixels.size(); i++) pixels[i] = x[i / kChannels * kWide + i % kChannels];

  for (size_t i = 0; i < values.size() << is_int4; i++) {
    const int64_t byte = i % 64, line = i / 64 % lines, block = i / 64 / lines;
    const int64_t row = block / kBlocks * 16 + byte / 4;
    const int64_t group = (4 * line + byte % 4) / n, bit = line * index_bits;
    const int value = !is_int4
                          ? values[i]
                          : asp::kInt4Levels[values[i / 128 * 64 + byte] >> line % 2 * 4 & 15] *
                                group_scales[i / 256 * 16 + byte / 4];
    int64_t input = block % kBlocks * 32 + group * m;
    if (index_bits)
      input += indices[(block * index_lines + bit / 8) * 64 + byte] >> bit % 8 & (m - 1);
    for (int64_t token = 0; token < tokens && row < kOutputs; token++) {
      if (input < kWide) expected[token * kOutputs + row] += value * x[token * kWide + input];
      const int64_t pixel = token + input / kChannels - kTaps / 2;
      if (0 <= pixel && pixel < tokens)
        convolved[token * kOutputs + row] += value * pixels[pixel * kChannels + input % kChannels];
    }
  }
  for (std::vector<float>* numbers : {&x, &expected, &pixels, &convolved}) {
    for (float& value : *numbers) value /= 4096;  // So that float16 can hold the sums.
  }
  const std::vector<char> x_bytes = encoded(x, dtype);
  const std::vector<char> scales =
      encoded(std::vector<float>(kOutputs, is_int4 ? 16 * 127 : 127), dtype);
  std::vector<char> y = encoded(std::vector<float>(expected.size(), 999), dtype);
  const AspWeight packed = {format,  dtype,         kOutputs,           kWide,
                            0,       values.data(), indices.data(),     nullptr,
                            nullptr, scales.data(), group_scales.data()};
  AspMatmul matmul = {packed,  x_bytes.data(), y.data(), nullptr, nullptr,
                      nullptr, ASP_IDENTITY,   tokens,   1};
  if (asp_linear(&matmul, 1) != ASP_DONE || y != encoded(expected, dtype)) return false;

  // The image is one pixel high, and has one pixel for each token.
  const std::vector<char> pixel_bytes = encoded(pixels, dtype);
  matmul.x = pixel_bytes.data(), matmul.weights.inputs = kTaps * kChannels;
  AspImage image = {};
  image.channels = image.column_stride = kChannels, image.span = tokens * kChannels;
  image.width = image.out_width = tokens, image.kernel_width = kTaps, image.pad_left = kTaps / 2;
  image.height = image.out_height = image.kernel_height = image.channel_stride = 1;
  image.stride_y = image.stride_x = image.dilation_y = image.dilation_x = 1;
  return asp_convolve(&matmul, &image) == ASP_DONE && y == encoded(convolved, dtype);
}

// Checks the layer norm on rows that alternate between 3 and 7, and so have a variance of 4.
bool is_layer_norm_right(int64_t pairs) {
  const int64_t width = 2 * pairs;
  std::vector<float> x(3 * width), y(x.size()), weight(width);
  for (size_t i = 0; i < x.size(); i++) x[i] = 3 + i % 2 * 4, weight[i % width] = i % width;
  const AspLayerNorm job = {x.data(), weight.data(), x.data(), y.data(), 3, width, 1, 12};
  if (asp_layer_norm(&job) != ASP_DONE) return false;
  for (size_t i = 0; i < x.size(); i++) {
    if (y[i] != (x[i] - 5) / 4 * weight[i % width] + x[i]) return false;
  }
  return true;
}

// Checks both attention kernels against the formula, with two query heads and one key-value head.
static bool is_attention_right(int64_t tokens) {
  constexpr int64_t kHeads = 2, kWidth = 20, kPages = 5;
  std::vector<float> q(kHeads * tokens * kWidth), k(tokens * kWidth), v(k.size());
  std::vector<float> keys(kPages * kWidth * ASP_PAGE), values(kPages * ASP_PAGE * 32);
  std::vector<float> plain(q.size()), cached(q.size());
  std::vector<int64_t> slots(tokens), first_slots(tokens);
  for (std::vector<float>* operand : {&q, &k, &v}) {
    for (size_t i = 0; i < operand->size(); i++) (*operand)[i] = sinf(i * (1 + (operand == &k)));
  }
  for (int64_t token = 0; token < tokens; token++) slots[token] = token;
  const auto heads = [&](const auto& x) { return AspHeads{x.data(), 0, tokens * kWidth, kWidth}; };
  const AspAttention job = {heads(q), heads(k), heads(v), {},     plain.data(),
                            1,        kHeads,   tokens,   tokens, kWidth,
                            kHeads,   1,        1,        0.5f,   nullptr};
  const AspCachedAttention step = {heads(q),      heads(k),
                                   heads(v),      keys.data(),
                                   values.data(), ASP_FLOAT32,
                                   slots.data(),  first_slots.data(),
                                   cached.data(), tokens,
                                   kHeads,        kHeads,
                                   kWidth,        kWidth,
                                   kPages,        1,
                                   0.5f,          0};
  if (asp_attend(&job) != ASP_DONE || asp_attend_cached(&step) != ASP_DONE) return false;
  for (int64_t row = 0; row < tokens * kHeads; row++) {
    const int64_t token = row / kHeads, query = (row % kHeads * tokens + token) * kWidth;
    double total = 0, sums[kWidth] = {};
    for (int64_t key = 0; key <= token; key++) {
      double score = 0;
      for (int64_t i = 0; i < kWidth; i++) score += q[query + i] * k[key * kWidth + i];
      total += exp(score / 2);
      for (int64_t i = 0; i < kWidth; i++) sums[i] += exp(score / 2) * v[key * kWidth + i];
    }
    for (int64_t i = 0; i < kWidth; i++) {
      for (const float y : {plain[row * kWidth + i], cached[row * kWidth + i]}) {
        if (!(fabs(y - sums[i] / total) < 1e-5)) return false;
      }
    }
  }
  return true;
}

int main() {
  int wrong = 0;
  for (int64_t set = 0; asp_use_instruction_set(set) == ASP_DONE; set++) {
    int right = 0;
    for (int64_t tokens = 1; tokens <= 70; tokens++) {
      (is_attention_right(tokens) ? right : wrong)++;
      (is_layer_norm_right(tokens) ? right : wrong)++;
      for (const AspDtype dtype : {ASP_FLOAT32, ASP_BFLOAT16, ASP_FLOAT16}) {
        for (int value = 0; value < ASP_FORMAT_COUNT; value++) {
          const AspFormat format = AspFormat(value);
          if (!asp::formats::kTraits[format].is_quantized()) {
            for (const bool is_one_of_four : {false, true})
              (is_float_right(format, dtype, tokens, is_one_of_four) ? right : wrong)++;
          } else {
            for (const bool is_extreme : {false, true})
              (is_quantized_right(format, dtype, tokens, is_extreme) ? right : wrong)++;
          }
        }
      }
    }
    printf("ARM, emulated, %s: %d checks right\n", asp_instruction_set(set), right);
  }
  printf("%d wrong\n", wrong);
  return wrong != 0 || strcmp(asp_instruction_set(0), "neon_dot") != 0;
}
