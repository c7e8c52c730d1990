#include "plan/geometry.h"

#include <algorithm>

namespace ne {

void Geometry::simplify() {
  std::array<int, kMaxRank> order;
  int long_dims = 0;
  for (int dim = rank - 1; dim >= 0; --dim) {
    if (sizes[dim] != 1) order[long_dims++] = dim;
  }
  // A stride of 0 says nothing of the memory order, so it wraps around and sorts last.
  const auto key = [&](int dim) { return static_cast<uint64_t>(operands[0].strides[dim] - 1); };
  std::sort(order.begin(), order.begin() + long_dims,
            [&](int a, int b) { return key(a) != key(b) ? key(a) < key(b) : a > b; });

  std::array<int, kMaxRank> innermost;  // each merged dimension's innermost original one
  PerDim merged_sizes = {1};
  int merged = 0;
  int merged_channel_dim = kNone;
  for (int i = 0; i < long_dims; ++i) {
    const int dim = order[i];
    const auto continues = [&](const Operand& operand) {
      return operand.strides[dim] ==
             operand.strides[innermost[merged - 1]] * merged_sizes[merged - 1];
    };
    if (merged > 0 && dim != channel_dim && merged - 1 != merged_channel_dim &&
        std::all_of(operands.begin(), operands.end(), continues)) {
      merged_sizes[merged - 1] *= sizes[dim];
      continue;
    }
    if (dim == channel_dim) merged_channel_dim = merged;
    innermost[merged] = dim;
    merged_sizes[merged++] = sizes[dim];
  }

  for (Operand& operand : operands) {
    PerDim strides = {1};
    for (int dim = 0; dim < merged; ++dim) strides[dim] = operand.strides[innermost[dim]];
    operand.strides = strides;
  }
  rank = std::max(merged, 1);
  sizes = merged_sizes;
  channel_dim = merged_channel_dim;
}

int64_t Geometry::elements_below(int dim) const {
  int64_t count = 1;
  for (int d = 0; d < dim; ++d) count *= sizes[d];
  return count;
}

Operand Geometry::dense_operand(void* data, bool in_double) const {
  Operand operand{static_cast<char*>(data), in_double ? DType::kFloat64 : DType::kFloat32};
  for (int d = 0; d < rank; ++d) operand.strides[d] = elements_below(d);
  return operand;
}

int Geometry::uniform_dims(const Operand& operand) const {
  int dims = 1;
  while (dims < rank && operand.strides[dims] == operand.strides[dims - 1] * sizes[dims - 1]) {
    ++dims;
  }
  return dims;
}

}  // namespace ne
