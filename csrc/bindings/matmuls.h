// The torch ops for linears and convolutions with a packed weight, and for such a weight's
// gradient. Each op checks its tensors, describes them in a struct such as `Matmul`, and passes
// that struct to asp's C API.
//
// A *packed* weight is a matrix [outputs, inputs] that is stored as a few tensors, in a float or a
// quantized *format*. A *token* is one row of a linear's x, or one output pixel of a convolution.
//
// A tensor's sizes and dtype are valid only after `read_metadata`. `tensor.convert(dtype, strides)`
// replaces the tensor with a copy unless it already has that dtype and those strides, which are
// contiguous by default. `prepare_output` allocates the result, or checks that the caller's `out`
// fits and overlaps no input. `weight.checked_for_reading` throws unless the weight's tensors fit
// the given shape, and describes them for the C API. `require_done` throws if the C API failed.
#pragma once

#include <array>

#include "bindings/operands.h"

namespace asp {

using torch::Arguments;

// The arguments of one call of an op. Each method takes the next arguments, in the order of the
// op's schema. The op's overload determines the weight's `format`, and whether a last argument
// `out` follows the others. If there is no such argument, `out()` returns an absent tensor.
struct Call : Arguments {
  Format format;
  bool has_out;
  WeightTensors weight() { return WeightTensors(format, *this); }
  Tensor out() { return has_out ? tensor() : Tensor(); }
  // Takes the stride, the padding and the dilation.
  ConvParameters conv_parameters() { return {integers(), integers(), integers()}; }
};

// A non-contiguous x with up to this many tokens is copied, because linears have a separate kernel
// for few tokens, which needs contiguous memory. A larger x is read in place if it is 2D and the
// weight has a float format.
constexpr int64_t kMaxCopiedTokens = 32;

// One linear's arguments, apart from x, and its result y.
struct Linear {
  WeightTensors weight;
  Tensor residual, bias;
  const int64_t outputs, inputs;
  const std::string activation;
  Tensor y;

  Linear(Call& call, bool has_residual)
      : weight(call.weight()),
        residual(has_residual ? call.tensor() : Tensor()),
        bias(call.optional_tensor()),
        outputs(call.integer()),
        inputs(call.integer()),
        activation(call.string()),
        y(call.out()) {}

