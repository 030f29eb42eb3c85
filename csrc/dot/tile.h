// The innermost loop of the matmuls that use int8 or bfloat16 dot-product instructions. It computes
// one *tile* of the output: a few vectors of weight rows times a few *tokens* (rows of x), summed
// over all inputs. Each of the kLanes lanes of a vector holds one weight row.
//
// The weight is stored in *panels* of kPanel (16) rows, which are cut into *blocks* of kBlock (32)
// inputs. A block consists of *lines* of kCacheLine (64) bytes, with four bytes for each row. A
// sparse format has lines of kept values, and lines of *indices* that say which input each value
// belongs to. To *unpack* a line is to expand it into the vectors that the instructions take.
//
// The tile's activations are in *groups* of up to kActivationGroup (128) inputs. A table gives each
// group's address and, in a quantized format, its scale and zero point:
//
//     groups  [group][token]
//
// Several tiles of tokens use the same rows. The first tile unpacks the weights as they stream from
// memory and saves them in a buffer, from which the later tiles read:
//
//     unpacked_weights  for each group:  [vector]                     each row's sum of weights
//                                        [block][line][vector][part]  the unpacked lines
//
// The sums of weights are there only for a quantized format, to correct for the zero point.
//
// A format may have *group scales*: an integer factor for each row of every kScaledLines lines. The
// products of those lines are then summed separately, and that sum is multiplied by its scale.
//
// `Microkernel` is a format's arithmetic, such as `Int8` in int8.h. It provides:
//
//     kIsQuantized                whether the sums are integers that need scales
//     kHasGroupScales             whether the format has group scales
//     kValueLines, kIndexLines    the stored lines of values and of indices in one block of a panel
//     kLines                      the lines that a block unpacks to
//     kBlockBytes                 the size of one token's activations for one block
//     Sums                        the type of an accumulator
//     Line, kParts                an unpacked line for kLanes rows; it consists of kParts vectors,
//                                 its *parts*, such as shuffle indices and values
//     kBufferedParts              how many parts are saved in the buffer; a part after those is
//                                 the stored values, which are loaded from the weight again
//     unpack(values, indices, i)  returns line i of a block as a `Line`
//     window(activations, i)      loads the *window*: the activations from which line i selects
//     accumulate(sums, line, x)   adds the dot products of a line and a window to the sums
//
// A quantized format also provides:
//
//     accumulate_weights(...)     adds a line's weights to the sums
//     times_zero_point(...)       multiplies sums of weights by the negated zero point
//     kActivationOffset           what is added to the activations to store them
//     kStoresNegations            whether a window holds negated activations too
//     kMaxValue                   the integer that stands for a row's scale
//     kHeadroom                   a divisor of the scales that prevents overflow
//     scale_sums(sums, scales)    applies group scales to sums of products, if there are any
//     scale_weight_sums(...)      does the same for sums of weights
#pragma once

#include "dot/quantizer.h"

