// From an op's tensors to the C API's structs. Whatever would lead a kernel astray throws here.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "bindings/torch_abi.h"
#include "core/kernels.h"

namespace asp {

using torch::Sizes;
using torch::Tensor;
using torch::text;

constexpr int64_t kLargestSize = int64_t{1} << 30;  // so that a product of two cannot overflow

// It arrives in Python as a ValueError.
[[noreturn]] inline void refuse(const std::string& cause) { throw std::invalid_argument(cause); }

inline void describe(std::initializer_list<Tensor*> tensors) {
  for (Tensor* tensor : tensors) tensor->describe();
}

inline void require_done(Status status) {
  if (status == ASP_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != ASP_DONE) refuse("the packed tensors are damaged: an index points outside them.");
}

inline Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.dtype) {
    case torch::kFloat32: return ASP_FLOAT32;
    case torch::kBFloat16: return ASP_BFLOAT16;
    case torch::kFloat16: return ASP_FLOAT16;
    default:
      refuse("asp's kernels take float32, bfloat16 or float16, got " + text(tensor.dtype) +
             ". Convert it back, or call asp.unpack(model).");
  }
}

inline Activation activation_of(const std::string& name) {
  static const char* const names[] = {"none", "relu", "gelu", "gelu_tanh", "silu"};
  for (int code = ASP_IDENTITY; code <= ASP_SILU; code++) {
    if (name == names[code]) return Activation(code);
  }
  refuse("unknown activation '" + name + "'. Choose one of none, relu, gelu, gelu_tanh, silu.");
}

// A bias or a scale, as the kernels read it.
inline const float* per_output(Tensor& vector, int64_t outputs, const char* name) {
  if (!vector) return nullptr;
  if (vector.dim != 1 || vector.numel != outputs) {
    refuse(std::string("expected a ") + name + " of shape " + text(Sizes{outputs}) + ", got " +
           text(vector.shape()) + ".");
  }
  vector.convert(torch::kFloat32);
  return vector.data<float>();
}

// A sparse weight's tensors, in the order of its format's row in torch_ops.cpp.
struct SparseWeight {
  const Format format;
  Tensor values, indices, counts, starts, ranges, shifts;

  SparseWeight(Format format, torch::Arguments& arguments) : format(format) {
    if (is_int8(format)) ranges = arguments.tensor();
    values = arguments.tensor();
    if (format != ASP_DENSE_INT8) indices = arguments.tensor();
    if (format == ASP_GENERAL) counts = arguments.tensor(), starts = arguments.tensor();
    if (is_int8(format)) shifts = arguments.tensor();
  }

  Packed checked(int64_t outputs, int64_t inputs) {
    describe({&values, &indices, &counts, &starts, &ranges, &shifts});
    const Dtype dtype = dtype_of(floats());
    if (lesser(outputs, inputs) <= 0 || greater(outputs, inputs) > kLargestSize ||
        !fits(outputs, inputs)) {
      refuse("the packed tensors are damaged, or belong to no weight of shape " +
             text({outputs, inputs}) + ".");
    }
    return {format,
            dtype,
            outputs,
            inputs,
            values.numel / kPanel,
            const_cast<void*>(values.data()),
            const_cast<void*>(indices.data()),
            const_cast<uint8_t*>(counts.data<uint8_t>()),
            const_cast<int64_t*>(starts.data<int64_t>()),
            ranges.data(),
            shifts.numel ? shifts.data<int8_t>() : nullptr};
  }

  bool overlaps(const Tensor& other) const {
    for (const Tensor* own : {&values, &indices, &counts, &starts, &ranges, &shifts}) {
      if (other.overlaps(*own)) return true;
    }
    return false;
  }

  // For filling them from `source`.
  Packed writable(int64_t outputs, int64_t inputs, const Tensor& source) {
    Packed packed = checked(outputs, inputs);
    const Tensor* const all[] = {&source, &values, &indices, &counts, &starts};
    for (int at = 1; at < 5 && *all[at]; at++) {
      for (int earlier = 0; earlier < at; earlier++) {
        if (all[at]->overlaps(*all[earlier])) refuse("the tensors to fill share memory.");
      }
    }
    packed.values = values.writable(), packed.indices = indices.writable();
    if (counts) {
      packed.counts = static_cast<uint8_t*>(counts.writable());
      packed.starts = static_cast<int64_t*>(starts.writable());
    }
    return packed;
  }

  void require_dtype_of(const Tensor& x) const {
    if (x.dtype != floats().dtype)
      refuse("expected a " + text(floats().dtype) + " input, got " + text(x.dtype) + ".");
  }

 private:
  const Tensor& floats() const { return ranges ? ranges : values; }

