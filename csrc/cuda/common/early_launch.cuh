// From sm_90 on, a kernel may start while the one before it still runs, which hides the time that a
// launch takes. The earlier kernel allows that, and the later one waits before it reads its
// results or writes anything. The host asks for it with LaunchShape::starts_early.
//
// A kernel that starts early lets the next one start only once it has waited itself. So whatever a
// kernel reads before it waits is safe from all kernels but the one right before it.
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

NE_INLINE void take_turn() { await_previous_kernel(), let_next_kernel_start(); }

}  // namespace ne::cuda
