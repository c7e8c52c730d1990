// Layer and RMS norm, forward and backward.
//
// A layer norm first finds a rough mean, the center. The distances from it then give what is left
// of the mean, and the variance, without the cancellation that a large mean would cause.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/norms/row_walk.cuh"
#include "math/row_statistics.h"

namespace ne::cuda {

// Turns the values that load() leaves in `values` into distances from the row's center. The result
// is a function that loads them so again, for a row in chunks.
template <bool kSubtractsMean, class Walk, class Load, class Real, int kItems, int kWidth>
NE_INLINE auto load_distances(Walk& walk, Load load, Real (&values)[kItems][kWidth]) {
  typename Walk::Total center[1] = {};
  if constexpr (kSubtractsMean) {
    walk.sweep(true, load, [&] { walk.each([&](int i, int k) { center[0] += values[i][k]; }); });
    walk.average(center);
  }
  const auto subtract = [&walk, &values, mean = Real(center[0])] {
    // Beyond the row's end the inputs read as zeros, and must stay zeros.
    if (kSubtractsMean) walk.each([&](int i, int k) { values[i][k] -= walk.has(i) ? mean : 0; });
  };
  subtract();
  return [=] { load(), subtract(); };
}

template <class Real, int kWidth, bool kIsChunked, bool kSubtractsMean>
__global__ void __launch_bounds__(tuning::kRowMaxThreads, kIsChunked ? 1 : tuning::kRowMinBlocks)
    row_norm_kernel(const __grid_constant__ RowArgs args) {
  using Walk = RowWalk<Real, kWidth, kIsChunked>;
  take_turn();
  const RowNormPlan& plan = args.plan;
  Walk walk(args);
  typename Walk::Tile values = {};
  const auto load = [&] {
    typename Walk::Input x, residual;
    x.start(walk.vectors_of(plan.x));
    if (plan.residual.data != nullptr) residual.start(walk.vectors_of(plan.residual));
    x.finish(plan.x.dtype, [&](int i, int k, Real value) { values[i][k] = value; });
    if (plan.residual.data == nullptr) return;
    residual.finish(plan.residual.dtype, [&](int i, int k, Real value) { values[i][k] += value; });
    store_vectors(walk.vectors_of(plan.sum), values);
    // The norm is that of the sum as it is returned.
    visit_vector_type<Real, kWidth>(plan.sum.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      if constexpr (sizeof(T) == 2 && !kIsDouble<Real>) {
#pragma unroll
        for (auto& vector : values) unpack<T>(vector, pack<T>(vector));
      }
    });
  };
  walk.each_row([&] {
    const auto fetch = load_distances<kSubtractsMean>(walk, load, values);
    typename Walk::Total sums[1 + kSubtractsMean] = {};  // of the squares, and of the distances
    walk.sweep(!kSubtractsMean, fetch, [&] {
      Real own[2] = {};
      walk.each([&](int i, int k) {
        own[0] = Lanes<Real>::fma(values[i][k], values[i][k], own[0]), own[1] += values[i][k];
      });
      add_to(sums, own);
    });
    walk.average(sums);
    const RowStatistics<Real> row(sums[0], kSubtractsMean ? sums[kSubtractsMean] : 0, plan.eps);
    walk.sweep(false, fetch, [&] {
      walk.each([&](int i, int k) { values[i][k] = row.normalize(values[i][k]); });
      walk.with_parameter(plan.weight, [&](int i, int k, Real weight) { values[i][k] *= weight; });
      if (kSubtractsMean)
        walk.with_parameter(plan.bias, [&](int i, int k, Real bias) { values[i][k] += bias; });
      store_vectors(walk.vectors_of(plan.out), values);
    });
  });
}

// A thread keeps to the same columns in all of its rows, and sums their parameters' gradients.
template <class Real, int kWidth, bool kIsChunked, bool kSubtractsMean>
__global__ void __launch_bounds__(tuning::kRowMaxThreads, 1)
    row_gradient_kernel(const __grid_constant__ RowArgs args) {
  using Walk = RowWalk<Real, kWidth, kIsChunked>;
  using L = Lanes<Real>;
  const RowNormPlan& plan = args.plan;
  Walk walk(args);
  typename Walk::Tile values = {}, grad, weights, dweight = {}, dbias = {};
  typename Walk::Input sum_grad;
  const auto load = [&] {
    typename Walk::Input x, incoming;
    x.start(walk.vectors_of(plan.x)), incoming.start(walk.vectors_of(plan.grad));
    if (plan.sum_grad.data != nullptr) sum_grad.start(walk.vectors_of(plan.sum_grad));
    walk.prefetch(plan.x), walk.prefetch(plan.grad), walk.prefetch(plan.sum_grad);
    if (kIsChunked || walk.is_first_turn()) {
      walk.each([&](int i, int k) { weights[i][k] = 1; });
      walk.with_parameter(plan.weight, [&](int i, int k, Real weight) { weights[i][k] = weight; });
    }
    x.finish(plan.x.dtype, [&](int i, int k, Real value) { values[i][k] = value; });
    incoming.finish(plan.grad.dtype, [&](int i, int k, Real value) { grad[i][k] = value; });
  };
  const auto flush = [&](bool is_first) {
    if (plan.parameter_grads > 0) walk.flush(dweight, 0, is_first);
    if (kSubtractsMean && plan.parameter_grads > 1) walk.flush(dbias, 1, is_first);
  };
  walk.each_row([&] {
    const auto fetch = load_distances<kSubtractsMean>(walk, load, values);
    typename Walk::Total sums[kSubtractsMean ? 4 : 2] = {};
    walk.sweep(!kSubtractsMean, fetch, [&] {
      Real own[4] = {};
      walk.each([&](int i, int k) {
        const Real distance = values[i][k], weighted = grad[i][k] * weights[i][k];
        own[0] = L::fma(distance, distance, own[0]), own[1] = L::fma(weighted, distance, own[1]);
        own[2] += distance, own[3] += weighted;
      });
      add_to(sums, own);
    });
    walk.average(sums);
    const RowGradient<Real> row(
        RowStatistics<Real>(sums[0], kSubtractsMean ? sums[2 * kSubtractsMean] : 0, plan.eps),
        sums[1], kSubtractsMean ? sums[3 * kSubtractsMean] : 0);
    walk.sweep(false, fetch, [&] {
      // A row beyond the last has a variance of 0, and with an eps of 0 would spoil the sums.
      if (walk.has(0)) {
        walk.each([&](int i, int k) {
          const Real normalized = row.normalize(values[i][k]), incoming = grad[i][k];
          dweight[i][k] = L::fma(incoming, normalized, dweight[i][k]), dbias[i][k] += incoming;
          grad[i][k] = row.input_gradient(normalized, incoming * weights[i][k]);
        });
      }
      if (kIsChunked) flush(walk.is_first_turn());
      if (plan.dx.data == nullptr) return;
      if (plan.sum_grad.data != nullptr)
        sum_grad.finish(plan.sum_grad.dtype,
                        [&](int i, int k, Real value) { grad[i][k] += value; });
      store_vectors(walk.vectors_of(plan.dx), grad);
    });
  });
  if (!kIsChunked) flush(true);
}

}  // namespace ne::cuda
