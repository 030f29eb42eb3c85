// The innermost loop of the float matmul for many *tokens* (rows of x, or output pixels of a
// convolution). It multiplies one panel of a *packed* weight, which stores only the unpruned
// values, by one tile of the input x. The result is part of the output y.
//
// A *tile* is a range of inputs for a few tokens, as float32, and stays in the L1 cache. It
// consists of *strips* of kLanes tokens, with one token in each lane of a vector (`Vec`):
//
//                input 0         input 1
//     strip 0  [ tokens 0-15   | tokens 0-15   | ... ]
//     strip 1  [ tokens 16-31  | tokens 16-31  | ... ]
//
// A *panel* is kPanel (16) rows of the weight. A *line* holds one stored value from each of those
// rows, and each value has an index that says which input it belongs to. The 2:4 format stores a
// panel in *blocks* of 32 inputs. The *general format*, which holds any sparsity pattern, stores it
// in *slabs* of 64 inputs.
//
// Each stored weight is broadcast, and multiplied by its input's vector in every strip. Pruned
// weights cost nothing. Every FMA needs one load, so the CPU's load units limit the speed.
#pragma once

#include "core/kernels.h"
#include "core/runtime.h"
#include "core/simd.h"

namespace asp {
namespace {

constexpr int kMaxStrips = kLanes == 16 ? 4 : 8;

// Returns the most inputs in a tile of this many strips, which determines the tile's layout.
constexpr int max_tile_inputs(int strips) {
  return strips * kLanes <= 16 ? 256 : strips * kLanes <= 32 || kLanes == 16 ? 128 : 64;
}
// Returns the number of inputs in a tile on this CPU. A tile normally takes up to 16 KiB, so fewer
// tokens leave room for more inputs. With AVX-512 and a large L1 cache, a tile of many tokens takes
// 32 KiB. The partial sums of y are loaded from the L2 cache once for each tile, so tiles of twice
// the size halve those loads. `has_large_l1` is true if the L1 data cache has at least 48 KiB.
ASP_INLINE int tile_inputs(int strips) {
  return strips * kLanes <= 32 || has_large_l1 ? max_tile_inputs(strips) : 64;
}
// The distance between strips, in vectors. The extra vector maps them to different cache sets.
constexpr int strip_stride(int strips) { return max_tile_inputs(strips) + 1; }

// The number of weight rows that are computed together, to hide the latency of an FMA. In the
// general format, all those rows run for as many lines as the row with the most non-zeros needs.
// That wastes work, so the general format sometimes takes fewer rows.
template <int Strips, Format format>
constexpr int kRows = Strips <= (kLanes == 16 && format == ASP_TWO_FOUR ? 4 : 2) ? 4
                      : Strips <= 6                                              ? 2
                                                                                 : 1;

// The part of one panel that covers the inputs of one tile, with its values as float32.
struct PanelPart {
  const float* values;
  const void* indices;
  const uint8_t* counts;  // General format only: how many lines each row uses in each slab.
  const int64_t* starts;  // General format only: the first line of each slab.
  int segments;           // The number of blocks (2:4 format) or slabs (general format).
  const void *next_values, *next_indices;  // The part that comes next, to be prefetched.
  int line_bytes;                          // The size of a line of `next_values`.
};

// Memory to prefetch: `count` runs of `lines` cache lines each. The runs start `stride` bytes
// apart, from the address `first` on. `multiply_panel` prefetches a few runs before each set of
// rows, so that the prefetches overlap with its arithmetic.
struct PrefetchRuns {
  uintptr_t first = 0;
  int64_t stride = 0;
  int count = 0, lines = 0;

