// A SharedBuffer is a thread's own part of shared memory, divided into cells of 16 bytes. Unlike
// registers, it can be indexed at run time, and asynchronous copies can fill it while the thread
// works on something else.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/common/launch.h"
#include "cuda/common/packet.cuh"

namespace ne::cuda {

class SharedBuffer {
 public:
  // The cells of a warp's threads are interleaved, which avoids bank conflicts.
  NE_INLINE explicit SharedBuffer(int cells) {
    extern __shared__ uint4 buffers[];
    const uint32_t first = threadIdx.x / kWarp * cells * kWarp + threadIdx.x % kWarp;
    address_ = __cvta_generic_to_shared(buffers + first);
    hide_from_optimizer(address_);
  }

  // These return views: of this buffer from a cell on, and of another thread's buffer in the warp.
  NE_INLINE SharedBuffer from(int cell) const { return moved(cell * kWarp); }
  NE_INLINE SharedBuffer of_lane(int lane) const { return moved(lane - threadIdx.x % kWarp); }

  template <class T>
  NE_INLINE T* as() const {
    return static_cast<T*>(__cvta_shared_to_generic(address_));
  }

  template <int kBytes>
  NE_INLINE void start_copy(const char* address) const {
    __pipeline_memcpy_async(as<char>(), address, kBytes);
  }

  // Asynchronous copies are grouped into batches. A thread can wait for all but the newest few.
  static NE_INLINE void end_batch() { __pipeline_commit(); }
  static NE_INLINE void await_all_but(int batches) { __pipeline_wait_prior(batches); }

  NE_INLINE Packet<kCellBytes> packet() const { return packet_of(*as<uint4>()); }
  NE_INLINE void put(const Packet<kCellBytes>& packet) const { *as<uint4>() = words_of(packet); }

  // get and put move either a single value, or enough floats to fill whole cells.
  template <class Real, int kCount>
  NE_INLINE void get(Real (&values)[kCount]) const {
    if constexpr (kCount == 1) {
      values[0] = *as<Real>();
    } else {
#pragma unroll
      for (int k = 0; k < kCount; k += 4) {
        const float4 four = *from(k / 4).as<float4>();
        values[k] = four.x, values[k + 1] = four.y, values[k + 2] = four.z, values[k + 3] = four.w;
      }
    }
  }

  template <class Real, int kCount>
  NE_INLINE void put(const Real (&values)[kCount]) const {
    if constexpr (kCount == 1) {
      *as<Real>() = values[0];
    } else {
#pragma unroll
      for (int k = 0; k < kCount; k += 4) {
        *from(k / 4).as<float4>() = {values[k], values[k + 1], values[k + 2], values[k + 3]};
      }
    }
  }

 private:
  NE_INLINE SharedBuffer moved(int cells) const {
    SharedBuffer other = *this;
    other.address_ += cells * kCellBytes;
    return other;
  }

  uint32_t address_;
};

}  // namespace ne::cuda
