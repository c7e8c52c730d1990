// The element types that the kernels read, named without torch's headers.
#pragma once

#include "math/lanes.h"

namespace ne {

// Bool is stored as kUInt8.
enum class DType {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
};

constexpr int size_of(DType dtype) {
  constexpr int kSizes[] = {2, 2, 4, 8, 1, 1, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

// The fast kernels exist for float16, bfloat16 and float32.
NE_HOST_DEVICE constexpr bool is_tuned(DType dtype) { return dtype <= DType::kFloat32; }

}  // namespace ne