  // Checks the arguments against x, allocates y, and returns the matmul for the C API.
  Matmul checked_matmul(Tensor& x) {
    read_metadata({&residual, &bias});
    Matmul matmul = {weight.checked_for_reading(outputs, inputs)};
    weight.require_dtype_of(x);
    if (!x.dim || x.sizes[x.dim - 1] != inputs) {
      throw_value_error("an input of shape " + to_string(x.shape()) + " does not fit the weight " +
                        to_string({outputs, inputs}) + ".");
    }
    matmul.tokens = x.numel / inputs, matmul.threads = torch::threads();
    matmul.activation = activation_of(activation);
    matmul.bias = per_output_floats(bias, outputs, "bias");
    const bool is_read_in_place =
        x.dim == 2 && matmul.tokens > kMaxCopiedTokens && !weight.is_quantized();
    if (!is_read_in_place) x.convert(x.dtype);
    Sizes shape = x.shape();
    shape.back() = outputs;
    require_residual(residual, x.dtype, shape);
    if (residual) residual.convert(x.dtype);
    matmul.y = prepare_output(y, x.dtype, shape, nullptr, {&x, &bias, &residual}, &weight);
    matmul.x = x.data(), matmul.residual = residual.data();
    return matmul;
  }
};

// Returns activation(x @ weight^T + bias + residual).
template <bool has_residual>
Tensor packed_linear(Call call) {
  Tensor x = call.tensor();
  Linear linear(call, has_residual);

  x.read_metadata();
  const Matmul matmul = linear.checked_matmul(x);
  if (x.is_contiguous()) {
    require_done(asp_linear(&matmul, 1));
  } else {
    // Only the convolution kernel takes strides. So run a 1x1 convolution over an image that is one
    // pixel high, with one pixel for each token. The fields are the channels, height and width,
    // then the batch, channel, row and column strides, then the number of elements that x spans.
    Image rows = {linear.inputs, 1, matmul.tokens, 0, x.strides[1], 0, x.strides[0], x.span};
    rows.out_width = matmul.tokens;
    rows.out_height = rows.kernel_height = rows.kernel_width = rows.stride_x = 1;
    require_done(asp_convolve(&matmul, &rows));
  }
  return std::move(linear.y);
}

// Runs several linears of one input, such as the query, key and value projections. `Index` is 0, 1
// and so on, with one value for each linear.
template <Format format, int... Index>
void packed_linears(Arguments arguments, torch::Value* results) {
  Call call = {arguments, format, false};
  Tensor x = call.tensor();
  Linear linears[] = {(void(Index), Linear(call, false))...};

  x.read_metadata();
  const Matmul matmuls[] = {linears[Index].checked_matmul(x)...};
  require_done(asp_linear(matmuls, sizeof...(Index)));
  ((results[Index] = linears[Index].y.release()), ...);
}

inline std::array<int64_t, 4> channels_last_strides(const Sizes& shape) {
  // Unsigned, so that an overflow is not undefined. torch then rejects the shape as too large.
  const uint64_t row = uint64_t(shape[3]) * shape[1];
  return {int64_t(row * shape[2]), 1, int64_t(row), shape[1]};
}

// Returns activation(scale * conv2d(x, weight) + bias + residual). The result is channels-last if
// `channels_last` is set, and contiguous otherwise.
//
// With `is_in_place`, the result overwrites the residual, and nothing is returned. That works
// because the kernel reads each element of the residual just before it writes that element of y.
template <bool is_in_place>
Tensor packed_convolution(Call call) {
  Tensor x = call.tensor();
  WeightTensors weight = call.weight();
  Tensor scale = call.optional_tensor(), bias = call.optional_tensor();
  Tensor residual = is_in_place ? Tensor() : call.optional_tensor();
  Tensor y = is_in_place ? call.tensor() : Tensor();
  const Sizes weight_shape = call.integers();
  const ConvParameters conv = call.conv_parameters();
  const bool channels_last = call.flag();
  const std::string activation = call.string();
  if (!is_in_place) y = call.out();

  read_metadata({&x, &scale, &bias, &residual});
  const bool needs_channels_last = weight.is_quantized();
  if (needs_channels_last && x.dim == 4 && x.sizes[1] > 1 && x.strides[1] != 1)
    x.convert(x.dtype, channels_last_strides(x.shape()).data());
  // `image` holds x's layout and the convolution's parameters. `planar_output` makes the kernel
  // write NCHW instead of channels-last.
  Image image = conv.image_for(x, weight_shape);
  image.planar_output = !channels_last && !needs_channels_last;
  const int64_t outputs = weight_shape[0];
  // `matrix_inputs` is the kernel's area times the channels, which are padded to a multiple of 4.
  Matmul matmul = {weight.checked_for_reading(outputs, matrix_inputs(image))};
  weight.require_dtype_of(x);
  const Sizes shape = {x.sizes[0], outputs, image.out_height, image.out_width};
  const auto nhwc_strides = channels_last_strides(shape);
  require_residual(residual, x.dtype, shape);
  if (residual) residual.convert(x.dtype, image.planar_output ? nullptr : nhwc_strides.data());
  matmul.scale = per_output_floats(scale, outputs, "scale");
  matmul.bias = per_output_floats(bias, outputs, "bias");
  matmul.activation = activation_of(activation);
  matmul.y = prepare_output(y, x.dtype, shape, channels_last ? nhwc_strides.data() : nullptr,
                            {&x, &scale, &bias, &residual}, &weight);
  // If the kernel writes channels-last but the caller wants NCHW, the result takes one more copy.
  Tensor nhwc_y;
  if (!image.planar_output && !y.has_strides(nhwc_strides.data())) {
    matmul.y = prepare_output(nhwc_y, x.dtype, shape, nhwc_strides.data(), {});
    if (is_in_place) nhwc_y.copy_from(y);
  }
  matmul.x = x.data(), matmul.residual = is_in_place ? matmul.y : residual.data();
  matmul.tokens = y.numel / outputs, matmul.threads = torch::threads();
  require_done(asp_convolve(&matmul, &image));
  if (nhwc_y) y.copy_from(nhwc_y);
  return is_in_place ? Tensor() : std::move(y);
}

// Returns the gradient of a convolution's weight in float32, given the gradient of its output and
// its input x. The result is a matrix with the shape of the mask `kept`, and is zero where that
// mask is false.
inline Tensor kept_entries(Call call) {
  Tensor grad = call.tensor(), x = call.tensor(), kept = call.tensor();
  const Sizes weight_shape = call.integers();
  const ConvParameters conv = call.conv_parameters();
  Tensor result = call.out();

  read_metadata({&grad, &x, &kept});
  KeptGradient job = {dtype_of(x)};
  // An `Image` holds a tensor's sizes and strides, and the parameters of a convolution over it.
  const Image& image = job.x_image = conv.image_for(x, weight_shape);
  // As a matrix, a kernel larger than 1x1 has its channels padded to a multiple of 4 at each
  // position. `matrix_inputs` counts the columns of that matrix.
  const bool is_pointwise = image.kernel_height * image.kernel_width == 1;
  job.outputs = weight_shape[0], job.inputs = is_pointwise ? image.channels : matrix_inputs(image);
  if (grad.dtype != x.dtype || !x.numel || kept.dtype != torch::kBool ||
      grad.shape() != Sizes{x.sizes[0], job.outputs, image.out_height, image.out_width} ||
      kept.shape() != Sizes{job.outputs, job.inputs}) {
    throw_value_error("a gradient of " + grad.to_string() + " does not fit the input " +
                      x.to_string() + " and the mask " + kept.to_string() + ".");
  }
  kept.convert(torch::kBool);  // Makes the mask contiguous.
  // The kernel reads `grad` as if it were the input of a 1x1 convolution.
  job.grad_image = ConvParameters().image_for(grad, {1, job.outputs, 1, 1});
  job.result = static_cast<float*>(
      prepare_output(result, torch::kFloat32, kept.shape(), nullptr, {&grad, &x, &kept}));
  job.x = x.data(), job.grad = grad.data(), job.kept = kept.data<uint8_t>();
  // A token is one output pixel.
  job.tokens = grad.numel / job.outputs, job.threads = torch::threads();
  require_done(asp_kept_gradient(&job));
  return result;
}

}  // namespace asp
