// What the kernels share: the sizes of the layout that asp.h draws, and the table of kernels.
#pragma once

#include "core/asp.h"

namespace asp {

using Status = AspStatus;
using Dtype = AspDtype;
using Format = AspFormat;
using Activation = AspActivation;
using Packed = AspWeight;
using Product = AspProduct;
using Image = AspImage;
using Dense = AspDense;
using Sparsify = AspSparsify;
using KeptGradient = AspKeptGradient;

constexpr int kPanel = 16;
constexpr int kBlock = 32;
constexpr int kBlockLines = 16;
constexpr int kSlab = 64;
constexpr int kScaleGroup = 128;  // inputs of a token that share a scale in int8
constexpr int kCacheLine = 64;
constexpr int kDtypeCount = ASP_FLOAT16 + 1;
constexpr int kLargestAnnealedGroup = 64;

struct Annealing {
  const float* scores;        // [columns, rows], with rows a multiple of 16
  int64_t* order;             // the column in each slot
  const float* temperatures;  // one for each sweep over all pairs of a block
  int64_t columns, rows, n, m;
  int64_t block, sweeps, seed, threads;  // swaps stay within a block of so many slots
};

// One instruction set's build of kernels.cpp.
struct Kernels {
  Status (*linear)(const Product&);
  Status (*convolve)(const Product&, const Image&);
  Status (*attend)(const AspAttention&);
  Status (*attend_cached)(const AspCachedAttention&);
  Status (*pack_two_four)(const Packed&, const Dense&);
  Status (*sparsify)(const Sparsify&);
  Status (*kept_gradient)(const KeptGradient&);
  Status (*anneal)(const Annealing&);
  void (*apply_mask)(void* weight, const uint8_t* kept, int64_t count, int64_t bytes,
                     int64_t threads);
  void (*best_mask)(const float* scores, uint8_t* kept, int64_t rows, int64_t columns,
                    int64_t threads);
  void (*best_row_mask)(const float* scores, uint8_t* kept, int64_t groups, int64_t threads);
};

using DotKernel = Status (*)(const Product* products, int64_t count, const Image* image);

struct FormatKernels {
  DotKernel by_dtype[kDtypeCount];
};

struct DotKernels {
  FormatKernels by_format[ASP_FORMAT_COUNT];
};

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;
extern const DotKernels dot_kernels_portable, dot_kernels_neon, dot_kernels_avx2,
    dot_kernels_avx512, dot_kernels_vnni, dot_kernels_bf16;

Status check_general(const Packed&, int64_t threads);
Status pack_general(const Packed&, const Dense&);
Status unpack(const Packed&, void* matrix, int64_t threads);

// Whether a slab's lines lie inside the general format's arrays.
static inline bool has_lines(const Packed& packed, int64_t first, int64_t end) {
  return 0 <= first && first <= end && end <= packed.lines && end - first <= kSlab;
}

// Whether each of a line's places lies inside its slab.
static inline bool has_places(const uint8_t* places) {
  uint64_t halves[2];
  __builtin_memcpy(halves, places, sizeof halves);
  return !((halves[0] | halves[1]) & 0xc0c0c0c0c0c0c0c0);
}

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

}  // namespace asp
