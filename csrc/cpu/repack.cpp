// Packing of any pattern, and unpacking. Both only move words, so one build serves every CPU.
#include <string.h>

#include "core/kernels.h"
#include "core/runtime.h"

namespace asp {
namespace {

// Calls `visit(panel, a value of the dtype's width)` for every panel.
template <class Visit>
Status for_panels(const Packed& packed, int64_t threads, const Visit& visit) {
  parallel_for(ceil_div(packed.outputs, kPanel), threads, [&](int64_t panel) {
    packed.dtype == ASP_FLOAT32 ? visit(panel, uint32_t{}) : visit(panel, uint16_t{});
  });
  return ASP_DONE;
}

template <class Word>
bool is_nonzero(Word word) {
  return static_cast<Word>(word << 1) != 0;
}

// The places and values of one row's non-zeros in one slab. Returns how many there are.
template <class Word>
int collect(const Packed& packed, const Dense& dense, int64_t row, int64_t slab, uint8_t* places,
            Word* values) {
  if (row >= packed.outputs) return 0;
  const Word* from = static_cast<const Word*>(dense.data) + row * dense.row_stride;
  int count = 0;
  for (int64_t place = 0; place < lesser(kSlab, packed.inputs - slab * kSlab); place++) {
    const Word word = from[(slab * kSlab + place) * dense.column_stride];
    places[count] = place, values[count] = word;
    count += is_nonzero(word);
  }
  return count;
}

// Fills counts and starts.
void count_general(const Packed& packed, const Dense& dense) {
  const int64_t slabs = ceil_div(packed.inputs, kSlab);
  for_panels(packed, dense.threads, [&](int64_t panel, auto word) {
    uint8_t places[kSlab];
    decltype(word) values[kSlab];
    for (int64_t slab = 0; slab < slabs; slab++) {
      int64_t at = panel * slabs + slab, lines = 0;
      for (int row = 0; row < kPanel; row++) {
        packed.counts[at * kPanel + row] =
            collect(packed, dense, panel * kPanel + row, slab, places, values);
        lines = greater(lines, packed.counts[at * kPanel + row]);
      }
      packed.starts[at + 1] = lines;
    }
  });
  packed.starts[0] = 0;
  for (int64_t at = 0; at < ceil_div(packed.outputs, kPanel) * slabs; at++)
    packed.starts[at + 1] += packed.starts[at];
}

}  // namespace

Status check_general(const Packed& packed, int64_t threads) {
  const int64_t slabs = ceil_div(packed.inputs, kSlab);
  bool is_damaged = packed.starts[0] != 0;
  parallel_for(ceil_div(packed.outputs, kPanel), threads, [&](int64_t panel) {
    bool is_sound = true;
    for (int64_t at = panel * slabs; is_sound && at < (panel + 1) * slabs; at++) {
      const int64_t first = packed.starts[at], end = packed.starts[at + 1];
      uint8_t fullest = 0;
      for (int row = 0; row < kPanel; row++) {
        const uint8_t count = packed.counts[at * kPanel + row];
        fullest = count > fullest ? count : fullest;
      }
      is_sound = has_lines(packed, first, end) && fullest <= end - first;
      for (int64_t line = first; is_sound && line < end; line++)
        is_sound = has_places(static_cast<const uint8_t*>(packed.indices) + line * kPanel);
    }
    if (!is_sound) __atomic_store_n(&is_damaged, true, __ATOMIC_RELAXED);
  });
  return is_damaged ? ASP_DAMAGED : ASP_DONE;
}

Status pack_general(const Packed& packed, const Dense& dense) {
  count_general(packed, dense);
  const int64_t slabs = ceil_div(packed.inputs, kSlab);
  const int64_t lines = packed.starts[ceil_div(packed.outputs, kPanel) * slabs];
  if (lines > packed.lines) return ASP_DOES_NOT_FIT;
  advise_huge_pages(packed.values, lines * kPanel * (packed.dtype == ASP_FLOAT32 ? 4 : 2));
  return for_panels(packed, dense.threads, [&](int64_t panel, auto word) {
    using Word = decltype(word);
    uint8_t places[kSlab];
    Word values[kSlab];
    for (int64_t slab = 0; slab < slabs; slab++) {
      const int64_t* start = packed.starts + panel * slabs + slab;
      for (int row = 0; row < kPanel; row++) {
        const int count = collect(packed, dense, panel * kPanel + row, slab, places, values);
        for (int64_t line = 0; line < start[1] - start[0]; line++) {
          const int64_t at = (start[0] + line) * kPanel + row;
          static_cast<Word*>(packed.values)[at] = line < count ? values[line] : 0;
          static_cast<uint8_t*>(packed.indices)[at] = line < count ? places[line] : 0;
        }
      }
    }
  });
}

Status unpack(const Packed& packed, void* dense, int64_t threads) {
  const bool is_general = packed.format == ASP_GENERAL;
  const int64_t pieces = ceil_div(packed.inputs, is_general ? kSlab : kBlock);
  return for_panels(packed, threads, [&](int64_t panel, auto word) {
    using Word = decltype(word);
    Word* const matrix = static_cast<Word*>(dense) + panel * kPanel * packed.inputs;
    const int64_t rows = lesser(kPanel, packed.outputs - panel * kPanel);
    memset(matrix, 0, rows * packed.inputs * sizeof(Word));
    for (int64_t piece = 0, at = panel * pieces; piece < pieces; piece++, at++) {
      const int64_t first = is_general ? packed.starts[at] : at * kBlockLines;
      const int64_t lines = is_general ? packed.starts[at + 1] - first : kBlockLines;
      for (int64_t line = 0; line < lines; line++) {
        for (int64_t row = 0; row < rows; row++) {
          const int64_t entry = (first + line) * kPanel + row;
          const Word value = static_cast<const Word*>(packed.values)[entry];
          const int64_t column =
              is_general ? piece * kSlab + static_cast<const uint8_t*>(packed.indices)[entry]
                         : piece * kBlock + line / 2 * 4 +
                               ((static_cast<const uint32_t*>(packed.indices)[at * kPanel + row] >>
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
