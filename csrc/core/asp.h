/* asp's CPU kernels as a C API, with no Python and no torch. Any thread may call it.
 *
 * The calls trust the caller's sizes and pointers. The contents of a packed weight are not
 * trusted, because a weight may come from a file: an index that points outside its array makes
 * the call return ASP_DAMAGED. Strides are in elements, and `threads` is the most threads to
 * use.
 *
 * A *token* is one row of a linear's input, or one output pixel of a convolution. A weight is a
 * matrix [outputs, inputs], and is *packed* when it is stored in one of the formats of
 * formats.h. The two *float formats* keep the weight's dtype: ASP_TWO_FOUR holds a 2:4 pattern,
 * and ASP_GENERAL (the *general format*) holds any pattern. The other formats are quantized. */
#pragma once

#include <stdint.h>

#include "formats.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
  ASP_DONE,
  ASP_DOES_NOT_FIT, /* The format cannot hold the matrix, or there is no such instruction set. */
  ASP_DAMAGED,      /* A packed weight has an index that points outside its arrays. */
  ASP_OUT_OF_MEMORY,
  ASP_UNSUPPORTED /* An enum value is unknown, or the call does not apply to the format. */
} AspStatus;

typedef enum { ASP_FLOAT32, ASP_BFLOAT16, ASP_FLOAT16 } AspDtype;
typedef enum { ASP_IDENTITY, ASP_RELU, ASP_GELU, ASP_GELU_TANH, ASP_SILU } AspActivation;

/* One value for each row of the table in formats.h, such as ASP_TWO_FOUR. */
#define ASP_FORMAT_VALUE(value, ...) value,
typedef enum { ASP_FORMATS(ASP_FORMAT_VALUE) ASP_FORMAT_COUNT } AspFormat;
#undef ASP_FORMAT_VALUE

/* A packed [outputs, inputs] matrix. A format uses only the arrays that its row in formats.h
 * lists. The arrays are stored in *lines*, and a line has one entry for each of 16 rows. */
typedef struct {
  AspFormat format;
  AspDtype dtype; /* Of x, y and the residual, and of the format's first array. */
  int64_t outputs, inputs;
  int64_t lines; /* For the general format: the number of lines that `values` has room for. */
  void* values;  /* The weights that were not pruned. */
  void* indices; /* The input that each value belongs to, within a short range of inputs. */
  /* For the general format, which cuts the matrix into pieces of 16 rows by 64 inputs: the number
   * of values in each row of a piece, and the first line of each piece. */
  uint8_t* counts;
  int64_t* starts;
  const void* scales;         /* For a quantized format: one for each row. */
  const int8_t* group_scales; /* For an int4 format: one for every 16 values of a row. */
  /* Null, or one exponent for each input. Input i is divided by 2^smoothing[i] before it is
   * quantized, which shrinks outliers. The stored weights are larger by the same factor. */
  const int8_t* smoothing;
} AspWeight;

/* y = activation(scale * (x @ weights^T) + bias + residual) */
typedef struct {
  AspWeight weights;
  const void* x;
  void* y;
  const float* scale;   /* One for each output, or null. */
  const float* bias;    /* One for each output, or null. */
  const void* residual; /* Laid out like y, or null. A linear takes one only if its format has the
                         * fused ops (kAllFusions in formats.h), as the quantized formats do.
                         * With such a format, the residual may be y itself. */
  AspActivation activation;
  int64_t tokens; /* For a convolution, the output pixels of the whole batch. */
  int64_t threads;
} AspMatmul;

/* The shape and strides of a convolution's input, and the convolution's parameters. A strided
 * matrix can be described as an image that is one pixel high, with a 1x1 kernel. */
typedef struct {
  int64_t channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, column_stride;
  int64_t span; /* The number of elements from the first one of x to the last, inclusive. */
  int64_t out_height, out_width;
  int64_t kernel_height, kernel_width;
  int64_t stride_y, stride_x, pad_top, pad_left, dilation_y, dilation_x; /* As in conv2d. */
  int64_t planar_output; /* If set, y is NCHW. Otherwise it is NHWC. */
} AspImage;

/* A dense [outputs, inputs] matrix to pack. */
typedef struct {
  const void* data;
  int64_t row_stride, column_stride;
  int64_t threads;
} AspDense;

/* Prunes the contiguous matrix `source` to 2:4 along both its rows and its columns. The result goes
 * to `masked`, as a dense matrix in the source's dtype, or to `packed` if `masked` is null. */
typedef struct {
  AspWeight packed;      /* Its format must be ASP_TWO_FOUR. */
  int64_t is_transposed; /* If set, `packed` receives the transpose of the pruned matrix. */
  void* masked;
  const void* source;
  AspDtype source_dtype; /* Either float32 or the dtype of `packed`. */
  int64_t rows, columns, threads;
} AspSparsify;

/* A weight's gradient, computed only where its mask is set: result = kept ? grad^T @ x : 0.
 * `kept` and `result` are contiguous [outputs, inputs]. */
typedef struct {
  AspDtype dtype; /* Of x and grad. */
  const void* x;
  const void* grad;    /* The gradient of the layer's output. */
  const uint8_t* kept; /* The mask: one byte for each entry, 1 if kept and 0 if pruned. */
  float* result;
  int64_t outputs, inputs, tokens, threads;
  /* `x_image` describes x and the layer's convolution. `grad_image` describes `grad` as if it
   * were the input of a 1x1 convolution. */
  AspImage x_image, grad_image;
} AspKeptGradient;

/* An operand of attention: [batch][head][row][feature], with contiguous features. */
typedef struct {
  const float* data;
  int64_t batch_stride, head_stride, row_stride;
} AspHeads;

