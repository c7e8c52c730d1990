// The two backward passes of batch and group norm. Both compute the activations again from x.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/norms/column_walk.cuh"
#include "math/derivative.h"

namespace ne::cuda {

// Calls body(x - center, the gradient of the norm's own value) for the tiles of each step.
template <class Real, int kWidth, class Walk, class Body>
NE_INLINE void walk_gradient(const ColumnArgs& args, Walk& walk,
                             const Affines<Real, kWidth>& affines, Body&& body) {
  const ActivationOf<Real>& inner = activations_of<Real>(args)[0];
  const ActivationOf<Real>& outer = activations_of<Real>(args)[1];
  char* dresidual = walk.first_of(args.dresidual);
  walk.each_step([&] {
    typename Walk::Tile centered, grad;
    walk.read(kColumnX,
              [&](int row, int k, Real value) { centered[row][k] = value - affines.center[k]; });
    walk.read(kColumnGrad, [&](int row, int k, Real value) { grad[row][k] = value; });
    walk.add(kColumnSecondGrad, grad);
    const auto normalized = [&](int row, int k) { return affines.apply(centered[row][k], k); };
    if (outer.kind == ActivationKind::kRelu) {
      walk.read(kColumnResidual, [&](int row, int k, Real out) {
        grad[row][k] = math::relu_gradient(out, grad[row][k]);
      });
    } else if (!outer.is_identity()) {
      typename Walk::Tile sum;
      Walk::each([&](int row, int k) { sum[row][k] = normalized(row, k); });
      visit_activation<Real>(inner, [&](auto f) {
        Walk::each([&](int row, int k) { sum[row][k] = f(sum[row][k]); });
      });
      walk.add(kColumnResidual, sum);
      visit_derivative<Real>(outer, [&](auto f) {
        Walk::each([&](int row, int k) { grad[row][k] = f(sum[row][k], grad[row][k]); });
      });
    }
    if (args.dresidual.data != nullptr) walk.write(args.dresidual, dresidual, grad);
    if (!inner.is_identity()) {
      visit_derivative<Real>(inner, [&](auto f) {
        Walk::each([&](int row, int k) { grad[row][k] = f(normalized(row, k), grad[row][k]); });
      });
    }
    body(centered, grad);
  });
}

template <class Real, int kWidth, bool kWritesDx>
__global__ void __launch_bounds__(tuning::kColumnThreads, tuning::column_blocks(true))
    channel_gradient_kernel(const __grid_constant__ ColumnArgs args) {
  using Walk =
      ColumnWalk<Real, kWidth, tuning::column_rows(kWidth), kColumnDirectDx + kWritesDx, kWritesDx>;
  using Tile = typename Walk::Tile;
  using L = Lanes<Real>;
  Walk walk(args);
  kWritesDx ? await_previous_kernel() : let_next_kernel_start();
  const Affines<Real, kWidth> affines(walk, args);

  if constexpr (kWritesDx) {
    CellSlope<Real> slopes[kWidth] = {};
    if (args.has_slopes) {
      walk.template read_cells<CellSlope<Real>>(args.slopes,
                                                [&](int k, auto cell) { slopes[k] = cell; });
    }
    char* dx = walk.first_of(args.result);
    walk_gradient(args, walk, affines, [&](const Tile& centered, Tile& grad) {
      if (args.has_slopes) {
        Walk::each([&](int row, int k) {
          const Real share = L::fma(centered[row][k], slopes[k].slope, slopes[k].offset);
          grad[row][k] = L::fma(grad[row][k], affines.scale[k], share);
        });
      } else {
        Walk::each([&](int row, int k) { grad[row][k] *= affines.scale[k]; });
      }
      walk.add(kColumnDirectDx, grad);
      walk.write(args.result, dx, grad);
    });
  } else {
    Real sums[kWidth] = {}, dots[kWidth] = {};
    walk_gradient(args, walk, affines, [&](const Tile& centered, const Tile& grad) {
      Walk::each([&](int row, int k) {
        if (row > 0 && row >= walk.left()) return;
        sums[k] += grad[row][k], dots[k] = L::fma(grad[row][k], centered[row][k], dots[k]);
      });
    });
    SumPair pairs[kWidth];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) pairs[k] = {sums[k], dots[k]};
    walk.write_sums(pairs);
  }
}

}  // namespace ne::cuda
