// The rows of core/formats.h as C++ data, and the terms that those rows are written in.
// The kernel column is not here: dot_kernels.cpp reads it, once for each instruction set.
#pragma once

#include <string_view>

#include "core/kernels.h"

namespace asp::formats {

// The C API packs and unpacks a float format, and the kernels in cpu/ multiply by it with any input
// layout. A quantized format is packed in Python and runs only on its own kernels, which need a
// contiguous matrix or a channels-last image.
enum Storage { kFloat, kQuantized };

// Flags for the optional ops. Every format also fuses a bias and an activation function.
enum Fusion {
  kNoFusions = 0,
  kAdd = 1,     // packed_linear_add: a linear plus a residual.
  kPair = 2,    // packed_linear_pair: two linears of one input.
  kTriple = 4,  // packed_linear_triple: three linears of one input.
  kAllFusions = kAdd | kPair | kTriple
};

// The pointer in `AspWeight` that a tensor becomes.
enum Field { kValues, kIndices, kCounts, kStarts, kScales, kGroupScales, kSmoothing, kFieldCount };

// kModelDtype is float32, bfloat16 or float16, and is also the dtype of the input and the output.
enum ElementType { kModelDtype, kFloat16, kInt8, kUInt8, kInt32, kInt64 };

// The sizes of a weight, from which the shapes of its tensors follow.
struct WeightSizes {
  int64_t outputs, inputs;
  int64_t lines;  // The number of elements in the `values` tensor, divided by kPanel.
};

struct Shape {
  int dims;
  int64_t sizes[3];
};
using ShapeRule = Shape (*)(const WeightSizes&);

// Each panel has `Lines` lines for every `Inputs` inputs, and a line has one element for each row.
// For example, lines_per<64, 1> also describes one scale for each row and each 64 inputs.
template <int Inputs, int Lines>
constexpr Shape lines_per(const WeightSizes& weight) {
  return {2, {ceil_div(weight.outputs, kPanel) * ceil_div(weight.inputs, Inputs) * Lines, kPanel}};
}

// Each panel has `Lines` lines for every block, and a line has four bytes for each row.
template <int Lines>
constexpr Shape byte_lines_per_block(const WeightSizes& weight) {
  return {3, {lines_per<kBlock, Lines>(weight).sizes[0], kPanel, 4}};
}

// The tensor has as many lines as `values` has.
constexpr Shape any_number_of_lines(const WeightSizes& weight) {
  return {2, {weight.lines, kPanel}};
}

// One element for each slab of each panel, and one more for the end of the last slab.
constexpr Shape slab_boundaries(const WeightSizes& weight) {
  return {1, {lines_per<kSlab, 1>(weight).sizes[0] + 1}};
}

constexpr Shape one_per_row(const WeightSizes& weight) { return {1, {weight.outputs}}; }

// One element for each input, padded to whole blocks.
constexpr Shape one_per_input(const WeightSizes& weight) {
  return {1, {round_up(weight.inputs, kBlock)}};
}

// One tensor of a format.
struct Operand {
  std::string_view name;
  Field field;
  ElementType dtype;
  ShapeRule shape;
  bool may_be_empty;  // If true, a tensor of shape [0] is accepted and becomes a null pointer.
};

constexpr Operand tensor(std::string_view name, Field field, ElementType dtype, ShapeRule shape) {
  return {name, field, dtype, shape, false};
}

constexpr Operand tensor_or_empty(std::string_view name, Field field, ElementType dtype,
                                  ShapeRule shape) {
  return {name, field, dtype, shape, true};
}

struct Operands {
  int count;
  Operand items[kFieldCount];
  constexpr const Operand* begin() const { return items; }
  constexpr const Operand* end() const { return items + count; }
};

template <class... Items>
constexpr Operands operands(Items... items) {
  return {sizeof...(items), {items...}};
}

struct Traits {
  const char* overload;
  Storage storage;
  int fusions;
  Operands operands;
  constexpr bool is_quantized() const { return storage == kQuantized; }
};

// Indexed by `AspFormat`.
#define ASP_TRAITS(value, overload, storage, fusions, operands, ...) \
  {overload, storage, fusions, operands},
inline constexpr Traits kTraits[] = {ASP_FORMATS(ASP_TRAITS)};
#undef ASP_TRAITS

// The rest of this file turns a mistake in a row into a compile error.

template <class Predicate>
constexpr int count_formats(Predicate holds) {
  int count = 0;
  for (const Traits& format : kTraits) count += holds(format);
  return count;
}

constexpr bool have_equal_names(const Operands& a, const Operands& b) {
  bool are_equal = a.count == b.count;
  for (int i = 0; are_equal && i < a.count; i++) are_equal = a.items[i].name == b.items[i].name;
  return are_equal;
}

constexpr bool has_unique_names(const Traits& format) {
  return count_formats([&](const Traits& other) {
           return have_equal_names(format.operands, other.operands);
         }) == 1;
}

constexpr bool starts_with_model_dtype(const Traits& format) {
  return format.operands.items[0].dtype == kModelDtype;
}

constexpr bool is_float(const Traits& format) { return !format.is_quantized(); }

static_assert(count_formats(has_unique_names) == ASP_FORMAT_COUNT,
              "two formats have the same operand names, so Inductor would confuse their ops");
static_assert(count_formats(starts_with_model_dtype) == ASP_FORMAT_COUNT,
              "the first operand of a format must have kModelDtype");
static_assert(count_formats(is_float) == 2,
              "the kernels in cpu/ know only two float formats, ASP_TWO_FOUR and ASP_GENERAL");

}  // namespace asp::formats
