// Checks a torch op's tensors and converts them to the structs of the kernels' C API (core/asp.h).
// The kernels trust sizes and pointers, so any argument that could make them read or write out of
// bounds must throw here.
//
// A *packed* weight is a matrix [outputs, inputs] that is stored as a few tensors, its *operands*.
// `formats::kTraits` gives the dtype and the shape of each operand in each *format*. A `Tensor` may
// be *absent*, like None, and its sizes and dtype are valid only after `read_metadata`.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "bindings/torch_abi.h"
#include "core/format_traits.h"

namespace asp {

using torch::Sizes;
using torch::Tensor;
using torch::to_string;

constexpr int64_t kMaxSize = int64_t{1} << 30;  // Small enough to multiply two without overflow.

// torch turns std::invalid_argument into Python's ValueError.
[[noreturn]] inline void throw_value_error(const std::string& cause) {
  throw std::invalid_argument(cause);
}

inline void read_metadata(std::initializer_list<Tensor*> tensors) {
  for (Tensor* tensor : tensors) tensor->read_metadata();
}

// Turns a failure of the C API into an exception.
inline void require_done(Status status) {
  if (status == ASP_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status == ASP_UNSUPPORTED)
    throw_value_error("asp has no kernel for this weight format and dtype.");
  if (status != ASP_DONE)
    throw_value_error("the packed tensors are damaged: an index is out of bounds.");
}

inline Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.dtype) {
    case torch::kFloat32: return ASP_FLOAT32;
    case torch::kBFloat16: return ASP_BFLOAT16;
    case torch::kFloat16: return ASP_FLOAT16;
    default:
      throw_value_error(
          "asp's kernels take float32, bfloat16 or float16, got " + to_string(tensor.dtype) +
          ". Convert the model to one of those, or call asp.unpack(model) to get dense weights.");
  }
}

inline Activation activation_of(const std::string& name) {
  static const char* const names[] = {"none", "relu", "gelu", "gelu_tanh", "silu"};
  for (int code = ASP_IDENTITY; code <= ASP_SILU; code++) {
    if (name == names[code]) return Activation(code);
  }
  throw_value_error("unknown activation '" + name +
                    "'. Choose one of none, relu, gelu, gelu_tanh, silu.");
}

// Checks an optional bias or scale, converts it to float32, and returns its data or null.
inline const float* per_output_floats(Tensor& vector, int64_t outputs, const char* name) {
  if (!vector) return nullptr;
  if (vector.dim != 1 || vector.numel != outputs) {
    throw_value_error(std::string("expected a ") + name + " of shape " + to_string(Sizes{outputs}) +
                      ", got " + to_string(vector.shape()) + ".");
  }
  vector.convert(torch::kFloat32);
  return vector.data<float>();
}

// The tensors of one packed weight. They are indexed by `formats::Field`, which names the field of
// the C struct `PackedWeight` that each tensor fills.
class WeightTensors {
 public:
  // Takes the tensors from the op's arguments.
  WeightTensors(Format format, torch::Arguments& arguments) : format_(format) {
    for (const formats::Operand& operand : operands()) tensors_[operand.field] = arguments.tensor();
  }

  bool is_quantized() const { return formats::kTraits[format_].is_quantized(); }

  // Returns the dtype that the input x and the output y must have, which is that of the format's
  // first tensor. It is valid only after `checked_for_reading` or `checked_for_writing`.
  torch::ScalarType dtype() const { return first_tensor().dtype; }

  // Returns the weight for the C API. Throws unless the tensors fit an [outputs, inputs] matrix.
  PackedWeight checked_for_reading(int64_t outputs, int64_t inputs) {
    for (Tensor& tensor : tensors_) tensor.read_metadata();
    dtype_of(first_tensor());  // Throws if the kernels do not support the dtype.
    const formats::WeightSizes sizes = {outputs, inputs, lines()};
    const auto is_valid = [&](const formats::Operand& operand) { return matches(operand, sizes); };
    if (minimum(outputs, inputs) <= 0 || maximum(outputs, inputs) > kMaxSize ||
        !std::all_of(operands().begin(), operands().end(), is_valid)) {
      throw_value_error("the packed tensors are damaged, or belong to no weight of shape " +
                        to_string({outputs, inputs}) + ".");
    }
    return pointers(outputs, inputs);
  }

