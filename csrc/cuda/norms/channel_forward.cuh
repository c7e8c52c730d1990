// The two forward passes of batch and group norm.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/norms/column_walk.cuh"

namespace ne::cuda {

// Each thread sums its elements' distances from the mean of its first few, which keeps the digits
// of a small deviation. It then moves those sums to the cell's first element, in double.
template <class Real, int kWidth>
__global__ void __launch_bounds__(tuning::kColumnThreads, tuning::column_blocks(false))
    moments_kernel(const __grid_constant__ ColumnArgs args) {
  constexpr int kRows = tuning::moments_rows(kWidth);
  using Walk = ColumnWalk<Real, kWidth, kRows, kColumnX + 1, false>;
  take_turn();
  Walk walk(args);
  const ColumnOperand& x = args.inputs[kColumnX];
  Real origins[kWidth], pivots[kWidth] = {}, sums[kWidth] = {}, squares[kWidth] = {};
  visit_vector_type<Real, kWidth>(x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    walk.each_column([&](int k, Column column) {
#pragma unroll
      for (int d = 0; d < 3; ++d) column.at[d] *= args.cell_strides[d] != 0;
      Packet<sizeof(T)> packet;
      load_packet<sizeof(T)>(packet, x.data + column.offset(x.strides), true);
      origins[k] = first_of<T, Real>(packet);
    });
  });
  walk.each_step([&] {
    if (walk.left() == walk.rows()) {
      walk.read(kColumnX, [&](int row, int k, Real value) {
        if (row < walk.left()) pivots[k] += value;
      });
      const Real share = Lanes<Real>::reciprocal(min(walk.left(), kRows));
#pragma unroll
      for (Real& pivot : pivots) pivot *= share;
    }
    walk.read(kColumnX, [&](int row, int k, Real value) {
      if (row > 0 && row >= walk.left()) return;
      const Real distance = value - pivots[k];
      sums[k] += distance, squares[k] = Lanes<Real>::fma(distance, distance, squares[k]);
    });
  });
  SumPair moved[kWidth];
#pragma unroll
  for (int k = 0; k < kWidth; ++k) {
    const double move = double(pivots[k]) - origins[k], sum = sums[k] + walk.rows() * move;
    moved[k] = {sum, squares[k] + move * (sums[k] + sum)};
  }
  walk.write_sums(moved);
}

// The epilogue's maps, in types that are known at run time. The walk itself loads the residual.
template <class Walk>
struct ColumnMaps {
  const Walk& walk;
  const ColumnArgs& args;
  char* out;

  NE_INLINE auto adder_for(typename Walk::Tile& values) const {
    return [&](bool adds) {
      if (adds) walk.add(kColumnResidual, values);
    };
  }

  NE_INLINE void store(const typename Walk::Tile& values) { walk.write(args.result, out, values); }
};

template <class Real, int kWidth>
__global__ void __launch_bounds__(tuning::kColumnThreads, tuning::column_blocks(false))
    channel_norm_kernel(const __grid_constant__ ColumnArgs args) {
  using Walk = ColumnWalk<Real, kWidth, tuning::column_rows(kWidth), kColumnResidual + 1, true>;
  Walk walk(args);
  Epilogue<TwoActivations<Real>, ColumnMaps<Walk>> epilogue = {
      {activations_of<Real>(args)}, {walk, args, walk.first_of(args.result)}};
  take_turn();
  const Affines<Real, kWidth> affines(walk, args);
  walk.each_step([&] {
    typename Walk::Tile values;
    walk.read(kColumnX,
              [&](int row, int k, Real value) { values[row][k] = value - affines.center[k]; });
    epilogue.apply_and_store(values, affines);
  });
}

}  // namespace ne::cuda
