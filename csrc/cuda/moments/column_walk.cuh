// A thread's walk down its vector of columns, kRows rows at a step; moments.h has the picture.
#pragma once

#include "cuda/moments/args.h"
#include "cuda/moments/vector_io.cuh"
#include "cuda/tuning.h"

namespace ne::cuda {

// A column's coordinates.
struct Column {
  uint32_t at[3];

  NE_INLINE Column(const ColumnTiling& tiling, uint64_t index) {
    const uint64_t rest = index / tiling.sizes[0];
    at[0] = index - rest * tiling.sizes[0];
    at[2] = rest / tiling.sizes[1];
    at[1] = rest - at[2] * tiling.sizes[1];
  }

  // A vector never runs on into the third dimension.
  NE_INLINE void advance(const ColumnTiling& tiling) {
    if (++at[0] == tiling.sizes[0]) at[0] = 0, ++at[1];
  }

  template <class Int>
  NE_INLINE Int offset(const Int (&strides)[3]) const {
    return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
  }
};

// With kUpwards the walk starts at the last rows, which the pass before has left in the L2 cache.
template <class Real, int kWidth, int kRows, bool kUpwards>
class ColumnWalk {
 public:
  using Tile = Real[kRows][kWidth];

  // An operand whose loads run one step ahead of their use.
  class Input {
   public:
    NE_INLINE Input(const ColumnWalk& walk, const ColumnOperand& operand)
        : walk_(walk), operand_(operand), top_(walk.top_of(operand)) {
      if (exists()) loads_.start(walk.rows_of(operand, top_, walk.step_));
    }

    NE_INLINE bool exists() const { return operand_.data != nullptr; }

    // Calls body(row, k, value) for each element of this step.
    template <class Body>
    NE_INLINE void peek(Body&& body) const {
      loads_.finish(operand_.dtype, body);
    }

    // Does the same, and starts the next step's loads. It must be called once in each step.
    template <class Body>
    NE_INLINE void take(Body&& body) {
      peek(body);
      loads_.start(walk_.rows_of(operand_, top_, walk_.step_ + kDirection));
    }

   private:
    const ColumnWalk& walk_;
    const ColumnOperand& operand_;
    char* const top_;
    Loads<Real, kRows, kWidth> loads_;
  };

  NE_INLINE explicit ColumnWalk(const ColumnArgs& args)
      : args_(args),
        tiling_(args.tiling),
        block_(kUpwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x),
        across_(is_down_a_map() ? threadIdx.x / tiling_.down : threadIdx.x % tiling_.across),
        down_(is_down_a_map() ? threadIdx.x % tiling_.down : threadIdx.x / tiling_.across),
        column_(tiling_, exists(across_) ? vector_at(across_) * kWidth : 0) {
    const int64_t left = tiling_.rows - first_row();
    const bool has_work = exists(across_) && down_ < tiling_.down && left > 0;
    rows_ = has_work ? (left + row_step() - 1) / row_step() : 0;
    step_ = kUpwards ? (rows_ + kRows - 1) / kRows - 1 : 0;
  }

  // The number of rows that the thread has in all, and in this step.
  NE_INLINE int rows() const { return rows_; }
  NE_INLINE int live() const { return live_at(step_); }

  template <class Body>
  NE_INLINE void each_step(Body&& body) {
#pragma unroll 1
    for (; live() > 0; step_ += kDirection) body();
  }

  template <class Body>
  static NE_INLINE void each(Body&& body) {
    each_element<kRows, kWidth>(body);
  }

  // Calls body(k, column) for each element of the thread's vector.
  template <class Body>
  NE_INLINE void each_column(Body&& body) const {
    Column column = column_;
#pragma unroll
    for (int k = 0; k < kWidth; ++k, column.advance(tiling_)) body(k, column);
  }

  // Calls body(k, the table's entry for the cell of element k).
  template <class Entry, class Body>
  NE_INLINE void read_cells(const void* table, Body&& body) const {
    each_column([&](int k, const Column& column) {
      const Entry entry = static_cast<const Entry*>(table)[column.offset(args_.cell_strides)];
      body(k, entry);
    });
  }

  NE_INLINE char* top_of(const ColumnOperand& operand) const {
    return operand.data + column_.offset(operand.strides) + first_row() * operand.row;
  }

