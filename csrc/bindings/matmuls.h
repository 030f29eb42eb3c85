// The ops that multiply by a packed weight.
#pragma once

#include <array>

#include "bindings/operands.h"

namespace asp {

using torch::Arguments;

// An op takes its arguments, and last `out` if it `has_out`.
struct Call : Arguments {
  Format format;
  bool has_out;
  SparseWeight weight() { return SparseWeight(format, *this); }
  Tensor out() { return has_out ? tensor() : Tensor(); }
  Steps steps() { return {integers(), integers(), integers()}; }
};

constexpr int64_t kMostCopiedTokens = 32;

// One linear's arguments after x.
struct Linear {
  SparseWeight weight;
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
        activation(call.text()),
        y(call.out()) {}

  Product of(Tensor& x) {
    describe({&residual, &bias});
    Product product = {weight.checked(outputs, inputs)};
    weight.require_dtype_of(x);
    if (!x.dim || x.sizes[x.dim - 1] != inputs) {
      refuse("an input of shape " + text(x.shape()) + " does not fit the weight " +
             text({outputs, inputs}) + ".");
    }
    product.tokens = x.numel / inputs, product.threads = torch::threads();
    product.activation = activation_of(activation);
    product.bias = per_output(bias, outputs, "bias");
    const bool is_read_in_place =
        x.dim == 2 && product.tokens > kMostCopiedTokens && !weight.is_quantized();
    if (!is_read_in_place) x.convert(x.dtype);
    Sizes shape = x.shape();
    shape.back() = outputs;
    require_residual(residual, x.dtype, shape);
    if (residual) residual.convert(x.dtype);
    product.y = prepare(y, x.dtype, shape, nullptr, {&x, &bias, &residual}, &weight);
    product.x = x.data(), product.residual = residual.data();
    return product;
  }
};

template <bool has_residual>
Tensor packed_linear(Call call) {
  Tensor x = call.tensor();
  Linear linear(call, has_residual);

  x.describe();
  const Product product = linear.of(x);
  if (x.is_laid_out()) {
    require_done(asp_linear(&product, 1));
  } else {  // a strided x is read in place, as an image of one row
    Image rows = {linear.inputs, 1, product.tokens, 0, x.strides[1], 0, x.strides[0], x.span};
    rows.out_width = product.tokens;
    rows.out_height = rows.kernel_height = rows.kernel_width = rows.step_across = 1;
    require_done(asp_convolve(&product, &rows));
  }
  return std::move(linear.y);
}

// Several int8 linears of one input, such as a query, a key and a value.
template <Format format, int... Index>
void packed_linears(Arguments arguments, torch::Value* results) {
  Call call = {arguments, format, false};
  Tensor x = call.tensor();
  Linear linears[] = {(void(Index), Linear(call, false))...};

  x.describe();
  const Product products[] = {linears[Index].of(x)...};
  require_done(asp_linear(products, sizeof...(Index)));
  ((results[Index] = linears[Index].y.release()), ...);
}

inline std::array<int64_t, 4> channels_last_strides(const Sizes& shape) {
  const uint64_t row = uint64_t(shape[3]) * shape[1];  // torch refuses one that overflowed
  return {int64_t(row * shape[2]), 1, int64_t(row), shape[1]};
}

inline Tensor packed_convolution(Call call) {
  Tensor x = call.tensor();
  SparseWeight weight = call.weight();
  Tensor scale = call.optional_tensor(), bias = call.optional_tensor();
  Tensor residual = call.optional_tensor();
  const Sizes weight_shape = call.integers();
  const Steps steps = call.steps();
  const bool channels_last = call.flag();
  const std::string activation = call.text();
  Tensor y = call.out();

  describe({&x, &scale, &bias, &residual});
  const bool needs_channels_last = weight.is_quantized();
  if (needs_channels_last && x.dim == 4 && x.sizes[1] > 1 && x.strides[1] != 1)
    x.convert(x.dtype, channels_last_strides(x.shape()).data());
  Image image = steps.over(x, weight_shape);
  image.planar_output = !channels_last && !needs_channels_last;
  const int64_t outputs = weight_shape[0];
  Product product = {weight.checked(outputs, matrix_inputs(image))};
  weight.require_dtype_of(x);
  const Sizes shape = {x.sizes[0], outputs, image.out_height, image.out_width};
  const auto interleaved = channels_last_strides(shape);
  require_residual(residual, x.dtype, shape);
  if (residual) residual.convert(x.dtype, image.planar_output ? nullptr : interleaved.data());
  product.scale = per_output(scale, outputs, "scale");
  product.bias = per_output(bias, outputs, "bias");
  product.activation = activation_of(activation);
  product.y = prepare(y, x.dtype, shape, channels_last ? interleaved.data() : nullptr,
                      {&x, &scale, &bias, &residual}, &weight);
  Tensor between;
  if (!image.planar_output && !y.is_laid_out(interleaved.data()))
    product.y = prepare(between, x.dtype, shape, interleaved.data(), {});
  product.x = x.data(), product.residual = residual.data();
  product.tokens = y.numel / outputs, product.threads = torch::threads();
  require_done(asp_convolve(&product, &image));
  if (between) y.fill(between);
  return y;
}

}  // namespace asp
