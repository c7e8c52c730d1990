// A thread's part of the rows of a layer or RMS norm: a few vectors, `lanes` vectors apart.
#pragma once

#include "cuda/common/sums.cuh"
#include "cuda/common/vector_io.cuh"
#include "cuda/norms/args.h"
#include "cuda/tuning.h"

namespace ne::cuda {

// Adds the first of the terms to the sums, as many as there are sums.
template <class Total, class Real, int kSums, int kTerms>
NE_INLINE void add_to(Total (&sums)[kSums], const Real (&terms)[kTerms]) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] += terms[i];
}

// With kIsChunked, rows may have any length and number.
template <class Real, int kWidth, bool kIsChunked>
class RowWalk {
 public:
  static constexpr int kItems = tuning::row_items(kWidth);
  using Tile = Real[kItems][kWidth];
  using Input = Loads<Real, kItems, kWidth>;
  // Sums over many chunks would lose their last digits in float.
  using Total = std::conditional_t<kIsChunked, double, Real>;
  // These kernels are short of instructions, and addresses in 64 bits would take a tenth of them.
  using Index = std::conditional_t<kIsChunked, int64_t, uint32_t>;
  using Wide = std::conditional_t<kIsChunked, int64_t, uint64_t>;

  NE_INLINE explicit RowWalk(const RowArgs& args)
      : args_(args),
        lanes_(args.tiling.lanes),
        lane_(lanes_ > kWarp ? threadIdx.x : threadIdx.x & (lanes_ - 1)) {}

  // Every thread of the block goes through all turns, since they sum together.
  template <class Body>
  NE_INLINE void each_row(Body&& body) {
    const int team = lanes_ > kWarp ? 0 : threadIdx.x >> (__ffs(lanes_) - 1);
#pragma unroll 1
    for (Index first = Index(blockIdx.x) * args_.tiling.teams; first < rows();
         first += row_step()) {
      row_ = first + team;
      body();
    }
  }

  // One step of a norm, over the whole row. Calls fetch() if the registers do not hold the chunk.
  template <class Fetch, class Body>
  NE_INLINE void sweep(bool is_first, Fetch&& fetch, Body&& body) {
#pragma unroll 1
    for (int64_t chunk = 0; chunk < (kIsChunked ? args_.tiling.chunks : 1); ++chunk) {
      if (is_first || kIsChunked) seek(chunk), fetch();
      body();
    }
  }

  template <class Body>
  static NE_INLINE void each(Body&& body) {
    each_element<kItems, kWidth>(body);
  }

  NE_INLINE bool has(int item) const { return item < live_; }

  NE_INLINE VectorRun vectors_of(const RowOperand& operand, Index rows_ahead = 0) const {
    const Index column = operand.column;
    return {operand.data + Wide(row_ + rows_ahead) * Index(operand.row) +
                Index(first_column() * column),
            Index(lanes_ * kWidth * column), operand.dtype, live_};
  }

  // Calls body(item, k, value) for a weight or a bias, unless there is none.
  template <class Body>
  NE_INLINE void with_parameter(const RowOperand& operand, Body&& body) const {
    if (operand.data == nullptr) return;
    const VectorRun run = vectors_of(operand);
    visit_vector_type<Real, kWidth, 32>(operand.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      Packet<kWidth * sizeof(T)> packets[kItems];
      Real values[kWidth];
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        load_packet<kWidth * sizeof(T)>(packets[i], run.first + i * run.step, i < live_);
      each_element<kItems, kWidth>([&](int i, int k) {
        if (k == 0) unpack<T>(values, packets[i]);
        body(i, k, values[k]);
      });
    });
  }

  // Asks the L2 cache for the thread's next row, so that the memory is busy while this one is
  // computed.
  NE_INLINE void prefetch(const RowOperand& operand) const {
    if (kWidth == 1 || kIsChunked || operand.data == nullptr || row_ + row_step() >= rows()) return;
    const VectorRun run = vectors_of(operand, row_step());
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i < live_) prefetch_into_l2(run.first + i * run.step);
    }
  }

  template <int kCount>
  NE_INLINE void average(Total (&sums)[kCount]) const {
    sum_in_block(sums, lanes_);
#pragma unroll
    for (Total& sum : sums) sum *= inverse_length_;
  }

  // Adds up the teams' sums for this chunk, adds them to the block's partial sums, and clears them.
  NE_INLINE void flush(Tile& sums, int parameter, bool is_first) const {
    extern __shared__ SumPair shared_sums[];
    Real* const shared = reinterpret_cast<Real*>(shared_sums);  // [teams][lanes][kWidth]
    const int64_t length = args_.plan.length, span = lanes_ * kWidth;
    Real* const partials = static_cast<Real*>(args_.partials) +
                           (int64_t{blockIdx.x} * args_.plan.parameter_grads + parameter) * length;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      __syncthreads();
#pragma unroll
      for (int k = 0; k < kWidth; ++k)
        shared[threadIdx.x * kWidth + k] = sums[i][k], sums[i][k] = 0;
      __syncthreads();
      const int64_t first = chunk_start_ + i * span;
#pragma unroll 1
      for (int j = threadIdx.x; j < span && first + j < length; j += blockDim.x) {
        Real total = is_first ? 0 : partials[first + j];
#pragma unroll 4
        for (int team = 0; team < args_.tiling.teams; ++team) total += shared[team * span + j];
        partials[first + j] = total;
      }
    }
  }

  NE_INLINE bool is_first_turn() const { return row_ < row_step(); }

 private:
  NE_INLINE Index rows() const { return args_.plan.rows; }
  NE_INLINE Index row_step() const { return Index(gridDim.x) * args_.tiling.teams; }
  NE_INLINE Index first_column() const { return chunk_start_ + lane_ * kWidth; }

  NE_INLINE void seek(int64_t chunk) {
    const int span = lanes_ * kWidth;
    chunk_start_ = chunk * kItems * span;
    const Index length = row_ < rows() ? args_.plan.length : 0;
    live_ = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) live_ += first_column() + i * span < length;
  }

  const RowArgs& args_;
  const int lanes_, lane_;
  const Total inverse_length_ = args_.inverse_length;
  Index row_ = 0, chunk_start_ = 0;
  int live_ = 0;
};

}  // namespace ne::cuda
