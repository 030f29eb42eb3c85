// Packs and checks the *general format*, which holds a weight with any sparsity pattern. It also
// unpacks both that format and the 2:4 format to a dense matrix. This code copies the values' bits
// and does no arithmetic on them, so it is compiled once for all instruction sets.
//
// A weight [outputs, inputs] is stored in *panels* of kPanel (16) rows. A *line* holds one stored
// value from each row of a panel. The 2:4 format cuts a panel's inputs into *blocks* of kBlock
// (32). The general format cuts them into *slabs* of kSlab (64), and has these arrays:
//
//     values   [line][16]           the non-zeros, padded with zeros
//     indices  [line][16]           each value's position within its slab
//     counts   [panel][slab][16]    the number of non-zeros in each row of a slab
//     starts   [panels * slabs + 1] each slab's first line, and then the total number of lines
#include <string.h>

#include "core/kernels.h"
#include "core/runtime.h"

namespace asp {
namespace {

// Calls `visit(panel, word)` in parallel for every panel. `word` is a dummy value of the unsigned
// type that has the size of the weight's dtype.
template <class Visit>
Status for_each_panel(const PackedWeight& packed, int64_t threads, const Visit& visit) {
  parallel_for(ceil_div(packed.outputs, kPanel), threads, [&](int64_t panel) {
    packed.dtype == ASP_FLOAT32 ? visit(panel, uint32_t{}) : visit(panel, uint16_t{});
  });
  return ASP_DONE;
}

// Ignores the sign bit, so that -0.0 counts as zero.
template <class Word>
bool is_nonzero(Word word) {
  return static_cast<Word>(word << 1) != 0;
}

// A copy of one slab of the dense matrix, with a bitmask of each row's non-zeros. Training packs a
// weight and its transpose on every step, so the loops are written for the compiler to vectorize.
template <class Word>
class DenseSlab {
 public:
  // Only the shape of `packed` is read.
  DenseSlab(const PackedWeight& packed, const Dense& dense, int64_t panel, int64_t slab)
      : is_transposed_(dense.column_stride != 1) {
    const int64_t rows = minimum(kPanel, packed.outputs - panel * kPanel),
                  inputs = minimum(kSlab, packed.inputs - slab * kSlab);
    const Word* const from = static_cast<const Word*>(dense.data) +
                             panel * kPanel * dense.row_stride + slab * kSlab * dense.column_stride;
    if (rows < kPanel || inputs < kSlab || (is_transposed_ && dense.row_stride != 1)) {
      memset(words_, 0, sizeof words_);
      for (int64_t row = 0; row < rows; row++) {
        for (int64_t input = 0; input < inputs; input++)
          at(row, input) = from[row * dense.row_stride + input * dense.column_stride];
      }
    } else if (is_transposed_) {
      for (int input = 0; input < kSlab; input++)
        memcpy(&at(0, input), from + input * dense.column_stride, kPanel * sizeof(Word));
    } else {
      for (int row = 0; row < kPanel; row++)
        memcpy(&at(row, 0), from + row * dense.row_stride, kSlab * sizeof(Word));
    }
    is_transposed_ ? mark_by_input() : mark_by_row();
  }

  Word& at(int row, int input) {
    return words_[is_transposed_ ? input * kPanel + row : row * kSlab + input];
  }

  uint64_t nonzeros[kPanel] = {};  // Bit i is set if the row's input i is not zero.

 private:
  void mark_by_row() {
    uint8_t flags[kPanel * kSlab];
    for (int i = 0; i < kPanel * kSlab; i++) flags[i] = is_nonzero(words_[i]);
    for (int i = 0; i < kPanel * kSlab; i += 8) {
      uint64_t eight;
      memcpy(&eight, flags + i, 8);
      // The product collects the eight flags in its top byte.
      nonzeros[i / kSlab] |= eight * 0x0102040810204080 >> 56 << i % kSlab;
    }
  }

  void mark_by_input() {
    constexpr int kBits = 8 * sizeof(Word);
    for (int first = 0; first < kSlab; first += kBits) {
      Word bits[kPanel] = {};
      for (int input = first + kBits - 1; input >= first; input--) {
        _Pragma("GCC unroll 1") for (int row = 0; row < kPanel; row++) bits[row] =
            2 * bits[row] + is_nonzero(words_[input * kPanel + row]);
      }
      for (int row = 0; row < kPanel; row++) nonzeros[row] |= uint64_t{bits[row]} << first;
    }
  }

