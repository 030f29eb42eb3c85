// Computes the gradient of a weight [outputs, inputs] only for the entries that its mask keeps.
// Each such entry is a dot product of one column of the layer's input x and one column of the
// output's gradient. The sum runs over the *tokens*, which are the rows of x, or the output pixels
// of a convolution. A `KeptGradient` job holds those two tensors, the mask `kept` and the result.
//
// The tokens are transposed one *chunk* at a time, so that each of the kLanes lanes of a vector
// (`Vec`) holds one token. A *block* is kBlock (32) consecutive inputs, and a *tile* is one block
// of a chunk of x. A *slot* holds the running sum of one kept entry:
//
//     x     [block][vector][input]    one tile stays in the L1 cache
//     grad  [output][vector]          streams from the L2 cache
//     sums  [block][output][slot]
//
// Pruned entries cost nothing. Every FMA needs one load, so the CPU's load units limit the speed.
#pragma once

#include "core/runtime.h"
#include "cpu/tile_load.h"

namespace asp {
namespace {

// A *pass* computes this many kept entries of one output together. Each needs a register for its
// pointer into the tile.
constexpr int kEntriesPerPass = minimum(kLanes, 8);
// A chunk is a whole number of *steps*. A step is 64 tokens, which is this many vectors.
constexpr int kChunkStep = 64 / kLanes;
constexpr int kMaxChunkSteps = 4;
// A *patch* is the range of outputs that one parallel task computes.
constexpr int64_t kMaxPatchOutputs = 256;
constexpr int64_t kTasksPerThread = 8;

// Partly sums the lanes of every dots[i], and collects the results in dots[0]. Afterwards, the
// total of the original dots[i] is the sum of lanes i, i + kEntriesPerPass, and so on, of dots[0].
template <int Size = kEntriesPerPass / 2>
ASP_INLINE void sum_lanes(Vec (&dots)[kEntriesPerPass]) {
  UNROLLED_FOR (int i = 0; i < Size; i++) {
    // Swaps the odd runs of `Size` lanes in the first vector with the even runs in the second.
    swap_blocks<Size>(dots[i], dots[i + Size], std::make_integer_sequence<int, kLanes>());
    dots[i] += dots[i + Size];
  }
  if constexpr (Size > 1) sum_lanes<Size / 2>(dots);
}

// Adds one chunk's dot products to `sums[row][slots]`, for one tile of x and `rows` outputs. The
// chunk has `Vectors` vectors of tokens. `kept[row]` is the mask, with one bit for each input of
// the tile.
template <int Vectors>
__attribute__((noinline)) void dot_rows(const Vec* tile, const Vec* grad, const uint32_t* kept,
                                        int64_t rows, float* sums, int64_t slots) {
  typedef float Totals __attribute__((vector_size(kEntriesPerPass * 4)));
  constexpr int kTileLines = Vectors * kBlock * sizeof(Vec) / kCacheLine;
  ROLLED_FOR (int64_t row = 0; row < rows; row++, grad += Vectors, sums += slots) {
    // Prefetch the next tile, four cache lines for each row.
    for (int64_t line = 4 * row; line < minimum(4 * row + 4, kTileLines); line++)
      __builtin_prefetch((const void*)((uintptr_t)tile + (kTileLines + line) * kCacheLine), 0, 2);
    prefetch(sums, 8 * kCacheLine);
    float* slot = sums;
    ROLLED_FOR (uint32_t remaining_bits = kept[row]; remaining_bits; slot += kEntriesPerPass) {
      const Vec* inputs[kEntriesPerPass];
      // If the bits run out, the rest of the pass computes input 31 into slots that nothing reads.
      UNROLLED_FOR (int i = 0; i < kEntriesPerPass; i++, remaining_bits &= remaining_bits - 1)
        inputs[i] = offset_by_bytes(tile, __builtin_ctz(remaining_bits | 1u << 31) * sizeof(Vec));
      Vec dots[kEntriesPerPass] = {};
      UNROLLED_FOR (int vector = 0; vector < Vectors; vector++) {
        const Vec factor = grad[vector];
        UNROLLED_FOR (int i = 0; i < kEntriesPerPass; i++)
          dots[i] += factor * inputs[i][vector * kBlock];
      }
      sum_lanes(dots);
      Totals parts[kLanes / kEntriesPerPass], totals = load_as<Totals>(slot);
      memcpy(parts, dots, sizeof parts);
      UNROLLED_FOR (const Totals& part : parts) totals += part;
      memcpy(slot, &totals, sizeof totals);
    }
  }
}

// Returns the instance of `dot_rows` for a chunk size that is known only at run time.
template <int ChunkSteps = kMaxChunkSteps>
auto row_kernel(int steps) {
  if constexpr (ChunkSteps > 1) {
    if (steps < ChunkSteps) return row_kernel<ChunkSteps - 1>(steps);
  }
  return dot_rows<ChunkSteps * kChunkStep>;
}

// Converts the mask to `bits[block][output]`, with one bit for each input. Returns the number of
// slots to allocate for each output in each block. That is the most kept entries that any output
// has in a block, rounded up to a multiple of kEntriesPerPass.
int64_t read_mask(const KeptGradient& job, uint32_t* bits) {
  // Here and in `scatter_sums`, a task takes a *panel* of kPanel (16) outputs.
  int fullest = 0;
  parallel_for(ceil_div(job.outputs, kPanel), job.threads, [&](int64_t panel) {
    int panel_fullest = 0;
    for (int64_t row = panel * kPanel; row < minimum((panel + 1) * kPanel, job.outputs); row++) {
      for (int64_t input = 0; input < job.inputs; input += kBlock) {
        uint64_t flags[kBlock / 8] = {};
        const uint8_t* from = job.kept + row * job.inputs + input;
        job.inputs - input >= kBlock ? memcpy(flags, from, kBlock)
                                     : memcpy(flags, from, job.inputs - input);
        uint32_t word = 0;  // The multiplication below gathers the lowest bit of each byte.
        UNROLLED_FOR (int i = 0; i < kBlock / 8; i++)
          word |= (flags[i] & 0x0101010101010101) * 0x0102040810204080 >> 56 << 8 * i;
        bits[input / kBlock * job.outputs + row] = word;
        panel_fullest = maximum(panel_fullest, __builtin_popcount(word));
      }
    }
    // An atomic version of fullest = max(fullest, panel_fullest).
    int seen = __atomic_load_n(&fullest, __ATOMIC_RELAXED);
    while (panel_fullest > seen &&
           !__atomic_compare_exchange_n(&fullest, &seen, panel_fullest, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
    }
  });
  return round_up(fullest, kEntriesPerPass);
}

// Transposes one chunk of tokens into `x` and `grad`, in the layouts at the top of this file.
template <class Scalar>
void load_chunk(const KeptGradient& job, int64_t first_token, int vectors, Vec* x, Vec* grad) {
  parallel_for(2 * vectors, job.threads, [&](int64_t task) {
    const bool is_x = task < vectors;
    const int64_t vector = task % vectors, token = first_token + vector * kLanes;
    const int count = maximum(0, minimum(kLanes, job.tokens - token));
    const Image& image = is_x ? job.x_image : job.grad_image;
    const Scalar* from = static_cast<const Scalar*>(is_x ? job.x : job.grad);
    // `image` gives the tensor's layout, and `windows` finds each token's inputs in it. `load_tile`
    // then copies a range of those inputs, with one token in each lane.
    const ConvWindows windows(image, token, count);
    for (int64_t first = 0; first < (is_x ? job.inputs : job.outputs); first += kBlock) {
      Vec grad_block[kBlock], *block = is_x ? x + first * vectors + vector * kBlock : grad_block;
      if (count == 0) memset(block, 0, sizeof grad_block);
      load_tile(from, image, windows, first, first + kBlock, block);
      if (is_x) continue;
      UNROLLED_FOR (int i = 0; i < kBlock; i++)
        grad[(first + i) * vectors + vector] = grad_block[i];
    }
  });
}

// Writes each slot's sum to its entry of the dense result, and zeros to the pruned entries.
void scatter_sums(const KeptGradient& job, const uint32_t* bits, const float* sums, int64_t slots) {
  advise_huge_pages(job.result, job.outputs * job.inputs * sizeof(float));
  parallel_for(ceil_div(job.outputs, kPanel), job.threads, [&](int64_t panel) {
    const int64_t first = panel * kPanel, end = minimum(first + kPanel, job.outputs);
    memset(job.result + first * job.inputs, 0, (end - first) * job.inputs * sizeof(float));
    for (int64_t input = 0; input < job.inputs; input += kBlock) {
      for (int64_t row = first, position = input / kBlock * job.outputs + row; row < end;
           row++, position++) {
        const float* slot = sums + position * slots;
        for (uint32_t remaining_bits = bits[position]; remaining_bits;
             remaining_bits &= remaining_bits - 1)
          job.result[row * job.inputs + input + __builtin_ctz(remaining_bits)] = *slot++;
      }
    }
  });
}

// Fills `job.result`. `Scalar` is the type of x and of the output's gradient.
template <class Scalar>
Status kept_gradient(const KeptGradient& job) {
  const int64_t blocks = ceil_div(job.inputs, kBlock), outputs = job.outputs;
  const Memory<uint32_t> bits(blocks * outputs);
  if (!bits.data) return ASP_OUT_OF_MEMORY;
  const int64_t slots = read_mask(job, bits.data);
  // A tile takes 32 KiB if the L1 data cache is large (48 KiB or more), and otherwise 24 KiB.
  const int64_t chunk_steps = kMaxChunkSteps - !has_large_l1;
  const int64_t max_vectors = chunk_steps * kChunkStep;
  const Memory<float> sums(blocks * outputs * slots);
  const Memory<Vec> x(blocks * kBlock * max_vectors);
  const Memory<Vec> grad(round_up(outputs, kBlock) * max_vectors);
  if (!sums.data || !x.data || !grad.data) return ASP_OUT_OF_MEMORY;

  const int64_t patches = ceil_div(outputs, kMaxPatchOutputs);
  const int64_t block_splits = minimum(blocks, ceil_div(kTasksPerThread * job.threads, patches));
  const int64_t steps = ceil_div(job.tokens, kChunkStep * kLanes);
  for (int64_t step = 0; step < steps; step += chunk_steps) {
    const int taken = minimum(chunk_steps, steps - step), vectors = taken * kChunkStep;
    load_chunk<Scalar>(job, step * kChunkStep * kLanes, vectors, x.data, grad.data);
    parallel_for(patches * block_splits, job.threads, [&](int64_t task) {
      const int64_t patch = task / block_splits, block_split = task % block_splits;
      const int64_t row = outputs * patch / patches, rows = outputs * (patch + 1) / patches - row;
      for (int64_t block = blocks * block_split / block_splits;
           block < blocks * (block_split + 1) / block_splits; block++) {
        const int64_t position = block * outputs + row;
        if (step == 0) memset(sums.data + position * slots, 0, rows * slots * sizeof(float));
        row_kernel(taken)(x.data + block * kBlock * vectors, grad.data + row * vectors,
                          bits.data + position, rows, sums.data + position * slots, slots);
      }
    });
  }
  scatter_sums(job, bits.data, sums.data, slots);
  return ASP_DONE;
}

}  // namespace
}  // namespace asp
