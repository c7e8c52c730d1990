// Calls an op from C++, with no Python. Linking the library registers it with the dispatcher.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <iostream>

int main() {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("torch_naryeltwise::fused_sum", "");
  const at::Tensor x = at::randn({2, 16, 7, 7}), y = at::randn_like(x);

  torch::jit::Stack stack = {std::vector{x, y}, "relu"};
  op.schema().checkAndNormalizeInputs(stack);  // adds the defaults of the other arguments
  op.callBoxed(stack);

  const at::Tensor exact = at::relu(x.to(at::kDouble) + y);
  const double error = (stack.front().toTensor() - exact).abs().max().item<double>();
  std::cout << op.schema() << "\nrelu(x + y) is off by at most " << error << '\n';
  return error < 1e-6 ? 0 : 1;
}
