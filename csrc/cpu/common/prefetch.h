// Asks for memory before a loop reaches it. An address past a tensor's end does no harm.
#pragma once

#include "cpu/tuning.h"
#include "math/lanes.h"

namespace ne::cpu::CPU_CAPABILITY {

constexpr int64_t kCacheLine = 64;

// The values are the locality that the compiler's builtin takes.
enum class Cache { kL2 = 2, kL1 = 3 };

template <Cache kInto, class T>
NE_INLINE void prefetch(const T* first, int64_t count) {
#pragma GCC unroll 8
  for (int64_t line = 0; line < count * int64_t(sizeof(T)); line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(first) + line, 0, static_cast<int>(kInto));
  }
}

// A loop that walks through memory in steps of `count` elements calls this at each step.
template <class T>
NE_INLINE void prefetch_ahead(const T* here, int64_t count) {
  prefetch<Cache::kL2>(here + tuning::kPrefetchBytes / sizeof(T), count);
}

}  // namespace ne::cpu::CPU_CAPABILITY
