// Moves a thread's vectors between memory, in a type that is known at run time, and registers.
#pragma once

#include "cuda/common/scalar_lanes.cuh"
#include "cuda/common/shared_buffer.cuh"

namespace ne::cuda {

// Calls visitor with the TypeTag of `dtype`, whose vectors must have at most kMostBytes.
template <class Real, int kWidth, int kMostBytes = 16, class Visitor>
NE_INLINE void visit_vector_type(DType dtype, Visitor&& visitor) {
  if constexpr (kIsDouble<Real>) {
    if (dtype == DType::kFloat64) return visitor(TypeTag<double>{});
  }
  if constexpr (kWidth * sizeof(float) <= kMostBytes) {
    if (dtype == DType::kFloat32) return visitor(TypeTag<float>{});
  }
  dtype == DType::kFloat16 ? visitor(TypeTag<__half>{}) : visitor(TypeTag<__nv_bfloat16>{});
}

// kCount vectors that lie `step` bytes apart, of which only the first `live` exist.
struct VectorRun {
  char* first;
  int64_t step;
  DType dtype;
  int live;
};

// Vectors on their way from memory. Those that do not exist read as zeros.
template <class Real, int kCount, int kWidth>
class Loads {
 public:
  NE_INLINE void start(const VectorRun& run) {
    const auto load = [&](auto tag) {
      constexpr int kBytes = kWidth * sizeof(typename decltype(tag)::Type);
      if constexpr (kBytes <= kMostBytes) {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          load_packet<kBytes>(packets_[i], run.first + i * run.step, i < run.live);
      }
    };
    if (kWidth == 8 || run.dtype < DType::kFloat32) return load(TypeTag<uint16_t>{});
    kIsDouble<Real>&& run.dtype == DType::kFloat64 ? load(TypeTag<double>{})
                                                   : load(TypeTag<float>{});
  }

  // Takes vectors that have arrived in consecutive cells.
  NE_INLINE void take(SharedBuffer cells) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) packets_[i] = cells.from(i).packet();
  }

  // Calls body(i, k, value) for each element.
  template <class Body>
  NE_INLINE void finish(DType dtype, Body&& body) const {
    visit_vector_type<Real, kWidth>(dtype, [&](auto tag) {
      Real values[kWidth];
      each_element<kCount, kWidth>([&](int i, int k) {
        if (k == 0) unpack<typename decltype(tag)::Type>(values, packets_[i]);
        body(i, k, values[k]);
      });
    });
  }

 private:
  static constexpr int kMostBytes = kWidth == 1 ? sizeof(Real) : 16;
  Packet<kMostBytes> packets_[kCount] = {};
};

template <class Real, int kCount, int kWidth>
NE_INLINE void store_vectors(const VectorRun& run, const Real (&values)[kCount][kWidth]) {
  visit_vector_type<Real, kWidth>(run.dtype, [&](auto tag) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      store_vector<typename decltype(tag)::Type>(run.first + i * run.step, values[i], i < run.live);
    }
  });
}

}  // namespace ne::cuda