/* y = softmax(scale * queries @ keys^T + mask) @ values */
typedef struct {
  AspHeads queries, keys, values;
  AspHeads mask; /* [batch][head][key][query]. Its data may be null. */
  float* y;      /* Contiguous [batch][query][head][width]. */
  /* `heads` counts the query heads, and `width` is the number of features in a head. */
  int64_t batches, heads, query_count, key_count, width;
  int64_t heads_per_kv_head; /* More than 1 for grouped-query attention. */
  int64_t is_causal, threads;
  float scale;
  /* If this is not null, the `batches` sequences follow each other in one row, without padding or a
   * mask. Sequence i has the tokens from starts[i] up to starts[i + 1], and `query_count` is the
   * length of the longest. */
  const int64_t* starts;
} AspAttention;

/* y = (x - mean) / sqrt(variance + epsilon) * weight + bias, for each row of the contiguous x. */
typedef struct {
  const float *x, *weight, *bias; /* The weight and the bias may be null. */
  float* y;
  int64_t rows, width, threads;
  float epsilon;
} AspLayerNorm;

/* The number of slots in one page of a key-value cache. A *slot* holds the key and the value of
 * one token, and a *page* is the unit in which slots are stored. cpu/cached_attention.h has a
 * diagram. */
enum { ASP_PAGE = 16 };

/* Writes the key and the value of token t to slots[t] of the cache. The token's queries then attend
 * to the slots from first_slots[t] to slots[t], inclusive. The operands have a batch size of 1. */
typedef struct {
  AspHeads queries, keys, values;
  void *cached_keys, *cached_values;
  AspDtype cache_dtype;
  const int64_t *slots, *first_slots;
  float* y; /* Contiguous [token][head][value_width]. */
  int64_t tokens, heads, heads_per_kv_head, key_width, value_width, pages, threads;
  float scale;
  float softcap; /* If it is not 0, each score becomes softcap * tanh(score / softcap). */
} AspCachedAttention;

/* Returns the name of an instruction set that this CPU supports, or null after the last one.
 * Index 0 is the fastest, and the default. */
const char* asp_instruction_set(int64_t index);
/* Makes all later calls use the instruction set that has this index in `asp_instruction_set`. */
AspStatus asp_use_instruction_set(int64_t index);
/* Lets the kernels use the calling program's OpenMP threads. `launcher` is the address of that
 * program's GOMP_parallel, the function that starts a team (OpenMP's word for a set of threads).
 * Until this is called, the kernels run on one thread. */
void asp_use_team_launcher(void* launcher);

/* Checks that no index of the weight points outside its arrays. */
AspStatus asp_check(const AspWeight* weight, int64_t threads);
/* `asp_pack` fills the weight's arrays from a dense matrix, and `asp_unpack` writes the weight
 * to a contiguous dense matrix. Both support only the float formats. The quantized formats are
 * packed in Python, by asp/formats/. */
AspStatus asp_pack(const AspWeight* weight, const AspDense* dense);
AspStatus asp_unpack(const AspWeight* weight, void* matrix, int64_t threads);
/* Runs `count` linears that have the same format and the same contiguous x. Consecutive linears
 * with equal smoothing exponents share the work of quantizing x. */
AspStatus asp_linear(const AspMatmul* matmuls, int64_t count);
/* Runs a convolution. With a quantized format, both x and y must be channels-last. */
AspStatus asp_convolve(const AspMatmul* matmul, const AspImage* image);
/* Each of the next five calls does what the comment on its argument's struct says. */
AspStatus asp_attend(const AspAttention* job);
AspStatus asp_attend_cached(const AspCachedAttention* job);
AspStatus asp_layer_norm(const AspLayerNorm* job);
AspStatus asp_sparsify(const AspSparsify* job);
AspStatus asp_kept_gradient(const AspKeptGradient* job);

/* In the next calls, `kept` is a mask with one byte for each entry, and a *score* says how
 * important a weight is, as its magnitude does. The headers in masks/ describe the algorithms. */

/* Sets the pruned entries of a weight to +0.0. `bytes` is the size of an entry: 2, 4 or 8. */
AspStatus asp_apply_mask(void* weight, const uint8_t* kept, int64_t count, int64_t bytes,
                         int64_t threads);
/* Finds the highest-scoring mask that is 2:4 along both rows and columns. */
AspStatus asp_best_mask(const float* scores, uint8_t* kept, int64_t rows, int64_t columns,
                        int64_t threads);
/* Keeps the two highest scores in each group of four. */
AspStatus asp_best_row_mask(const float* scores, uint8_t* kept, int64_t groups, int64_t threads);
/* Improves `order`, a permutation of the columns, so that an n:m mask keeps a higher total
 * score. It uses simulated annealing. `scores` is [columns, rows], where `rows` is a multiple of
 * 16. A *sweep* tries the swaps within each run of `block` columns once, and `temperatures` has
 * one entry for each sweep. */
AspStatus asp_anneal(const float* scores, int64_t* order, const float* temperatures,
                     int64_t columns, int64_t rows, int64_t n, int64_t m, int64_t block,
                     int64_t sweeps, int64_t seed, int64_t threads);

/* Checkpoints store a sparse tensor as a bitmask and its non-zero values. In the next calls,
 * `dense` has `count` entries of `bytes` bytes each, and `bitmask` has one bit for each entry.
 *
 * `asp_mark_nonzero` sets the bit of each entry that has any of the bits in `significant`.
 * Leaving a float's sign bit out of `significant` makes -0.0 count as zero.
 * `asp_gather_marked` copies the marked entries to `values`. `asp_scatter_marked` copies them
 * back, and sets the other entries to zero. */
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
