// Finds the 2:4 masks that keep the highest total *score*, where a score is a weight's importance,
// such as its magnitude. The masks equal those of the PyTorch code in asp/masks, which runs for
// tensors that are not on the CPU. `kept` is a mask with one byte for each entry.
//
// A 2D mask keeps two entries in each row and each column of every 4x4 *tile*. Each row chooses one
// of six pairs of columns, and there are 90 valid combinations:
//
//     upper rows  [ x . x . ]    kept entries in each column: 1 1 2 0
//                 [ . x x . ]
//     lower rows  [ x . . x ]    must then have the *column counts* 1 1 0 2
//                 [ . x . x ]
//
// The search first finds the best choice of the lower rows for each set of column counts. That
// leaves only the 36 choices of the upper rows to compare. Each lane of a vector holds a different
// tile.
#pragma once

#include "core/kernels.h"
#include "core/runtime.h"
#include "core/simd.h"

namespace asp {
namespace {

// kLanes counts the 32-bit lanes of a SIMD vector, and the lanes here are 64 bits wide.
constexpr int kTilesPerVector = kLanes / 2;
typedef double Doubles __attribute__((vector_size(kTilesPerVector * 8)));
typedef int64_t Totals __attribute__((vector_size(kTilesPerVector * 8)));

// The pairs of columns that a row can keep.
constexpr int kPairs[6][2] = {{2, 3}, {1, 3}, {1, 2}, {0, 3}, {0, 2}, {0, 1}};
// Each pair as a base-3 number with one digit for each column, so that adding pairs counts the kept
// entries of each column.
constexpr int kColumnCounts[6] = {9 + 27, 3 + 27, 3 + 9, 1 + 27, 1 + 9, 1 + 3};
constexpr int kAllColumnsFull = 80;  // 2222 in base 3.
// A *total* is an integer whose high bits are a sum of scores in fixed point. Its low bits are four
// fields of kChoiceBits bits, which hold each row's index in kPairs. The largest total therefore
// also says which pairs won. Those low bits break ties too, in the same way on every device.
constexpr int kChoiceBits = 3;

// Returns each tile's best total, for its 16 scores in row-major order. Row r's index in kPairs is
// `total >> (3 - r) * kChoiceBits & 7`.
ASP_INLINE Totals best_choices(const Doubles (&scores)[16]) {
  // Scale each tile by a power of two, so that its largest score has 42 bits, and round upwards.
  Doubles largest = Doubles{} + 0x1p-900;
  UNROLLED_FOR (int i = 0; i < 16; i++) largest = scores[i] > largest ? scores[i] : largest;
  const Doubles scale = 0x1p41 / (Doubles)((Totals)largest & 0x7ff0000000000000);
  Totals fixed_point[16], rows[4][6];
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    const Doubles scaled = scores[i] * scale, nearest = scaled + 0x1p52;
    const Totals ceiling = ((Totals)nearest & 0xfffffffffffff) - (nearest - 0x1p52 < scaled);
    fixed_point[i] = ceiling << (4 * kChoiceBits);
  }
  UNROLLED_FOR (int i = 0; i < 24; i++) {
    const int row = i / 6, pair = i % 6;
    rows[row][pair] = fixed_point[4 * row + kPairs[pair][0]] +
                      fixed_point[4 * row + kPairs[pair][1]] + (pair << (3 - row) * kChoiceBits);
  }
  Totals lower[kAllColumnsFull + 1], best = {};  // `lower` is indexed by column counts.
  UNROLLED_FOR (int a = 0; a < 6; a++) {
    UNROLLED_FOR (int b = 0; b < 6; b++) lower[kColumnCounts[a] + kColumnCounts[b]] = Totals{};
  }
  UNROLLED_FOR (int a = 0; a < 6; a++) {
    UNROLLED_FOR (int b = 0; b < 6; b++) {
      Totals &kept = lower[kColumnCounts[a] + kColumnCounts[b]], total = rows[2][a] + rows[3][b];
      kept = total > kept ? total : kept;
    }
  }
  UNROLLED_FOR (int a = 0; a < 6; a++) {
    UNROLLED_FOR (int b = 0; b < 6; b++) {
      const Totals total =
          rows[0][a] + rows[1][b] + lower[kAllColumnsFull - kColumnCounts[a] - kColumnCounts[b]];
      best = total > best ? total : best;
    }
  }
  return best;
}

// Finds the best 2D mask. `scores` and `kept` are contiguous, and `rows` and `columns` are
// multiples of 4.
void best_mask(const float* scores, uint8_t* kept, int64_t rows, int64_t columns, int64_t threads) {
  // The mask of one row, for each pair in kPairs.
  static constexpr uint8_t kKept[6][4] = {{0, 0, 1, 1}, {0, 1, 0, 1}, {0, 1, 1, 0},
                                          {1, 0, 0, 1}, {1, 0, 1, 0}, {1, 1, 0, 0}};
  parallel_for(rows / 4, threads, [&](int64_t tile_row) {
    for (int64_t left = 0; left < columns; left += 4 * kTilesPerVector) {
      int64_t corners[kTilesPerVector];  // Lanes past the end of the row repeat its last tile.
      UNROLLED_FOR (int tile = 0; tile < kTilesPerVector; tile++)
        corners[tile] = 4 * tile_row * columns + minimum(left + 4 * tile, columns - 4);
      Doubles tiles[16];
      UNROLLED_FOR (int i = 0; i < 16; i++) {
        double lanes[kTilesPerVector];
        UNROLLED_FOR (int tile = 0; tile < kTilesPerVector; tile++)
          lanes[tile] = scores[corners[tile] + i / 4 * columns + i % 4];
        tiles[i] = load_as<Doubles>(lanes);
      }
      const Totals choices = best_choices(tiles);
      for (int tile = 0; tile < kTilesPerVector; tile++) {
        UNROLLED_FOR (int row = 0; row < 4; row++) {
          memcpy(kept + corners[tile] + row * columns,
                 kKept[choices[tile] >> (3 - row) * kChoiceBits & 7], 4);
        }
      }
    }
  });
}

constexpr int64_t kGroupsPerTask = 1 << 13;

// Keeps the two highest of every four consecutive scores (a *group*). The earlier one wins a tie.
void best_row_mask(const float* scores, uint8_t* kept, int64_t groups, int64_t threads) {
  parallel_for(ceil_div(groups, kGroupsPerTask), threads, [&](int64_t task) {
    const int64_t first = task * kGroupsPerTask, count = minimum(kGroupsPerTask, groups - first);
    const float* __restrict task_scores = scores + 4 * first;
    uint8_t* __restrict flags = kept + 4 * first;
    for (int64_t offset = 0; offset < 4 * count; offset += 4) {
      const float a = task_scores[offset], b = task_scores[offset + 1], c = task_scores[offset + 2],
                  d = task_scores[offset + 3];
      const int ab = b > a, ac = c > a, ad = d > a, bc = c > b, bd = d > b, cd = d > c;
      // An entry is kept if fewer than two others beat it.
      const uint32_t word = (ab + ac + ad < 2) | (bc + bd - ab < 1) << 8 |
                            (cd - ac - bc < 0) << 16 | (ad + bd + cd > 1) << 24;
      memcpy(flags + offset, &word, 4);
    }
  });
}

}  // namespace
}  // namespace asp
