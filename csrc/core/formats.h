/* The packed weight formats: their memory layouts, and a table with one row for each.
 *
 * A weight is a matrix [outputs, inputs]. A *panel* is 16 consecutive rows, and a *block* is 32
 * consecutive inputs. A *line* holds the next stored value of each row of a panel, so that a kernel
 * loads it as one vector:
 *
 *              row 0  row 1  ...  row 15
 *     line 0 [  v      v           v    ]     each row's first stored value
 *     line 1 [  v      v           v    ]     each row's second stored value, and so on
 *
 * A *group* is the M inputs of which an N:M pattern keeps N. A value's *index* is its position
 * within its group. Padding is zeros, and the layouts are the same for every instruction set.
 *
 * The two float formats, 2:4 and general, store the values in the weight's dtype. The general
 * format holds any sparsity pattern. It cuts each panel's inputs into *slabs* of 64. A slab has as
 * many lines as the largest number of non-zeros in one of its rows.
 *
 * 2:4      values   [panel][block][16 lines][16]    two lines for each group
 *          indices  [panel][block][16] uint32       bits 2j and 2j+1 are the index for line j
 *
 * general  values   [line][16]
 *          indices  [line][16] uint8                each value's position within its slab
 *          counts   [panel][slab][16] uint8         how many of the slab's lines each row uses
 *          starts   [panels * slabs + 1] int64      each slab's first line, and then the total
 *
 * The int8 formats store values from -127 to 127. Their lines hold four values of each row, because
 * a dot-product instruction sums four bytes into each 32-bit lane. They also have one scale for
 * each row, and optionally one *smoothing* exponent for each input. The kernel divides an
 * activation by 2^smoothing to shrink outliers, and the stored weight is larger by the same factor:
 *
 *     weight[row][input] = value / 127 * scales[row] / 2^smoothing[input]
 *
 * 2:4 int8    values   [panel][block][4 lines][16][4] int8    one line for each two groups
 *             indices  [panel][block][16][4] uint8            bits 2j and 2j+1 are for line j
 *
 * 8:16 int8   values   [panel][block][4 lines][16][4] int8    two lines for each group
 *             indices  [panel][block][2 groups][16][4] uint8  the low nibble is for the first line
 *
 * 4:16 int8   values   [panel][block][2 lines][16][4] int8    one line for each group
 *             indices  [panel][block][16][4] uint8            the low nibble is for the first line
 *
 * dense int8  values   [panel][block][8 lines][16][4] int8
 *
 * The int4 formats store a 4-bit *code* for each value, which selects one of the 16 *levels* in
 * kInt4Levels, from -16 to 16. A stored line holds two of the lines above, the first in its low
 * nibbles. Every 16 stored values of a row share a *group scale* from -127 to 127:
 *
 *     weight[row][input] = level * group_scale / (16 * 127) * scales[row] / 2^smoothing[input]
 *
 * 2:4 int4    values        [panel][block][2 lines][16][4] uint8
 *             indices       as for 2:4 int8
 *             group_scales  [panel][block][16] int8
 *
 * dense int4  values        [panel][block][4 lines][16][4] uint8
 *             group_scales  [panel][block][2 groups][16] int8
 */
#pragma once

/* The table. The enum `AspFormat`, the torch ops, their operand checks and the dispatch to a kernel
 * are all generated from it. A row has these columns:
 *
 *   1. The value of `AspFormat`. Add new rows at the end, so that the old values stay the same.
 *   2. The format's torch op overload, as in `packed_linear.two_four`. asp/formats/table.py must
 *      use the same name.
 *   3. Whether it is a float or a quantized format.
 *   4. Whether it has the fused ops: a linear plus a residual, a convolution that overwrites its
 *      residual, and two or three linears of one x.
 *   5. Its tensors, in the order in which the ops take them. Each has its argument name, its field
 *      of `AspWeight`, its dtype and its shape. The first tensor has the model's dtype.
 *      A `tensor_or_empty` is optional: an empty tensor stands for its absence.
 *      The shape `lines_per<I, L>` means L lines for every I inputs of a panel, where kBlock is 32
 *      and kSlab is 64. `byte_lines_per_block<L>` means L lines of [16][4] bytes for each block.
 *      core/format_traits.h defines these and the other shapes.
 *      The int8 rows call their values `codes` and their smoothing exponents `shifts`, and most
 *      call their scales `ranges`. Never rename these: a saved `torch.export` program holds them.
 *      No two rows may have the same list of names, because Inductor finds an op's `out` variant
 *      by its argument names.
 *   6. A function that returns the format's kernels for the CPU's int8 or bfloat16 dot-product
 *      instructions, such as VNNI. It is in a header in dot/, which dot_kernels.cpp includes.
 *      `int8_kernels<N, M>` is for an N:M pattern, so <1, 1> is dense.
 */
