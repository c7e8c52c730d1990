// The affine kernel branches once on the types and on how the scales and biases are read, and then
// runs straight through to the activation, because a taken branch costs as much as many additions.
#pragma once

#include "cuda/common/buffered_cursor.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/elementwise/affine_scale_bias.cuh"

namespace ne::cuda {

template <class F, class S>
class AffineThread {
 public:
  using Args = AffineArgs<F, S::kCapacity>;

  static constexpr int kCells = kAffineCells<F, S>;

  NE_INLINE AffineThread(const Args& args, uint32_t index)
      : args_(args), cursor_(args.grid, index) {}

  NE_INLINE void run() {
    if (args_.out_splits_sectors) cursor_.prefetch_split_sectors(args_.out);
    load_group(0);
    each([&](float& result, int, int) { result = args_.identity; });
    if constexpr (F::kWidth == 4) {
      fold_terms_of<float>();
    } else {
      args_.out.dtype == DType::kFloat16 ? fold_terms_of<__half>() : fold_terms_of<__nv_bfloat16>();
    }
    if (!kLoneTerm && args_.post_scale != 1)
      each([&](float& result, int, int) { result *= args_.post_scale; });
    visit_activation<float>(args_.activation, [&](auto f) {
      each([&](float& result, int, int) { result = f(result); });
    });
    if constexpr (F::kUnaligned) {
      if (cursor_.must_scatter(args_.out))
        return cursor_.scatter(args_.out, result_, SharedBuffer(kCells));
    }
    cursor_.write(args_.out, result_, cursor_.live());
  }

 private:
  using OwnCursor = BufferedCursor<F, S::kSlabs>;
  using Term = AffineTermArgs<F>;
  using Input = Packet<16>[S::kSlabs];
  static constexpr bool kLoneTerm = S::kCapacity == 1;

  template <class Body>
  NE_INLINE void each(Body&& body) {
    each_element<S::kSlabs, F::kWidth>([&](int s, int k) { body(result_[s][k], s, k); });
  }

  // Sets each element of the result to f(itself, the input's element, slab, k).
  template <class T, class Function>
  NE_INLINE void fold(const Input& input, Function&& f) {
    float values[F::kWidth];
    each([&](float& result, int s, int k) {
      if (k == 0) unpack<T>(values, input[s]);
      result = f(result, values[k], s, k);
    });
  }

  static NE_INLINE float plus(float sum, float x, const Term& term) {
    return kLoneTerm ? x : fmaf(x, term.coeff, sum);
  }

  template <class T>
  NE_INLINE void add(const Input& input, const Term& term) {
    fold<T>(input, [&](float sum, float x, int, int) { return plus(sum, x, term); });
  }

  template <class T>
  NE_INLINE void fold_terms_of() {
    if (args_.scale_bias.access != Access::kNumber) {
      return args_.scale_bias.dtype == DType::kFloat32 ? add_affine_terms<T, float>()
                                                       : add_affine_terms<T, T>();
    }
    if (kLoneTerm || args_.fold == Fold::kSum) {
      return each_term([&](const Input& input, const Term& term) { add<T>(input, term); });
    }
    const auto fold_with = [&](auto f) {
      each_term([&](const Input& input, const Term&) {
        fold<T>(input, [&](float result, float x, int, int) { return f(result, x); });
      });
    };
    if (args_.fold == Fold::kProd) return fold_with([](float a, float b) { return a * b; });
    if (args_.fold == Fold::kMax)
      return fold_with([](float a, float b) { return Lanes<float>::max(a, b); });
    fold_with([](float a, float b) { return Lanes<float>::min(a, b); });
  }

  template <class T, class P>
  NE_INLINE void add_affine_terms() {
    const Access access = args_.scale_bias.access;
    if (access == Access::kSplat) return add_affine_terms<T, P, Access::kSplat>();
    if (access == Access::kStep) return add_affine_terms<T, P, Access::kStep>();
    if (access == Access::kGather) return add_affine_terms<T, P, Access::kGather>();
    add_affine_terms<T, P, Access::kVector>();
  }

  template <class T, class P, Access kAccess>
  NE_INLINE void add_affine_terms() {
    const AffineScaleBias<F, S::kSlabs, P, kAccess> scale_bias(cursor_, args_.scale_bias);
    each_term([&](const Input& input, const Term& term) {
      if (!kLoneTerm && term.scale == nullptr && term.bias == nullptr) return add<T>(input, term);
      const auto loaded = scale_bias.load(term);
      fold<T>(input, [&](float sum, float x, int s, int k) {
        return plus(sum, scale_bias.apply(x, loaded, s, k), term);
      });
    });
  }

  NE_INLINE bool has_term(int first, int i) const { return i == 0 || first + i < args_.term_count; }

  // Calls body(input, term) for each term. The caller must have called load_group(0).
  template <class Body>
  NE_INLINE void each_term(Body&& body) {
#pragma unroll 1
    for (int first = 0;; load_group(first)) {
#pragma unroll
      for (int i = 0; i < S::kInFlight && has_term(first, i); ++i)
        body(inputs_[i], args_.terms[first + i]);
      if (S::kCapacity == S::kInFlight || (first += S::kInFlight) >= args_.term_count) return;
    }
  }

  // Loads the inputs of a group of kInFlight terms. All the loads start before any is waited for.
  NE_INLINE void load_group(int first) {
    Packet<4> elements[S::kInFlight][S::kSlabs][F::kWidth] = {};
    const auto is_gathered = [&](int i) {
      return F::kUnaligned && !cursor_.is_stream(args_.terms[first + i].x);
    };
#pragma unroll
    for (int i = 0; i < S::kInFlight; ++i) {
      const Term& term = args_.terms[first + i];
      const uint32_t mask = kLoneTerm            ? cursor_.live()
                            : has_term(first, i) ? cursor_.mask_of(term.channels)
                                                 : 0;
      if (is_gathered(i)) {
        cursor_.template start_gather<16 / F::kWidth>(elements[i], term.x, term.channels, mask,
                                                      term.fill_bits);
        continue;
      }
      const char* address = term.x.data + cursor_.offset(term.x);
#pragma unroll
      for (int s = 0; s < S::kSlabs; ++s) {
        load_packet<16>(inputs_[i][s], OwnCursor::in_slab(address, term.x, s),
                        OwnCursor::has(mask, s), term.fill_bits);
      }
    }
    each_element<S::kInFlight, S::kSlabs>([&](int i, int s) {
      if (is_gathered(i)) inputs_[i][s] = join<16 / F::kWidth>(elements[i][s]);
    });
  }

  const Args& args_;
  const OwnCursor cursor_;
  Input inputs_[S::kInFlight] = {};
  float result_[S::kSlabs][F::kWidth];
};

template <class F, class S>
__global__ void __launch_bounds__(tuning::kElementwiseThreads,
                                  tuning::resident_blocks(tuning::kElementwiseThreads,
                                                          S::kMinBlocks))
    affine_kernel(const __grid_constant__ AffineArgs<F, S::kCapacity> args) {
  static_assert(S::kCapacity % S::kInFlight == 0);
  take_turn();
  if (const uint32_t index = first_index<F>(); has_work(args.grid, index))
    AffineThread<F, S>(args, index).run();
}

template <class F, class S>
Kernel<AffineArgs<F, S::kCapacity>> AffineVariant<F, S>::kernel() {
  return handle_of(affine_kernel<F, S>);
}

}  // namespace ne::cuda
