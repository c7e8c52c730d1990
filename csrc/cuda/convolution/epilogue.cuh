// Finishes a thread's sums as an EpiloguePlan says, and stores them. Every convolution ends in it.
//
// common/epilogue.cuh selects where this branches around each absent step. A convolution has few
// instructions to spare, and many values for each branch. No activation may be a power.
#pragma once

#include "cuda/common/scale_and_bias.cuh"
#include "plan/convolution_plan.h"

namespace ne::cuda {

// A thread's pixels are `step` apart, and exist below `end`.
struct TilePlace {
  int32_t pixel, step, end, channel;
};

// A thread has kVectors vectors of each pixel. Those of three other threads lie between them.
template <class T, int kPixels, int kWidth, int kVectors = 1>
class ConvolutionEpilogue {
 public:
  using Values = float[kPixels][kVectors * kWidth];

  NE_INLINE ConvolutionEpilogue(const EpiloguePlan& plan, int32_t filters)
      : plan_(plan), filters_(filters) {}

  NE_INLINE void load_parameters(int32_t channel) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v, channel += kGap) {
      affines_[v].template load<float>({reinterpret_cast<const char*>(plan_.scale), kOnes<float>},
                                       {reinterpret_cast<const char*>(plan_.bias), 0}, channel * 4u,
                                       channel < filters_);
    }
  }

  NE_INLINE void load_residual(const TilePlace& place) {
    if (plan_.residual.data == nullptr) return;
    each_vector(plan_.residual, place, [&](int i, int v, const char* address, bool exists) {
      load_packet<kBytes>(residual_[i][v], address, exists);
    });
  }

  // The values stay as they are stored, before their rounding.
  NE_INLINE void apply_and_store(Values& values, const TilePlace& place) const {
    each_element<kPixels, kCount>(
        [&](int i, int k) { values[i][k] = affines_[k / kWidth].apply(values[i][k], k % kWidth); });
    const auto map = [&](auto f) {
      each_element<kPixels, kCount>([&](int i, int k) { values[i][k] = f(values[i][k]); });
    };
    const auto activate = [&](const ActivationOf<float>& activation) {
      if (activation.kind == ActivationKind::kRelu) {
        map(math::Relu());
      } else if (!activation.is_identity()) {
        visit_activation<float, /*kWithPower=*/false>(activation, map);
      }
    };
    activate(plan_.first);
    if (plan_.residual.data != nullptr) {
      float addends[kWidth];
      each_element<kPixels, kCount>([&](int i, int k) {
        if (k % kWidth == 0) unpack<T>(addends, residual_[i][k / kWidth]);
        values[i][k] += addends[k % kWidth];
      });
    }
    activate(plan_.second);
    each_vector(plan_.out, place, [&](int i, int v, char* address, bool exists) {
      float vector[kWidth];
      each_element<1, kWidth>([&](int, int k) { vector[k] = values[i][v * kWidth + k]; });
      store_vector<T>(address, vector, exists);
    });
  }

 private:
  static constexpr int kCount = kVectors * kWidth, kBytes = kWidth * sizeof(T), kGap = 4 * kWidth;

  template <class Body>
  NE_INLINE void each_vector(const PixelList& map, const TilePlace& place, Body&& body) const {
    char* const first = map.data + place.channel * uint32_t{sizeof(T)};
    each_element<kPixels, kVectors>([&](int i, int v) {
      const int32_t pixel = place.pixel + i * place.step;
      body(i, v, first + int64_t{pixel} * map.pitch + v * kGap * sizeof(T),
           pixel < place.end && place.channel + v * kGap < filters_);
    });
  }

  const EpiloguePlan& plan_;
  const int32_t filters_;
  ScaleAndBias<float, kWidth> affines_[kVectors];
  Packet<kBytes> residual_[kPixels][kVectors];
};

}  // namespace ne::cuda