/* clang-format off */
#define ASP_FORMATS(FORMAT)                                                           \
  FORMAT(ASP_TWO_FOUR, "two_four", kFloat, kNoFusions,                                \
         operands(tensor("values", kValues, kModelDtype, lines_per<kBlock, 16>),      \
                  tensor("indices", kIndices, kInt32, lines_per<kBlock, 1>)),         \
         two_four_bfloat16_kernels)                                                   \
                                                                                      \
  FORMAT(ASP_GENERAL, "general", kFloat, kNoFusions,                                  \
         operands(tensor("values", kValues, kModelDtype, any_number_of_lines),        \
                  tensor("indices", kIndices, kUInt8, any_number_of_lines),           \
                  tensor("counts", kCounts, kUInt8, lines_per<kSlab, 1>),             \
                  tensor("starts", kStarts, kInt64, slab_boundaries)),                \
         no_dot_kernels)                                                              \
                                                                                      \
  FORMAT(ASP_TWO_FOUR_INT8, "two_four_int8", kQuantized, kAllFusions,                 \
         operands(tensor("ranges", kScales, kModelDtype, one_per_row),                \
                  tensor("codes", kValues, kInt8, byte_lines_per_block<4>),           \
                  tensor("indices_2bit", kIndices, kUInt8, byte_lines_per_block<1>),  \
                  tensor_or_empty("shifts", kSmoothing, kInt8, one_per_input)),       \
         int8_kernels<2, 4>)                                                          \
                                                                                      \
  FORMAT(ASP_EIGHT_SIXTEEN_INT8, "eight_sixteen_int8", kQuantized, kAllFusions,       \
         operands(tensor("ranges", kScales, kModelDtype, one_per_row),                \
                  tensor("codes", kValues, kInt8, byte_lines_per_block<4>),           \
                  tensor("indices_4bit", kIndices, kUInt8, byte_lines_per_block<2>),  \
                  tensor_or_empty("shifts", kSmoothing, kInt8, one_per_input)),       \
         int8_kernels<8, 16>)                                                         \
                                                                                      \
  FORMAT(ASP_DENSE_INT8, "dense_int8", kQuantized, kAllFusions,                       \
         operands(tensor("ranges", kScales, kModelDtype, one_per_row),                \
                  tensor("codes", kValues, kInt8, byte_lines_per_block<8>),           \
                  tensor_or_empty("shifts", kSmoothing, kInt8, one_per_input)),       \
         int8_kernels<1, 1>)                                                          \
                                                                                      \
  FORMAT(ASP_FOUR_SIXTEEN_INT8, "four_sixteen_int8", kQuantized, kAllFusions,         \
         operands(tensor("scales", kScales, kModelDtype, one_per_row),                \
                  tensor("codes", kValues, kInt8, byte_lines_per_block<2>),           \
                  tensor("indices_4bit", kIndices, kUInt8, byte_lines_per_block<1>),  \
                  tensor_or_empty("shifts", kSmoothing, kInt8, one_per_input)),       \
         int8_kernels<4, 16>)                                                         \
                                                                                      \
  FORMAT(ASP_TWO_FOUR_INT4, "two_four_int4", kQuantized, kAllFusions,                 \
         operands(tensor("scales", kScales, kModelDtype, one_per_row),                \
                  tensor("codes_4bit", kValues, kUInt8, byte_lines_per_block<2>),     \
                  tensor("indices_2bit", kIndices, kUInt8, byte_lines_per_block<1>),  \
                  tensor("group_scales", kGroupScales, kInt8, lines_per<kBlock, 1>),  \
                  tensor_or_empty("shifts", kSmoothing, kInt8, one_per_input)),       \
         int4_kernels<2, 4>)                                                          \
                                                                                      \
  FORMAT(ASP_DENSE_INT4, "dense_int4", kQuantized, kAllFusions,                       \
         operands(tensor("scales", kScales, kModelDtype, one_per_row),                \
                  tensor("codes_4bit", kValues, kUInt8, byte_lines_per_block<4>),     \
                  tensor("group_scales", kGroupScales, kInt8, lines_per<kBlock, 2>),  \
                  tensor_or_empty("shifts", kSmoothing, kInt8, one_per_input)),       \
         int4_kernels<1, 1>)
/* clang-format on */
