// The kept entries of a weight's gradient: each is a dot product over the tokens.
//
// A chunk of tokens at a time is transposed, so that a vector spans tokens:
//
//     x      [block of 32 inputs][vector][input]     one block is a tile, and stays in L1
//     grad   [output][vector]                        streams past it from L2
//     sums   [block][output][slot]                   a slot for each kept entry of the block
//
// Pruned entries cost nothing. As in tile_multiply.h, one load feeds one FMA.
#pragma once

#include "core/runtime.h"
#include "cpu/tile_load.h"

namespace asp {
namespace {

constexpr int kPass = lesser(kLanes, 8);  // entries in flight together; each needs a pointer
constexpr int kChunkStep = 64 / kLanes;   // vectors
constexpr int kMostChunkSteps = 4;
constexpr int64_t kMostPatchOutputs = 256;
constexpr int64_t kTasksPerThread = 8;

// Leaves the total of dots[i] in lane i of dots[0], and in every kPass-th lane after it.
template <int Size = kPass / 2>
ASP_INLINE void fold(Vec (&dots)[kPass]) {
  UNROLLED_FOR (int i = 0; i < Size; i++) {
    swap_blocks<Size>(dots[i], dots[i + Size], std::make_integer_sequence<int, kLanes>());
    dots[i] += dots[i + Size];
  }
  if constexpr (Size > 1) fold<Size / 2>(dots);
}

template <int Vectors>
__attribute__((noinline)) void dot_rows(const Vec* tile, const Vec* grad, const uint32_t* kept,
                                        int64_t rows, float* sums, int64_t slots) {
  typedef float Totals __attribute__((vector_size(kPass * 4)));
  constexpr int kTileLines = Vectors * kBlock * sizeof(Vec) / kCacheLine;
  ROLLED_FOR (int64_t row = 0; row < rows; row++, grad += Vectors, sums += slots) {
    for (int64_t line = 4 * row; line < lesser(4 * row + 4, kTileLines); line++)
      __builtin_prefetch((const void*)((uintptr_t)tile + (kTileLines + line) * kCacheLine), 0, 2);
    prefetch(sums, 8 * kCacheLine);
    float* slot = sums;
    ROLLED_FOR (uint32_t places = kept[row]; places; slot += kPass) {
      const Vec* inputs[kPass];
      UNROLLED_FOR (int i = 0; i < kPass; i++, places &= places - 1)
        inputs[i] = moved(tile, __builtin_ctz(places | 1u << 31) * sizeof(Vec));
      Vec dots[kPass] = {};
      UNROLLED_FOR (int vector = 0; vector < Vectors; vector++) {
        const Vec factor = grad[vector];
        UNROLLED_FOR (int i = 0; i < kPass; i++) dots[i] += factor * inputs[i][vector * kBlock];
      }
      fold(dots);
      Totals parts[kLanes / kPass], totals = load_as<Totals>(slot);
      memcpy(parts, dots, sizeof parts);
      UNROLLED_FOR (const Totals& part : parts) totals += part;
      memcpy(slot, &totals, sizeof totals);
    }
  }
}

template <int Steps = kMostChunkSteps>
auto row_kernel(int steps) {
  if constexpr (Steps > 1) {
    if (steps < Steps) return row_kernel<Steps - 1>(steps);
  }
  return dot_rows<Steps * kChunkStep>;
}

// Fills `bits`, [block][output], and returns the slots that the fullest block needs.
int64_t read_mask(const KeptGradient& job, uint32_t* bits) {
  int fullest = 0;
  parallel_for(ceil_div(job.outputs, kPanel), job.threads, [&](int64_t panel) {
    int own = 0;
    for (int64_t row = panel * kPanel; row < lesser((panel + 1) * kPanel, job.outputs); row++) {
      for (int64_t input = 0; input < job.inputs; input += kBlock) {
        uint64_t flags[kBlock / 8] = {};
        const uint8_t* from = job.kept + row * job.inputs + input;
        job.inputs - input >= kBlock ? memcpy(flags, from, kBlock)
                                     : memcpy(flags, from, job.inputs - input);
        uint32_t word = 0;  // the product gathers the lowest bit of each byte
        UNROLLED_FOR (int i = 0; i < kBlock / 8; i++)
          word |= (flags[i] & 0x0101010101010101) * 0x0102040810204080 >> 56 << 8 * i;
        bits[input / kBlock * job.outputs + row] = word;
        own = greater(own, __builtin_popcount(word));
      }
    }
    int seen = __atomic_load_n(&fullest, __ATOMIC_RELAXED);
    while (own > seen && !__atomic_compare_exchange_n(&fullest, &seen, own, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
    }
  });
  return round_up(fullest, kPass);
}

template <class Scalar>
void load_chunk(const KeptGradient& job, int64_t first_token, int vectors, Vec* x, Vec* grad) {
  parallel_for(2 * vectors, job.threads, [&](int64_t task) {
    const bool is_x = task < vectors;
    const int64_t vector = task % vectors, token = first_token + vector * kLanes;
    const int count = greater(0, lesser(kLanes, job.tokens - token));
    const Image& image = is_x ? job.x_image : job.grad_image;
    const Scalar* from = static_cast<const Scalar*>(is_x ? job.x : job.grad);
    const Windows windows(image, token, count);
    for (int64_t first = 0; first < (is_x ? job.inputs : job.outputs); first += kBlock) {
      Vec own[kBlock], *block = is_x ? x + first * vectors + vector * kBlock : own;
      if (count == 0) memset(block, 0, sizeof own);
      load_tile(from, image, windows, first, first + kBlock, block);
      if (is_x) continue;
      UNROLLED_FOR (int i = 0; i < kBlock; i++) grad[(first + i) * vectors + vector] = own[i];
    }
  });
}

void spread(const KeptGradient& job, const uint32_t* bits, const float* sums, int64_t slots) {
  advise_huge_pages(job.result, job.outputs * job.inputs * sizeof(float));
  parallel_for(ceil_div(job.outputs, kPanel), job.threads, [&](int64_t panel) {
    const int64_t first = panel * kPanel, end = lesser(first + kPanel, job.outputs);
    memset(job.result + first * job.inputs, 0, (end - first) * job.inputs * sizeof(float));
    for (int64_t input = 0; input < job.inputs; input += kBlock) {
      for (int64_t row = first, at = input / kBlock * job.outputs + row; row < end; row++, at++) {
        const float* slot = sums + at * slots;
        for (uint32_t places = bits[at]; places; places &= places - 1)
          job.result[row * job.inputs + input + __builtin_ctz(places)] = *slot++;
      }
    }
  });
}

template <class Scalar>
Status kept_gradient(const KeptGradient& job) {
  const int64_t blocks = ceil_div(job.inputs, kBlock), outputs = job.outputs;
  const Memory<uint32_t> bits(blocks * outputs);
  if (!bits.data) return ASP_OUT_OF_MEMORY;
  const int64_t slots = read_mask(job, bits.data);
  const int64_t chunk_steps = kMostChunkSteps - !has_large_l1;  // a tile of 32 or 24 KiB
  const int64_t most_vectors = chunk_steps * kChunkStep;
  const Memory<float> sums(blocks * outputs * slots);
  const Memory<Vec> x(blocks * kBlock * most_vectors);
  const Memory<Vec> grad(round_up(outputs, kBlock) * most_vectors);
  if (!sums.data || !x.data || !grad.data) return ASP_OUT_OF_MEMORY;

  const int64_t patches = ceil_div(outputs, kMostPatchOutputs);
  const int64_t cuts = lesser(blocks, ceil_div(kTasksPerThread * job.threads, patches));
  const int64_t steps = ceil_div(job.tokens, kChunkStep * kLanes);
  for (int64_t step = 0; step < steps; step += chunk_steps) {
    const int taken = lesser(chunk_steps, steps - step), vectors = taken * kChunkStep;
    load_chunk<Scalar>(job, step * kChunkStep * kLanes, vectors, x.data, grad.data);
    parallel_for(patches * cuts, job.threads, [&](int64_t task) {
      const int64_t patch = task / cuts, cut = task % cuts;
      const int64_t row = outputs * patch / patches, rows = outputs * (patch + 1) / patches - row;
      for (int64_t block = blocks * cut / cuts; block < blocks * (cut + 1) / cuts; block++) {
        const int64_t at = block * outputs + row;
        if (step == 0) memset(sums.data + at * slots, 0, rows * slots * sizeof(float));
        row_kernel(taken)(x.data + block * kBlock * vectors, grad.data + row * vectors,
                          bits.data + at, rows, sums.data + at * slots, slots);
      }
    });
  }
  spread(job, bits.data, sums.data, slots);
  return ASP_DONE;
}

}  // namespace
}  // namespace asp
