// A checksum of 32-bit words, by which a fused model notices any write to a weight that it has
// packed.
#pragma once

#include <cstdint>

namespace ne {

struct ChecksumPlan {
  const uint32_t* words;
  int64_t count;
  uint64_t* result;
};

}  // namespace ne
