// Divides an index below 2^31 by a constant, using one multiplication and shifts.
#pragma once

#include <cstdint>

namespace ne::cuda {

// The default gives 0 for every index.
struct Divider {
  uint32_t multiplier = 0;
  uint32_t shift = 0;

  static Divider by(int64_t divisor) {
    uint32_t shift = 0;
    while ((int64_t{1} << shift) < divisor) ++shift;
    const uint64_t power = uint64_t{1} << (31 + shift);
    return {static_cast<uint32_t>((power + divisor - 1) / divisor), shift};
  }

#ifdef __CUDACC__
  __device__ __forceinline__ uint32_t divide(uint32_t index) const {
    return __umulhi(2 * index, multiplier) >> shift;
  }
#endif
};

}  // namespace ne::cuda
