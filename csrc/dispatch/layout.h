// Sizes and strides of elementwise results, as PyTorch's own ops give them. Int is int64_t in the
// real kernels and c10::SymInt in the meta kernels, so the two cannot disagree.
#pragma once

#include <ATen/core/Tensor.h>

#include <numeric>

namespace ne {

template <class T>
using Dims = c10::SmallVector<T, 6>;

template <class Int>
struct Layout {
  Dims<Int> sizes, strides;

  static Layout of(const at::Tensor& tensor) {
    const auto sizes = at::symint::sizes<Int>(tensor), strides = at::symint::strides<Int>(tensor);
    return {{sizes.begin(), sizes.end()}, {strides.begin(), strides.end()}};
  }

  int rank() const { return static_cast<int>(sizes.size()); }
  c10::ArrayRef<Int> shape() const { return sizes; }
};

template <class Int>
struct Result {
  Layout<Int> layout;
  at::ScalarType dtype;
  at::Device device;

  at::TensorOptions options() const { return at::TensorOptions(dtype).device(device); }
};

// An order lists dimensions from the innermost in memory.
inline Dims<int> row_major_order(int rank) {
  Dims<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

inline Dims<int> order_of(at::IntArrayRef strides) {
  Dims<int> order = row_major_order(static_cast<int>(strides.size()));
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return strides[a] < strides[b]; });
  return order;
}

template <class Int>
bool is_dense_in(const Layout<Int>& layout, const Dims<int>& order) {
  Int expected = 1;
  for (const int dim : order) {
    if (layout.sizes[dim] == 1) continue;
    if (layout.strides[dim] != expected) return false;
    expected *= layout.sizes[dim];
  }
  return true;
}

template <class Int>
Layout<Int> dense_layout(const Dims<Int>& sizes, const Dims<int>& order) {
  Layout<Int> layout{sizes, sizes};
  Int stride = 1;
  for (const int dim : order) {
    layout.strides[dim] = stride;
    if (sizes[dim] != 0) stride *= sizes[dim];
  }
  return layout;
}

// The operand's strides over the result's dimensions: 0 where it is broadcast.
template <class Int>
Dims<Int> broadcast_strides(const Layout<Int>& operand, const Dims<Int>& sizes) {
  Dims<Int> strides(sizes.size(), Int(0));
  const int shift = static_cast<int>(sizes.size()) - operand.rank();
  for (int d = 0; d < operand.rank(); ++d) {
    if (operand.sizes[d] != 1 || sizes[shift + d] == 1) strides[shift + d] = operand.strides[d];
  }
  return strides;
}

// Orders the result's dimensions as PyTorch does. Two dimensions are compared by their strides in
// the first operand that is broadcast along neither. That is not a total order, so this must use
// PyTorch's insertion sort to reach the same outcome.
template <class Int>
Dims<int> memory_order(const Dims<Int>& sizes, const Dims<Int>& first, const Dims<Int>& second) {
  enum class Verdict { kInside, kOutside, kUnknown };
  const auto judge = [&](int dim, int other) {
    for (const Dims<Int>* strides : {&first, &second}) {
      const Int &own = (*strides)[dim], &others = (*strides)[other];
      if (own == 0 || others == 0) continue;
      if (own != others) return own < others ? Verdict::kInside : Verdict::kOutside;
      if (sizes[dim] < sizes[other]) return Verdict::kInside;
    }
    return Verdict::kUnknown;
  };
  Dims<int> order = row_major_order(static_cast<int>(sizes.size()));
  for (int next = 1; next < static_cast<int>(order.size()); ++next) {
    for (int place = next, before = next - 1; before >= 0; --before) {
      const Verdict verdict = judge(order[place], order[before]);
      if (verdict == Verdict::kOutside) break;
      if (verdict == Verdict::kInside)
        std::swap(order[std::exchange(place, before)], order[before]);
    }
  }
  return order;
}

// The layout of a binary op's result, or nothing if the shapes do not broadcast.
template <class Int>
std::optional<Layout<Int>> binary_layout(const Layout<Int>& a, const Layout<Int>& b) {
  const bool same_shape = a.sizes == b.sizes;
  if (same_shape) {
    const auto both_dense_in = [&](const Dims<int>& order) {
      return is_dense_in(a, order) && is_dense_in(b, order);
    };
    const Dims<int> row_major = row_major_order(a.rank()), channels_last = {1, 3, 2, 0};
    if (both_dense_in(row_major)) return dense_layout(a.sizes, row_major);
    if (a.rank() == 4 && both_dense_in(channels_last)) return dense_layout(a.sizes, channels_last);
  }
  const bool a_is_longer = a.rank() >= b.rank();
  Dims<Int> sizes = a_is_longer ? a.sizes : b.sizes;
  const Dims<Int>& shorter = a_is_longer ? b.sizes : a.sizes;
  auto size = sizes.end() - shorter.size();
  for (const Int& other : shorter) {
    if (*size == 1) *size = other;
    if (other != 1 && *size != other) return std::nullopt;
    ++size;
  }
  const Dims<int> order =
      memory_order(sizes, broadcast_strides(a, sizes), broadcast_strides(b, sizes));
  if (same_shape && a.strides == b.strides && is_dense_in(a, order)) return a;
  return dense_layout(sizes, order);
}

template <class Int>
Layout<Int> unary_layout(const Layout<Int>& operand) {
  return *binary_layout(operand, operand);
}

}  // namespace ne
