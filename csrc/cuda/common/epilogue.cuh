// The epilogue finishes a thread's tile of values, a few vectors of the same channels, and stores
//
//   second(first(x * scale + bias) + residual)
//
// It knows nothing of where x comes from. A kernel calls load() for each vector as early as it
// may, so that the residual arrives while x is computed, and apply_and_store() last.
#pragma once

#include "cuda/common/scale_and_bias.cuh"
#include "math/activation.h"

namespace ne::cuda {

// One activation, which is the first or the second. It may not be a power. If its kind is a
// constant, there is no switch.
struct OneActivation {
  const ActivationOf<float>& activation;
  bool is_first;

  // add(true) adds the residual, and `activate` takes an activation's function.
  template <class Activate, class Add>
  NE_INLINE void around(Add&& add, Activate&& activate) const {
    add(!is_first);
    // The commonest activation is spared the switch's jump.
    if (activation.kind == ActivationKind::kRelu) {
      activate(math::Relu());
    } else {
      visit_activation<float, /*kWithPower=*/false>(activation, activate);
    }
    add(is_first);
  }
};

template <class Real>
struct TwoActivations {
  const ActivationOf<Real> (&activations)[2];

  template <class Activate, class Add>
  NE_INLINE void around(Add&& add, Activate&& activate) const {
    // A loop, so that the code of all the activations is there only once.
#pragma unroll 1
    for (int stage = 0; stage < 2; ++stage) {
      add(stage == 1);
      if (!activations[stage].is_identity()) visit_activation<Real>(activations[stage], activate);
    }
  }
};

// The residual and the result, if both have the type T.
template <class T, int kItems, int kWidth>
struct TypedMaps {
  Packet<kWidth * sizeof(T)> residual[kItems];

  // A vector that is not wanted adds nothing.
  NE_INLINE void load(int item, const char* address, bool wanted) {
    load_packet<kWidth * sizeof(T)>(residual[item], address, wanted, kNegativeZeros<T>);
  }

  // It converts the residual once, since each call of the adder would get a copy of that code.
  NE_INLINE auto adder_for(float (&values)[kItems][kWidth]) const {
    float addends[kItems][kWidth];
#pragma unroll
    for (int i = 0; i < kItems; ++i) unpack<T>(addends[i], residual[i]);
    return [&values, addends](bool adds) {
      each_element<kItems, kWidth>([&](int i, int k) {
        // A selection of two finished values gets no branch.
        const float value = values[i][k], sum = value + addends[i][k];
        values[i][k] = adds ? sum : value;
      });
    };
  }

  // Writes each of the first `live` vectors to address_of(its index).
  template <class AddressOf>
  NE_INLINE void store(const float (&values)[kItems][kWidth], AddressOf&& address_of,
                       int live) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) store_vector<T>(address_of(i), values[i], i < live);
  }
};

// Maps moves the residual and the result, as TypedMaps does, and gives `place` its meaning.
template <class Activations, class Maps>
struct Epilogue {
  Activations activations;
  Maps maps;

  template <class... Place>
  NE_INLINE void load(Place&&... place) {
    maps.load(place...);
  }

  template <class Real, int kItems, int kWidth, class... Place>
  NE_INLINE void apply_and_store(Real (&values)[kItems][kWidth],
                                 const ScaleAndBias<Real, kWidth>& affine, Place&&... place) {
    const auto each = [&](auto f) {
      each_element<kItems, kWidth>([&](int i, int k) { values[i][k] = f(values[i][k], k); });
    };
    each([&](Real x, int k) { return affine.apply(x, k); });
    activations.around(maps.adder_for(values),
                       [&](auto f) { each([&](Real x, int) { return f(x); }); });
    maps.store(values, place...);
  }
};

}  // namespace ne::cuda
