// Layer and RMS norm, forward and backward.
//
// Both first find a rough mean, the center. The distances from it then give what is left of the
// mean, and the variance, without the cancellation that a large mean would cause.
#pragma once

#include "cuda/moments/row_walk.cuh"
#include "math/row_statistics.h"

namespace ne::cuda {

template <class Walk, class Fetch, class Real, int kItems, int kWidth>
NE_INLINE Real find_center(const RowNormPlan& plan, Walk& walk, Fetch&& fetch,
                           const Real (&values)[kItems][kWidth]) {
  if (!plan.subtracts_mean) return 0;
  Real sum[1] = {};
  walk.sweep(true, fetch, [&] { walk.each([&](int i, int k) { sum[0] += values[i][k]; }); });
  walk.average(sum);
  return sum[0];
}

template <class Real, int kWidth, bool kIsChunked>
__global__ void __launch_bounds__(tuning::kRowMaxThreads, tuning::kRowMinBlocks)
    row_norm_kernel(const __grid_constant__ RowArgs args) {
  using Walk = RowWalk<Real, kWidth, kIsChunked>;
  const RowNormPlan& plan = args.plan;
  Walk walk(args);
  typename Walk::Tile values;
  const auto fetch = [&] {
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
    const Real center = find_center(plan, walk, fetch, values);
    Real sums[2] = {};
    walk.sweep(!plan.subtracts_mean, fetch, [&] {
      Real distances = 0, squares = 0;
      walk.each([&](int i, int k) {
        const Real distance = walk.distance(values[i][k], center, i);
        distances += distance, squares = Lanes<Real>::fma(distance, distance, squares);
      });
      sums[0] += distances, sums[1] += squares;
    });
    walk.average(sums);
    const RowStatistics<Real> row(plan, center, sums[0], sums[1]);
    walk.sweep(false, fetch, [&] {
      walk.each([&](int i, int k) { values[i][k] = row.normalize(values[i][k]); });
      walk.with_parameter(plan.weight, [&](int i, int k, Real weight) { values[i][k] *= weight; });
      walk.with_parameter(plan.bias, [&](int i, int k, Real bias) { values[i][k] += bias; });
      store_vectors(walk.vectors_of(plan.out), values);
    });
  });
}

// A thread keeps to the same columns in all of its rows, and sums their parameters' gradients.
template <class Real, int kWidth, bool kIsChunked>
__global__ void __launch_bounds__(tuning::kRowMaxThreads, 1)
    row_gradient_kernel(const __grid_constant__ RowArgs args) {
  using Walk = RowWalk<Real, kWidth, kIsChunked>;
  using L = Lanes<Real>;
  const RowNormPlan& plan = args.plan;
  Walk walk(args);
  typename Walk::Tile values, grad, weights, dweight = {}, dbias = {};
  typename Walk::Input sum_grad;
  const auto fetch = [&] {
    typename Walk::Input x, incoming;
    x.start(walk.vectors_of(plan.x)), incoming.start(walk.vectors_of(plan.grad));
    if (plan.sum_grad.data != nullptr) sum_grad.start(walk.vectors_of(plan.sum_grad));
    walk.prefetch_next_row(plan.x), walk.prefetch_next_row(plan.grad),
        walk.prefetch_next_row(plan.sum_grad);
    if (kIsChunked || walk.is_first_turn()) {
      walk.each([&](int i, int k) { weights[i][k] = 1; });
      walk.with_parameter(plan.weight, [&](int i, int k, Real weight) { weights[i][k] = weight; });
    }
    x.finish(plan.x.dtype, [&](int i, int k, Real value) { values[i][k] = value; });
    incoming.finish(plan.grad.dtype, [&](int i, int k, Real value) { grad[i][k] = value; });
  };
  const auto flush = [&](bool is_first) {
    if (plan.parameter_grads > 0) walk.flush(dweight, 0, is_first);
    if (plan.parameter_grads > 1) walk.flush(dbias, 1, is_first);
  };
  walk.each_row([&] {
    const Real center = find_center(plan, walk, fetch, values);
    Real sums[4] = {};
    walk.sweep(!plan.subtracts_mean, fetch, [&] {
      Real own[4] = {};
      walk.each([&](int i, int k) {
        const Real distance = walk.distance(values[i][k], center, i);
        own[0] += distance, own[1] = L::fma(distance, distance, own[1]);
        const Real weighted = grad[i][k] * weights[i][k];
        own[2] += weighted, own[3] = L::fma(weighted, distance, own[3]);
      });
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] += own[j];
    });
    walk.average(sums);
    const RowGradient<Real> row({plan, center, sums[0], sums[1]}, plan, sums[2], sums[3]);
    walk.sweep(false, fetch, [&] {
      // A row beyond the last has a variance of 0, and with an eps of 0 would spoil the sums.
      if (walk.has_elements()) {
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
