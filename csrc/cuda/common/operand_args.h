// How the elementwise and the backward kernels are told where their operands lie.
// elementwise/elementwise.h explains the slabs that these arguments speak of.
#pragma once

#include "cuda/common/divider.h"
#include "plan/elementwise_plan.h"

namespace ne::cuda {

// How a thread gets its vector of an operand.
enum class Access {
  kNumber,
  kStream,  // one wide load, which an input issues ahead of all arithmetic
  kVector,  // the same, for a type that is too wide to wait in registers
  kSplat,   // one element serves the whole vector
  kStep,    // one element serves up to the end of the row, and another from there on
  kGather,  // element by element
  // Only in the backward kernels, which find these on the thread's shelf:
  kBufferedStream,
  kBufferedVector,
  kBufferedSplat,
};

constexpr int kVectorRank = 3;
constexpr int kMaxTermsPerLaunch = 32;

template <class RealType, int Width, bool Unaligned>
struct Format {
  using Real = RealType;
  static constexpr int kWidth = Width;
  // Whether there may be kStep and kGather vectors, and vectors that are only partly live.
  static constexpr bool kUnaligned = Unaligned;
  // Vectors of one element are the general path: any rank, strides and types.
  static constexpr bool kScalar = Width == 1;
  static constexpr int kRank = kScalar ? kMaxRank : kVectorRank;
  static constexpr int kStreamBytes = kScalar ? sizeof(Real) : 16;
};

// A vector has 16 bytes: eight values of a half type, or four of float32.
using Aligned8 = Format<float, 8, false>;
using Unaligned8 = Format<float, 8, true>;
using Aligned4 = Format<float, 4, false>;
using Unaligned4 = Format<float, 4, true>;
using ScalarFloat = Format<float, 1, false>;
using ScalarDouble = Format<double, 1, false>;

template <class F>
constexpr bool is_one_value(Access access) {
  return F::kScalar || access == Access::kNumber || access == Access::kSplat;
}

// Element i is at data + sum over d of jumps[d] * (i / elements below d), in bytes and modulo 2^32.
template <class F>
struct alignas(16) SourceArgs {
  union {
    char* data;
    typename F::Real number;
  };
  DType dtype;
  Access access;
  union {
    uint32_t slab_stride;
    int32_t cell;  // if it is shelved
  };
  uint32_t jumps[F::kRank];
};

// How a term's scale and bias differ among a thread's elements.
enum class ScaleBiasPattern {
  kNone,
  kByLane,  // both are the same in every slab
  kBySlab,  // both are numbers or splats
  kByStep,  // both are numbers, splats or steps
  kAnyhow,
};

struct ChannelRange {
  int32_t is_narrow;
  uint32_t covered;  // a narrow term has this many elements of each channel period
};

template <class F>
struct TermArgs {
  SourceArgs<F> x, scale, bias, weight;
  ActivationOf<typename F::Real> activation;
  typename F::Real coeff;
  ScaleBiasPattern pattern;
  ChannelRange channels;
  // The bits that stand in on the shelf for what is not read: for a narrow input's missing
  // channels, and for an input that is the number 1.
  uint32_t fill_bits;
  int32_t is_only_added;  // after its scale and bias, with no activation, weight or mask
};

template <class F>
struct GridArgs {
  int32_t slab_size;
  // The slabs start slab_step elements apart in a run of cut_run. That is the whole output, or one
  // sample, of which each slab then has sample_share.
  int32_t slab_step, cut_run, sample_share;
  int32_t rank;
  uint32_t row_size;
  Divider below[F::kRank - 1];  // below[d] divides by the elements in dimensions 0 to d
  // The channel dimension and those inside it make a period. 0 if the slabs cut it.
  uint32_t channel_period;
  Divider by_channel_period;
};

}  // namespace ne::cuda
