// What the tests of the CUDA back end's host code share. Their tensors have addresses but no
// memory.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <string>

#include "cuda/common/launch.h"
#include "cuda/common/operand_args.h"

using namespace ne;
using namespace ne::cuda;

inline std::string current_case, launched;  // `launched` names the last kernel
inline std::map<std::string, void (*)()> all_tests;

#define CHECK(condition)                                                                           \
  if (!(condition)) {                                                                              \
    std::printf("%s:%d: %s fails for %s\n", __FILE__, __LINE__, #condition, current_case.c_str()); \
    std::exit(1);                                                                                  \
  }

#define TEST(name)                                         \
  void name();                                             \
  const bool name##_is_listed = (all_tests[#name] = name); \
  void name()

template <class Args, void (*kInspect)(const Args&)>
Kernel<Args> fake_kernel() {
  return {reinterpret_cast<const void*>(
      +[](const void* args) { kInspect(*static_cast<const Args*>(args)); })};
}

inline std::mt19937 generator(0);

template <class T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[generator() % choices.size()];
}

inline bool one_in(int n) { return generator() % n == 0; }

// What __umulhi gives on the device.
inline uint32_t divide(const Divider& divider, uint32_t index) {
  return uint64_t{2 * index} * divider.multiplier >> 32 >> divider.shift;
}

template <class F>
uintptr_t address_of(const GridArgs<F>& grid, const SourceArgs<F>& source, uint32_t index) {
  uint32_t bytes = index * source.jumps[0];
  for (int d = 1; d < grid.rank; ++d) bytes += divide(grid.below[d - 1], index) * source.jumps[d];
  return reinterpret_cast<uintptr_t>(source.data) + bytes;
}

// The same by the definition of strides, for the element with this number in memory order.
inline uintptr_t address_of(const Geometry& geometry, int operand, int64_t element) {
  const Operand& tensor = geometry.operands[operand];
  int64_t offset = 0;
  for (int d = 0; d < geometry.rank; element /= geometry.sizes[d++]) {
    offset += element % geometry.sizes[d] * tensor.strides[d];
  }
  return reinterpret_cast<uintptr_t>(tensor.data) + offset * size_of(tensor.dtype);
}

// Makes the operands of a call on maps of shape (N,C,H,W).
struct Maps {
  int64_t n, c, h, w;
  bool channels_last;
  DType dtype;
  Geometry geometry = {4, {n, c, h, w}};

  // The map may be a slice of one with more channels, and may start some elements further on.
  Source map(int64_t more_channels = 0, int64_t shift = 0) {
    const int64_t all = c + more_channels;
    return add(
        channels_last ? PerDim{h * w * all, 1, w * all, all} : PerDim{all * h * w, h * w, w, 1},
        dtype, shift);
  }
  Source per_channel(DType type = DType::kFloat32) { return add({0, 1, 0, 0}, type, 0); }
  Source gate() { return add({c, 1, 0, 0}, dtype, 0); }
  Source any_map() { return map(one_in(4) ? pick({3, 8}) : 0, one_in(6) ? pick({1, 4}) : 0); }

  Source add(const PerDim& strides, DType type, int64_t shift) {
    const uintptr_t address = ((geometry.operands.size() + 1) << 40) + shift * size_of(type);
    geometry.operands.push_back({reinterpret_cast<char*>(address), type, strides});
    return {0, static_cast<int>(geometry.operands.size()) - 1};
  }

  std::string name() const {
    return std::to_string(n) + "x" + std::to_string(c) + "x" + std::to_string(h) + "x" +
           std::to_string(w) + (channels_last ? " NHWC of " : " NCHW of ") +
           std::to_string(size_of(dtype)) + " bytes";
  }
};

inline Maps draw_maps() {
  const Maps maps = {pick({1, 2, 3, 8}),
                     pick({1, 3, 8, 16, 21, 40}),
                     pick({1, 4, 7}),
                     pick({1, 2, 7, 8}),
                     one_in(2),
                     pick({DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64})};
  current_case = maps.name();
  return maps;
}
