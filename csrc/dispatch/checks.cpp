#include "dispatch/checks.h"

namespace ne {

std::ostream& operator<<(std::ostream& stream, const ArgumentName& argument) {
  if (argument.part != nullptr) stream << "the " << argument.part << " of ";
  stream << argument.name;
  if (argument.index >= 0) stream << '[' << argument.index << ']';
  return stream;
}

void TensorChecker::check(const at::Tensor& tensor, const ArgumentName& argument) {
  TORCH_CHECK_TYPE(!tensor.is_nested(), op_, ": ", argument,
                   " must be a dense tensor, but is nested");
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided, op_, ": ", argument,
                   " must be a dense tensor, but its layout is ", tensor.layout());
  TORCH_CHECK_TYPE(kernel_dtype(tensor.scalar_type()), op_, ": ", argument, " has type ",
                   tensor.scalar_type(),
                   "; complex, quantized, float8 and wide unsigned types "
                   "are not supported");
  TORCH_CHECK_VALUE(tensor.dim() <= kMaxRank, op_, ": ", argument, " has rank ", tensor.dim(),
                    ", above the limit of ", kMaxRank);
  if (tensor.dim() == 0 && tensor.is_cpu()) return;  // counts as a number
  if (!device_) device_ = tensor.device(), first_on_device_ = argument;
  TORCH_CHECK(tensor.device() == *device_, op_, ": all tensors must be on the same device, but ",
              first_on_device_, " is on ", *device_, " and ", argument, " is on ", tensor.device());
}

int64_t checked_dim(const char* op, const char* argument, int64_t dim, int64_t rank) {
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, op, ": ", argument, "=", dim,
                    " is out of range for rank ", rank);
  return dim < 0 ? dim + rank : dim;
}

bool equal_ignoring_case(std::string_view given, std::string_view lower_case) {
  // Not std::tolower, whose answer depends on the locale.
  const auto matches = [](char c, char lower) {
    return (c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c) == lower;
  };
  return std::equal(given.begin(), given.end(), lower_case.begin(), lower_case.end(), matches);
}

}  // namespace ne
