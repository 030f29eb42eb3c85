// The ops `attention`, `unpadded_attention` and `cached_attention` of `torch.ops.asp`. Each checks
// its tensors, describes them in a `job` struct, and passes that struct to asp's C API.
//
// An op takes its arguments from a `Call` in the order of its schema. `call.out()` is the `out`
// argument, or an absent tensor for the variant that has none. A tensor's sizes and dtype are valid
// only after `read_metadata`. `width` is the head dimension, and a *feature* is an index along it.
#pragma once

#include <algorithm>

#include "bindings/matmuls.h"

namespace asp {

inline bool is_4d_float32(const Tensor& tensor) {
  return tensor.dim == 4 && tensor.dtype == torch::kFloat32;
}

// Returns a 4D tensor's data and first three strides for the C API. If the last dimension is not
// contiguous, the tensor is first replaced with a contiguous copy. A dimension of size 1 gets a
// stride of 0, so that it is broadcast.
inline AspHeads heads_of(Tensor& tensor) {
  if (tensor.sizes[3] > 1 && tensor.strides[3] != 1) tensor.convert(tensor.dtype);
  const auto stride = [&](int dim) { return tensor.sizes[dim] == 1 ? 0 : tensor.strides[dim]; };
  return {tensor.data<float>(), stride(0), stride(1), stride(2)};
}

// Checks that `starts` divides the job's one row of tokens into sequences, and adds it to the job.
inline void divide_into_sequences(AspAttention& job, Tensor& starts) {
  read_metadata({&starts});
  bool fits = job.batches == 1 && job.query_count == job.key_count && starts.numel &&
              starts.is(torch::kInt64, {starts.numel});
  job.starts = fits ? starts.data<int64_t>() : nullptr;
  job.batches = starts.numel - 1, job.query_count = 0;
  fits = fits && job.starts[0] == 0 && job.starts[job.batches] == job.key_count;
  for (int64_t i = 0; fits && i < job.batches; i++) {
    fits = job.starts[i] <= job.starts[i + 1];
    if (fits) job.query_count = std::max(job.query_count, job.starts[i + 1] - job.starts[i]);
  }
  if (!fits)
    throw_value_error("the starts of the sequences must rise from 0 to the number of tokens.");
}

// q, k and v are [batch, head, token, width]. The optional mask is [batch, head, key, query], and
// is added to the scores. The result is [batch, query, head, width].
//
// With `is_unpadded`, the batch is one row in which the sequences follow each other. In place of
// the mask, the op then takes the index of each one's first token, and last the number of tokens.
template <bool is_unpadded>
Tensor attention(Call call) {
  Tensor q = call.tensor(), k = call.tensor(), v = call.tensor();
  Tensor starts = is_unpadded ? call.tensor() : Tensor();
  Tensor mask = is_unpadded ? Tensor() : call.optional_tensor();
  AspAttention job = {};
  job.scale = call.floating(), job.is_causal = call.flag();
  Tensor y = call.out();

  read_metadata({&q, &k, &v, &mask});
  bool fits = is_4d_float32(q) && is_4d_float32(k) && is_4d_float32(v) && v.has_shape(k.shape()) &&
              (!mask || is_4d_float32(mask)) && q.sizes[0] == k.sizes[0] &&
              q.sizes[3] == k.sizes[3] && k.sizes[1] && q.sizes[1] % k.sizes[1] == 0;
  const Sizes scores = fits ? Sizes{q.sizes[0], q.sizes[1], k.sizes[2], q.sizes[2]} : Sizes{};
  for (int dim = 0; fits && mask && dim < 4; dim++)
    fits = mask.sizes[dim] == 1 || mask.sizes[dim] == scores[dim];
  if (!fits) {
    throw_value_error("the operands of attention do not fit together: queries " + q.to_string() +
                      ", keys " + k.to_string() + ", values " + v.to_string() +
                      (mask ? " and mask " + mask.to_string() : "") + ".");
  }
  job.batches = scores[0], job.heads = scores[1], job.key_count = scores[2],
  job.query_count = scores[3];
  job.width = q.sizes[3], job.heads_per_kv_head = job.heads / k.sizes[1],
  job.threads = torch::threads();
  // The kernel loads the mask for several queries at once, so it cannot broadcast that dimension.
  if (mask && mask.sizes[3] != job.query_count)
    mask.copy_and_broadcast(mask.dtype,
                            {mask.sizes[0], mask.sizes[1], mask.sizes[2], job.query_count});
  job.queries = heads_of(q), job.keys = heads_of(k), job.values = heads_of(v);
  if (mask) job.mask = heads_of(mask);
  // Allocates a contiguous y, or checks that the caller's `out` fits and overlaps none of the
  // inputs.
  job.y = static_cast<float*>(prepare_output(y, q.dtype,
                                             {job.batches, job.query_count, job.heads, job.width},
                                             nullptr, {&q, &k, &v, &mask}));
  if (is_unpadded) divide_into_sequences(job, starts);
  // `require_done` turns a failure status of the C API into an exception.
  if (y.numel) require_done(asp_attend(&job));
  return y;
}

// Returns whether any element's magnitude is above 65504, the largest finite float16.
inline bool exceeds_float16(const AspHeads& operand, int64_t heads, int64_t tokens, int64_t width) {
  int exceeds = 0;
  for (int64_t token = 0; token < tokens; token++) {
    for (int64_t head = 0; head < heads; head++) {
      const float* row = operand.data + head * operand.head_stride + token * operand.row_stride;
      for (int64_t feature = 0; feature < width; feature++)
        exceeds |= __builtin_fabsf(row[feature]) > 65504.0f;
    }
  }
  return exceeds;
}

// q, k and v are the new tokens' queries, keys and values, as [1, head, token, width]. The result
// is [1, token, head, width].
//
// `keys` and `values` are the cache. It has one *slot* for each token, in *pages* of ASP_PAGE (16)
// slots. The op writes token t to slots[t], and that token attends to the slots from first_slots[t]
// to slots[t]. If `softcap` is not 0, each score becomes softcap * tanh(score / softcap).
inline Tensor cached_attention(Call call) {
  Tensor q = call.tensor(), k = call.tensor(), v = call.tensor();
  Tensor keys = call.tensor(), values = call.tensor(), slots = call.tensor(),
         first_slots = call.tensor();
  AspCachedAttention job = {};
  job.scale = call.floating(), job.softcap = call.floating();

  read_metadata({&q, &k, &v, &keys, &values, &slots, &first_slots});
  bool fits = is_4d_float32(q) && is_4d_float32(k) && is_4d_float32(v) && keys.dim == 4 &&
              q.sizes[0] == 1 && k.sizes[1] && q.sizes[1] && q.sizes[1] % k.sizes[1] == 0 &&
              q.sizes[3] && v.sizes[3];
  if (fits) {
    const int64_t heads = k.sizes[1];
    job.heads = q.sizes[1], job.heads_per_kv_head = job.heads / heads, job.tokens = q.sizes[2];
    job.key_width = q.sizes[3], job.value_width = v.sizes[3], job.pages = keys.sizes[1];
    fits = k.has_shape({1, heads, job.tokens, job.key_width}) &&
           v.has_shape({1, heads, job.tokens, job.value_width}) &&
           keys.is(keys.dtype, {heads, job.pages, job.key_width, ASP_PAGE}) &&
           values.is(keys.dtype, {heads, job.pages, ASP_PAGE, round_up(job.value_width, ASP_PAGE)});
  }
  if (!fits) {
    throw_value_error("the operands of attention do not fit together: queries " + q.to_string() +
                      ", keys " + k.to_string() + ", values " + v.to_string() +
                      ", and a cache of " + keys.to_string() + " and " + values.to_string() + ".");
  }
  if (!slots.is(torch::kInt64, {job.tokens}) || !first_slots.is(torch::kInt64, {job.tokens}))
    throw_value_error("expected a slot for each token, got " + slots.to_string() + " and " +
                      first_slots.to_string() + ".");
  job.slots = slots.data<int64_t>(), job.first_slots = first_slots.data<int64_t>();
  for (int64_t token = 0; token < job.tokens; token++) {
    const int64_t first = job.first_slots[token], slot = job.slots[token];
    if (first < 0 || first > slot || slot >= job.pages * ASP_PAGE) {
      throw_value_error("a token's first slot and its own slot, " + to_string(Sizes{first, slot}) +
                        ", are not a valid range in a cache of " +
                        std::to_string(job.pages * ASP_PAGE) + " slots.");
    }
  }
  for (const Tensor* other : {&slots, &first_slots}) {
    if (keys.overlaps(*other) || values.overlaps(*other))
      throw_value_error("the slot indices share memory with the cache.");
  }
  job.cache_dtype = dtype_of(keys), job.threads = torch::threads();
  job.queries = heads_of(q), job.keys = heads_of(k), job.values = heads_of(v);
  // The kernel would silently clamp a key or value that is too large for float16.
  // asp/runtime/kv_cache.py recognizes this error by its wording.
  if (keys.dtype == torch::kFloat16 &&
      (exceeds_float16(job.keys, k.sizes[1], job.tokens, job.key_width) ||
       exceeds_float16(job.values, v.sizes[1], job.tokens, job.value_width)))
    throw_value_error("a key or value is too large for a float16 cache.");
  job.cached_keys = keys.writable(), job.cached_values = values.writable();
  Tensor y = Tensor::empty(q.dtype, {1, job.tokens, job.heads, job.value_width});
  job.y = static_cast<float*>(y.writable());
  if (job.tokens) require_done(asp_attend_cached(&job));
  return y;
}

}  // namespace asp
