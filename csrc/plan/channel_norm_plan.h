// What the kernels of a batch or group norm are to compute, as plain data:
//
//   out = sum_activation(activation((x - mean) / sqrt(variance + eps) * weight + bias) + residual)
//
// An addend, which has one value for each cell, may first be added to x. That only moves each
// cell's center, so the passes over the maps know nothing of it.
//
// Every map is seen as [samples, channels, pixels]. A cell is the set of elements that share a
// scale and a shift: a channel in batch norm, and a channel of one sample in group norm. Each mean
// and variance is taken over `group_size` neighbouring cells.
#pragma once

#include <array>
#include <cstdint>

#include "math/activation.h"
#include "plan/map.h"

namespace ne {

// The stride is in elements. A vector that is not given has no data.
struct VectorOperand {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;
};

// A cell's norm is (x - center) * scale + shift. Folding the center into the shift would lose the
// digits of a small deviation around a large mean.
template <class Real>
struct alignas(4 * sizeof(Real)) CellAffine {
  Real center, scale, shift;
  Real mean_rest;  // mean - center, which rounding the mean left over
};

// With g for the gradient of the norm's value, dx = g * scale + (x - center) * slope + offset.
template <class Real>
struct alignas(2 * sizeof(Real)) CellSlope {
  Real slope, offset;
};

// The forward pass is the first two of these, and the backward pass the other two.
enum class ChannelPass : uint8_t {
  kStatistics,     // fills `affines` and `inverse_deviations`, and updates the running statistics
  kNormalize,      // writes `out`
  kGradientSums,   // fills `slopes` and `parameter_grads`
  kInputGradient,  // writes `dx`
};

constexpr bool is_backward(ChannelPass pass) { return pass >= ChannelPass::kGradientSums; }
constexpr bool is_summing(ChannelPass pass) {
  return pass == ChannelPass::kStatistics || pass == ChannelPass::kGradientSums;
}

struct ChannelNormPlan {
  int64_t samples, channels, pixels, group_size;
  bool across_samples;      // batch norm
  bool uses_running;        // the running statistics stand in for the batch's
  bool channels_innermost;  // in the result's memory
  bool in_double;
  double eps, momentum;
  Activation activation, sum_activation;

  MapOperand x, addend, residual, out;
  VectorOperand weight, bias, running_mean, running_var;

  // If sum_activation is a ReLU, the backward passes get `out` in place of the residual. Either of
  // them writes `dresidual`, the gradient before sum_activation, if that is given.
  MapOperand grad, dx, dresidual;
  // The CUDA kernels add the first of these to `grad`, and the second to `dx`.
  MapOperand second_grad, direct_dx;

  // These have the arithmetic's type.
  void* affines;             // a CellAffine for each cell
  void* inverse_deviations;  // 1 / sqrt(variance + eps) for each group
  void* slopes;              // a CellSlope for each cell
  void* parameter_grads;     // [2][cells]: each cell's share of dweight, and of dbias
  // With an addend, `parameter_grads` has a third row for its gradient. That needs this table, of
  // how far each cell's mean lies above its group's.
  void* cell_means;

  // Whether the pass reads the maps to sum them. With running statistics, the first one does not.
  bool takes_sums(ChannelPass pass) const {
    return is_summing(pass) && (is_backward(pass) || !uses_running);
  }

  // The maps that the passes walk.
  template <class Plan>
  static auto maps_of(Plan& plan) {
    return std::array{&plan.x,  &plan.residual,  &plan.out,         &plan.grad,
                      &plan.dx, &plan.dresidual, &plan.second_grad, &plan.direct_dx};
  }

  NE_HOST_DEVICE int64_t cells() const { return (across_samples ? 1 : samples) * channels; }
  NE_HOST_DEVICE int64_t groups() const { return cells() / group_size; }
  NE_HOST_DEVICE int64_t cell_size() const { return (across_samples ? samples : 1) * pixels; }
};

}  // namespace ne
