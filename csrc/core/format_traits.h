// core/formats.h has a table, the macro ASP_FORMATS, with one row for each packed weight format.
// This file defines the terms that those rows are written in, and turns the rows into C++ data,
// `kTraits`. The rows' kernels are left out: dot_kernels.cpp reads those, once for each instruction
// set.
//
// A weight is a matrix [outputs, inputs]. It is stored in *panels* of kPanel (16) rows, and a
// *line* holds one element for each row of a panel. A *block* is kBlock (32) consecutive inputs,
// and a *slab* is kSlab (64). `x` is the input tensor that the weight multiplies.
#pragma once

#include <string_view>

#include "core/kernels.h"

namespace asp::formats {

// A float format keeps the weight's dtype. The C API can pack and unpack it, and the kernels in
// cpu/ accept any layout of x for it. A quantized format is packed in Python. It runs only on the
// kernels in dot/, which use the CPU's dot-product instructions, and for which x must be a
// contiguous matrix or a channels-last image.
enum Storage { kFloat, kQuantized };

// Flags for the fused torch ops that a format may have. Apart from these, every format's matmul can
// add a bias and apply an activation function.
enum Fusion {
  kNoFusions = 0,
  kAdd = 1,     // packed_linear_add: a linear plus a residual.
  kPair = 2,    // packed_linear_pair: two linears of one input.
  kTriple = 4,  // packed_linear_triple: three linears of one input.
  kAllFusions = kAdd | kPair | kTriple
};

// The field of the C struct `AspWeight` that points to a tensor's data.
enum Field { kValues, kIndices, kCounts, kStarts, kScales, kGroupScales, kSmoothing, kFieldCount };

// kModelDtype is float32, bfloat16 or float16, and is also the dtype of the input and the output.
enum ElementType { kModelDtype, kInt8, kUInt8, kInt32, kInt64 };

// The sizes of a weight, from which the shapes of its tensors follow.
struct WeightSizes {
  int64_t outputs, inputs;
  int64_t lines;  // The number of elements in the `values` tensor, divided by kPanel.
};

// A tensor's shape. Only the first `dims` sizes are used.
struct Shape {
  int dims;
  int64_t sizes[3];
};
// Computes the shape that a tensor must have. The next functions are the rules that the table uses.
using ShapeRule = Shape (*)(const WeightSizes&);

// Each panel has `Lines` lines for every `Inputs` inputs. For example, lines_per<64, 1> is the
// shape of a tensor that has one element for each row and each 64 inputs.
template <int Inputs, int Lines>
constexpr Shape lines_per(const WeightSizes& weight) {
  return {2, {ceil_div(weight.outputs, kPanel) * ceil_div(weight.inputs, Inputs) * Lines, kPanel}};
}

// Each panel has `Lines` lines for every block, and a line has four bytes for each row.
template <int Lines>
constexpr Shape byte_lines_per_block(const WeightSizes& weight) {
  return {3, {lines_per<kBlock, Lines>(weight).sizes[0], kPanel, 4}};
}

// For a format whose size depends on the sparsity pattern. The tensor must have as many lines as
// the format's `values` tensor has.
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

// One tensor of a format. `name` is its argument name in the torch ops.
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

// All the tensors of a format, in the order in which the torch ops take them.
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

// One row of the table.
struct Traits {
  const char* overload;  // The format's torch op overload, as in `packed_linear.two_four`.
  Storage storage;
  int fusions;  // A combination of `Fusion` flags.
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

// Returns whether no other format has the same list of operand names. Each format is an overload of
// the same op, and Inductor finds an overload's `out` variant by its argument names.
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
