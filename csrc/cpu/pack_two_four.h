// Packs a dense weight [outputs, inputs] that already has the 2:4 pattern. Of each *group* of four
// inputs in a row, it stores two values and their 2-bit indices:
//
//     one row's group  [ 0 a 0 b ]   ->   values a, b   indices 1, 3
//
// The result is stored in *panels* of kPanel (16) rows, which are cut into *blocks* of kBlock (32)
// inputs. A block has kBlockLines (16) *lines*, and a line holds one value from each row of the
// panel. One uint32 holds a row's indices for a block.
//
// Each of the kLanes lanes of a vector holds one row, so the choice of the two values needs no
// branches. The lanes of `Vec`, `Ints` and `Bits` are float, int32 and uint32. `Scalar` is the type
// of the weight's elements.
#pragma once

#include "core/runtime.h"
#include "cpu/tile_load.h"

namespace asp {
namespace {

// Packs block number `block` of the kLanes rows from `row` on. `inputs` has one vector for each of
// the block's 32 inputs. The result is non-zero in each lane whose row is *overfull*: it has more
// than two non-zeros in a group, and so does not fit the pattern.
template <class Scalar>
ASP_INLINE Ints pack_block(const Vec* inputs, const PackedWeight& packed, int64_t row,
                           int64_t block) {
  const int64_t block_index = row / kPanel * ceil_div(packed.inputs, kBlock) + block;
  Scalar* lines =
      static_cast<Scalar*>(packed.values) + block_index * kBlockLines * kPanel + row % kPanel;
  uint32_t* indices = static_cast<uint32_t*>(packed.indices) + block_index * kPanel + row % kPanel;
  Ints overfull = {}, index_bits = {};
  UNROLLED_FOR (int group = 0; group < kBlock / 4; group++) {
    const Vec* in = inputs + 4 * group;
    // Test the bits apart from the sign, because a float comparison may treat subnormals as zero. A
    // vector comparison gives -1 for true, so a sum below -2 means three or four non-zeros.
    const Ints has0 = ((Bits)in[0] << 1) != 0, has1 = ((Bits)in[1] << 1) != 0;
    const Ints has2 = ((Bits)in[2] << 1) != 0, has3 = ((Bits)in[3] << 1) != 0;
    overfull |= (has0 + has1 + has2 + has3) < -2;
    // Store the group's last two non-zeros. If it has fewer, zeros make up the two values.
    const Ints first_is_2 = has2 & has3, first_is_1 = has1 & (has2 | has3);
    store(lines + 2 * group * kPanel, first_is_2 ? in[2] : first_is_1 ? in[1] : in[0]);
    store(lines + (2 * group + 1) * kPanel, has3 ? in[3] : has2 ? in[2] : in[1]);
    const Ints first = (first_is_2 & 2) | (first_is_1 & 1), second = 1 - (has2 | has3) - has3;
    index_bits |= (Ints)((Bits)(first | second << 2) << (4 * group));
  }
  memcpy(indices, &index_bits, sizeof index_bits);
  return overfull;
}

// Fills the arrays of `packed` from `dense`. Returns ASP_DOES_NOT_FIT unless the matrix is 2:4.
template <class Scalar>
Status pack_two_four(const PackedWeight& packed, const Dense& dense) {
  const int64_t blocks = ceil_div(packed.inputs, kBlock), panels = ceil_div(packed.outputs, kPanel);
  // The number of elements from the matrix's first one to its last, inclusive.
  const int64_t span =
      (packed.outputs - 1) * dense.row_stride + (packed.inputs - 1) * dense.column_stride + 1;
  advise_huge_pages(packed.values, panels * blocks * kBlockLines * kPanel * sizeof(Scalar));
  bool failed = false;
  parallel_for(panels, dense.threads, [&](int64_t panel) {
    if (__atomic_load_n(&failed, __ATOMIC_RELAXED)) return;
    Ints overfull = {};
    for (int first_row = 0; first_row < kPanel; first_row += kLanes) {
      int64_t offsets[kLanes];
      for (int lane = 0; lane < kLanes; lane++) {
        const int64_t row = panel * kPanel + first_row + lane;
        offsets[lane] = row < packed.outputs ? row * dense.row_stride : kOutOfBounds;
      }
      for (int64_t block = 0; block < blocks; block++) {
        const int64_t count = minimum(kBlock, packed.inputs - block * kBlock);
        const int64_t skipped = block * kBlock * dense.column_stride;
        const Scalar* from = static_cast<const Scalar*>(dense.data) + skipped;
        Vec inputs[kBlock];
        for (int64_t padding = count; padding < kBlock; padding++) inputs[padding] = Vec{};
        // Both loaders put the row that starts at offsets[i] in lane i, or zeros for kOutOfBounds.
        if (dense.column_stride == 1) {
          load_rows(from, offsets, count, inputs);
        } else {
          load_planes(from, offsets, count, dense.column_stride, span - skipped, inputs);
        }
        overfull |= pack_block<Scalar>(inputs, packed, panel * kPanel + first_row, block);
      }
    }
    for (int lane = 0; lane < kLanes; lane++) {
      if (overfull[lane]) __atomic_store_n(&failed, true, __ATOMIC_RELAXED);
    }
  });
  return failed ? ASP_DOES_NOT_FIT : ASP_DONE;
}

}  // namespace
}  // namespace asp
