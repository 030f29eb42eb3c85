// What the Python side hands to the kernels. It has validated every size and pointer.
//
// Weights are packed in panels of 16 output rows. A line holds one kept value of each row:
//
//              row 0  row 1  ...  row 15
//     line 0 [  v      v           v    ]     each row's first kept value
//     line 1 [  v      v           v    ]     its second, and so on
//
// 2:4      values  [panel][block][16 lines][16]   a block is 32 inputs, so 2 lines a group
//          indices [panel][block][16] uint32      bits 2j, 2j+1: line j's place in its group
//
// general  values  [line][16]                     a slab is 64 inputs, and has as many lines as
//          indices [line][16] uint8               its fullest row needs; place within the slab
//          counts  [panel][slab][16] uint8        how many of the lines each row uses
//          starts  [panel][slab] + 1, int64       each slab's first line
//
// Padding is zeros. No instruction set changes this layout.
#pragma once

#include <stdint.h>

namespace asp {

constexpr int kPanel = 16;
constexpr int kBlock = 32;
constexpr int kBlockLines = 16;
constexpr int kSlab = 64;
constexpr int kCacheLine = 64;

enum Dtype : int64_t { kFloat32, kBFloat16, kFloat16 };
enum Format : int64_t { kTwoFour, kGeneral };
enum Activation : int64_t { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };

// Every field is one 64-bit word, in the order of the Python call's arguments.
struct Packed {
  Format format;
  Dtype dtype;  // of the values, and of x, y and the residual
  int64_t outputs, inputs;
  void* values;
  void* indices;
  uint8_t* counts;
  int64_t* starts;
};

// y = activation(scale * (x times the weights) + bias + residual); null parts are left out.
struct Product {
  Packed weights;
  const void* x;
  void* y;
  const float* scale;
  const float* bias;
  const void* residual;  // laid out as y; for convolutions only
  Activation activation;
  int64_t tokens;  // rows of x, or output pixels of the whole batch
  int64_t threads;
};

// Where a convolution's inputs lie. A matrix is an image one pixel high, with a 1x1 kernel.
struct Image {
  int64_t channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, column_stride;
  int64_t span;  // elements from the first input to the last, inclusive
  int64_t out_height, out_width;
  int64_t kernel_height, kernel_width;
  int64_t step_down, step_across, pad_top, pad_left, dilation_down, dilation_across;
  int64_t planar_output;  // y is [batch][output][pixel] and not [batch][pixel][output]
};

// A dense [outputs, inputs] matrix, with strides in elements.
struct Dense {
  const void* data;
  int64_t row_stride, column_stride;
  int64_t threads;
};

// A contiguous matrix to mask. It goes to `masked`, in the source's dtype, or else to `packed`.
struct Sparsify {
  Packed packed;
  int64_t is_transposed;  // `packed` is the masked matrix's transpose
  void* masked;
  const void* source;
  Dtype source_dtype;  // float32, or that of `packed`
  int64_t rows, columns, threads;
};

// result = grad^T x where `kept` is set, and zero elsewhere. Both are contiguous [outputs, inputs].
struct KeptGradient {
  Dtype dtype;  // of x and grad
  const void* x;
  const void* grad;
  const uint8_t* kept;
  float* result;
  int64_t outputs, inputs, tokens, threads;
  Image x_image, grad_image;
};

enum Status { kDone, kNotTwoFour, kOutOfMemory };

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

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;

Status count_general(const Packed&, const Dense&);  // fills counts and starts
Status pack_general(const Packed&, const Dense&);   // then values and indices
Status unpack(const Packed&, const Dense& zeroed);

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

}  // namespace asp
