// An Expression describes one call of eltwise, shortcut, activation_sum or fused_sum. They are all
// one computation, in which a fold (such as a sum or a maximum) combines terms from the left:
//
//   activation(post_scale * fold over terms of coeff * activation(x * scale + bias))
//
// For example, fused_sum([Term(x, scale, bias), y], activation="relu"), with x and y (8,64,7,7) and
// scale and bias (64), has the terms x * scale + bias and y, the fold kSum and a final ReLU. The
// two vectors lie along dim 1, and the result is (8,64,7,7).
//
// This folder derives the result's layout, the kernels' plans and the ATen formula from that.
#pragma once

#include "autograd/backward_request.h"
#include "dispatch/checks.h"
#include "math/fold.h"

namespace ne {

struct EltwiseRow;

// A tensor or, if that is undefined, a number.
struct Value {
  at::Tensor tensor;
  at::Scalar number;
};

struct Term {
  Value x;
  Value scale{{}, 1.0};
  Value bias{{}, -0.0};
  Activation activation;
  double coeff = 1;
};

enum class Channels : uint8_t {
  kBroadcast,  // the inputs broadcast as usual
  kFirst,      // the inputs differ in width along dim, and the result has the first one's
  kMax,        // the result has the widest one's
};

struct Expression {
  explicit Expression(const char* op) : op(op) {}

  const char* op;
  c10::SmallVector<Term, 4> terms;
  Fold fold = Fold::kSum;
  double post_scale = 1;
  Activation activation;
  at::Tensor coeffs;  // [terms] or [terms, channels]
  int64_t dim = 1;
  Channels channels = Channels::kBroadcast;
  at::ScalarType promoted = at::kFloat;         // of the inputs
  at::ScalarType dtype = at::kFloat;            // of the result
  const EltwiseRow* in_aten = nullptr;          // set if ATen's own kernels compute the call
  std::array<const char*, 2> input_names = {};  // for errors; unset for the list `inputs`

  ArgumentName name_of(size_t term) const {
    if (input_names[0] != nullptr) return {input_names[term]};
    return {"inputs", static_cast<int64_t>(term)};
  }

  at::ScalarType arithmetic() const { return promoted == at::kDouble ? at::kDouble : at::kFloat; }
  bool has_kernel() const { return in_aten == nullptr; }

  // Calls body(tensor, its name, whether `out` may be that same tensor) for every tensor argument,
  // defined or not: each term's x, scale and bias, and then coeffs.
  template <class Body>
  void each_tensor_arg(Body&& body) {
    for (size_t t = 0; t < terms.size(); ++t) {
      body(terms[t].x.tensor, name_of(t), true);
      body(terms[t].scale.tensor, name_of(t).with("scale"), true);
      body(terms[t].bias.tensor, name_of(t).with("bias"), true);
    }
    body(coeffs, ArgumentName{"coeffs"}, false);
  }

  // Sets `promoted` and `dtype` to PyTorch's type promotion over all inputs at once.
  void promote();
  void promote_to_floating_point();

  // Checks the shapes, and returns the result's sizes and strides. (layout.cpp)
  template <class Int>
  Layout<Int> layout() const;

  // Returns `dim` counted from 0. It throws if `dim` is out of range, so call it only when a 1-D
  // parameter or the channel widths need it.
  int64_t channel_dim(int64_t rank) const { return checked_dim(op, "dim", dim, rank); }

  // Launches the kernel. (forward.cpp)
  void run(const at::Tensor& out) const;

  // Computes the same value with ATen's ops, differentiably and on any device. (reference.cpp)
  at::Tensor reference(const Result<c10::SymInt>& result) const;

  // needed_for tells which tensor arguments must be saved to compute the wanted gradients, and
  // saves_result whether the result must be. run_backward returns the gradients, or nothing if no
  // kernel covers the call. (backward.cpp)
  ArgFlags needed_for(const ArgFlags& wanted) const;
  bool saves_result() const;
  std::optional<ArgTensors> run_backward(const BackwardRequest& request) const;
};

}  // namespace ne
