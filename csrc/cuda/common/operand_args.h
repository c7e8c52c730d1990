// These arguments tell the elementwise and backward kernels where their operands lie. A slab is one
// of the equal parts that the output is cut into; elementwise/elementwise.h has an example.
#pragma once

#include "cuda/common/divider.h"
#include "plan/elementwise_plan.h"

namespace ne::cuda {

// How a thread reads its vector of an operand. A row is a run along the innermost dimension.
enum class Access {
  kNumber,  // The operand is a constant in the arguments.
  kStream,  // One load of up to 16 bytes reads it, and can start well before it is needed.
  kVector,  // It is contiguous too, but too large to load early, or of an integer type.
  kSplat,   // One element serves the whole vector, like a channel's scale in NCHW.
  kStep,    // One element serves up to the end of the row, and another from there on.
  kGather,  // Each element needs a load of its own.
  // Only the backward kernels use these, for operands that are in the thread's SharedBuffer.
  kBufferedStream,
  kBufferedVector,
  kBufferedSplat,
};

constexpr int kVectorRank = 3;
constexpr int kMaxTermsPerLaunch = 32;

// A format fixes a kernel's arithmetic type and the number of elements in a vector.
template <class RealType, int Width, bool Unaligned>
struct Format {
  using Real = RealType;
  static constexpr int kWidth = Width;
  // An unaligned format also handles kStep, kGather, and vectors that reach past the output's end.
  static constexpr bool kUnaligned = Unaligned;
  // The scalar format has vectors of one element, and takes any rank, strides and types.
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

// Locates an operand. Element i is this many bytes past `data`, modulo 2^32:
//
//   sum over d of jumps[d] * (i / the number of elements in the dimensions below d)
template <class F>
struct alignas(16) SourceArgs {
  union {
    char* data;
    typename F::Real number;
  };
  DType dtype;
  Access access;
  union {
    uint32_t slab_stride;  // bytes from one slab to the next
    int32_t cell;          // its first cell in the SharedBuffer, if it is buffered
  };
  uint32_t jumps[F::kRank];
};

// How a term's scale and bias vary among a thread's elements. A lane is a position in a vector.
enum class ScaleBiasPattern {
  kNone,
  kByLane,  // Both are the same in every slab.
  kBySlab,  // Both are numbers or splats.
  kByStep,  // Both are numbers, splats or steps.
  kAnyhow,
};

// A narrow term has fewer channels than the output, and adds nothing to the remaining ones.
struct ChannelRange {
  int32_t is_narrow;
  uint32_t covered;  // how many elements a narrow term has at the start of each channel period
};

template <class F>
struct TermArgs {
  SourceArgs<F> x, scale, bias, weight;
  ActivationOf<typename F::Real> activation;
  typename F::Real coeff;
  ScaleBiasPattern pattern;
  ChannelRange channels;
  // These bits stand in for what is not loaded: a narrow input's missing channels, or an input that
  // is the number 1.
  uint32_t fill_bits;
  int32_t is_only_added;  // The term needs no activation, weight tensor or mask before it is added.
};

// Tells a thread how to turn its index into a position. All sizes count elements.
template <class F>
struct GridArgs {
  int32_t slab_size;
  // The slabs start slab_step elements apart within a run of cut_run elements. That run is the
  // whole output (sample_share is 0), or one sample, of which each slab has sample_share elements.
  int32_t slab_step, cut_run, sample_share;
  int32_t rank;
  uint32_t row_size;
  Divider below[F::kRank - 1];  // below[d] divides by the elements in dimensions 0 to d
  // The channel index repeats after this many elements. It is 0 if the slabs cut the channels.
  uint32_t channel_period;
  Divider by_channel_period;
};

}  // namespace ne::cuda
