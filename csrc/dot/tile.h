// A few vectors of rows times a few tokens, over all inputs. `Kind` is a format's arithmetic.
//
//     activations  [group][token][kScaleGroup inputs]
//     scales       [group][token]
//
// The first tile of tokens expands the packed lines as they stream from memory, and leaves them in
// a stash for the other tiles.
#pragma once

#include "core/problem.h"
#include "dot/instructions.h"

namespace asp {
namespace {

#ifndef TV
#define TV 2
#endif
#ifndef TT
#define TT 8
#endif
#ifndef PF
#define PF 1024
#endif
constexpr int kTileVectors = kLanes == 4 ? 4 : kLanes == 8 ? 2 : TV;
constexpr int kTileTokens = kLanes == 16 ? TT : 4;
constexpr int kGroupBlocks = kScaleGroup / kBlock;
constexpr int kPrefetchBytes = PF;

struct Tile {
  const char *values[kTileVectors], *indices[kTileVectors];
  const char* activations;
  const float* scales;
  int64_t blocks;
  Bytes* stash;  // null if no tile follows
};

template <class Kind>
constexpr int64_t stash_bytes(int64_t blocks) {
  return kTileVectors * (blocks * Kind::kLines * sizeof(typename Kind::Line) +
                         ceil_div(blocks, kGroupBlocks) * sizeof(Bytes));
}

template <class Kind, int Tokens, bool kIsFirst>
__attribute__((noinline)) void multiply_tile(const Tile& shared, Vec* __restrict totals) {
  using Sums = typename Kind::Sums;
  using Line = typename Kind::Line;
  constexpr int kVectors = kTileVectors, kGroupBytes = kGroupBlocks * Kind::kBlockBytes;
  Tile tile = shared;
  const bool is_stashed = tile.stash;
  Sums sums[Tokens][kVectors] = {};
  UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++) totals[i] = Vec{};

  ROLLED_FOR (int64_t left = tile.blocks; left > 0; left -= kGroupBlocks) {
    Sums *const starts = reinterpret_cast<Sums*>(tile.stash), excess[kVectors] = {};
    if (Kind::kHasExcess && (!kIsFirst || is_stashed)) tile.stash += kVectors;
    if constexpr (Kind::kIsScaled) {
      UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++)
        sums[i / kVectors][i % kVectors] =
            Kind::kHasExcess && !kIsFirst ? starts[i % kVectors] : Sums{};
    }
    const char* x = tile.activations;
    ROLLED_FOR (int64_t block = lesser(left, kGroupBlocks); block > 0; block--) {
      UNROLLED_FOR (int line = 0; line < Kind::kLines; line++) {
        Line lines[kVectors];
        UNROLLED_FOR (int v = 0; v < kVectors; v++) {
          if constexpr (kIsFirst) {
            lines[v] = Kind::expand(tile.values[v], tile.indices[v], line);
            if constexpr (Kind::kHasExcess) excess[v] = Kind::add_excess(excess[v], lines[v]);
            if (v * kLanes % kPanel) continue;
            prefetch(tile.values[v], line * kCacheLine + kPrefetchBytes);
            if (line < Kind::kIndexLines)
              prefetch(tile.indices[v], line * kCacheLine + kPrefetchBytes / 2);
          } else {
            lines[v] = reinterpret_cast<const Line*>(tile.stash)[v];
          }
        }
        if (!kIsFirst || is_stashed) {
          UNROLLED_FOR (int v = 0; v < kVectors && kIsFirst; v++)
            reinterpret_cast<Line*>(tile.stash)[v] = lines[v];
          tile.stash += kVectors * sizeof(Line) / sizeof(Bytes);
        }
        UNROLLED_FOR (int token = 0; token < Tokens; token++) {
          const Bytes window = Kind::window(x + token * kGroupBytes, line);
          UNROLLED_FOR (int v = 0; v < kVectors; v++)
            sums[token][v] = Kind::add(sums[token][v], lines[v], window);
        }
        asm("" : "+r"(x));  // or the compiler holds windows for the next line, and spills sums
      }
      x += Kind::kBlockBytes;
      UNROLLED_FOR (int v = 0; v < kVectors; v++) {
        tile.values[v] += Kind::kLines * kCacheLine;
        tile.indices[v] += Kind::kIndexLines * kCacheLine;
      }
    }
    if constexpr (Kind::kIsScaled) {
      UNROLLED_FOR (int v = 0; v < kVectors; v++)
        if (Kind::kHasExcess && kIsFirst && is_stashed) starts[v] = -excess[v];
      UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++) {
        const Sums exact = sums[i / kVectors][i % kVectors] - excess[i % kVectors];
        totals[i] += __builtin_convertvector(exact, Vec) * tile.scales[i / kVectors];
      }
      asm("" ::: "memory");  // the totals stay there: the registers are for the sums
    }
    tile.activations += Tokens * kGroupBytes, tile.scales += Tokens;
  }
  if constexpr (!Kind::kIsScaled) {
    UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++)
      totals[i] = sums[i / kVectors][i % kVectors];
  }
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