  // Like `checked_for_reading`, for tensors that a kernel is about to fill from `source`.
  PackedWeight checked_for_writing(int64_t outputs, int64_t inputs, const Tensor& source) {
    checked_for_reading(outputs, inputs);
    for (const formats::Operand& operand : operands()) {
      const Tensor& tensor = tensors_[operand.field];
      const auto overlaps_it = [&](const Tensor& other) { return tensor.overlaps(other); };
      if (tensor.overlaps(source) || std::any_of(tensors_, tensors_ + operand.field, overlaps_it))
        throw_value_error(
            "the packed tensors to fill share memory with each other or with the matrix.");
    }
    // Asking for write access makes torch copy a copy-on-write tensor, which changes its address.
    for (const formats::Operand& operand : operands()) tensors_[operand.field].writable();
    return pointers(outputs, inputs);
  }

  bool overlaps(const Tensor& other) const {
    const auto overlaps_it = [&](const Tensor& tensor) { return other.overlaps(tensor); };
    return std::any_of(tensors_, tensors_ + formats::kFieldCount, overlaps_it);
  }

  void require_dtype_of(const Tensor& x) const {
    if (x.dtype != dtype())
      throw_value_error("expected a " + to_string(dtype()) + " input, got " + to_string(x.dtype) +
                        ".");
  }

 private:
  const formats::Operands& operands() const { return formats::kTraits[format_].operands; }

  const Tensor& first_tensor() const { return tensors_[operands().items[0].field]; }

  // Returns the number of *lines* in the operand that holds the weight's values. A line holds one
  // value for each of kPanel (16) rows.
  int64_t lines() const { return tensors_[formats::kValues].numel / kPanel; }

  torch::ScalarType torch_dtype(formats::ElementType type) const {
    switch (type) {
      case formats::kModelDtype: break;  // The operand has the dtype of x and y.
      case formats::kInt8: return torch::kInt8;
      case formats::kUInt8: return torch::kUInt8;
      case formats::kInt32: return torch::kInt32;
      case formats::kInt64: return torch::kInt64;
    }
    return dtype();
  }

  // Returns whether an operand's tensor is contiguous, and has the dtype and the shape that the
  // format requires.
  bool matches(const formats::Operand& operand, const formats::WeightSizes& sizes) const {
    const Tensor& tensor = tensors_[operand.field];
    const bool is_omitted = operand.may_be_empty && !tensor.numel;
    const formats::Shape shape = is_omitted ? formats::Shape{1, {0}} : operand.shape(sizes);
    return tensor.is(torch_dtype(operand.dtype), shape.sizes, shape.dims);
  }

  // Returns null if the format does not have the field, or if its tensor is empty.
  template <class Element = void>
  Element* pointer(formats::Field field) const {
    return tensors_[field].numel ? const_cast<Element*>(tensors_[field].data<Element>()) : nullptr;
  }

  // Returns the C struct that points to the tensors' data, without any checks of their shapes.
  // `PackedWeight` in core/asp.h explains each field.
  PackedWeight pointers(int64_t outputs, int64_t inputs) const {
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
            pointer<int8_t>(formats::kGroupScales),
            pointer<int8_t>(formats::kSmoothing)};
  }

  const Format format_;
  Tensor tensors_[formats::kFieldCount];  // The fields that the format lacks are absent tensors.
};