namespace asp {
namespace {

constexpr int kTileVectors = kLanes == 4 ? 4 : 2;        // Vectors of weight rows in a tile.
constexpr int kTileTokens = kLanes == 16 ? 8 : 4;        // The most tokens in a tile.
constexpr int kGroupBlocks = kActivationGroup / kBlock;  // Blocks in a group of activations.
constexpr int kScaledLines = 4;                          // The lines that share a group scale.
// The weight's panels in a tile.
constexpr int kTilePanels = kTileVectors * kLanes / kPanel;

// The inputs of `multiply_tile`, which advances the pointers in its own copy.
struct Tile {
  const char *values[kTileVectors], *indices[kTileVectors];
  const int8_t* group_scales[kTileVectors];
  // The number of blocks in a row of the weight, and in each group. The last group may have fewer.
  int64_t blocks, group_blocks;
  // `Bytes` is one vector, with four bytes in each lane. A `Vec` has one float in each lane.
  Bytes* unpacked_weights;
  bool has_next_tile;  // Whether more tokens follow. If not, the unpacked lines are not saved.
};

// Returns the size of the buffer `unpacked_weights`, for rows of this many blocks and groups.
template <class Microkernel>
constexpr int64_t unpacked_weight_bytes(int64_t blocks, int64_t groups) {
  return (blocks * Microkernel::kLines * Microkernel::kBufferedParts + groups) * kTileVectors *
         sizeof(Bytes);
}

// Reads one line for each vector of rows. The first tile unpacks the lines and saves them in the
// buffer, and the later tiles load them from there.
template <class Microkernel, bool kIsFirstTile>
ASP_INLINE void read_lines(Tile& tile, int line,
                           typename Microkernel::Line (&lines)[kTileVectors]) {
  UNROLLED_FOR (int v = 0; v < kTileVectors; v++) {
    if constexpr (kIsFirstTile) {
      lines[v] = Microkernel::unpack(tile.values[v], tile.indices[v], line);
      if (v * kLanes % kPanel) continue;  // A panel's vectors share a cache line.
      if (line < Microkernel::kValueLines)
        prefetch<kToL2>(tile.values[v], line * kCacheLine + kPrefetchBytes);
      if (line == 0 && Microkernel::kHasGroupScales)
        prefetch<kToL2>(tile.group_scales[v], kPrefetchBytes / 4);
      if (line < Microkernel::kIndexLines)
        prefetch<kToL2>(tile.indices[v], line * kCacheLine + kPrefetchBytes / 4);
    } else {
      UNROLLED_FOR (int part = 0; part < Microkernel::kParts; part++) {
        lines[v].parts[part] = part < Microkernel::kBufferedParts
                                   ? *tile.unpacked_weights++
                                   : load_as<Bytes>(tile.values[v] + line * kCacheLine);
      }
    }
  }
  if constexpr (kIsFirstTile && Microkernel::kBufferedParts > 0) {
    if (!tile.has_next_tile) return;
    UNROLLED_FOR (int i = 0; i < kTileVectors * Microkernel::kBufferedParts; i++)
      tile.unpacked_weights[i] =
          lines[i / Microkernel::kBufferedParts].parts[i % Microkernel::kBufferedParts];
    tile.unpacked_weights += kTileVectors * Microkernel::kBufferedParts;
  }
}

// Adds the products of `Lines` lines of a block, from line `first` on, to `sums[token][vector]`.
// The first tile also adds the lines' weights to `weight_sums[vector]`. A token's activations for
// the block are at x[token] + offset.
template <class Microkernel, int Lines, bool kIsFirstTile, int Tokens, class Sums>
ASP_INLINE void multiply_lines(Tile& tile, int first, const char* (&x)[Tokens], int64_t& offset,
                               Sums* sums, Sums* weight_sums) {
  constexpr int kVectors = kTileVectors;
  UNROLLED_FOR (int i = 0; i < Lines; i++) {
    typename Microkernel::Line lines[kVectors];
    read_lines<Microkernel, kIsFirstTile>(tile, first + i, lines);
    if constexpr (Microkernel::kIsQuantized && kIsFirstTile) {
      UNROLLED_FOR (int v = 0; v < kVectors; v++)
        weight_sums[v] = Microkernel::accumulate_weights(weight_sums[v], lines[v]);
    }
    UNROLLED_FOR (int token = 0; token < Tokens; token++) {
      const Bytes window = Microkernel::window(x[token] + offset, first + i);
      UNROLLED_FOR (int v = 0; v < kVectors; v++)
        sums[token * kVectors + v] =
            Microkernel::accumulate(sums[token * kVectors + v], lines[v], window);
    }
    // Pretend that the offset changed. Otherwise the compiler would keep windows in registers for
    // the next line, and would have to spill the sums to memory.
    asm("" : "+r"(offset));
  }
}

// Does the same for a whole block, with its group scales if it has any, and moves on to the next.
template <class Microkernel, bool kIsFirstTile, int Tokens, class Sums>
ASP_INLINE void multiply_block(Tile& tile, const char* (&x)[Tokens], int64_t& offset, Sums* sums,
                               Sums* weight_sums) {
  if constexpr (Microkernel::kHasGroupScales) {
    UNROLLED_FOR (int first = 0; first < Microkernel::kLines; first += kScaledLines) {
      Sums unscaled[Tokens * kTileVectors] = {}, unscaled_weights[kTileVectors] = {};
      multiply_lines<Microkernel, kScaledLines, kIsFirstTile>(tile, first, x, offset, unscaled,
                                                              unscaled_weights);
      UNROLLED_FOR (int v = 0; v < kTileVectors; v++) {
        const int8_t* const scales = tile.group_scales[v];
        tile.group_scales[v] += kPanel;
        if constexpr (kIsFirstTile)
          weight_sums[v] += Microkernel::scale_weight_sums(unscaled_weights[v], scales);
        UNROLLED_FOR (int i = v; i < Tokens * kTileVectors; i += kTileVectors)
          sums[i] += Microkernel::scale_sums(unscaled[i], scales);
      }
    }
  } else {
    multiply_lines<Microkernel, Microkernel::kLines, kIsFirstTile>(tile, 0, x, offset, sums,
                                                                   weight_sums);
  }
  UNROLLED_FOR (int v = 0; v < kTileVectors; v++) {
    tile.values[v] += Microkernel::kValueLines * kCacheLine;
    tile.indices[v] += Microkernel::kIndexLines * kCacheLine;
  }
}

// Computes one tile of `Tokens` tokens, and writes its float sums to `totals[vector][kTileTokens]`.
template <class Microkernel, int Tokens, bool kIsFirstTile>
__attribute__((noinline)) void multiply_tile(const Tile& arguments, const ActivationGroup* groups,
                                             Vec* totals) {
  using Sums = typename Microkernel::Sums;
  constexpr int kVectors = kTileVectors;
  Tile tile = arguments;
  Sums sums[Tokens * kVectors] = {};  // For the current group if quantized, else for all inputs.
  // The position in `totals` of each of the sums.
  const auto position = [](int i) { return i % kVectors * kTileTokens + i / kVectors; };
  UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++) totals[position(i)] = Vec{};

