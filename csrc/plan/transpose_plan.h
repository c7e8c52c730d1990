// A copy between NCHW and channels_last, as plain data.
#pragma once

#include <cstdint>

namespace ne {

// `x` is dense [samples, rows, columns], and `out` dense [samples, columns, rows]. They have fewer
// than 2^31 elements, of 2 or 4 bytes.
struct TransposePlan {
  const void* x;
  void* out;
  int32_t samples, rows, columns, element_bytes;
};

}  // namespace ne
