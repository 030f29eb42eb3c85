// Many tokens: a vector spans tokens, and a tile of inputs stays in the L1 cache.
//
//              input 0   input 1   ...
//     tile   [ tokens 0-15 | ...         ]     one strip for each vector of tokens
//            [ tokens 16-31 | ...        ]
//
// For each kept weight: broadcast it, and FMA with its input's vector in every strip. Pruned
// weights cost nothing. One load feeds one FMA, so the load units set the pace.
#pragma once

#include "core/kernels.h"
#include "core/runtime.h"
#include "core/simd.h"

namespace asp {
namespace {

constexpr int kMostStrips = kLanes == 16 ? 4 : 8;

// A tile is 16 KiB, so fewer tokens leave room for more inputs. Where the L1 cache has room, one
// of many tokens is twice that, which halves the sums' trips to L2.
constexpr int most_tile_inputs(int strips) {
  return strips * kLanes <= 16 ? 256 : strips * kLanes <= 32 || kLanes == 16 ? 128 : 64;
}
ASP_INLINE int tile_inputs(int strips) {
  return strips * kLanes <= 32 || has_large_l1 ? most_tile_inputs(strips) : 64;
}
// One vector of slack keeps the strips out of each other's cache sets.
constexpr int strip_stride(int strips) { return most_tile_inputs(strips) + 1; }

// Output rows in flight together, enough to hide the latency of an FMA.
// General rows all run as long as the fullest among them, so fewer go together.
template <int Strips, Format format>
constexpr int kRows = Strips <= (kLanes == 16 && format == ASP_TWO_FOUR ? 4 : 2) ? 4
                      : Strips <= 6                                              ? 2
                                                                                 : 1;

// One panel's lines for the inputs of one tile, as float32.
struct PanelPart {
  const float* values;
  const void* indices;
  const uint8_t* counts;
  const int64_t* starts;
  int pieces;                              // blocks or slabs
  const void *next_values, *next_indices;  // to prefetch
  int line_bytes;
};

// Cache lines that a later step will need: `count` runs of `lines` each, `stride` bytes apart.
// The multiply asks for a few between rows, which hides their latency behind its arithmetic.
struct Wanted {
  uintptr_t first = 0;
  int64_t stride = 0;
  int count = 0, lines = 0;

  template <int Parts>
  ASP_INLINE void prefetch_part(int part) const {
    ROLLED_FOR (int run = count * part / Parts; run < count * (part + 1) / Parts; run++) {
      ROLLED_FOR (int line = 0; line < lines; line++) {
        __builtin_prefetch(reinterpret_cast<const void*>(first + run * stride + line * kCacheLine));
      }
    }
  }
};

// `tile` moved on by `bytes`. Pinning it in a register avoids indexed loads, which Intel cores
// split in two.
ASP_INLINE const Vec* moved(const Vec* tile, uint64_t bytes) {
  const char* address = reinterpret_cast<const char*>(tile) + bytes;
  asm("" : "+r"(address));
  return reinterpret_cast<const Vec*>(address);
}

template <int Strips>
ASP_INLINE void accumulate(Vec (&sums)[Strips], Vec weight, const Vec* input) {
  UNROLLED_FOR (int strip = 0; strip < Strips; strip++)
    sums[strip] += weight * input[strip * strip_stride(Strips)];
}

template <int Strips, int Rows>
ASP_INLINE void rows_two_four(const PanelPart& part, int row, const Vec* tile,
                              Vec (&sums)[Rows][Strips]) {
  const float* values = part.values + row;
  const uint32_t* indices = static_cast<const uint32_t*>(part.indices) + row;
  ROLLED_FOR (int block = 0; block < part.pieces; block++) {
    uint64_t offsets[Rows];
    UNROLLED_FOR (int r = 0; r < Rows; r++) {
      offsets[r] = indices[r] * uint64_t{sizeof(Vec)};
      prefetch(part.next_values, (block * kBlockLines + row + r) * part.line_bytes);
    }
    prefetch(part.next_indices, block * kCacheLine);
    UNROLLED_FOR (int line = 0; line < kBlockLines; line++) {
      Vec kept[Rows];
      splat_each(values + line * kPanel, kept);
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        const Vec* in_first_group = moved(tile, (offsets[r] >> (2 * line)) & (3 * sizeof(Vec)));
        accumulate<Strips>(sums[r], kept[r], in_first_group + line / 2 * 4);
      }
    }
    values += kBlockLines * kPanel, indices += kPanel, tile += kBlock;
  }
}

template <int Strips, int Rows>
ASP_INLINE void rows_general(const PanelPart& part, int row, const Vec* tile,
                             Vec (&sums)[Rows][Strips]) {
  ROLLED_FOR (int slab = 0; slab < part.pieces; slab++, tile += kSlab) {
    const int64_t first_line = part.starts[slab] - part.starts[0];
    const float* values = part.values + first_line * kPanel + row;
    const uint8_t* places = static_cast<const uint8_t*>(part.indices) + first_line * kPanel + row;
    int lines = 0;
    UNROLLED_FOR (int r = 0; r < Rows; r++)
      lines = greater(lines, part.counts[slab * kPanel + row + r]);
    for (int64_t line = first_line + row; line < part.starts[slab + 1] - part.starts[0];
         line += kPanel) {
      UNROLLED_FOR (int r = 0; r < Rows; r++)
        prefetch(part.next_values, (line + r) * part.line_bytes);
      prefetch(part.next_indices, line * kPanel);
    }
    ROLLED_FOR (int line = 0; line < lines; line++, values += kPanel, places += kPanel) {
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        accumulate<Strips>(sums[r], splat(values[r]), moved(tile, places[r] * sizeof(Vec)));
      }
    }
  }
}

// Adds to `panel_sums`, [16 rows][Strips], or with `is_first` overwrites it.
template <int Strips, Format format>
__attribute__((noinline)) void multiply_panel(const PanelPart& shared, const Vec* tile,
                                              Vec* panel_sums, bool is_first,
                                              const Wanted (&wanted)[2]) {
  constexpr int Rows = kRows<Strips, format>;
  const PanelPart part = shared;
  ROLLED_FOR (int row = 0; row < kPanel; row += Rows, panel_sums += Rows * Strips) {
    if (wanted[0].count) {
      for (const Wanted& memory : wanted) memory.prefetch_part<kPanel / Rows>(row / Rows);
    }
    Vec sums[Rows][Strips];
    UNROLLED_FOR (int i = 0; i < Rows * Strips; i++)
      sums[i / Strips][i % Strips] = is_first ? Vec{} : panel_sums[i];
    if constexpr (format == ASP_TWO_FOUR) {
      rows_two_four<Strips>(part, row, tile, sums);
    } else {
      rows_general<Strips>(part, row, tile, sums);
    }
    UNROLLED_FOR (int i = 0; i < Rows * Strips; i++) panel_sums[i] = sums[i / Strips][i % Strips];
  }
}

using PanelKernel = void (*)(const PanelPart&, const Vec*, Vec*, bool, const Wanted (&)[2]);

template <int Strips = kMostStrips>
PanelKernel panel_kernel(int strips, Format format) {
  if constexpr (Strips > 1) {
    if (strips < Strips) return panel_kernel<Strips - 1>(strips, format);
  }
  return format == ASP_TWO_FOUR ? multiply_panel<Strips, ASP_TWO_FOUR>
                                : multiply_panel<Strips, ASP_GENERAL>;
}

}  // namespace
}  // namespace asp
