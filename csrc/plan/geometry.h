// A loop nest and the strided operands that it walks.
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

  // Puts the first operand's innermost dimension first, drops those of size 1 and merges the
  // neighbours that every operand walks as one. The rank stays at least 1.
  //
  //   x (8,64,7,7) contiguous and a scale per channel   ->  sizes (49,64,8), scale strides (0,1,0)
  //   the same in channels_last                         ->  sizes (64,392),  scale strides (1,0)
  void simplify();

  // The number of elements in the dimensions below `dim`.
  int64_t elements_below(int dim) const;
  int64_t numel() const { return elements_below(rank); }

  // A buffer of the arithmetic's type with an element for each of the geometry's.
  Operand dense_operand(void* data, bool in_double) const;

  // How many of the innermost dimensions the operand walks with one constant step.
  int uniform_dims(const Operand& operand) const;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace ne
