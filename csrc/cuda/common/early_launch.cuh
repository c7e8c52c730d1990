// From sm_90 on, a kernel may start while the one before it still runs, which hides the time that a
// launch takes. The earlier kernel allows that, and the later one waits before it reads its
// results. The host asks for it with LaunchShape::starts_early.
#pragma once

#include "math/lanes.h"

namespace ne::cuda {

NE_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

NE_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ne::cuda
