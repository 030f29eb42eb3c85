/* asp's CPU kernels as a C API, with no Python and no torch. Any thread may call it.
 *
 * The caller vouches for sizes and pointers. Indices may hold anything: the calls check them.
 */
#pragma once

#include <stdint.h>

#include "formats.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
  ASP_DONE,
  ASP_DOES_NOT_FIT,
  ASP_DAMAGED,
  ASP_OUT_OF_MEMORY,
  ASP_UNSUPPORTED
} AspStatus;
typedef enum { ASP_FLOAT32, ASP_BFLOAT16, ASP_FLOAT16 } AspDtype;
#define ASP_FORMAT_VALUE(value, ...) value,
typedef enum { ASP_FORMATS(ASP_FORMAT_VALUE) ASP_FORMAT_COUNT } AspFormat;
#undef ASP_FORMAT_VALUE
typedef enum { ASP_IDENTITY, ASP_RELU, ASP_GELU, ASP_GELU_TANH, ASP_SILU } AspActivation;

typedef struct {
  AspFormat format;
  AspDtype dtype; /* of x, y, the residual, and the values or else the ranges */
  int64_t outputs, inputs;
  int64_t lines; /* that `values` has room for */
  void* values;
  void* indices;
  uint8_t* counts;
  int64_t* starts;
  const void* scales;
  const void* group_scales;
  const int8_t* smoothing; /* one for each input of whole blocks, or null */
} AspWeight;

/* y = activation(scale * (x times the weights) + bias + residual); null parts are left out. */
typedef struct {
  AspWeight weights;
  const void* x;
  void* y;
  const float* scale;
  const float* bias;
  const void* residual; /* laid out as y; a linear takes one only in int8 */
  AspActivation activation;
  int64_t tokens; /* rows of x, or output pixels of the whole batch */
  int64_t threads;
} AspProduct;

/* Where a convolution's inputs lie. A matrix is an image one pixel high, with a 1x1 kernel. */
typedef struct {
  int64_t channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, column_stride;
  int64_t span; /* elements from the first input to the last, inclusive */
  int64_t out_height, out_width;
  int64_t kernel_height, kernel_width;
  int64_t step_down, step_across, pad_top, pad_left, dilation_down, dilation_across;
  int64_t planar_output; /* y is [batch][output][pixel] and not [batch][pixel][output] */
} AspImage;

/* A dense [outputs, inputs] matrix, with strides in elements. */
typedef struct {
  const void* data;
  int64_t row_stride, column_stride;
  int64_t threads;
} AspDense;

/* A contiguous matrix to mask. It goes to `masked`, in the source's dtype, or else to `packed`. */
typedef struct {
  AspWeight packed;
  int64_t is_transposed; /* `packed` is the masked matrix's transpose */
  void* masked;
  const void* source;
  AspDtype source_dtype; /* float32, or that of `packed` */
  int64_t rows, columns, threads;
} AspSparsify;

/* result = grad^T x where `kept` is set, and zero elsewhere; both contiguous [outputs, inputs]. */
typedef struct {
  AspDtype dtype; /* of x and grad */
  const void* x;
  const void* grad;
  const uint8_t* kept;
  float* result;
  int64_t outputs, inputs, tokens, threads;
  AspImage x_image, grad_image;
} AspKeptGradient;

/* [batch][head][row][neighbours in memory], with strides in elements. */
typedef struct {
  const float* data;
  int64_t batch_stride, head_stride, row_stride;
} AspHeads;

/* y = softmax(scale * queries keys^T + mask) values, contiguous [batch][query][head][width]. */
typedef struct {
  AspHeads queries, keys, values;
  AspHeads mask; /* a row for each key, across the queries; its data may be null */
  float* y;
  int64_t batches, heads, query_count, key_count, width;
  int64_t shared_heads; /* of queries, for each head of keys and values */
  int64_t is_causal, threads;
  float scale;
} AspAttention;

enum { ASP_PAGE = 16 }; /* slots of a key-value cache; cpu/cached_attention.h draws it */

/* Each token's key and value go to its slot. Its queries then attend from its first slot to that
 * one, and give y, contiguous [token][head][value_width]. The operands have one batch. */
typedef struct {
  AspHeads queries, keys, values;
  void *cached_keys, *cached_values;
  AspDtype cache_dtype;
  const int64_t *slots, *firsts;
  float* y;
  int64_t tokens, heads, shared_heads, key_width, value_width, pages, threads;
  float scale, softcap; /* a score becomes softcap * tanh(score / softcap), unless that is 0 */
} AspCachedAttention;

/* The instruction sets of this CPU, the fastest first, and then null. The first is the default. */
const char* asp_instruction_set(int64_t index);
AspStatus asp_use_instruction_set(int64_t index);
/* GOMP_parallel of the host's OpenMP runtime. Without it, the kernels run on one thread. */
void asp_use_team_launcher(void* launcher);

AspStatus asp_check(const AspWeight* weight, int64_t threads);
/* For the float formats. asp/formats/int8.py does the same for the others. */
AspStatus asp_pack(const AspWeight* weight, const AspDense* dense);
AspStatus asp_unpack(const AspWeight* weight, void* matrix, int64_t threads);
/* The products have one x and one format. In int8, x is rounded once if their shifts are equal. */
AspStatus asp_linear(const AspProduct* products, int64_t count);
/* In int8, the channels must be neighbours in x and in y. */
AspStatus asp_convolve(const AspProduct* product, const AspImage* image);
AspStatus asp_attend(const AspAttention* job);
AspStatus asp_attend_cached(const AspCachedAttention* job);
AspStatus asp_sparsify(const AspSparsify* job);
AspStatus asp_kept_gradient(const AspKeptGradient* job);

/* Masks, a byte for each entry. `bytes` is the width of a weight: 2, 4 or 8. See masks/. */
AspStatus asp_apply_mask(void* weight, const uint8_t* kept, int64_t count, int64_t bytes,
                         int64_t threads);
AspStatus asp_best_mask(const float* scores, uint8_t* kept, int64_t rows, int64_t columns,
                        int64_t threads);
AspStatus asp_best_row_mask(const float* scores, uint8_t* kept, int64_t groups, int64_t threads);
AspStatus asp_anneal(const float* scores, int64_t* order, const float* temperatures,
                     int64_t columns, int64_t rows, int64_t n, int64_t m, int64_t block,
                     int64_t sweeps, int64_t seed, int64_t threads);

/* Bitmasks over `count` words of `bytes` each. See codec/. `significant` leaves out a sign bit. */
AspStatus asp_mark_nonzero(void* dense, uint8_t* bitmask, int64_t count, int64_t bytes,
                           int64_t threads, uint64_t significant);
AspStatus asp_gather_marked(void* dense, uint8_t* bitmask, void* values, int64_t count,
                            int64_t bytes, int64_t threads);
AspStatus asp_scatter_marked(void* dense, uint8_t* bitmask, void* values, int64_t count,
                             int64_t bytes, int64_t threads);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