  NE_INLINE void write(const ColumnOperand& operand, char* top, const Tile& values) const {
    store_vectors(rows_of(operand, top, step_), values);
  }

  // Adds up the threads' sums, which are by element, and writes the block's partial sums.
  NE_INLINE void write_sums(const SumPair (&sums)[kWidth]) const {
    if (is_down_a_map()) return write_sums_by_warp(sums);
    extern __shared__ SumPair shared_sums[];  // [kWidth][threads]
#pragma unroll
    for (int k = 0; k < kWidth; ++k) shared_sums[k * blockDim.x + threadIdx.x] = sums[k];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < tiling_.across * kWidth; i += blockDim.x) {
      const int k = i / tiling_.across, across = i % tiling_.across;
      if (!exists(across)) continue;
      SumPair total;
#pragma unroll 4
      for (int down = 0; down < tiling_.down; ++down) {
        total.add(shared_sums[k * blockDim.x + down * tiling_.across + across]);
      }
      parts_of(Column(tiling_, vector_at(across) * kWidth + k))[split()] = total;
    }
  }

 private:
  static constexpr int kDirection = kUpwards ? -1 : 1;

  NE_INLINE bool is_down_a_map() const { return tiling_.columns == ColumnsAre::kOneVectorOfAMap; }
  NE_INLINE uint32_t split() const { return block_ / uint32_t(tiling_.tiles); }
  NE_INLINE int64_t vector_at(int across) const {
    return int64_t{block_ % uint32_t(tiling_.tiles)} * tiling_.across + across;
  }
  NE_INLINE bool exists(int across) const {
    return vector_at(across) * kWidth < tiling_.sizes[0] * tiling_.sizes[1] * tiling_.sizes[2];
  }

  // The blocks that share the rows take turns, so the whole grid moves through memory together.
  NE_INLINE int64_t first_row() const { return int64_t{split()} * tiling_.down + down_; }
  NE_INLINE int64_t row_step() const { return int64_t{tiling_.splits} * tiling_.down; }

  NE_INLINE int live_at(int step) const { return kUpwards && step < 0 ? 0 : rows_ - step * kRows; }

  NE_INLINE VectorRun rows_of(const ColumnOperand& operand, char* top, int step) const {
    const int64_t bytes = row_step() * operand.row;
    return {top + step * kRows * bytes, bytes, operand.dtype, live_at(step)};
  }

  NE_INLINE SumPair* parts_of(const Column& column) const {
    return args_.partials + column.offset(args_.cell_strides) * tiling_.parts +
           column.offset(args_.part_strides);
  }

  // All of a vector's elements are in one cell here, and so are those of neighbouring threads.
  NE_INLINE void write_sums_by_warp(const SumPair (&sums)[kWidth]) const {
    double total[2] = {};
#pragma unroll
    for (const SumPair& pair : sums) total[0] += pair.first, total[1] += pair.second;
    sum_across_threads(total, min(tiling_.down, kWarp));
    if (down_ % kWarp != 0 || !exists(across_)) return;
    const int warps = (tiling_.down + kWarp - 1) / kWarp;
    parts_of(column_)[split() * warps + down_ / kWarp] = {total[0], total[1]};
  }

  const ColumnArgs& args_;
  const ColumnTiling& tiling_;
  const uint32_t block_;
  const int across_, down_;  // the thread's place in the block
  const Column column_;      // of the vector's first element
  int rows_, step_;
};

// The cells' coefficients for a thread's vector.
template <class Real, int kWidth>
struct Affines {
  Real center[kWidth], scale[kWidth], shift[kWidth];

  template <class Walk>
  NE_INLINE Affines(const Walk& walk, const ColumnArgs& args) {
    walk.template read_cells<CellAffine<Real>>(
        args.affines, [&](int k, const CellAffine<Real>& cell) {
          center[k] = cell.center, scale[k] = cell.scale, shift[k] = cell.shift;
        });
  }

  NE_INLINE Real apply(Real centered, int k) const {
    return Lanes<Real>::fma(centered, scale[k], shift[k]);
  }
};

// The activation before the sum (0) or after it (1).
template <class Real>
NE_INLINE const ActivationOf<Real>& activation_of(const ColumnArgs& args, int index) {
  if constexpr (kIsDouble<Real>) {
    return args.double_activations[index];
  } else {
    return args.activations[index];
  }
}

}  // namespace ne::cuda
