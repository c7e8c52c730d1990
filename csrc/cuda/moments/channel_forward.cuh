// The two forward passes of batch and group norm.
#pragma once

#include "cuda/moments/column_walk.cuh"

namespace ne::cuda {

// Each thread sums its elements' distances from its own first ones, which keeps the digits of a
// small deviation. It then moves those sums to the cell's first element, in double.
template <class Real, int kWidth>
__global__ void __launch_bounds__(tuning::kColumnThreads, tuning::column_blocks(true))
    moments_kernel(const __grid_constant__ ColumnArgs args) {
  using Walk = ColumnWalk<Real, kWidth, tuning::forward_rows(kWidth), false>;
  Walk walk(args);
  typename Walk::Input x(walk, args.x);
  Real origins[kWidth], pivots[kWidth] = {}, sums[kWidth] = {}, squares[kWidth] = {};
  visit_vector_type<Real, kWidth>(args.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    walk.each_column([&](int k, Column column) {
#pragma unroll
      for (int d = 0; d < 3; ++d) column.at[d] *= args.cell_strides[d] != 0;
      Packet<sizeof(T)> packet;
      load_packet<sizeof(T)>(packet, args.x.data + column.offset(args.x.strides), true);
      origins[k] = first_of<T, Real>(packet);
    });
  });
  x.peek([&](int row, int k, Real value) {
    if (row == 0) pivots[k] = value;
  });
  walk.each_step([&] {
    const int live = walk.live();
    x.take([&](int row, int k, Real value) {
      if (row > 0 && row >= live) return;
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

template <class Real, int kWidth>
__global__ void __launch_bounds__(tuning::kColumnThreads, tuning::column_blocks(false))
    channel_norm_kernel(const __grid_constant__ ColumnArgs args) {
  using Walk = ColumnWalk<Real, kWidth, tuning::forward_rows(kWidth), true>;
  Walk walk(args);
  typename Walk::Input x(walk, args.x), residual(walk, args.residual);
  const Affines<Real, kWidth> affines(walk, args);
  char* const out = walk.top_of(args.out);
  walk.each_step([&] {
    typename Walk::Tile values;
    x.take([&](int row, int k, Real value) {
      values[row][k] = affines.apply(value - affines.center[k], k);
    });
    // A loop, so that the code of all the activations is there only once.
#pragma unroll 1
    for (int stage = 0; stage < 2; ++stage) {
      if (stage == 1 && residual.exists())
        residual.take([&](int row, int k, Real value) { values[row][k] += value; });
      if (activation_of<Real>(args, stage).is_identity()) continue;
      visit_activation<Real>(activation_of<Real>(args, stage), [&](auto f) {
        Walk::each([&](int row, int k) { values[row][k] = f(values[row][k]); });
      });
    }
    walk.write(args.out, out, values);
  });
}

}  // namespace ne::cuda
