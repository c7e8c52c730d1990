// A Packet holds consecutive elements as the raw bits that they have in memory. It moves with one
// wide access, takes few registers, and is converted only when its values are needed.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "math/lanes.h"
#include "plan/dtype.h"

namespace ne::cuda {

constexpr uint32_t kAllLanes = 0xffffffff;

template <int kBytes>
struct Packet {
  uint32_t words[(kBytes + 3) / 4];
};

// Shared memory moves a uint4 with one access.
NE_INLINE uint4 words_of(const Packet<16>& p) {
  return {p.words[0], p.words[1], p.words[2], p.words[3]};
}
NE_INLINE Packet<16> packet_of(uint4 words) { return {{words.x, words.y, words.z, words.w}}; }

template <class T>
struct TypeTag {
  using Type = T;
};

// These 32-bit words are filled with 1 and with -0, in float32, float16 or bfloat16.
template <class T>
constexpr uint32_t kOnes = sizeof(T) == 4              ? 0x3f800000
                           : std::is_same_v<T, __half> ? 0x3c003c00
                                                       : 0x3f803f80;
template <class T>
constexpr uint32_t kNegativeZeros = sizeof(T) == 4 ? 0x80000000 : 0x80008000;

// Calls visitor with the TypeTag of `dtype`, which must be float32, float16 or bfloat16.
template <class Visitor>
NE_INLINE void visit_tuned_type(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat32) {
    visitor(TypeTag<float>{});
  } else if (dtype == DType::kFloat16) {
    visitor(TypeTag<__half>{});
  } else {
    visitor(TypeTag<__nv_bfloat16>{});
  }
}

template <class Visitor>
NE_INLINE void visit_any_type(DType dtype, Visitor&& visitor) {
  if (is_tuned(dtype)) return visit_tuned_type(dtype, visitor);
  if (dtype == DType::kUInt8) return visitor(TypeTag<uint8_t>{});
  if (dtype == DType::kFloat64) return visitor(TypeTag<double>{});
  if (dtype == DType::kInt64) return visitor(TypeTag<int64_t>{});
  if (dtype == DType::kInt32) return visitor(TypeTag<int32_t>{});
  dtype == DType::kInt16 ? visitor(TypeTag<int16_t>{}) : visitor(TypeTag<int8_t>{});
}

// Calls body(slab, k) for each of a thread's elements.
template <int kSlabs, int kWidth, class Body>
NE_INLINE void each_element(Body&& body) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) body(slab, k);
  }
}

// Makes the compiler forget where a value came from. It can then neither compute the value again,
// nor reuse what it has derived from it. Callers use this to control what stays in registers.
NE_INLINE void hide_from_optimizer(uint32_t& value) { asm volatile("" : "+r"(value)); }

template <class T, class Real>
NE_INLINE T round_to(Real value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return static_cast<T>(value);
  }
}

NE_INLINE float widen(float value) { return value; }
NE_INLINE float widen(__half value) { return __half2float(value); }
NE_INLINE float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

NE_INLINE void prefetch_into_l2(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Loads the packet's first kBytes from an address that is aligned to kBytes, or to 16. If not
// `wanted`, they get the fill bits instead. Plain C++ would put a branch around each load.
template <int kBytes, int kStorage>
NE_INLINE void load_packet(Packet<kStorage>& packet, const char* address, uint32_t wanted,
                           uint32_t fill_bits = 0) {
  static_assert(kBytes <= kStorage);
  uint32_t* w = packet.words;
#pragma unroll
  for (int i = 0; i < (kBytes + 3) / 4; ++i) w[i] = fill_bits;
  if constexpr (kBytes >= 16) {
#pragma unroll
    for (int i = 0; i < kBytes; i += 16, w += 4) {
      asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0,%1,%2,%3}, [%4];}"
                   : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                   : "l"(address + i), "r"(wanted));
    }
  } else if constexpr (kBytes == 8) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0,%1}, [%2];}"
                 : "+r"(w[0]), "+r"(w[1])
                 : "l"(address), "r"(wanted));
  } else {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u%3 %0, [%1];}"
                 : "+r"(w[0])
                 : "l"(address), "r"(wanted), "n"(8 * kBytes));
  }
}

