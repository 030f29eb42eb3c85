// The most that this machine can multiply and read, for tools/benchmarks/machine.py.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));
constexpr int kChains = 12, kStreams = 4;

// Returns the number of floating-point operations.
extern "C" long multiply(long rounds, float* result) {
  Vec sums[kChains], factor = Vec{} + *result;
  for (int chain = 0; chain < kChains; chain++) sums[chain] = factor + float(chain);
  for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; chain++) sums[chain] = sums[chain] * factor + factor;
  }
  for (int chain = 1; chain < kChains; chain++) sums[0] += sums[chain];
  for (int lane = 0; lane < kLanes; lane++) result[1] += sums[0][lane];
  return 2 * rounds * kChains * kLanes;
}

// Returns the number of bytes. Several streams get more out of one core than a single one.
extern "C" long read_memory(const Vec* data, long bytes, float* result) {
  const long each = bytes / sizeof(Vec) / kStreams;
  Vec sums[kStreams] = {};
  for (long at = 0; at < each; at++) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; stream++) sums[stream] += data[stream * each + at];
  }
  for (int lane = 0; lane < kLanes * kStreams; lane++)
    result[1] += sums[lane / kLanes][lane % kLanes];
  return each * kStreams * sizeof(Vec);
}
