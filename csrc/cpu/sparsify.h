// Chooses the best 2D 2:4 mask of a dense matrix and packs what it keeps, in one pass over memory.
//
//               32 columns
//     band   [ tile | tile | ... ]     a vector's lanes are tiles that lie below each other
//            [ tile | tile | ... ]
//
// A masked block stays in the L1 cache, and leaves it packed, packed transposed, or as it is.
#pragma once

#include "cpu/pack_two_four.h"
#include "masks/best_mask.h"

namespace asp {
namespace {

constexpr int kBand = greater(kBlock, 4 * kLanes);
using MaskedBlock = float[kBand][kBlock];

// NaN and inf rank as the largest float: they stay, so that a loss scaler sees them.
ASP_INLINE Bits labels_of(const Vec (&columns)[4][kBlock], int first_column) {
  typedef float HalfVec __attribute__((vector_size(kTiles * 4)));
  typedef uint32_t HalfBits __attribute__((vector_size(kTiles * 4)));
  HalfVec magnitudes[16][2];
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    const Ints size = (Ints)columns[i / 4][first_column + i % 4] & 0x7fffffff;
    const Ints finite = size < 0x7f7fffff ? size : Ints{} + 0x7f7fffff;
    memcpy(magnitudes[i], &finite, sizeof finite);
  }
  HalfBits labels[2];
  ROLLED_FOR (int half = 0; half < 2; half++) {
    Doubles scores[16];
    UNROLLED_FOR (int i = 0; i < 16; i++)
      scores[i] = __builtin_convertvector(magnitudes[i][half], Doubles);
    labels[half] = __builtin_convertvector(best_labels(scores), HalfBits);
  }
  return load_as<Bits>(labels);
}

template <class Scalar>
void mask_block(const Sparsify& job, int64_t top, int64_t left, MaskedBlock& masked) {
  constexpr uint32_t kKeptBits = 0x3596ac;  // a hex digit for each of kPairs, the first lowest
  const Scalar* from = static_cast<const Scalar*>(job.source) + left;
  const int64_t count = lesser(kBlock, job.columns - left);
  for (int first = 0; first < kBand; first += 4 * kLanes) {
    Vec columns[4][kBlock];  // [row in tile][column]
    for (int row = 0; row < 4; row++) {
      int64_t offsets[kLanes];
      for (int lane = 0; lane < kLanes; lane++) {
        const int64_t at = top + first + 4 * lane + row;
        offsets[lane] = at < job.rows ? at * job.columns : kOutside;
        prefetch(from, (at * job.columns + kBlock) * sizeof(Scalar));
        prefetch(from, (at * job.columns + kBlock) * sizeof(Scalar) + kCacheLine);
      }
      for (int64_t padding = count; padding < kBlock; padding++) columns[row][padding] = Vec{};
      load_rows(from, offsets, count, columns[row]);
    }
    for (int column = 0; column < kBlock; column += 4) {
      const Bits labels = labels_of(columns, column);
      UNROLLED_FOR (int i = 0; i < 16; i++) {
        const Bits pair = labels >> (3 - i / 4) * kLabelBits & 7;
        Vec& entry = columns[i / 4][column + i % 4];
        entry = ((Bits{} + kKeptBits) >> 4 * pair & 1 << i % 4) != 0 ? entry : Vec{};
      }
    }
    for (int row = 0; row < 4; row++) {
      for (int column = 0; column < kBlock; column += kLanes) {
        Vec square[kLanes];
        UNROLLED_FOR (int lane = 0; lane < kLanes; lane++)
          square[lane] = columns[row][column + lane];
        transpose(square);
        UNROLLED_FOR (int lane = 0; lane < kLanes; lane++)
          store(&masked[first + 4 * lane + row][column], square[lane]);
      }
    }
  }
}

template <class Scalar>
void write_masked(const Sparsify& job, int64_t top, int64_t left, const MaskedBlock& masked) {
  for (int64_t row = 0; row < lesser(kBand, job.rows - top); row++) {
    Scalar* to = static_cast<Scalar*>(job.masked) + (top + row) * job.columns + left;
    for (int64_t column = 0; column < lesser(kBlock, job.columns - left); column += kLanes)
      store(to + column, load(&masked[row][column]), job.columns - left - column);
  }
}

template <class Scalar>
void write_packed(const Sparsify& job, int64_t top, int64_t left, const MaskedBlock& masked) {
  const Packed& packed = job.packed;
  const bool flips = job.is_transposed;
  const int64_t first_output = flips ? left : top, first_input = flips ? top : left;
  const int64_t outputs = round_up(packed.outputs, kPanel) - first_output;
  const int64_t inputs = packed.inputs - first_input;
  for (int output = 0; output < lesser(flips ? kBlock : kBand, outputs); output += kLanes) {
    for (int input = 0; input < lesser(flips ? kBand : kBlock, inputs); input += kBlock) {
      Vec block[kBlock];
      if (flips) {
        UNROLLED_FOR (int i = 0; i < kBlock; i++) block[i] = load(&masked[input + i][output]);
      } else {
        int64_t offsets[kLanes];
        UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) offsets[lane] = lane * kBlock;
        load_rows(masked[output], offsets, kBlock, block);
      }
      pack_block<Scalar>(block, packed, first_output + output, (first_input + input) / kBlock);
    }
  }
}

template <class Source, class Scalar>
Status sparsify(const Sparsify& job) {
  if (job.masked) {
    advise_huge_pages(job.masked, job.rows * job.columns * sizeof(Source));
  } else {
    advise_huge_pages(job.packed.values, job.rows * job.columns / 2 * sizeof(Scalar));
  }
  parallel_for(ceil_div(job.rows, kBand), job.threads, [&](int64_t band) {
    alignas(Vec) MaskedBlock masked;
    for (int64_t left = 0; left < job.columns; left += kBlock) {
      mask_block<Source>(job, band * kBand, left, masked);
      (job.masked ? write_masked<Source> : write_packed<Scalar>)(job, band * kBand, left, masked);
    }
  });
  return ASP_DONE;
}

}  // namespace
}  // namespace asp
