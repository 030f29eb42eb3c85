// Checks the linear kernels without Python, which an emulator cannot easily run with torch.
// Small whole numbers keep every dtype exact.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <random>
#include <vector>

#include "core/asp.h"

constexpr int64_t kOutputs = 21, kInputs = 76, kPadded = 32 * 128;

std::vector<char> encoded(const std::vector<float>& values, AspDtype dtype) {
  const size_t width = dtype == ASP_FLOAT32 ? 4 : 2;
  std::vector<char> bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); i++) {
    const __fp16 half = values[i];
    uint32_t bits;
    memcpy(&bits, &values[i], 4);
    if (dtype == ASP_BFLOAT16) bits += 0x7fff + (bits >> 16 & 1);  // to the nearest even
    const char* whole = reinterpret_cast<const char*>(&bits);
    memcpy(&bytes[i * width],
           dtype == ASP_FLOAT16 ? reinterpret_cast<const char*>(&half) : whole + 4 - width, width);
  }
  return bytes;
}

bool is_right(AspFormat format, AspDtype dtype, int64_t tokens) {
  std::mt19937 random(tokens);
  std::vector<float> weight(kOutputs * kInputs), x(tokens * kInputs), expected(tokens * kOutputs);
  for (float& value : x) value = int(random() % 5) - 2;
  for (size_t pick = 0; pick < weight.size() / 2; pick++)
    weight[pick / 2 * 4 + random() % 4] = int(random() % 5) - 2;
  for (int64_t at = 0; at < tokens * kOutputs; at++) {
    for (int64_t k = 0; k < kInputs; k++)
      expected[at] += x[at / kOutputs * kInputs + k] * weight[at % kOutputs * kInputs + k];
  }

  std::vector<float> values(kPadded), indices(kPadded);
  std::vector<uint8_t> counts(kPadded);
  std::vector<int64_t> starts(kPadded);
  const std::vector<char> dense_bytes = encoded(weight, dtype), x_bytes = encoded(x, dtype);
  const AspWeight packed = {format,         dtype,         kOutputs,
                            kInputs,        kPadded / 16,  values.data(),
                            indices.data(), counts.data(), starts.data()};
  const AspDense dense = {dense_bytes.data(), kInputs, 1, 1};
  if (asp_pack(&packed, &dense) != ASP_DONE) return false;

  std::vector<char> y = encoded(std::vector<float>(expected.size(), 999), dtype);
  const AspProduct product = {packed,  x_bytes.data(), y.data(), nullptr, nullptr,
                              nullptr, ASP_IDENTITY,   tokens,   1};
  return asp_linear(&product, 1) == ASP_DONE && y == encoded(expected, dtype);
}

// Random codes and indices, read as asp.h draws them. With ranges of 127, nothing is rounded.
bool is_int8_right(AspFormat format, AspDtype dtype, int64_t tokens, bool is_extreme) {
  constexpr int64_t kWide = 300, kBlocks = 10;
  std::mt19937 random(tokens);
  const auto code = [&] { return is_extreme ? tokens % 2 * 254 - 127 : int(random() % 255) - 127; };
  const int64_t lines = format == ASP_DENSE_INT8 ? 8 : 4;
  std::vector<int8_t> codes(2 * kBlocks * lines * 64);
  std::vector<uint8_t> indices(2 * kBlocks * 2 * 64);
  std::vector<float> x(tokens * kWide), expected(tokens * kOutputs);
  for (int8_t& each : codes) each = code();
  for (uint8_t& each : indices) each = random();
  for (size_t at = 0; at < x.size(); at++)
    x[at] = at % kWide % 32 > 1 ? code() : at % 2 * 254.f - 127;

  for (size_t at = 0; at < codes.size(); at++) {
    const int64_t byte = at % 64, line = at / 64 % lines, block = at / 64 / lines;
    const int64_t row = block / kBlocks * 16 + byte / 4;
    int64_t input = block % kBlocks * 32;
    if (format == ASP_DENSE_INT8) {
      input += 4 * line + byte % 4;
    } else if (format == ASP_TWO_FOUR_INT8) {
      input += 8 * line + byte % 4 / 2 * 4 + (indices[block * 64 + byte] >> 2 * line & 3);
    } else {
      input += line / 2 * 16 + (indices[(2 * block + line / 2) * 64 + byte] >> line % 2 * 4 & 15);
    }
    for (int64_t token = 0; token < tokens && row < kOutputs && input < kWide; token++)
      expected[token * kOutputs + row] += codes[at] * x[token * kWide + input];
  }
  for (float& each : x) each /= 256;  // so that float16 holds the sums
  for (float& each : expected) each /= 256;
  const std::vector<char> x_bytes = encoded(x, dtype);
  const std::vector<char> ranges = encoded(std::vector<float>(kOutputs, 127), dtype);
  std::vector<char> y = encoded(std::vector<float>(expected.size(), 999), dtype);
  const AspWeight packed = {format,       dtype,          kOutputs, kWide,   0,
                            codes.data(), indices.data(), nullptr,  nullptr, ranges.data()};
  const AspProduct product = {packed,  x_bytes.data(), y.data(), nullptr, nullptr,
                              nullptr, ASP_IDENTITY,   tokens,   1};
  return asp_linear(&product, 1) == ASP_DONE && y == encoded(expected, dtype);
}

