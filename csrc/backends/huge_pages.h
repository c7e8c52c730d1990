// On the CPU, the page faults of a large new tensor can take several times as long as its kernel.
#pragma once

#include <ATen/core/Tensor.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/tuning.h"

namespace ne {

// Asks Linux for huge pages behind a dense tensor that is about to be written in full. It is only
// advice, so a failure is ignored.
inline void prefer_huge_pages(const at::Tensor& fresh) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  if (!fresh.is_cpu() || fresh.nbytes() < cpu::tuning::kFewestHugePageBytes) return;
  const auto start = reinterpret_cast<uintptr_t>(fresh.const_data_ptr());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage,
                  end = (start + fresh.nbytes()) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace ne
