// Where the elements of a map, a tensor of [samples, channels, pixels], lie in memory. A map that
// is not given has no data.
#pragma once

#include <cstdint>

#include "plan/dtype.h"

namespace ne {

// A map of any type and layout. The strides are in elements.
struct MapOperand {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t sample = 0, channel = 0, pixel = 0;
};

// A map whose channels lie side by side, for a kernel that is compiled for its type. It holds only
// what such a kernel reads: the strides, in bytes, of the sample and then of the pixel's place.
template <class Stride, int kRank>
struct ChannelsLastMap {
  char* data;
  Stride strides[kRank];

  // The address of a pixel's first channel.
  template <class... Index>
  NE_INLINE char* at(Index... indices) const {
    static_assert(sizeof...(indices) == kRank);
    using Wide = std::conditional_t<std::is_signed_v<Stride>, int64_t, uint64_t>;
    char* address = data;
    const Stride* stride = strides;
    return ((address += Wide(indices) * *stride++), ...);
  }
};

}  // namespace ne
