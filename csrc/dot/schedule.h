// Divides an int8 or bfloat16 matmul among threads.
//
// A *token* is one row of x. The innermost loop computes one *tile* of the output, which is up to
// kTileTokens tokens by one *chunk* of the weight's rows. A *token block* is a run of tokens whose
// activations a thread converts (quantizes) once, and then multiplies by many chunks.
//
//                    chunk 0   chunk 1   chunk 2  ...
//     token block 0 [ thread A ->                     ]
//     token block 1 [ thread B ->   thread C ->       ]
//
// Each thread takes a token block, and works through its chunks. When no token block is left, a
// free thread helps with the remaining chunks of another thread's block, so that one slow core does
// not hold up the whole matmul.
#pragma once

#include "core/runtime.h"
#include "dot/tile.h"

namespace asp {
namespace {

// The tokens are spread evenly over as few tiles as possible. The first `longer_tiles` tiles have
// one token more than the others.
struct TokenBlock {
  int64_t first_token, tokens, tiles, min_tile_tokens, longer_tiles;

  TokenBlock(int64_t first, int64_t count)
      : first_token(first),
        tokens(count),
        tiles(ceil_div(count, kTileTokens)),
        min_tile_tokens(count / tiles),
        longer_tiles(count % tiles) {}
  // Returns the tile's first token, counted from the start of the block.
  int64_t tile_start(int64_t tile) const {
    return tile * min_tile_tokens + minimum(tile, longer_tiles);
  }
  int tokens_in(int64_t tile) const { return min_tile_tokens + (tile < longer_tiles); }
};

class Schedule {
 public:
  // `token_bytes` is the size of all the converted activations that one token reads.
  // `own_bytes` leaves out those that it shares with other tokens, as in a convolution.
  Schedule(int64_t tokens, int64_t token_bytes, int64_t own_bytes, int64_t chunks, int64_t threads)
      : tokens_(tokens),
        tiles_(ceil_div(tokens, kTileTokens)),
        chunks_(chunks),
        chunk_bytes_(kTilePanels * kPanel * token_bytes),
        threads_(double(chunks) * chunk_bytes_ * tiles_ < kMinParallelWork ? 1 : threads),
        token_blocks_(count_token_blocks(own_bytes)),
        taken_chunks_(token_blocks_) {}

  TokenBlock token_block(int64_t index) const {
    return {first_token(index), first_token(index + 1) - first_token(index)};
  }

  // Calls `work(token_block)` on the threads, possibly several times for one block. `work` must
  // call `take_chunks` until no chunk is left, and must return false if memory ran out. `run` then
  // returns false as well.
  template <class Work>
  bool run(const Work& work) {
    if (!taken_chunks_.data) return false;
    memset(taken_chunks_.data, 0, token_blocks_ * sizeof(int64_t));
    bool out_of_memory = false;
    const auto work_on = [&](int64_t token_block) {
      if (!work(token_block)) __atomic_store_n(&out_of_memory, true, __ATOMIC_RELAXED);
    };
    const int64_t last_blocks = minimum(token_blocks_, threads_);
    parallel_for(token_blocks_ + threads_ - 1, threads_, [&](int64_t task) {
      if (task < token_blocks_) return work_on(task);
      // The remaining tasks help with the blocks that were started last.
      for (int64_t tried = 0; tried < last_blocks; tried++) {
        const int64_t token_block = token_blocks_ - 1 - (task + tried) % last_blocks;
        const int64_t taken = __atomic_load_n(taken_chunks_.data + token_block, __ATOMIC_RELAXED);
        if (chunks_ - taken >= kMinChunksToHelp) work_on(token_block);
      }
    });
    return !out_of_memory;
  }

  // Claims some chunks of a token block for this thread, and sets `first` and `end` to their range.
  // Returns false if none is left. It claims a fraction of the remaining chunks, so the runs get
  // shorter. Long runs stream best from memory, and short runs at the end even out the load.
  bool take_chunks(int64_t token_block, int64_t& first, int64_t& end) {
    const int64_t min_count =
        ceil_div(kMinTakenWork, chunk_bytes_ * ceil_div(tiles_, token_blocks_));
    const bool may_get_help = threads_ > 1 && token_block + threads_ >= token_blocks_;
    const int64_t divisor =
        !may_get_help ? 1 : 2 * ceil_div(threads_, minimum(token_blocks_, threads_));
    const int64_t remaining =
        chunks_ - __atomic_load_n(taken_chunks_.data + token_block, __ATOMIC_RELAXED);
    const int64_t count = maximum(remaining / divisor, min_count);
    first = __atomic_fetch_add(taken_chunks_.data + token_block, count, __ATOMIC_RELAXED);
    end = minimum(first + count, chunks_);
    return first < end;
  }

 private:
  // A token block should fit in the L2 cache.
  static constexpr int64_t kTokenBlockBytes = 384 << 10, kMinBlockTokens = 48,
                           kMaxBlockTokens = 256;
  // Work is measured as the bytes of a dense weight times the number of tiles that the tokens fill.
  // A matmul with less than kMinParallelWork runs on one thread, and `take_chunks` claims at least
  // kMinTakenWork at a time.
  static constexpr int64_t kMinParallelWork = 256 << 10, kMinTakenWork = 64 << 10;
  // A helping thread must quantize the token block again, which takes about as long as one chunk.
  // So a thread helps only if at least this many chunks are left.
  static constexpr int64_t kMinChunksToHelp = 3;
  // If there are at least kManyChunks / 2 chunks for each thread, all the threads can stay busy on
  // one token block.
  static constexpr int64_t kManyChunks = 64;

  int64_t first_token(int64_t token_block) const {
    return minimum(tiles_ * token_block / token_blocks_ * kTileTokens, tokens_);
  }

  // Every token block reads and decodes the whole compressed weight again, so fewer blocks are
  // better. But if there are too few chunks to keep the threads busy, each gets a block of its own.
  int64_t count_token_blocks(int64_t token_bytes) const {
    const int64_t fitting = minimum(kTokenBlockBytes / token_bytes, kMaxBlockTokens);
    const int64_t token_blocks = ceil_div(tokens_, maximum(fitting, kMinBlockTokens));
    if (chunks_ >= kManyChunks * threads_ / 2) return token_blocks;
    return maximum(token_blocks,
                   minimum(round_up(token_blocks, threads_), tokens_ / kMinBlockTokens));
  }

  const int64_t tokens_, tiles_, chunks_, chunk_bytes_, threads_, token_blocks_;
  const Memory<int64_t> taken_chunks_;  // The number of claimed chunks in each token block.
};

}  // namespace
}  // namespace asp