template <class T, class Real, int kWidth, int kStorage>
NE_INLINE void unpack(Real (&values)[kWidth], const Packet<kStorage>& packet) {
  static_assert(kWidth * sizeof(T) <= kStorage);
#pragma unroll
  for (int k = 0; k < kWidth; ++k) {
    const uint32_t word = packet.words[k * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, double>) {
      values[k] = __hiloint2double(packet.words[2 * k + 1], word);
    } else if constexpr (std::is_same_v<T, int64_t>) {
      values[k] = static_cast<int64_t>(uint64_t{packet.words[2 * k + 1]} << 32 | word);
    } else if constexpr (std::is_integral_v<T>) {
      values[k] = static_cast<T>(word >> k * sizeof(T) % 4 * 8);
    } else if constexpr (std::is_same_v<T, float>) {
      values[k] = __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      values[k] = __uint_as_float(k % 2 ? word & 0xffff0000u : word << 16);
    } else {
      const __half2 pair = reinterpret_cast<const __half2&>(word);
      values[k] = k % 2 ? __high2float(pair) : __low2float(pair);
    }
  }
}

template <class T, class Real, int kStorage>
NE_INLINE Real first_of(const Packet<kStorage>& packet) {
  Real value[1];
  unpack<T>(value, packet);
  return value[0];
}

// Joins separately loaded elements of kSize bytes into one packet.
template <int kSize, int kWidth>
NE_INLINE Packet<16> join(const Packet<4> (&elements)[kWidth]) {
  uint32_t w[4] = {};
#pragma unroll
  for (int k = 0; k < kWidth; k += 4 / kSize) {
    const uint32_t low = elements[k].words[0];
    w[k * kSize / 4] = kSize == 4 ? low : __byte_perm(low, elements[k | 1].words[0], 0x5410);
  }
  return {{w[0], w[1], w[2], w[3]}};
}

// Rounds the values to T, and returns them in the first bytes of a packet.
template <class T, int kWidth>
NE_INLINE Packet<16> pack(const float (&values)[kWidth]) {
  uint32_t w[4] = {};
#pragma unroll
  for (int k = 0; k < kWidth; ++k) {
    if constexpr (std::is_same_v<T, float>) {
      w[k] = __float_as_uint(values[k]);
    } else if constexpr (std::is_same_v<T, uint8_t>) {
      w[k / 4] |= uint32_t{values[k] != 0} << k % 4 * 8;
    } else if (k % 2 == 0) {
      if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(values[k], values[(k + 1) % kWidth]);
        w[k / 2] = reinterpret_cast<const uint32_t&>(pair);
      } else {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[k], values[(k + 1) % kWidth]);
        w[k / 2] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
  }
  return {{w[0], w[1], w[2], w[3]}};
}

// If `wanted`, writes the packet's first kBytes with one access.
template <int kBytes>
NE_INLINE void store_packet(char* address, const Packet<16>& packet, uint32_t wanted) {
  const uint32_t* const w = packet.words;
  if constexpr (kBytes == 16) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0,%1,%2,%3};}" ::"r"(
            w[0]),
        "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(address), "r"(wanted));
  } else if constexpr (kBytes == 8) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%2], {%0,%1};}" ::"r"(w[0]),
        "r"(w[1]), "l"(address), "r"(wanted));
  } else {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u%3 [%1], %0;}" ::"r"(w[0]),
                 "l"(address), "r"(wanted), "n"(8 * kBytes));
  }
}

// Rounds the values to T and, if `wanted`, writes them with one access.
template <class T, class Real, int kWidth>
NE_INLINE void store_vector(char* address, const Real (&values)[kWidth], uint32_t wanted) {
  if constexpr (std::is_same_v<Real, double>) {
    if (wanted) *reinterpret_cast<T*>(address) = round_to<T>(values[0]);
  } else {
    store_packet<kWidth * sizeof(T)>(address, pack<T>(values), wanted);
  }
}

}  // namespace ne::cuda
