// The best 2:4 masks. They are exactly what asp/masks picks on other devices.
//
// In 2D, a row keeps one of 6 pairs of columns. For each way that the lower two rows of a tile can
// fill the columns, only their best choice matters, which leaves 36 totals to compare and not 90.
#pragma once

#include "core/kernels.h"
#include "core/runtime.h"
#include "core/simd.h"

namespace asp {
namespace {

constexpr int kTiles = kLanes / 2;  // a vector spans tiles
typedef double Doubles __attribute__((vector_size(kTiles * 8)));
typedef int64_t Totals __attribute__((vector_size(kTiles * 8)));

constexpr int kPairs[6][2] = {{2, 3}, {1, 3}, {1, 2}, {0, 3}, {0, 2}, {0, 1}};
constexpr int kFill[6] = {9 + 27, 3 + 27, 3 + 9, 1 + 27, 1 + 9, 1 + 3};  // column counts, base 3
constexpr int kFull = 80;                                                // two in every column
constexpr int kLabelBits = 3;  // the low bits of a total name each row's pair, and break ties

ASP_INLINE Totals best_labels(const Doubles (&scores)[16]) {
  Doubles largest = Doubles{} + 0x1p-900;
  UNROLLED_FOR (int i = 0; i < 16; i++) largest = scores[i] > largest ? scores[i] : largest;
  const Doubles scale = 0x1p41 / (Doubles)((Totals)largest & 0x7ff0000000000000);
  Totals whole[16], rows[4][6];
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    const Doubles scaled = scores[i] * scale, nearest = scaled + 0x1p52;
    const Totals ceiling = ((Totals)nearest & 0xfffffffffffff) - (nearest - 0x1p52 < scaled);
    whole[i] = ceiling << (4 * kLabelBits);
  }
  UNROLLED_FOR (int i = 0; i < 24; i++) {
    const int row = i / 6, pair = i % 6;
    rows[row][pair] = whole[4 * row + kPairs[pair][0]] + whole[4 * row + kPairs[pair][1]] +
                      (pair << (3 - row) * kLabelBits);
  }
  Totals lower[kFull + 1], best = {};
  UNROLLED_FOR (int a = 0; a < 6; a++) {
    UNROLLED_FOR (int b = 0; b < 6; b++) lower[kFill[a] + kFill[b]] = Totals{};
  }
  UNROLLED_FOR (int a = 0; a < 6; a++) {
    UNROLLED_FOR (int b = 0; b < 6; b++) {
      Totals &kept = lower[kFill[a] + kFill[b]], total = rows[2][a] + rows[3][b];
      kept = total > kept ? total : kept;
    }
  }
  UNROLLED_FOR (int a = 0; a < 6; a++) {
    UNROLLED_FOR (int b = 0; b < 6; b++) {
      const Totals total = rows[0][a] + rows[1][b] + lower[kFull - kFill[a] - kFill[b]];
      best = total > best ? total : best;
    }
  }
  return best;
}

// Both matrices are contiguous, and both sizes are multiples of 4.
void best_mask(const float* scores, uint8_t* kept, int64_t rows, int64_t columns, int64_t threads) {
  static constexpr uint8_t kKept[6][4] = {{0, 0, 1, 1}, {0, 1, 0, 1}, {0, 1, 1, 0},
                                          {1, 0, 0, 1}, {1, 0, 1, 0}, {1, 1, 0, 0}};
  parallel_for(rows / 4, threads, [&](int64_t band) {
    for (int64_t left = 0; left < columns; left += 4 * kTiles) {
      int64_t corners[kTiles];  // a ragged end repeats its last tile
      UNROLLED_FOR (int tile = 0; tile < kTiles; tile++)
        corners[tile] = 4 * band * columns + lesser(left + 4 * tile, columns - 4);
      Doubles tiles[16];
      UNROLLED_FOR (int i = 0; i < 16; i++) {
        double lanes[kTiles];
        UNROLLED_FOR (int tile = 0; tile < kTiles; tile++)
          lanes[tile] = scores[corners[tile] + i / 4 * columns + i % 4];
        tiles[i] = load_as<Doubles>(lanes);
      }
      const Totals labels = best_labels(tiles);
      for (int tile = 0; tile < kTiles; tile++) {
        UNROLLED_FOR (int row = 0; row < 4; row++) {
          memcpy(kept + corners[tile] + row * columns,
                 kKept[labels[tile] >> (3 - row) * kLabelBits & 7], 4);
        }
      }
    }
  });
}

constexpr int64_t kGroupsPerTask = 1 << 13;

// Along rows only. Of equal scores, the first wins.
void best_row_mask(const float* scores, uint8_t* kept, int64_t groups, int64_t threads) {
  parallel_for(ceil_div(groups, kGroupsPerTask), threads, [&](int64_t task) {
    const int64_t first = task * kGroupsPerTask, count = lesser(kGroupsPerTask, groups - first);
    const float* __restrict own = scores + 4 * first;
    uint8_t* __restrict flags = kept + 4 * first;
    for (int64_t at = 0; at < 4 * count; at += 4) {
      const float a = own[at], b = own[at + 1], c = own[at + 2], d = own[at + 3];
      const int ab = b > a, ac = c > a, ad = d > a, bc = c > b, bd = d > b, cd = d > c;
      const uint32_t word = (ab + ac + ad < 2) | (bc + bd - ab < 1) << 8 |
                            (cd - ac - bc < 0) << 16 | (ad + bd + cd > 1) << 24;
      memcpy(flags + at, &word, 4);
    }
  });
}

}  // namespace
}  // namespace asp