// Returns the address to which an op writes its result. If `out` is absent, it is allocated.
// Otherwise `out` must have this dtype, these sizes and these strides, and must overlap neither
// `inputs` nor `weight`. Null strides mean contiguous.
inline void* prepare_output(Tensor& out, torch::ScalarType dtype, const Sizes& sizes,
                            const int64_t* strides, std::initializer_list<const Tensor*> inputs,
                            const WeightTensors* weight = nullptr) {
  if (!out) return (out = Tensor::empty(dtype, sizes, strides)).writable();
  out.read_metadata();
  if (out.dtype != dtype || !out.has_shape(sizes) || !out.has_strides(strides)) {
    throw_value_error("expected an `out` of " + to_string(dtype) + " " + to_string(sizes) +
                      " in the result's memory format, got " + out.to_string() + ".");
  }
  const auto overlaps = [&](const Tensor* input) { return out.overlaps(*input); };
  if (std::any_of(inputs.begin(), inputs.end(), overlaps) || (weight && weight->overlaps(out)))
    throw_value_error("`out` shares memory with an input.");
  return out.writable();
}

inline void require_residual(const Tensor& residual, torch::ScalarType dtype, const Sizes& shape) {
  if (residual && (residual.dtype != dtype || !residual.has_shape(shape))) {
    throw_value_error("expected a residual with the output's dtype and shape, " + to_string(dtype) +
                      " " + to_string(shape) + ", got " + residual.to_string() + ".");
  }
}

// The parameters of conv2d, each as (height, width). The padding and the dilation may be negative,
// which the backward pass uses to express a transposed convolution.
struct ConvParameters {
  Sizes stride{1, 1}, padding{0, 0}, dilation{1, 1};

  // Returns an `Image`, the C struct that holds x's layout and the convolution's parameters, for a
  // weight of shape [outputs, channels, height, width]. Throws if x, the weight and the parameters
  // do not fit together.
  Image image_for(const Tensor& x, const Sizes& weight) const {
    const auto are_in_range = [](const Sizes& sizes, size_t count, int64_t min_size) {
      const auto is_in_range = [&](int64_t size) { return min_size <= size && size <= kMaxSize; };
      return sizes.size() == count && std::all_of(sizes.begin(), sizes.end(), is_in_range);
    };
    if (!are_in_range(stride, 2, 1) || !are_in_range(padding, 2, -kMaxSize) ||
        !are_in_range(dilation, 2, -kMaxSize)) {
      throw_value_error(
          "stride, padding and dilation must be pairs, and the stride positive. Got stride=" +
          to_string(stride) + ", padding=" + to_string(padding) +
          ", dilation=" + to_string(dilation) + ".");
    }
    int64_t out[2] = {};
    if (x.dim == 4 && are_in_range(weight, 4, 1) && x.sizes[1] == weight[1] &&
        weight[2] * weight[3] <= kMaxSize) {
      for (const int axis : {0, 1}) {
        const int64_t size = x.sizes[2 + axis], positions = size + 2 * padding[axis] -
                                                            dilation[axis] * (weight[2 + axis] - 1);
        if (size > 0 && positions > 0) out[axis] = ceil_div(positions, stride[axis]);
      }
    }
    if (!out[0] || !out[1] || maximum(out[0], out[1]) > kMaxSize) {
      throw_value_error("an input of shape " + to_string(x.shape()) + " does not fit the weight " +
                        to_string(weight) + " with padding " + to_string(padding) +
                        " and dilation " + to_string(dilation) + ".");
    }
    // `x.span` is the number of elements in memory from x's first one to its last. The last field,
    // `planar_output`, is false, so the output is channels-last by default.
    return {x.sizes[1],   x.sizes[2],   x.sizes[3],  x.strides[0], x.strides[1],
            x.strides[2], x.strides[3], x.span,      out[0],       out[1],
            weight[2],    weight[3],    stride[0],   stride[1],    padding[0],
            padding[1],   dilation[0],  dilation[1], false};
  }
};

// Returns the number of inputs of a convolution's weight as a matrix. A row holds the channels of
// each kernel position in turn, each time padded to a multiple of 4.
inline int64_t matrix_inputs(const Image& image) {
  return round_up(image.channels, 4) * image.kernel_height * image.kernel_width;
}

}  // namespace asp
