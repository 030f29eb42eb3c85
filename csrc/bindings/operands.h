// From an op's tensors to the C API's structs. Whatever would lead a kernel astray throws here.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "bindings/torch_abi.h"
#include "core/format_traits.h"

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
  if (status == ASP_UNSUPPORTED) refuse("asp has no kernel for this weight format and dtype.");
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

class SparseWeight {
 public:
  SparseWeight(Format format, torch::Arguments& arguments) : format_(format) {
    for (const formats::Operand& operand : operands()) tensors_[operand.field] = arguments.tensor();
  }

  bool is_quantized() const { return formats::kTraits[format_].is_quantized(); }

  torch::Scalar dtype() const { return first_tensor().dtype; }

  Packed checked(int64_t outputs, int64_t inputs) {
    for (Tensor& tensor : tensors_) tensor.describe();
    dtype_of(first_tensor());
    const formats::WeightSizes sizes = {outputs, inputs, lines()};
    const auto is_valid = [&](const formats::Operand& operand) { return matches(operand, sizes); };
    if (lesser(outputs, inputs) <= 0 || greater(outputs, inputs) > kLargestSize ||
        !std::all_of(operands().begin(), operands().end(), is_valid)) {
      refuse("the packed tensors are damaged, or belong to no weight of shape " +
             text({outputs, inputs}) + ".");
    }
    return pointers(outputs, inputs);
  }

  Packed writable(int64_t outputs, int64_t inputs, const Tensor& source) {
    checked(outputs, inputs);
    for (const formats::Operand& operand : operands()) {
      const Tensor& tensor = tensors_[operand.field];
      const auto overlaps_it = [&](const Tensor& other) { return tensor.overlaps(other); };
      if (tensor.overlaps(source) || std::any_of(tensors_, tensors_ + operand.field, overlaps_it))
        refuse("the packed tensors to fill share memory with each other or with the matrix.");
    }
    for (const formats::Operand& operand : operands()) tensors_[operand.field].writable();
    return pointers(outputs, inputs);
  }

  bool overlaps(const Tensor& other) const {
    const auto overlaps_it = [&](const Tensor& tensor) { return other.overlaps(tensor); };
    return std::any_of(tensors_, tensors_ + formats::kFieldCount, overlaps_it);
  }

  void require_dtype_of(const Tensor& x) const {
    if (x.dtype != dtype())
      refuse("expected a " + text(dtype()) + " input, got " + text(x.dtype) + ".");
  }

 private:
  const formats::Operands& operands() const { return formats::kTraits[format_].operands; }

  const Tensor& first_tensor() const { return tensors_[operands().items[0].field]; }

  int64_t lines() const { return tensors_[formats::kValues].numel / kPanel; }

  torch::Scalar torch_dtype(formats::ElementType type) const {
    switch (type) {
      case formats::kModelDtype: break;
      case formats::kFloat16: return torch::kFloat16;
      case formats::kInt8: return torch::kInt8;
      case formats::kUInt8: return torch::kUInt8;
      case formats::kInt32: return torch::kInt32;
      case formats::kInt64: return torch::kInt64;
    }
    return dtype();
  }

  bool matches(const formats::Operand& operand, const formats::WeightSizes& sizes) const {
    const Tensor& tensor = tensors_[operand.field];
    const bool is_omitted = operand.may_be_empty && !tensor.numel;
    const formats::Shape shape = is_omitted ? formats::Shape{1, {0}} : operand.shape(sizes);
    return tensor.is(torch_dtype(operand.dtype), shape.sizes, shape.dims);
  }

  template <class Element = void>
  Element* pointer(formats::Field field) const {
    return tensors_[field].numel ? const_cast<Element*>(tensors_[field].data<Element>()) : nullptr;
  }

  Packed pointers(int64_t outputs, int64_t inputs) const {
    return {format_,
            dtype_of(first_tensor()),
            outputs,
            inputs,
            lines(),
            pointer(formats::kValues),
            pointer(formats::kIndices),
            pointer<uint8_t>(formats::kCounts),
            pointer<int64_t>(formats::kStarts),
            pointer(formats::kScales),
            pointer(formats::kGroupScales),
            pointer<int8_t>(formats::kSmoothing)};
  }

  const Format format_;
  Tensor tensors_[formats::kFieldCount];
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
