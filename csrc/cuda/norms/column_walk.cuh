// A thread's walk down its vector of columns, kRows rows at a step; norms.h has the picture.
#pragma once

#include "cuda/common/scale_and_bias.cuh"
#include "cuda/common/shared_buffer.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/common/vector_io.cuh"
#include "cuda/norms/args.h"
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

// The inputs' vectors are copied to the thread's SharedBuffer a few steps ahead of their use. Loads
// into registers could not run as far ahead, since the coefficients take so many of those.
//
// With kUpwards the walk starts at the last rows, which the pass before has left in the L2 cache.
template <class Real, int kWidth, int kRows, int kInputs, bool kUpwards>
class ColumnWalk {
 public:
  using Tile = Real[kRows][kWidth];

  NE_INLINE explicit ColumnWalk(const ColumnArgs& args)
      : args_(args),
        tiling_(args.tiling),
        block_(kUpwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x),
        across_(is_down_a_map() ? threadIdx.x / tiling_.down : threadIdx.x % tiling_.across),
        down_(is_down_a_map() ? threadIdx.x % tiling_.down : threadIdx.x / tiling_.across),
        column_(tiling_, exists(across_) ? vector_at(across_) * kWidth : 0),
        buffer_(args.steps_ahead * args.input_count * kRows) {
    const bool has_work = exists(across_) && down_ < tiling_.down;
    rows_ = has_work ? args.whole_rounds + (first_row() < args.rows_in_last_round) : 0;
    left_ = rows_;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) next_[i] = first_of(args.inputs[i]);
    if constexpr (kWidth > 1) {
#pragma unroll 1
      for (int step = 0; step < args.steps_ahead; ++step)
        start_copies(step * args.input_count, rows_ - step * kRows);
    }
  }

  // The number of rows that the thread has in all, and that are left at the start of this step.
  NE_INLINE int rows() const { return rows_; }
  NE_INLINE int left() const { return left_; }

  NE_INLINE bool has(int input) const {
    return input == kColumnX || args_.inputs[input].data != nullptr;
  }

  template <class Body>
  NE_INLINE void each_step(Body&& body) {
#pragma unroll 1
    for (; left_ > 0; left_ -= kRows) {
      if constexpr (kWidth > 1) await_copies();
      body();
      if constexpr (kWidth > 1) {
        start_copies(stage_, left_ - args_.steps_ahead * kRows);
        stage_ += args_.input_count;
        if (stage_ == args_.steps_ahead * args_.input_count) stage_ = 0;
      } else {
#pragma unroll
        for (int i = 0; i < kInputs; ++i) next_[i] += kRows * args_.inputs[i].round;
      }
    }
  }

  // Calls body(row, k, value) for each element of an input in this step. Beyond the thread's last
  // row, the values mean nothing.
  template <class Body>
  NE_INLINE void read(int input, Body&& body) const {
    const ColumnOperand& operand = args_.inputs[input];
    Loads<Real, kRows, kWidth> loads;
    if constexpr (kWidth == 1) {
      loads.start({next_[input], operand.round, operand.dtype, left_});
    } else {
      loads.take(buffer_.from((stage_ + operand.place) * kRows));
    }
    loads.finish(operand.dtype, body);
  }

  // Adds an input to the values, if it is given.
  NE_INLINE void add(int input, Tile& values) const {
    if (has(input)) read(input, [&](int row, int k, Real value) { values[row][k] += value; });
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

  // The address of the thread's vector in the row at which it starts.
  NE_INLINE char* first_of(const ColumnOperand& operand) const {
    const int64_t row =
        first_row() + (kUpwards ? (rows_ - 1) * int64_t{tiling_.splits * tiling_.down} : 0);
    return operand.data + column_.offset(operand.strides) + row * operand.row;
  }

  // Writes this step's rows at `next`, and moves that on.
  NE_INLINE void write(const ColumnOperand& operand, char*& next, const Tile& values) const {
    store_vectors({next, operand.round, operand.dtype, left_}, values);
    next += kRows * operand.round;
  }

  // Adds up the threads' sums, which are by element, and writes the block's partial sums.
  NE_INLINE void write_sums(const SumPair (&sums)[kWidth]) const {
    if (is_down_a_map()) return write_sums_by_warp(sums);
    extern __shared__ SumPair shared_sums[];  // [kWidth][threads]
    __syncthreads();  // Other threads may still be reading their buffers there.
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
  NE_INLINE bool is_down_a_map() const { return tiling_.columns == ColumnsAre::kOneVectorOfAMap; }
  NE_INLINE uint32_t split() const { return block_ / uint32_t(tiling_.tiles); }
  NE_INLINE int64_t vector_at(int across) const {
    return int64_t{block_ % uint32_t(tiling_.tiles)} * tiling_.across + across;
  }
  NE_INLINE bool exists(int across) const {
    return vector_at(across) * kWidth < tiling_.sizes[0] * tiling_.sizes[1] * tiling_.sizes[2];
  }

  // The blocks that share the rows take turns, so the whole grid moves through memory together.
  NE_INLINE int first_row() const { return split() * tiling_.down + down_; }

  NE_INLINE void start_copies(int stage, int rows) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (!has(i)) continue;
      const ColumnOperand& operand = args_.inputs[i];
#pragma unroll
      for (int row = 0; row < kRows; ++row, next_[i] += operand.round) {
        const SharedBuffer cell = buffer_.from((stage + operand.place) * kRows + row);
        const bool is_narrow = kWidth == 4 && operand.dtype != DType::kFloat32;
        if (row < rows) is_narrow ? cell.start_copy<8>(next_[i]) : cell.start_copy<16>(next_[i]);
      }
    }
    SharedBuffer::end_batch();
  }

  // The instruction takes only a constant.
  NE_INLINE void await_copies() const {
    static_assert(tuning::kMostStepsAhead == 3);
    if (args_.steps_ahead == 3) return SharedBuffer::await_all_but(2);
    args_.steps_ahead == 2 ? SharedBuffer::await_all_but(1) : SharedBuffer::await_all_but(0);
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
    sum_in_warp(total, min(tiling_.down, kWarp));
    if (down_ % kWarp != 0 || !exists(across_)) return;
    const int warps = (tiling_.down + kWarp - 1) / kWarp;
    parts_of(column_)[split() * warps + down_ / kWarp] = {total[0], total[1]};
  }

  const ColumnArgs& args_;
  const ColumnTiling& tiling_;
  const uint32_t block_;
  const int across_, down_;    // the thread's place in the block
  const Column column_;        // of the vector's first element
  const SharedBuffer buffer_;  // [steps ahead][inputs][kRows]
  char* next_[kInputs];        // the next row of each input that has not been asked for
  int rows_, left_;
  int stage_ = 0;  // this step's first input in the buffer
};

// The cells' coefficients for a thread's vector.
template <class Real, int kWidth>
struct Affines : ScaleAndBias<Real, kWidth> {
  Real center[kWidth];

  template <class Walk>
  NE_INLINE Affines(const Walk& walk, const ColumnArgs& args) {
    walk.template read_cells<CellAffine<Real>>(
        args.affines, [&](int k, const CellAffine<Real>& cell) {
          center[k] = cell.center, this->scale[k] = cell.scale, this->bias[k] = cell.shift;
        });
  }
};

// The activations before and after the sum.
template <class Real>
NE_INLINE const auto& activations_of(const ColumnArgs& args) {
  if constexpr (kIsDouble<Real>) {
    return args.double_activations;
  } else {
    return args.activations;
  }
}

}  // namespace ne::cuda
