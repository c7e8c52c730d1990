// A Norm describes one call of batch, group, layer or RMS norm. They all shift x to a
// mean of 0 (except RMS norm) and scale it to a variance of 1, and differ in which elements share
// those statistics. For x of shape (8,64,7,7):
//
//   batch norm                    64 means, each of 8*7*7 elements
//   group norm in 32 groups       8*32 means, each of 2*7*7
//   layer or RMS norm over (7,7)  8*64 means, each of 7*7
//
// The first two have a weight for each channel, and add the residual after the norm. The others
// have one for each element of a row, and add the residual before the norm.
#pragma once

#include "autograd/backward_request.h"
#include "dispatch/checks.h"
#include "dispatch/signatures.h"
#include "math/activation.h"

namespace ne {

struct Norm {
  enum class Kind : uint8_t { kBatch, kGroup, kLayer, kRms };
  // The indices of the tensors that can have a gradient.
  enum Input { kX, kResidual, kWeight, kBias, kAddend, kInputCount };

  // `sum` is defined for a layer or RMS norm with a residual. `statistics` is what the kernels of
  // a batch or group norm keep for their backward pass.
  struct Results {
    at::Tensor out, sum, statistics;
  };

  // In the backward pass of a layer or RMS norm, `x` is the sum, and there is no residual. Under a
  // final ReLU, `out` stands in for the residual. `sum_grad` has reached x by another way.
  struct Backward {
    at::Tensor grad, sum_grad, out, statistics;
    std::array<bool, kInputCount> wanted;
    bool sums_residual;  // The residual was broadcast.
    // A batch or group norm adds `second_grad` to `grad`, and writes to `dx` if it can.
    at::Tensor second_grad, dx;
  };

  const char* op;
  Kind kind;
  at::Tensor x, residual, weight, bias, running_mean, running_var;
  double eps = 0, momentum = 0;
  bool uses_running = false;  // a batch norm outside training
  int64_t groups = 0;         // of a group norm
  int64_t row_dims = 0;       // the last dimensions that a layer or RMS norm spans
  Activation activation, sum_activation;
  at::ScalarType dtype = at::kFloat;      // of x + residual
  at::ScalarType out_dtype = at::kFloat;  // the same, unless the caller asks for another
  at::Device device = at::kCPU;
  // It is added to x first, and varies only along the channels and a group norm's samples.
  at::Tensor addend;

  bool has_kernel() const { return true; }
  bool is_by_rows() const { return kind >= Kind::kLayer; }
  bool saves_out() const { return sum_activation.kind == ActivationKind::kRelu; }
  at::ScalarType arithmetic() const { return dtype == at::kDouble ? at::kDouble : at::kFloat; }

  // Checks what all the norms ask of their tensors, and sets the types and the device. (checks.cpp)
  void check_tensors(std::optional<at::ScalarType> wanted_dtype);
  void check_channels() const;
  void check_rows(c10::SymIntArrayRef shape);
  void set_activations(std::string_view name, c10::ArrayRef<double> parameters,
                       std::string_view sum_name, c10::ArrayRef<double> sum_parameters);

  // The sizes and strides of the results. (checks.cpp)
  template <class Int>
  Layout<Int> out_layout() const;
  template <class Int>
  Layout<Int> sum_layout() const;

  // Computes the results with ATen's ops, differentiably and on any device. It updates the running
  // statistics too. (reference.cpp)
  Results reference() const;

  // These launch the kernels, for an x that has elements. (channels.cpp and rows.cpp)
  Results run_by_channels(const at::Tensor& into = {}) const;
  Results run_by_rows() const;
  ArgTensors backward_by_channels(const Backward& request) const;
  ArgTensors backward_by_rows(const Backward& request) const;

  // The batch norm of some of its channels.
  Norm piece(int64_t first, int64_t channels) const;

  // Stands in for running statistics that may have moved on since the forward pass.
  void take_running_from(const at::Tensor& statistics);

  Results run() const { return is_by_rows() ? run_by_rows() : run_by_channels(); }
};

// These check the arguments of the ops. (ops/batch_norm.cpp and ops/group_norm.cpp)
Norm describe_batch_norm(const at::Tensor& x, const OptionalTensor& running_mean,
                         const OptionalTensor& running_var, const OptionalTensor& weight,
                         const OptionalTensor& bias, bool training, double momentum, double eps,
                         std::string_view activation, const OptionalTensor& residual,
                         std::string_view sum_activation, Numbers parameters,
                         Numbers sum_parameters, OptionalType out_dtype);
Norm describe_group_norm(const at::Tensor& x, int64_t num_groups, const OptionalTensor& weight,
                         const OptionalTensor& bias, double eps, std::string_view activation,
                         const OptionalTensor& residual, std::string_view sum_activation,
                         Numbers parameters, Numbers sum_parameters, OptionalType out_dtype);

}  // namespace ne
