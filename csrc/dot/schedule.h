// How threads share a product. Each takes a band of tokens, and works through its rows in steps of
// one tile's panels. With no band left, a thread joins another's, so that a slow core holds up
// none.
#pragma once

#include "core/runtime.h"
#include "dot/tile.h"

namespace asp {
namespace {

constexpr int kTilePanels = kTileVectors * kLanes / kPanel;

class Schedule {
 public:
  Schedule(int64_t tokens, int64_t token_bytes, int64_t steps, int64_t threads)
      : tokens_(tokens),
        tiles_(ceil_div(tokens, kTileTokens)),
        steps_(steps),
        step_bytes_(kTilePanels * kPanel * token_bytes),
        threads_(double(steps) * step_bytes_ * tiles_ < kFewestSharedBytes ? 1 : threads),
        bands_(count_bands(token_bytes)),
        taken_(bands_) {}

  int64_t first_token(int64_t band) const {
    return lesser(tiles_ * band / bands_ * kTileTokens, tokens_);
  }
  int64_t tokens_in(int64_t band) const { return first_token(band + 1) - first_token(band); }

  // Calls `work(band)`, which takes steps until none is left. False if memory ran out.
  template <class Work>
  bool run(const Work& work) {
    if (!taken_.data) return false;
    memset(taken_.data, 0, bands_ * sizeof(int64_t));
    bool ran_out = false;
    const auto work_on = [&](int64_t band) {
      if (!work(band)) __atomic_store_n(&ran_out, true, __ATOMIC_RELAXED);
    };
    const int64_t last = lesser(bands_, threads_);
    parallel_for(bands_ + threads_ - 1, threads_, [&](int64_t task) {
      if (task < bands_) return work_on(task);
      for (int64_t tried = 0; tried < last; tried++) {
        const int64_t band = bands_ - 1 - (task + tried) % last;
        const int64_t taken = __atomic_load_n(taken_.data + band, __ATOMIC_RELAXED);
        if (steps_ - taken >= kFewestJoinedSteps) work_on(band);
      }
    });
    return !ran_out;
  }

  // A share of what is left: long streams at first, and little to wait for at the end.
  bool take(int64_t band, int64_t& first, int64_t& end) {
    const int64_t fewest = ceil_div(kFewestTakenBytes, step_bytes_ * ceil_div(tiles_, bands_));
    const int64_t sharers = threads_ == 1 ? 1 : 2 * ceil_div(threads_, lesser(bands_, threads_));
    const int64_t left = steps_ - __atomic_load_n(taken_.data + band, __ATOMIC_RELAXED);
    const int64_t count = greater(left / sharers, fewest);
    first = __atomic_fetch_add(taken_.data + band, count, __ATOMIC_RELAXED);
    end = lesser(first + count, steps_);
    return first < end;
  }

 private:
  static constexpr int64_t kBandBytes = 384 << 10, kFewestBandTokens = 48, kMostBandTokens = 256;
  // In dense weights times tiles.
  static constexpr int64_t kFewestSharedBytes = 256 << 10, kFewestTakenBytes = 64 << 10;
  // Joining a band means preparing it again, which takes about one step.
  static constexpr int64_t kFewestJoinedSteps = 3, kManySteps = 64;

  // Each further band reads and expands the weights again.
  int64_t count_bands(int64_t token_bytes) const {
    const int64_t fitting = lesser(kBandBytes / token_bytes, kMostBandTokens);
    const int64_t bands = ceil_div(tokens_, greater(fitting, kFewestBandTokens));
    if (steps_ >= kManySteps * threads_ / 2) return bands;
    return greater(bands, lesser(round_up(bands, threads_), tokens_ / kFewestBandTokens));
  }

  const int64_t tokens_, tiles_, steps_, step_bytes_, threads_, bands_;
  const Memory<int64_t> taken_;  // steps, of each band
};

}  // namespace
}  // namespace asp