  bool fits(int64_t outputs, int64_t inputs) const {
    const int64_t panels = ceil_div(outputs, kPanel), blocks = panels * ceil_div(inputs, kBlock);
    if (format == ASP_GENERAL) {
      const int64_t lines = values.numel / kPanel, slabs = panels * ceil_div(inputs, kSlab);
      return values.is(values.dtype, {lines, kPanel}) &&
             indices.is(torch::kUInt8, {lines, kPanel}) &&
             counts.is(torch::kUInt8, {slabs, kPanel}) && starts.is(torch::kInt64, {slabs + 1});
    }
    if (format == ASP_TWO_FOUR) {
      return values.is(values.dtype, {blocks * kBlockLines, kPanel}) &&
             indices.is(torch::kInt32, {blocks, kPanel});
    }
    return ranges.is(ranges.dtype, {outputs}) &&
           values.is(torch::kInt8, {blocks * int8_lines(format), kPanel, 4}) &&
           (!indices ||
            indices.is(torch::kUInt8, {blocks * int8_index_lines(format), kPanel, 4})) &&
           shifts.is(torch::kInt8, {shifts.numel ? round_up(inputs, kBlock) : 0});
  }
};

// Makes `out`, unless the caller gave one. Without `strides` it is contiguous.
inline void* prepare(Tensor& out, torch::Scalar dtype, const Sizes& sizes, const int64_t* strides,
                     std::initializer_list<const Tensor*> inputs,
                     const SparseWeight* weight = nullptr) {
  if (!out) return (out = Tensor::empty(dtype, sizes, strides)).writable();
  out.describe();
  if (out.dtype != dtype || !out.has_shape(sizes) || !out.is_laid_out(strides)) {
    refuse("expected an `out` of " + text(dtype) + " " + text(sizes) +
           " in the result's memory format, got " + out.text() + ".");
  }
  const auto overlaps = [&](const Tensor* input) { return out.overlaps(*input); };
  if (std::any_of(inputs.begin(), inputs.end(), overlaps) || (weight && weight->overlaps(out)))
    refuse("`out` shares memory with an input.");
  return out.writable();
}

inline void require_residual(const Tensor& residual, torch::Scalar dtype, const Sizes& shape) {
  if (residual && (residual.dtype != dtype || !residual.has_shape(shape))) {
    refuse("expected a residual like the output, " + text(dtype) + " " + text(shape) + ", got " +
           residual.text() + ".");
  }
}

// Each pair is (down, across). Negative paddings and dilations give a convolution's transpose.
struct Steps {
  Sizes stride{1, 1}, padding{0, 0}, dilation{1, 1};

  // `weight` is [outputs, channels, height, width].
  Image over(const Tensor& x, const Sizes& weight) const {
    const auto are = [](const Sizes& sizes, size_t count, int64_t least) {
      const auto is_in_range = [&](int64_t size) { return least <= size && size <= kLargestSize; };
      return sizes.size() == count && std::all_of(sizes.begin(), sizes.end(), is_in_range);
    };
    if (!are(stride, 2, 1) || !are(padding, 2, -kLargestSize) || !are(dilation, 2, -kLargestSize)) {
      refuse("expected pairs, and a positive stride, got stride=" + text(stride) +
             ", padding=" + text(padding) + ", dilation=" + text(dilation) + ".");
    }
    int64_t out[2] = {};
    if (x.dim == 4 && are(weight, 4, 1) && x.sizes[1] == weight[1] &&
        weight[2] * weight[3] <= kLargestSize) {
      for (const int axis : {0, 1}) {
        const int64_t size = x.sizes[2 + axis],
                      room = size + 2 * padding[axis] - dilation[axis] * (weight[2 + axis] - 1);
        if (size > 0 && room > 0) out[axis] = ceil_div(room, stride[axis]);
      }
    }
    if (!out[0] || !out[1] || greater(out[0], out[1]) > kLargestSize) {
      refuse("an input of shape " + text(x.shape()) + " does not fit the weight " + text(weight) +
             " with padding " + text(padding) + " and dilation " + text(dilation) + ".");
    }
    return {x.sizes[1],   x.sizes[2],   x.sizes[3],  x.strides[0], x.strides[1],
            x.strides[2], x.strides[3], x.span,      out[0],       out[1],
            weight[2],    weight[3],    stride[0],   stride[1],    padding[0],
            padding[1],   dilation[0],  dilation[1], false};
  }
};

// A convolution's weight as a matrix holds each tap's channels in turn, padded to whole groups.
inline int64_t matrix_inputs(const Image& image) {
  return round_up(image.channels, 4) * image.kernel_height * image.kernel_width;
}

}  // namespace asp
