// A few vectors of rows times a few tokens, over all inputs. `Kind` is a format's arithmetic.
//
//     activations  [group][token][kScaleGroup inputs]
//     scales       [group][token]
//
// The first tile of tokens expands the packed lines as they stream from memory, and leaves them in
// a stash for the other tiles.
#pragma once

#include "core/kernels.h"
#include "dot/instructions.h"

namespace asp {
namespace {

constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
constexpr int kTileTokens = kLanes == 16 ? 8 : 4;
constexpr int kGroupBlocks = kScaleGroup / kBlock;
template <class Kind>
constexpr int kGroupBytes = kGroupBlocks * Kind::kBlockBytes;

struct Tile {
  const char *values[kTileVectors], *indices[kTileVectors];
  const char* activations;
  const Scale* scales;
  int64_t blocks;
  Bytes* stash;
  bool is_followed;  // by a tile that reads the stash
};

template <class Kind>
constexpr int64_t stash_bytes(int64_t blocks) {
  return (blocks * Kind::kLines * Kind::kStashed + ceil_div(blocks, kGroupBlocks)) * kTileVectors *
         sizeof(Bytes);
}

// One line of each vector. The first tile expands them, and the others find them expanded.
template <class Kind, bool kIsFirst>
ASP_INLINE void read_lines(Tile& tile, int line, typename Kind::Line (&lines)[kTileVectors]) {
  UNROLLED_FOR (int v = 0; v < kTileVectors; v++) {
    if constexpr (kIsFirst) {
      lines[v] = Kind::expand(tile.values[v], tile.indices[v], line);
      if (v * kLanes % kPanel) continue;
      prefetch<kToL2>(tile.values[v], line * kCacheLine + kPrefetchBytes);
      if (line < Kind::kIndexLines)
        prefetch<kToL2>(tile.indices[v], line * kCacheLine + kPrefetchBytes / 4);
    } else {
      UNROLLED_FOR (int part = 0; part < Kind::kParts; part++) {
        lines[v].parts[part] = part < Kind::kStashed
                                   ? *tile.stash++
                                   : load_as<Bytes>(tile.values[v] + line * kCacheLine);
      }
    }
  }
  if constexpr (kIsFirst && Kind::kStashed > 0) {
    if (!tile.is_followed) return;
    UNROLLED_FOR (int i = 0; i < kTileVectors * Kind::kStashed; i++)
      tile.stash[i] = lines[i / Kind::kStashed].parts[i % Kind::kStashed];
    tile.stash += kTileVectors * Kind::kStashed;
  }
}

// `result` is [vector][kTileTokens].
template <class Kind, int Tokens, bool kIsFirst>
__attribute__((noinline)) void multiply_tile(const Tile& shared, Vec* __restrict result) {
  using Sums = typename Kind::Sums;
  constexpr int kVectors = kTileVectors;
  Tile tile = shared;
  Sums sums[Tokens * kVectors] = {};
  Vec totals[Tokens * kVectors] = {};

  ROLLED_FOR (int64_t left = tile.blocks; left > 0; left -= kGroupBlocks) {
    // The first tile learns each row's sum of codes on its way, and the others start from it.
    Sums *const stashed = reinterpret_cast<Sums*>(tile.stash), code_sums[kVectors] = {};
    if constexpr (Kind::kIsScaled) {
      tile.stash += kVectors;
      UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++) {
        sums[i] = kIsFirst
                      ? Sums{}
                      : times_short(stashed[i % kVectors], tile.scales[i / kVectors].minus_zero);
      }
    }
    const char* x = tile.activations;
    int64_t blocks = lesser(left, kGroupBlocks);
    do {
      UNROLLED_FOR (int line = 0; line < Kind::kLines; line++) {
        typename Kind::Line lines[kVectors];
        read_lines<Kind, kIsFirst>(tile, line, lines);
        if constexpr (Kind::kIsScaled && kIsFirst) {
          UNROLLED_FOR (int v = 0; v < kVectors; v++)
            code_sums[v] = Kind::add_codes(code_sums[v], lines[v]);
        }
        UNROLLED_FOR (int token = 0; token < Tokens; token++) {
          const Bytes window = Kind::window(x + token * kGroupBytes<Kind>, line);
          UNROLLED_FOR (int v = 0; v < kVectors; v++)
            sums[token * kVectors + v] = Kind::add(sums[token * kVectors + v], lines[v], window);
        }
        asm("" : "+r"(x));  // or the compiler holds windows for the next line, and spills sums
      }
      x += Kind::kBlockBytes;
      UNROLLED_FOR (int v = 0; v < kVectors; v++) {
        tile.values[v] += Kind::kLines * kCacheLine;
        tile.indices[v] += Kind::kIndexLines * kCacheLine;
      }
    } while (--blocks);
    if constexpr (Kind::kIsScaled) {
      UNROLLED_FOR (int v = 0; v < kVectors && kIsFirst; v++) stashed[v] = code_sums[v];
      UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++) {
        const Scale& scale = tile.scales[i / kVectors];
        if constexpr (kIsFirst) sums[i] += times_short(code_sums[i % kVectors], scale.minus_zero);
        totals[i] += __builtin_convertvector(sums[i], Vec) * scale.step;
      }
    }
    tile.activations += Tokens * kGroupBytes<Kind>, tile.scales += Tokens;
  }
  UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++)
    result[i % kVectors * kTileTokens + i / kVectors] = Kind::kIsScaled ? totals[i] : (Vec)sums[i];
}

using TileKernel = void (*)(const Tile&, Vec*);

template <class Kind, int Tokens = kTileTokens>
TileKernel tile_kernel(int tokens, bool is_first) {
  if constexpr (Tokens > 1) {
    if (tokens < Tokens) return tile_kernel<Kind, Tokens - 1>(tokens, is_first);
  }
  return is_first ? multiply_tile<Kind, Tokens, true> : multiply_tile<Kind, Tokens, false>;
}

}  // namespace
}  // namespace asp
