// How products are cut into tasks: bands of tokens, times cuts across the rows.
#pragma once

#include "dot/tile.h"

namespace asp {
namespace {

constexpr int kTilePanels = kTileVectors * kLanes / kPanel;
constexpr int64_t kBandBytes = 384 << 10, kFewestBandTokens = 48, kMostBandTokens = 256;
constexpr int64_t kTasksPerThread = 8;  // so that a thread that is held up delays no other
// In multiplies, where reading a weight from memory counts as a tile's.
constexpr int64_t kSmallestTask = 1 << 24, kSmallestShared = 1 << 21;
constexpr int64_t kFewestSharedSteps = 64;

// A further band expands the weights again. A further cut prepares its band again, unless the
// threads prepare all bands first and share them, which takes them out of their own caches.
struct Schedule {
  int64_t tokens, tiles, threads, bands, cuts;
  bool shares_bands;

  // A step is one tile's panels.
  Schedule(int64_t tokens, int64_t token_bytes, int64_t steps, int64_t most_threads)
      : tokens(tokens), tiles(ceil_div(tokens, kTileTokens)) {
    const double work = double(steps) * kTilePanels * kPanel * token_bytes * tiles * kTileTokens;
    threads = work < kSmallestShared ? 1 : most_threads;
    const int64_t most_tasks = threads == 1 ? 1 : threads * kTasksPerThread;
    const int64_t tasks = work < double(most_tasks) * kSmallestTask
                              ? round_up(greater(work / kSmallestTask, 1), threads)
                              : most_tasks;
    const int64_t fitting =
        greater(lesser(kBandBytes / token_bytes, kMostBandTokens), kFewestBandTokens);
    bands = ceil_div(tokens, fitting);
    shares_bands = bands < tasks && steps >= kFewestSharedSteps && tiles > 1;
    if (!shares_bands && bands < tasks && tokens >= threads * kFewestBandTokens)
      bands = round_up(bands, threads);
    const bool is_cheap_to_cut = shares_bands || (tiles == 1 && steps >= kFewestSharedSteps);
    cuts = lesser(ceil_div(is_cheap_to_cut ? tasks : threads, bands), steps);
  }

  int64_t first_token(int64_t band) const {
    return lesser(tiles * band / bands * kTileTokens, tokens);
  }
  int64_t tokens_in(int64_t band) const { return first_token(band + 1) - first_token(band); }
  int64_t most_tokens() const { return lesser(ceil_div(tiles, bands) * kTileTokens, tokens); }
};

}  // namespace
}  // namespace asp