  int64_t blocks_left = tile.blocks;
  do {
    // The activations' zero point adds the term negated_zero_point * (the row's sum of weights) to
    // a group's sum. The first tile computes the sums of weights as it goes, so it adds the term
    // last. Later tiles read the saved sums of weights, and start from the term.
    Sums *const saved_weight_sums = reinterpret_cast<Sums*>(tile.unpacked_weights),
                weight_sums[kVectors] = {};
    if constexpr (Microkernel::kIsQuantized) {
      tile.unpacked_weights += kVectors;
      UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++) {
        sums[i] = kIsFirstTile ? Sums{}
                               : Microkernel::times_zero_point(saved_weight_sums[i % kVectors],
                                                               groups[i / kVectors]);
      }
    }
    const char* x[Tokens];
    UNROLLED_FOR (int token = 0; token < Tokens; token++) x[token] = groups[token].bytes;
    const int64_t end = minimum(blocks_left, tile.group_blocks) * Microkernel::kBlockBytes;
    int64_t offset = 0;
    do {
      multiply_block<Microkernel, kIsFirstTile>(tile, x, offset, sums, weight_sums);
    } while ((offset += Microkernel::kBlockBytes) < end);
    if constexpr (Microkernel::kIsQuantized) {
      UNROLLED_FOR (int v = 0; v < kVectors && kIsFirstTile; v++)
        saved_weight_sums[v] = weight_sums[v];
      UNROLLED_FOR (int token = 0; token < Tokens; token++) {
        const float scale = groups[token].scale;
        UNROLLED_FOR (int v = 0; v < kVectors; v++) {
          Sums& sum = sums[token * kVectors + v];
          if constexpr (kIsFirstTile)
            sum += Microkernel::times_zero_point(weight_sums[v], groups[token]);
          totals[v * kTileTokens + token] += __builtin_convertvector(sum, Vec) * scale;
        }
      }
    }
    groups += Tokens;
  } while ((blocks_left -= tile.group_blocks) > 0);
  if constexpr (!Microkernel::kIsQuantized) {
    UNROLLED_FOR (int i = 0; i < Tokens * kVectors; i++) totals[position(i)] = sums[i];
  }
}

using TileKernel = void (*)(const Tile&, const ActivationGroup*, Vec*);

// Returns the instance of `multiply_tile` for a number of tokens that is known only at run time.
template <class Microkernel, int Tokens = kTileTokens>
TileKernel tile_kernel(int tokens, bool is_first_tile) {
  if constexpr (Tokens > 1) {
    if (tokens < Tokens) return tile_kernel<Microkernel, Tokens - 1>(tokens, is_first_tile);
  }
  return is_first_tile ? multiply_tile<Microkernel, Tokens, true>
                       : multiply_tile<Microkernel, Tokens, false>;
}

}  // namespace
}  // namespace asp
