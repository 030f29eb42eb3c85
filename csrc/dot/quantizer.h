// Rounds a matmul's activations to int8, for the kernels that use dot-product instructions.
//
// A *token* is one row of x. A *group* is a run of up to kActivationGroup (128) of its inputs,
// which share a scale and a zero point. A group is padded with zeros to whole *blocks* of kBlock
// (32) inputs.
//
// A group's range is extended to include zero and is divided into 255 levels, one of which is
// exactly zero. Outliers mostly have one sign, and a symmetric range would waste levels on the
// other sign. This asymmetric range is about as accurate as a symmetric one for groups of half the
// size.
//
// `Microkernel` is a weight format's arithmetic, which decides how the rounded values are stored.
// `Vec`, `Ints` and `Bits` are SIMD vectors of kLanes floats, int32s and uint32s.
#pragma once

#include "core/kernels.h"
#include "dot/instructions.h"

namespace asp {
namespace {

// One group of one token's activations, as the matmul's innermost loop reads it:
//
//     activation = scale * kHeadroom * (the stored byte + negated_zero_point)
//
// Each quantized microkernel defines its own kHeadroom. The scale is smaller by that factor so that
// float sums cannot overflow, and the matmul multiplies its result by the factor at the end.
struct ActivationGroup {
  const char* bytes;
  float scale;
  int32_t negated_zero_point;  // An int16 in the low half, as `multiply_int16` takes it.
};

// Finding a group's scale is a long chain of dependent instructions. So this class collects kLanes
// groups, and computes their scales together, one in each lane. No lane affects another.
template <class Microkernel>
class Quantizer {
 public:
  // Queues a group of `count` activations. By the end of the next `flush`, they are stored at `to`
  // and described in `group`. Unless `smoothing` is null, activation i is first multiplied
  // by smoothing[i], which shrinks outliers.
  template <class Scalar>
  ASP_INLINE void add(const Scalar* x, const float* smoothing, int64_t count, char* to,
                      ActivationGroup& group) {
    group.bytes = to;
    if constexpr (!Microkernel::kIsQuantized) {
      memcpy(to, x, count * sizeof(Scalar));
      memset(to + count * sizeof(Scalar), 0, (round_up(count, kBlock) - count) * sizeof(Scalar));
    } else {
      // The floats are compared as integers, which makes NaN and infinity the most extreme values.
      Ints max_bits = {};
      Bits min_bits = Bits{} + kSign;
      Vec* values = values_[queued_];
      const auto add_block = [&](const Scalar* block) __attribute__((always_inline)) {
        UNROLLED_FOR (int input = 0; input < kBlock; input += kLanes) {
          Vec value = load(block + input);
          if (smoothing) value *= load(smoothing + input);
          max_bits = (Ints)value > max_bits ? (Ints)value : max_bits;
          min_bits = (Bits)value > min_bits ? (Bits)value : min_bits;
          *values++ = value;
        }
        if (smoothing) smoothing += kBlock;
      };
      ROLLED_FOR (; count >= kBlock; count -= kBlock, x += kBlock) {
        for (size_t byte = 0; byte < kBlock * sizeof(Scalar); byte += kCacheLine)
          prefetch(x, byte + kPrefetchBytes);
        add_block(x);
      }
      if (count) {
        Scalar padded[kBlock] = {};
        memcpy(padded, x, count * sizeof(Scalar));
        add_block(padded);
      }
      maxima_[queued_] = (Vec)max_bits, negated_minima_[queued_] = (Vec)(min_bits ^ kSign);
      ends_[queued_] = values, groups_[queued_] = &group;
      if (++queued_ == kLanes) flush();
    }
  }

  __attribute__((noinline)) void flush() {
    if constexpr (Microkernel::kIsQuantized) {
      if (!queued_) return;
      const Vec negated_min = reduce_max_of_each(negated_minima_);
      const Vec exact_scale = (0.5f * reduce_max_of_each(maxima_) + 0.5f * negated_min) / 127;
      // The lower limit keeps scale / kHeadroom from being subnormal.
      constexpr float kMinScale = 0x1p-126f * Microkernel::kHeadroom;
      const Vec scale = exact_scale < kMinScale ? splat(kMinScale) : exact_scale;
      const Vec inverse_scale = 1 / scale;
      // The extra 0.01 keeps the minimum from rounding to -128, which has no negation.
      const Vec zero_point = negated_min * inverse_scale + 0.01f + (kRounder - 127);
      // (scale - scale) is zero for a finite scale, and NaN for an infinite one. An infinite
      // activation thus gives NaN outputs. An output of -inf would be worse: ReLU would turn it
      // into a plausible zero.
      const Vec stored_scale = scale / Microkernel::kHeadroom + (scale - scale);
      const Bits negated_zero_point = -((Bits)zero_point + Microkernel::kActivationOffset) & 0xffff;
      ROLLED_FOR (int i = 0, count = queued_; i < count; i++) {
        ActivationGroup& group = *groups_[i];
        group.scale = stored_scale[i], group.negated_zero_point = negated_zero_point[i];
        round_group(values_[i], ends_[i], inverse_scale[i], zero_point[i],
                    const_cast<char*>(group.bytes));
      }
      queued_ = 0;
    }
  }

 private:
  static constexpr uint32_t kSign = 0x80000000;
  // Adding this to a float leaves the nearest integer in the low bits of the mantissa.
  static constexpr float kRounder = 0x1.8p23f;
  static constexpr uint32_t kRounderBits = 0x4b400000;

  // `zero_point` includes kRounder.
  static ASP_INLINE void round_group(const Vec* values, const Vec* end, float inverse_scale,
                                     float zero_point, char* to) {
    ROLLED_FOR (; values < end; to += Microkernel::kBlockBytes) {
      Ints rounded[kBlock / kLanes];
      UNROLLED_FOR (Ints& lanes : rounded)
        lanes = (Ints)((Bits)(*values++ * inverse_scale + zero_point) - kRounderBits);
      store_block<Microkernel::kActivationOffset, Microkernel::kStoresNegations>(to, rounded);
    }
  }

  Vec values_[kLanes][kActivationGroup / kLanes];  // Each queued group's smoothed activations.
  // Their extremes so far are still spread over the lanes of a vector.
  Vec maxima_[kLanes] = {}, negated_minima_[kLanes] = {};
  const Vec* ends_[kLanes];
  ActivationGroup* groups_[kLanes];
  int queued_ = 0;
};

}  // namespace
}  // namespace asp
