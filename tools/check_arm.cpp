// Checks the linear kernels without Python, which an emulator cannot easily run with torch.
// Small whole numbers keep every dtype exact.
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
    const char* whole = reinterpret_cast<const char*>(&values[i]);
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
  return asp_linear(&product) == ASP_DONE && y == encoded(expected, dtype);
}

int main() {
  int right = 0, wrong = 0;
  for (const AspFormat format : {ASP_TWO_FOUR, ASP_GENERAL}) {
    for (const AspDtype dtype : {ASP_FLOAT32, ASP_BFLOAT16, ASP_FLOAT16}) {
      for (int64_t tokens = 1; tokens <= 70; tokens++)
        (is_right(format, dtype, tokens) ? right : wrong)++;
    }
  }
  printf("ARM, emulated: %d products right, %d wrong\n", right, wrong);
  return wrong != 0;
}
