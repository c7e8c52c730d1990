// What an Lp norm kernel is to compute, as plain data: for each index of `kept`,
//
//   out = weight * x / (sum over `summed` of |x|^p + eps)^(1/p)
#pragma once

#include "plan/geometry.h"

namespace ne {

// How eps keeps the divisor from zero.
enum class EpsForm : uint8_t {
  kInside,   // (sum + eps)^(1/p), as in OpenCV and Caffe
  kFloor,    // max(sum, eps)^(1/p), as in F.normalize
  kOutside,  // sum^(1/p) + eps, as in PyTorch's ports of SSD
};

struct LpNormPlan {
  static constexpr int kX = 0, kOut = 1, kWeight = 2;

  Geometry kept;    // operands: x, out
  Geometry summed;  // operands: x, out and, if it is a tensor, the weight
  double weight_number = 1;
  double p = 2;
  double eps = 0;
  EpsForm eps_form = EpsForm::kInside;

  DType dtype() const { return kept.operands[kX].dtype; }
  bool has_weight_tensor() const { return summed.operands.size() > kWeight; }

  // Whether neighbours in memory belong to one sum (channels_last, or a whole sample) rather than
  // to neighbouring sums (the channels of NCHW).
  bool sums_rows() const {
    if (kept.numel() == 1 || summed.numel() == 1) return kept.numel() == 1;
    return summed.operands[kX].strides[0] <= kept.operands[kX].strides[0];
  }
};

}  // namespace ne
