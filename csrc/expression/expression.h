// A call of eltwise, shortcut, activation_sum or fused_sum. They are one computation:
//
//   activation(post_scale * fold over terms of coeff * activation(x * scale + bias))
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
  kBroadcast,
  kFirst,  // the inputs differ in width along dim, and the result has the first one's
  kMax,    // the result has the widest one's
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
  std::array<const char*, 2> input_names = {};  // unless they come as the list `inputs`

  ArgumentName name_of(size_t term) const {
    if (input_names[0] != nullptr) return {input_names[term]};
    return {"inputs", static_cast<int64_t>(term)};
  }

  at::ScalarType arithmetic() const { return promoted == at::kDouble ? at::kDouble : at::kFloat; }
  bool has_kernel() const { return in_aten == nullptr; }

  // Calls body(tensor, its name, whether the output may be that very tensor) for every place that
  // can hold a tensor, defined or not.
  template <class Body>
  void each_tensor_arg(Body&& body) {
    for (size_t t = 0; t < terms.size(); ++t) {
      body(terms[t].x.tensor, name_of(t), true);
      body(terms[t].scale.tensor, name_of(t).with("scale"), true);
      body(terms[t].bias.tensor, name_of(t).with("bias"), true);
    }
    body(coeffs, ArgumentName{"coeffs"}, false);
  }

  // Sets both types to PyTorch's promotion over all inputs at once.
  void promote();
  void promote_to_floating_point();

  // Checks the shapes. (layout.cpp)
  template <class Int>
  Layout<Int> layout() const;

  // The dimension along which vectors and channels lie; only if there are any.
  int64_t channel_dim(int64_t rank) const { return checked_dim(op, "dim", dim, rank); }

  // Launches the kernel. (forward.cpp)
  void run(const at::Tensor& out) const;

  // The same value from ATen's ops, on any device and differentiable. (reference.cpp)
  at::Tensor reference(const Result<c10::SymInt>& result) const;

  // For the backward pass: which slots and whether the result must be kept, and the kernel, if
  // there is one for the call. (backward.cpp)
  ArgFlags needed_for(const ArgFlags& wanted) const;
  bool saves_result() const;
  std::optional<ArgTensors> run_backward(const BackwardRequest& request) const;
};

}  // namespace ne
