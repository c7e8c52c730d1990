// A plan tells a kernel what to compute as plain data, so that the CPU and CUDA back ends can share
// it and the .cu files need no torch header. Every plan is built on a Geometry: the sizes of a loop
// nest, and the address and strides of each operand that the loops walk.
//
// For x * scale, with x (8,64,7,7) and a scale per channel, simplify() leaves these loops,
// innermost first:
//
//   x is contiguous     ->  sizes (49,64,8), x strides (1,49,3136), scale strides (0,1,0)
//   x is channels_last  ->  sizes (64,392),  x strides (1,64),      scale strides (1,0)
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "plan/dtype.h"

namespace ne {

constexpr int kMaxRank = 16;
using PerDim = std::array<int64_t, kMaxRank>;

struct Operand {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  PerDim strides = {};  // in elements; 0 where the operand is broadcast
};

struct Geometry {
  static constexpr int kNone = -1;

  int rank = 0;
  PerDim sizes = {};
  std::vector<Operand> operands;
  // The dimension along which some operands end early. It is never merged with another.
  int channel_dim = kNone;

  // Orders the dimensions by the first operand's strides, innermost first. Drops those of size 1,
  // and merges neighbours that every operand walks as one. The rank stays at least 1.
  void simplify();

  // The number of elements in the dimensions below `dim`.
  int64_t elements_below(int dim) const;
  int64_t numel() const { return elements_below(rank); }

  // Describes `data` as a dense float or double buffer of the geometry's shape.
  Operand dense_operand(void* data, bool in_double) const;

  // How many of the innermost dimensions the operand walks with one constant step.
  int uniform_dims(const Operand& operand) const;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace ne
