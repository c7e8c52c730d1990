// The elementwise kernel's variants and arguments.
//
// The output's elements are numbered in memory order, and cut, usually along the outermost
// dimension, into a few equal slabs. A thread takes one vector, at the same place, from each slab:
//
//   x (8,64,7,7), 4 slabs of 2 samples: the thread at element 40 also has 6312, 12584 and 18856
//
// All of them have the same channels, so the thread divides once and loads a scale once. Vectors
// run across the ends of rows, so a 7x7 map still moves 16 bytes at a time.
#pragma once

#include <cuda_runtime_api.h>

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

template <class F>
constexpr bool is_one_value(Access access) {
  return F::kScalar || access == Access::kNumber || access == Access::kSplat;
}

// Of at most Capacity terms, InFlight are being loaded at once, in each of Slabs slabs.
template <int InFlight, int Slabs, int Capacity, int MinBlocks>
struct Schedule {
  static constexpr int kInFlight = InFlight;
  static constexpr int kSlabs = Slabs;
  static constexpr int kCapacity = Capacity;
  static constexpr int kMinBlocks = MinBlocks;  // on a multiprocessor; caps the registers
};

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

template <class F, int kCapacity>
struct GenericArgs {
  GridArgs<F> grid;
  SourceArgs<F> out;
  bool out_splits_sectors;
  ActivationOf<typename F::Real> activation;
  typename F::Real post_scale;
  int32_t term_count;
  Fold fold;
  TermArgs<F> terms[kCapacity];
};

// How an operand can be read in vectors of `width`; `covered` is its term's, or 0 if not narrow.
Access access_of(const Geometry& geometry, const Operand& operand, int width, int stream_bytes,
                 int64_t covered);
// Whether the operand's rows lie apart, and start or end inside a sector.
bool splits_sectors(const Geometry& geometry, const Operand& operand);
bool fits_32_bits(const Geometry& geometry);
int64_t covered_by(const Geometry& geometry, const TermPlan& term);

// A slab has `size` of dimension `dim`; the last ones may have less.
struct SlabCut {
  int dim;
  int64_t size;
};

SlabCut cut_into_slabs(const Geometry& geometry, int width, int slabs);

// Runs a plan whose indices and byte offsets fit 32 bits. Instantiated in elementwise_*.cu.
template <class F>
cudaError_t launch_generic(const ElementwisePlan& plan, cudaStream_t stream);

}  // namespace ne::cuda