// Both attention kernels against the formula, with two heads of queries on one of keys and values.
static bool is_attention_right(int64_t tokens) {
  constexpr int64_t kHeads = 2, kWidth = 20, kPages = 5;
  std::vector<float> q(kHeads * tokens * kWidth), k(tokens * kWidth), v(k.size());
  std::vector<float> keys(kPages * kWidth * ASP_PAGE), values(kPages * ASP_PAGE * 32);
  std::vector<float> plain(q.size()), cached(q.size());
  std::vector<int64_t> slots(tokens), firsts(tokens);
  for (std::vector<float>* operand : {&q, &k, &v}) {
    for (size_t at = 0; at < operand->size(); at++)
      (*operand)[at] = sinf(at * (1 + (operand == &k)));
  }
  for (int64_t token = 0; token < tokens; token++) slots[token] = token;
  const auto heads = [&](const auto& x) { return AspHeads{x.data(), 0, tokens * kWidth, kWidth}; };
  const AspAttention job = {heads(q), heads(k), heads(v), {},     plain.data(),
                            1,        kHeads,   tokens,   tokens, kWidth,
                            kHeads,   1,        1,        0.5f};
  const AspCachedAttention step = {
      heads(q),     heads(k),      heads(v),      keys.data(), values.data(), ASP_FLOAT32,
      slots.data(), firsts.data(), cached.data(), tokens,      kHeads,        kHeads,
      kWidth,       kWidth,        kPages,        1,           0.5f,          0};
  if (asp_attend(&job) != ASP_DONE || asp_attend_cached(&step) != ASP_DONE) return false;
  for (int64_t row = 0; row < tokens * kHeads; row++) {
    const int64_t token = row / kHeads, query = (row % kHeads * tokens + token) * kWidth;
    double total = 0, sums[kWidth] = {};
    for (int64_t key = 0; key <= token; key++) {
      double score = 0;
      for (int64_t at = 0; at < kWidth; at++) score += q[query + at] * k[key * kWidth + at];
      total += exp(score / 2);
      for (int64_t at = 0; at < kWidth; at++) sums[at] += exp(score / 2) * v[key * kWidth + at];
    }
    for (int64_t at = 0; at < kWidth; at++) {
      for (const float y : {plain[row * kWidth + at], cached[row * kWidth + at]}) {
        if (!(fabs(y - sums[at] / total) < 1e-5)) return false;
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
      for (const AspDtype dtype : {ASP_FLOAT32, ASP_BFLOAT16, ASP_FLOAT16}) {
        for (const AspFormat format : {ASP_TWO_FOUR, ASP_GENERAL})
          (is_right(format, dtype, tokens) ? right : wrong)++;
        for (const AspFormat format : {ASP_TWO_FOUR_INT8, ASP_EIGHT_SIXTEEN_INT8, ASP_DENSE_INT8}) {
          for (const bool is_extreme : {false, true})
            (is_int8_right(format, dtype, tokens, is_extreme) ? right : wrong)++;
        }
      }
    }
    printf("ARM, emulated, %s: %d products right\n", asp_instruction_set(set), right);
  }
  printf("%d wrong\n", wrong);
  return wrong != 0 || strcmp(asp_instruction_set(0), "neon_dot") != 0;
}
