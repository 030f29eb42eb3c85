// Prunes a dense matrix to 2:4 along both its rows and its columns, and writes the result, in one
// pass over memory. In every 4x4 *tile*, it keeps two entries of each row and each column, chosen
// to have the largest total magnitude.
//
// Each parallel task takes kTaskRows rows, and works through them in *blocks* of kBlock (32)
// columns. Each of the kLanes lanes of a vector (`Vec`) holds the tiles of four rows:
//
//     lane 0  [ 4x4 tile | 4x4 tile | ... ]     rows 0-3
//     lane 1  [ 4x4 tile | 4x4 tile | ... ]     rows 4-7
//
// A masked block stays in the L1 cache until it is written out. It goes to the dense matrix
// `job.masked` or, if that is null, to `job.packed`, which stores only the kept values and their
// indices. `Vec` has float lanes, and `Ints` and `Bits` have as many int32 and uint32 lanes.
#pragma once

#include "cpu/pack_two_four.h"
#include "masks/best_mask.h"

namespace asp {
namespace {

constexpr int kTaskRows = maximum(kBlock, 4 * kLanes);
using MaskedBlock = float[kTaskRows][kBlock];

// Chooses the pair of columns that each row keeps, in each lane's tile at `first_column`. The low
// bits of a result lane are four fields of kChoiceBits (3) bits, with row 0 in the highest. Each
// field is an index into kPairs, the list of the six possible pairs.
//
// NaN and infinity count as the largest float. The mask therefore keeps them, and the loss scaler
// of mixed-precision training can still detect an overflow.
ASP_INLINE Bits choose_pairs(const Vec (&columns)[4][kBlock], int first_column) {
  typedef float HalfVec __attribute__((vector_size(kTilesPerVector * 4)));
  typedef uint32_t HalfBits __attribute__((vector_size(kTilesPerVector * 4)));
  // `best_choices` searches for the masks in double precision. A vector holds only kTilesPerVector
  // (kLanes / 2) doubles, so it takes half the lanes at a time.
  HalfVec magnitudes[16][2];
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    const Ints magnitude = (Ints)columns[i / 4][first_column + i % 4] & 0x7fffffff;
    const Ints finite = magnitude < 0x7f7fffff ? magnitude : Ints{} + 0x7f7fffff;
    memcpy(magnitudes[i], &finite, sizeof finite);
  }
  HalfBits choices[2];
  ROLLED_FOR (int half = 0; half < 2; half++) {
    Doubles scores[16];
    UNROLLED_FOR (int i = 0; i < 16; i++)
      scores[i] = __builtin_convertvector(magnitudes[i][half], Doubles);
    choices[half] = __builtin_convertvector(best_choices(scores), HalfBits);
  }
  return load_as<Bits>(choices);
}

// Copies the block whose corner is (top, left) to `masked`, with its pruned entries set to zero.
template <class Scalar>
void mask_block(const Sparsify& job, int64_t top, int64_t left, MaskedBlock& masked) {
  // Hex digit i, counted from the right, is the bitmask of the columns in kPairs[i].
  constexpr uint32_t kKeptBits = 0x3596ac;
  const Scalar* from = static_cast<const Scalar*>(job.source) + left;
  const int64_t count = minimum(kBlock, job.columns - left);
  for (int first = 0; first < kTaskRows; first += 4 * kLanes) {
    Vec columns[4][kBlock];  // [row within the tile][column]
    for (int row = 0; row < 4; row++) {
      int64_t offsets[kLanes];
      for (int lane = 0; lane < kLanes; lane++) {
        const int64_t source_row = top + first + 4 * lane + row;
        offsets[lane] = source_row < job.rows ? source_row * job.columns : kOutOfBounds;
        prefetch(from, (source_row * job.columns + kBlock) * sizeof(Scalar));
        prefetch(from, (source_row * job.columns + kBlock) * sizeof(Scalar) + kCacheLine);
      }
      for (int64_t padding = count; padding < kBlock; padding++) columns[row][padding] = Vec{};
      // Puts the row that starts at offsets[i] in lane i, or zeros for kOutOfBounds.
      load_rows(from, offsets, count, columns[row]);
    }
    for (int column = 0; column < kBlock; column += 4) {
      const Bits choices = choose_pairs(columns, column);
      UNROLLED_FOR (int i = 0; i < 16; i++) {
        const Bits pair = choices >> (3 - i / 4) * kChoiceBits & 7;
        Vec& entry = columns[i / 4][column + i % 4];
        entry = ((Bits{} + kKeptBits) >> 4 * pair & 1 << i % 4) != 0 ? entry : Vec{};
      }
    }
    for (int row = 0; row < 4; row++) {
      for (int column = 0; column < kBlock; column += kLanes) {
        // Transpose back, so that `masked` is row-major.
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

// Copies the masked block whose corner is (top, left) to the dense result.
template <class Scalar>
void write_masked(const Sparsify& job, int64_t top, int64_t left, const MaskedBlock& masked) {
  for (int64_t row = 0; row < minimum(kTaskRows, job.rows - top); row++) {
    Scalar* to = static_cast<Scalar*>(job.masked) + (top + row) * job.columns + left;
    for (int64_t column = 0; column < minimum(kBlock, job.columns - left); column += kLanes)
      store(to + column, load(&masked[row][column]), job.columns - left - column);
  }
}

// Packs the masked block whose corner is (top, left), or its transpose if the job asks for that.
// The rows of the packed matrix are called outputs, and its columns are called inputs.
template <class Scalar>
void write_packed(const Sparsify& job, int64_t top, int64_t left, const MaskedBlock& masked) {
  const PackedWeight& packed = job.packed;
  const bool is_transposed = job.is_transposed;
  const int64_t first_output = is_transposed ? left : top, first_input = is_transposed ? top : left;
  // The packed format pads the outputs to a multiple of kPanel (16).
  const int64_t outputs = round_up(packed.outputs, kPanel) - first_output;
  const int64_t inputs = packed.inputs - first_input;
  for (int output = 0; output < minimum(is_transposed ? kBlock : kTaskRows, outputs);
       output += kLanes) {
    for (int input = 0; input < minimum(is_transposed ? kTaskRows : kBlock, inputs);
         input += kBlock) {
      Vec block[kBlock];
      if (is_transposed) {
        UNROLLED_FOR (int i = 0; i < kBlock; i++) block[i] = load(&masked[input + i][output]);
      } else {
        int64_t offsets[kLanes];
        UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) offsets[lane] = lane * kBlock;
        load_rows(masked[output], offsets, kBlock, block);
      }
      // Ignore the return value. It flags rows that are not 2:4, and a masked block has none.
      pack_block<Scalar>(block, packed, first_output + output, (first_input + input) / kBlock);
    }
  }
}

// `Source` is the type of the dense matrix, and `Scalar` is the type of the packed values.
template <class Source, class Scalar>
Status sparsify(const Sparsify& job) {
  if (job.masked) {
    advise_huge_pages(job.masked, job.rows * job.columns * sizeof(Source));
  } else {
    advise_huge_pages(job.packed.values, job.rows * job.columns / 2 * sizeof(Scalar));
  }
  parallel_for(ceil_div(job.rows, kTaskRows), job.threads, [&](int64_t task) {
    alignas(Vec) MaskedBlock masked;
    for (int64_t left = 0; left < job.columns; left += kBlock) {
      mask_block<Source>(job, task * kTaskRows, left, masked);
      (job.masked ? write_masked<Source> : write_packed<Scalar>)(job, task * kTaskRows, left,
                                                                 masked);
    }
  });
  return ASP_DONE;
}

}  // namespace
}  // namespace asp
