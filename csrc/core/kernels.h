// Declarations that all kernels share: the sizes of the packed layouts, and the tables through
// which api.cpp calls the kernels. The kernels are compiled once for each instruction set, and each
// of those *builds* has its own tables.
//
// A weight is a matrix [outputs, inputs]. It is stored in *panels* of 16 rows, and a *line* holds
// one stored value from each row of a panel. The 2:4 format cuts a panel's inputs into *blocks*.
// The *general format*, which holds any sparsity pattern, cuts them into *slabs*. Both are *float
// formats*, which keep the weight's dtype. formats.h has diagrams. A *token* is one row of x.
#pragma once

#include "core/asp.h"

// Older compilers come with assemblers that cannot encode AVX-VNNI. With them, the build for that
// instruction set is a plain AVX2 build, and is never chosen.
#if defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11
#define ASP_CAN_ENCODE_AVX_VNNI 1
#else
#define ASP_CAN_ENCODE_AVX_VNNI 0
#endif

namespace asp {

// Short names for the types of the C API, which asp.h declares and documents.
using Status = AspStatus;
using Dtype = AspDtype;
using Format = AspFormat;
using Activation = AspActivation;
using PackedWeight = AspWeight;
using Matmul = AspMatmul;
using Image = AspImage;
using Dense = AspDense;
using Sparsify = AspSparsify;
using KeptGradient = AspKeptGradient;

constexpr int kPanel = 16;             // Rows of the weight in a panel.
constexpr int kBlock = 32;             // Inputs in a block.
constexpr int kBlockLines = 16;        // Lines in a block of the 2:4 float format.
constexpr int kSlab = 64;              // Inputs in a slab of the general format.
constexpr int kActivationGroup = 128;  // A token's inputs that an int8 matmul gives one scale.
constexpr int kCacheLine = 64;         // In bytes.
constexpr int kDtypeCount = ASP_FLOAT16 + 1;
constexpr int kMaxAnnealedGroup = 64;  // The largest `m` that `Annealing` supports.

// The value that each code of an int4 format stands for. asp/formats/int4.py says why.
static constexpr int8_t kInt4Levels[16] = {-16, -13, -10, -8, -6, -4, -2, 0,
                                           1,   3,   5,   7,  9,  11, 13, 16};

// The arguments of masks/anneal.h, which reorders a matrix's columns by simulated annealing so that
// an n:m mask, which keeps n of each *group* of m columns in a row, keeps a higher total score. A
// score is a weight's importance, such as its magnitude.
struct Annealing {
  const float* scores;        // [columns, rows], where rows is a multiple of 16.
  int64_t* order;             // The column at each position. It is updated in place.
  const float* temperatures;  // One for each sweep. A sweep tries every allowed swap once.
  int64_t columns, rows, n, m;
  int64_t block;  // Columns are swapped only within runs of this many positions.
  int64_t sweeps, seed, threads;
};

// The functions in one build of kernels.cpp: everything but the matmuls in `DotKernels`. Each does
// the work of a function in asp.h, which documents it: `linear` serves `asp_linear`, and so on.
struct Kernels {
  Status (*linear)(const Matmul&);
  Status (*convolve)(const Matmul&, const Image&);
  Status (*attend)(const AspAttention&);
  Status (*attend_cached)(const AspCachedAttention&);
  Status (*layer_norm)(const AspLayerNorm&);
  Status (*pack_two_four)(const PackedWeight&, const Dense&);
  Status (*sparsify)(const Sparsify&);
  Status (*kept_gradient)(const KeptGradient&);
  Status (*anneal)(const Annealing&);
  void (*apply_mask)(void* weight, const uint8_t* kept, int64_t count, int64_t bytes,
                     int64_t threads);
  void (*best_mask)(const float* scores, uint8_t* kept, int64_t rows, int64_t columns,
                    int64_t threads);
  void (*best_row_mask)(const float* scores, uint8_t* kept, int64_t groups, int64_t threads);
};

// A matmul that uses the CPU's int8 or bfloat16 dot-product instructions. It runs `count` matmuls
// that share their input. `image` describes a convolution's input, and is null for linears.
using DotKernel = Status (*)(const Matmul* matmuls, int64_t count, const Image* image);

// One format's dot-product kernels, indexed by `Dtype`. A float format may have null entries. For
// those dtypes, `Kernels::linear` and `Kernels::convolve` are used instead.
struct FormatKernels {
  DotKernel by_dtype[kDtypeCount];
};

// The dot-product kernels in one build of dot_kernels.cpp, indexed by `Format`.
struct DotKernels {
  FormatKernels by_format[ASP_FORMAT_COUNT];
};

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;
extern const DotKernels dot_kernels_portable, dot_kernels_neon, dot_kernels_avx2,
    dot_kernels_avx_vnni, dot_kernels_avx512, dot_kernels_vnni, dot_kernels_bf16;

// These functions check the general format's indices, pack that format, and unpack either float
// format. They are in cpu/repack.cpp, which has one build for all instruction sets.
Status check_general(const PackedWeight&, int64_t threads);
Status pack_general(const PackedWeight&, const Dense&);
Status unpack(const PackedWeight&, void* matrix, int64_t threads);

// Returns whether a slab's lines, from `first` up to `end`, are inside the general format's arrays.
static inline bool lines_are_in_bounds(const PackedWeight& packed, int64_t first, int64_t end) {
  return 0 <= first && first <= end && end <= packed.lines && end - first <= kSlab;
}

// Returns whether all 16 indices of a line of the general format are less than kSlab. An index is
// the position of a value's input within its slab.
static inline bool indices_are_in_bounds(const uint8_t* indices) {
  uint64_t halves[2];
  __builtin_memcpy(halves, indices, sizeof halves);
  return !((halves[0] | halves[1]) & 0xc0c0c0c0c0c0c0c0);
}

// The linker keeps only one copy of a function such as std::min, and that copy may use instructions
// that this CPU lacks. These replacements are static, so each build keeps its own copy.
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static constexpr int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

}  // namespace asp