  const bool is_transposed_;  // Whether `words_` is [input][row] instead of [row][input].
  Word words_[kPanel * kSlab];
};

// Fills the general format's `counts` and `starts`. A slab takes as many lines as its fullest row
// has non-zeros.
void count_general(const PackedWeight& packed, const Dense& dense) {
  const int64_t slabs = ceil_div(packed.inputs, kSlab);
  for_each_panel(packed, dense.threads, [&](int64_t panel, auto word) {
    for (int64_t slab = 0; slab < slabs; slab++) {
      int64_t slab_index = panel * slabs + slab, lines = 0;
      const DenseSlab<decltype(word)> source(packed, dense, panel, slab);
      for (int row = 0; row < kPanel; row++) {
        packed.counts[slab_index * kPanel + row] = __builtin_popcountll(source.nonzeros[row]);
        lines = maximum(lines, packed.counts[slab_index * kPanel + row]);
      }
      packed.starts[slab_index + 1] = lines;
    }
  });
  packed.starts[0] = 0;
  for (int64_t slab_index = 0; slab_index < ceil_div(packed.outputs, kPanel) * slabs; slab_index++)
    packed.starts[slab_index + 1] += packed.starts[slab_index];
}

}  // namespace

// Returns ASP_DAMAGED if `starts`, `counts` or `indices` would make a kernel read out of bounds.
Status check_general(const PackedWeight& packed, int64_t threads) {
  const int64_t slabs = ceil_div(packed.inputs, kSlab);
  bool is_damaged = packed.starts[0] != 0;
  parallel_for(ceil_div(packed.outputs, kPanel), threads, [&](int64_t panel) {
    bool is_valid = true;
    for (int64_t slab_index = panel * slabs; is_valid && slab_index < (panel + 1) * slabs;
         slab_index++) {
      const int64_t first = packed.starts[slab_index], end = packed.starts[slab_index + 1];
      uint8_t fullest = 0;
      for (int row = 0; row < kPanel; row++) {
        const uint8_t count = packed.counts[slab_index * kPanel + row];
        fullest = count > fullest ? count : fullest;
      }
      is_valid = lines_are_in_bounds(packed, first, end) && fullest <= end - first;
      for (int64_t line = first; is_valid && line < end; line++)
        is_valid =
            indices_are_in_bounds(static_cast<const uint8_t*>(packed.indices) + line * kPanel);
    }
    if (!is_valid) __atomic_store_n(&is_damaged, true, __ATOMIC_RELAXED);
  });
  return is_damaged ? ASP_DAMAGED : ASP_DONE;
}

// Fills the arrays of `packed` from a dense matrix. Returns ASP_DOES_NOT_FIT if the matrix needs
// more lines than `packed.lines`, the number that the caller allocated.
Status pack_general(const PackedWeight& packed, const Dense& dense) {
  count_general(packed, dense);
  const int64_t slabs = ceil_div(packed.inputs, kSlab);
  const int64_t lines = packed.starts[ceil_div(packed.outputs, kPanel) * slabs];
  if (lines > packed.lines) return ASP_DOES_NOT_FIT;
  advise_huge_pages(packed.values, lines * kPanel * (packed.dtype == ASP_FLOAT32 ? 4 : 2));
  return for_each_panel(packed, dense.threads, [&](int64_t panel, auto word) {
    using Word = decltype(word);
    for (int64_t slab = 0; slab < slabs; slab++) {
      const int64_t* const start = packed.starts + panel * slabs + slab;
      const int64_t entries = (start[1] - start[0]) * kPanel;
      Word* const values = static_cast<Word*>(packed.values) + start[0] * kPanel;
      uint8_t* const indices = static_cast<uint8_t*>(packed.indices) + start[0] * kPanel;
      DenseSlab<Word> source(packed, dense, panel, slab);
      for (int row = 0; row < kPanel; row++) {
        uint64_t left = source.nonzeros[row];
        // A row's spare lines get zeros. This loop has no branch that depends on the row's count.
        for (int64_t entry = row; entry < entries; entry += kPanel, left &= left - 1) {
          const int is_used = -(left != 0);
          const int index = __builtin_ctzll(left | uint64_t{1} << 63) & is_used;
          values[entry] = source.at(row, index) & is_used, indices[entry] = index;
        }
      }
    }
  });
}

// Writes the weight to the contiguous matrix `dense`. A *segment* here is a slab in the general
// format, and a block in the 2:4 format.
Status unpack(const PackedWeight& packed, void* dense, int64_t threads) {
  const bool is_general = packed.format == ASP_GENERAL;
  const int64_t segments = ceil_div(packed.inputs, is_general ? kSlab : kBlock);
  return for_each_panel(packed, threads, [&](int64_t panel, auto word) {
    using Word = decltype(word);
    Word* const matrix = static_cast<Word*>(dense) + panel * kPanel * packed.inputs;
    const int64_t rows = minimum(kPanel, packed.outputs - panel * kPanel);
    memset(matrix, 0, rows * packed.inputs * sizeof(Word));
    for (int64_t segment = 0, segment_index = panel * segments; segment < segments;
         segment++, segment_index++) {
      const int64_t first = is_general ? packed.starts[segment_index] : segment_index * kBlockLines;
      const int64_t lines = is_general ? packed.starts[segment_index + 1] - first : kBlockLines;
      for (int64_t line = 0; line < lines; line++) {
        for (int64_t row = 0; row < rows; row++) {
          const int64_t entry = (first + line) * kPanel + row;
          const Word value = static_cast<const Word*>(packed.values)[entry];
          // The 2:4 format has two lines for each group of four inputs. One uint32 holds a row's
          // 2-bit indices for all the lines of a block.
          const int64_t column =
              is_general ? segment * kSlab + static_cast<const uint8_t*>(packed.indices)[entry]
                         : segment * kBlock + line / 2 * 4 +
                               ((static_cast<const uint32_t*>(
                                     packed.indices)[segment_index * kPanel + row] >>
                                 (2 * line)) &
                                3);
          if (is_nonzero(value) && column < packed.inputs) {
            matrix[row * packed.inputs + column] = value;
          }
        }
      }
    }
  });
}

}  // namespace asp
