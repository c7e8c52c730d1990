// The cluster exchange lets the blocks of a cluster write values into one another's shared memory,
// once per kernel. A cluster-wide barrier would work too, but its memory fence stalls every warp.
//
// Every thread calls open, and later wait_until_open. After that, any thread may send. At least one
// thread of each block must call wait_for_delivery, which also keeps the block's shared memory
// alive until all values have arrived. This needs sm_90 or later.
#pragma once

#include <cstdint>

#include "math/lanes.h"

namespace ne::cuda {

class ClusterExchange {
 public:
#if __CUDA_ARCH__ >= 900
  static NE_INLINE void open(uint32_t bytes_to_receive) {
    if (threadIdx.x == 0)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier()) : "memory");
    // The whole warp may execute the init, so without this, compute-sanitizer's racecheck reports a
    // race with the arrival below.
    __syncwarp();
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(barrier()),
          "r"(bytes_to_receive)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  static NE_INLINE void wait_until_open() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }

  // Writes the value to the same shared-memory address in each block, including this one.
  template <class Real>
  static NE_INLINE void send_to_all(Real* place, Real value, uint32_t blocks) {
    for (uint32_t block = 0; block < blocks; ++block) {
      const uint32_t to = in_block(__cvta_generic_to_shared(place), block);
      const uint32_t signal = in_block(barrier(), block);
      if constexpr (sizeof(Real) == 4) {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to),
            "r"(__float_as_uint(value)), "r"(signal)
            : "memory");
      } else {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(to),
            "l"(__double_as_longlong(value)), "r"(signal)
            : "memory");
      }
    }
  }

  // Writes the values to that address in one block.
  static NE_INLINE void send(float4* place, float4 values, uint32_t block) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];" ::
            "r"(in_block(__cvta_generic_to_shared(place), block)),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(in_block(barrier(), block))
        : "memory");
  }

  static NE_INLINE void wait_for_delivery() {
    for (uint32_t delivered = 0; !delivered;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
          "selp.u32 %0, 1, 0, p;}"
          : "=r"(delivered)
          : "r"(barrier())
          : "memory");
    }
  }

 private:
  static NE_INLINE uint32_t barrier() {
    __shared__ uint64_t storage;
    return __cvta_generic_to_shared(&storage);
  }

  static NE_INLINE uint32_t in_block(uint32_t address, uint32_t block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
  }
#else
  static NE_INLINE void open(uint32_t) { __trap(); }
  static NE_INLINE void wait_until_open() {}
  template <class Real>
  static NE_INLINE void send_to_all(Real*, Real, uint32_t) {}
  static NE_INLINE void send(float4*, float4, uint32_t) {}
  static NE_INLINE void wait_for_delivery() {}
#endif
};

}  // namespace ne::cuda