  // Cuts the runs into `Parts` equal shares, and prefetches share number `part`.
  template <int Parts>
  ASP_INLINE void prefetch_part(int part) const {
    ROLLED_FOR (int run = count * part / Parts; run < count * (part + 1) / Parts; run++) {
      ROLLED_FOR (int line = 0; line < lines; line++) {
        __builtin_prefetch(reinterpret_cast<const void*>(first + run * stride + line * kCacheLine));
      }
    }
  }
};

// Returns `tile` advanced by `bytes`. The asm forces the address into one register. Otherwise the
// compiler would use indexed addressing, for which Intel cores split an FMA into two micro-ops.
ASP_INLINE const Vec* offset_by_bytes(const Vec* tile, uint64_t bytes) {
  const char* address = reinterpret_cast<const char*>(tile) + bytes;
  asm("" : "+r"(address));
  return reinterpret_cast<const Vec*>(address);
}

// Multiplies one weight by its input in every strip. `input` points to that input in strip 0.
template <int Strips>
ASP_INLINE void accumulate(Vec (&sums)[Strips], Vec weight, const Vec* input) {
  UNROLLED_FOR (int strip = 0; strip < Strips; strip++)
    sums[strip] += weight * input[strip * strip_stride(Strips)];
}

// Accumulates `Rows` rows of a 2:4 panel, from `row` on.
template <int Strips, int Rows>
ASP_INLINE void rows_two_four(const PanelPart& part, int row, const Vec* tile,
                              Vec (&sums)[Rows][Strips]) {
  const float* values = part.values + row;
  const uint32_t* indices = static_cast<const uint32_t*>(part.indices) + row;
  ROLLED_FOR (int block = 0; block < part.segments; block++) {
    uint64_t offsets[Rows];  // Each row's 2-bit indices, scaled to byte offsets.
    UNROLLED_FOR (int r = 0; r < Rows; r++) {
      offsets[r] = indices[r] * uint64_t{sizeof(Vec)};
      prefetch(part.next_values, (block * kBlockLines + row + r) * part.line_bytes);
    }
    prefetch(part.next_indices, block * kCacheLine);
    // A block has kBlockLines (16) lines, because each row keeps 16 of its 32 inputs.
    UNROLLED_FOR (int line = 0; line < kBlockLines; line++) {
      Vec weights[Rows];
      // Broadcast each row's value to all lanes of its own vector.
      splat_consecutive(values + line * kPanel, weights);
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        // An index selects one of a group of four inputs. Apply it to the block's first group here,
        // and move to the line's own group below. Each group has two lines.
        const Vec* in_first_group =
            offset_by_bytes(tile, (offsets[r] >> (2 * line)) & (3 * sizeof(Vec)));
        accumulate<Strips>(sums[r], weights[r], in_first_group + line / 2 * 4);
      }
    }
    values += kBlockLines * kPanel, indices += kPanel, tile += kBlock;
  }
}

// Accumulates `Rows` rows of a panel in the general format, from `row` on.
template <int Strips, int Rows>
ASP_INLINE void rows_general(const PanelPart& part, int row, const Vec* tile,
                             Vec (&sums)[Rows][Strips]) {
  ROLLED_FOR (int slab = 0; slab < part.segments; slab++, tile += kSlab) {
    const int64_t first_line = part.starts[slab] - part.starts[0];
    const float* values = part.values + first_line * kPanel + row;
    const uint8_t* indices = static_cast<const uint8_t*>(part.indices) + first_line * kPanel + row;
    int lines = 0;
    UNROLLED_FOR (int r = 0; r < Rows; r++)
      lines = maximum(lines, part.counts[slab * kPanel + row + r]);
    // Prefetch these rows' share of the next part's lines.
    for (int64_t line = first_line + row; line < part.starts[slab + 1] - part.starts[0];
         line += kPanel) {
      UNROLLED_FOR (int r = 0; r < Rows; r++)
        prefetch(part.next_values, (line + r) * part.line_bytes);
      prefetch(part.next_indices, line * kPanel);
    }
    ROLLED_FOR (int line = 0; line < lines; line++, values += kPanel, indices += kPanel) {
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        accumulate<Strips>(sums[r], splat(values[r]),
                           offset_by_bytes(tile, indices[r] * sizeof(Vec)));
      }
    }
  }
}

// Multiplies one panel by one tile, and adds the result to `panel_sums[16 rows][Strips]`. The first
// tile overwrites those sums. `to_prefetch` is what the caller needs next: a part of x, or the
// panel's parts of y and of the residual, an optional tensor that is added to y.
template <int Strips, Format format>
__attribute__((noinline)) void multiply_panel(const PanelPart& arguments, const Vec* tile,
                                              Vec* panel_sums, bool is_first_tile,
                                              const PrefetchRuns (&to_prefetch)[2]) {
  constexpr int Rows = kRows<Strips, format>;
  // A local copy, which the compiler can keep in registers.
  const PanelPart part = arguments;
  ROLLED_FOR (int row = 0; row < kPanel; row += Rows, panel_sums += Rows * Strips) {
    if (to_prefetch[0].count) {
      for (const PrefetchRuns& runs : to_prefetch) runs.prefetch_part<kPanel / Rows>(row / Rows);
    }
    Vec sums[Rows][Strips];
    UNROLLED_FOR (int i = 0; i < Rows * Strips; i++)
      sums[i / Strips][i % Strips] = is_first_tile ? Vec{} : panel_sums[i];
    if constexpr (format == ASP_TWO_FOUR) {
      rows_two_four<Strips>(part, row, tile, sums);
    } else {
      rows_general<Strips>(part, row, tile, sums);
    }
    UNROLLED_FOR (int i = 0; i < Rows * Strips; i++) panel_sums[i] = sums[i / Strips][i % Strips];
  }
}

using PanelKernel = void (*)(const PanelPart&, const Vec*, Vec*, bool, const PrefetchRuns (&)[2]);

// Returns the instance of `multiply_panel` for arguments that are known only at run time.
template <int Strips = kMaxStrips>
PanelKernel panel_kernel(int strips, Format format) {
  if constexpr (Strips > 1) {
    if (strips < Strips) return panel_kernel<Strips - 1>(strips, format);
  }
  return format == ASP_TWO_FOUR ? multiply_panel<Strips, ASP_TWO_FOUR>
                                : multiply_panel<Strips, ASP_GENERAL>;
}

}  // namespace
}  // namespace asp
